"""vLLM's speed with --quantization matmill beside its own, on the same random weights."""

import argparse
import importlib.metadata
import json
import multiprocessing
import operator
import os
import re
import statistics
import sys
import tempfile
import time
from contextlib import ExitStack
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NamedTuple

from matmill.bench._arguments import check_json, new_parser, positive, use_device, write_json
from matmill.bench._models import report_header
from matmill.bench._random_checkpoint import FORMATS, MODELS, quantization_config
from matmill.bench._timing import estimate

_CASES = ["Qwen3-8B:int4", "Qwen3-8B:fp8-block", "Qwen3-8B:fp8-row:18", "Qwen3-30B-A3B:fp8-block:24"]
_SIDES = {"stock": None, "matmill": "matmill"}
_ERROR_OVER_STOCK, _LEAST_LIMIT = 2.5, 0.01
_CHOICES = re.compile(r"(?:Selected|Using) (\w+Kernel|\S+ \S+ MoE backend)")
_PRINTED_LAYERS = 6


class Case(NamedTuple):
    name: str
    model: str
    config: dict[str, Any]


class EngineError(Exception):
    pass


def _case(text: str) -> Case:
    found = re.fullmatch(rf"(.+):({'|'.join(FORMATS)})(?::(\d+))?", text)
    if not found:
        raise argparse.ArgumentTypeError(f"{text!r} is not MODEL:FORMAT[:LAYERS]; the formats are {', '.join(FORMATS)}")
    model, format, layers = found.groups()
    path = Path(model, "config.json") if Path(model).is_dir() else Path(model)
    try:
        config = dict(MODELS.get(model) or json.loads(path.read_text(encoding="utf-8-sig")))
        depth = min(positive(layers), config["num_hidden_layers"]) if layers else config["num_hidden_layers"]
    except (OSError, KeyError, TypeError, ValueError) as error:
        raise argparse.ArgumentTypeError(f"{model} is not {', '.join(MODELS)} or a config.json: {error}") from error
    config |= {"num_hidden_layers": depth, "quantization_config": quantization_config(format, depth)}
    if config.get("layer_types"):
        config["layer_types"] = config["layer_types"][:depth]
    return Case(text, model, {key: value for key, value in config.items() if key != "quantization_config" or value})


def _parser() -> argparse.ArgumentParser:
    parser = new_parser("matmill.bench.serving", __doc__)
    cases = f"a model is {', '.join(MODELS)}, a config.json or its folder (default: {' '.join(_CASES)})"
    parser.add_argument("cases", nargs="*", type=_case, metavar="MODEL:FORMAT[:LAYERS]", help=cases)
    parser.add_argument(
        "--batch",
        type=lambda text: sorted({positive(each) for each in text.split(",")}),
        default="1,16,64",
        metavar="N,..",
        help="sequences in a decoding step (default: %(default)s)",
    )
    for flag, default, meaning in (
        ("--prefill", 2048, "tokens of the prefill, in four prompts"),
        ("--steps", 48, "steps in a timed window"),
        ("--windows", 3, "timed windows"),
        ("--together", 1, "cases whose engines start side by side, and share the card's memory"),
        ("--timeout", 900, "seconds that an engine may take to start or to answer"),
    ):
        parser.add_argument(flag, type=positive, default=default, metavar="N", help=f"{meaning} (default: {default})")
    parser.add_argument("--engine", type=json.loads, default={}, metavar="JSON", help="more arguments for vllm.LLM")
    parser.add_argument("--kernels", action="store_true", help="add each workload's longest kernels to the JSON file")
    parser.add_argument("--logs", type=Path, metavar="FOLDER", help="keep the engines' logs there")
    return parser


def _serve(connection: Connection, log: Path, environment: dict[str, str], arguments: dict[str, Any]) -> None:
    """In a process of its own: starts an Engine, sends its errors, and calls the methods whose names it is sent."""
    with log.open("w") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
    os.environ.update(environment)
    from matmill.bench._engine import Engine

    engine = Engine(**arguments)
    connection.send(engine.errors())
    while True:
        connection.send(getattr(engine, connection.recv())())


class _Process:
    def __init__(self, log: Path, timeout: int, environment: dict[str, str], arguments: dict[str, Any]) -> None:
        log.touch()
        context = multiprocessing.get_context("spawn")
        self._connection, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs, log, environment, arguments))
        self._process.start()
        theirs.close()
        self.log, self._timeout, self._asked = log, timeout, time.monotonic()

    def answer(self) -> Any:
        try:
            if self._connection.poll(max(self._asked + self._timeout - time.monotonic(), 0)):
                return self._connection.recv()
            why = f"took over {self._timeout} s"
        except (EOFError, ConnectionError):
            self._process.join(self._timeout)
            why = "failed"
        raise EngineError(f"{self.log.stem} {why}; its log ends:\n{self.log.read_text(errors='replace')[-1500:]}")

    def ask(self, method: str) -> Any:
        self._asked = time.monotonic()
        self._connection.send(method)
        return self.answer()

    def close(self) -> None:
        self._process.kill()
        self._process.join()


def _start(case: Case, folder: Path, options: argparse.Namespace, stack: ExitStack) -> dict[str, _Process]:
    folder.mkdir()
    (folder / "config.json").write_text(json.dumps(case.config))
    environment = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "VLLM_NO_USAGE_STATS": "1", "VLLM_HOST_IP": "127.0.0.1"}
    if options.device and options.device.type == "cuda":
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        environment["CUDA_VISIBLE_DEVICES"] = (
            visible.split(",")[options.device.index] if visible else f"{options.device.index}"
        )
    arguments = {"folder": folder, "batches": options.batch, "steps": options.steps, "prefill": options.prefill}
    engines = {}
    for side, flag in _SIDES.items():
        log = (options.logs or folder) / f"{folder.name}-{side}.log"
        engines[side] = _Process(log, options.timeout, environment, arguments | options.engine | {"quantization": flag})
        stack.callback(engines[side].close)
    return engines


def worst_error(side: dict[str, Any]) -> float:
    return max(error for layer in side["layers"] for error in layer["errors"].values())


def is_right(ours: dict[str, Any], stock: dict[str, Any]) -> bool:
    """Both round, and the differences grow through random layers, so the stock engine's errors set our limits."""
    pairs = [(ours["logit_error"], stock["logit_error"])]
    for mine, theirs in zip(ours["layers"], stock["layers"], strict=True):
        pairs += [(error, theirs["errors"][name]) for name, error in mine["errors"].items()]
    return all(error <= max(_ERROR_OVER_STOCK * allowed, _LEAST_LIMIT) for error, allowed in pairs)


def _measure(engines: dict[str, _Process], row: dict[str, Any], options: argparse.Namespace) -> dict[str, Any]:
    sides = {side: row[side] for side in engines}
    sides["stock"]["chose"] = sorted(set(_CHOICES.findall(engines["stock"].log.read_text(errors="replace"))))
    if not is_right(sides["matmill"], sides["stock"]):
        return {"status": "wrong"}
    turns = [{side: engine.ask("window") for side, engine in engines.items()} for _ in range(options.windows)]
    for side, found in sides.items():
        estimates = {work: estimate([turn[side][work] for turn in turns]) for work in turns[0][side]}
        found["ms"], found["ci95_ms"] = ({work: pair[i] for work, pair in estimates.items()} for i in (0, 1))
    speed = {work: ms / sides["matmill"]["ms"][work] for work, ms in sides["stock"]["ms"].items()}
    speed["decode"] = statistics.fmean(speed[str(batch)] for batch in options.batch)
    return {"status": "ok", "speed": speed}


def _run_together(cases: list[Case], folder: Path, options: argparse.Namespace, report: dict[str, Any]) -> None:
    """Nothing is timed until all have started or failed. A file is written after each phase, a pipe only at the end."""
    with ExitStack() as stack:
        first = len(report["results"])
        rows: list[dict[str, Any]] = [{"case": case.name} for case in cases]
        started = [_start(case, folder / str(first + i), options, stack) for i, case in enumerate(cases)]
        report["results"] += rows
        for phase in ("start", "measure", "kernels")[: 2 + options.kernels]:  # a profiler slows what comes after it
            for row, engines in zip(rows, started, strict=True):
                try:
                    if phase == "start":
                        row |= {side: engine.answer() for side, engine in engines.items()}
                    elif phase == "measure" and "failure" not in row:
                        row |= _measure(engines, row, options)
                        _print(row)
                    elif "failure" not in row:
                        for side, engine in engines.items():
                            row[side]["kernels"] = engine.ask("kernels")
                except EngineError as error:
                    row |= {"status": row.get("status", "failed"), "failure": str(error)}
                    print(f"{row['case']}: {error}", file=sys.stderr, flush=True)
                    for engine in engines.values():
                        engine.close()
            if phase != "start" and options.json and (options.json.is_file() or not options.json.exists()):
                write_json(options.json, report)


def _print(row: dict[str, Any]) -> None:
    stock, ours = row["stock"], row["matmill"]
    print(f"\n{row['case']}; stock: {', '.join(stock['chose']) or 'PyTorch'}\n{'':32}{'stock':>10}{'matmill':>10}")

    def line(label: str, form: str, figures: list[Any], end: str = "") -> None:
        print(f"{label:32}{''.join(format(figure, '10' + form) for figure in figures)}{end}", flush=True)

    if row["status"] == "wrong":
        print(f"WRONG: an error is over {_ERROR_OVER_STOCK} times the stock engine's, so it was not timed")
    for work in stock.get("ms", ()):
        times, speed = [side["ms"][work] for side in (stock, ours)], f"{row['speed'][work]:8.2f}x"
        if work == "prefill":
            line("decode, mean", "", ["", ""], f"{row['speed']['decode']:8.2f}x")
            line("prefill, ms", ".1f", times, speed)
        else:
            line(f"tokens/s at batch {work}", ".0f", [int(work) * 1e3 / ms for ms in times], speed)
    line("worst error of a product", ".2%", [worst_error(side) for side in (stock, ours)])
    depth = len(stock["layers"])
    for index in sorted({(depth - 1) * i // (_PRINTED_LAYERS - 1) for i in range(_PRINTED_LAYERS)}):
        for key, label in (("drift", "error of the input"), ("other_routes", "tokens rerouted")):
            if key in stock["layers"][index]:
                line(f"layer {index}: {label}", ".2%", [side["layers"][index][key] for side in (stock, ours)])
    line("error of the logits", ".2%", [side["logit_error"] for side in (stock, ours)])
    same = [sum(map(operator.eq, side["tokens"], side["exact_tokens"])) for side in (stock, ours)]
    line(f"exact tokens, of {len(stock['tokens'])}", "d", same)
    line("the stock engine's tokens", "", ["", sum(map(operator.eq, stock["tokens"], ours["tokens"]))])


def main(arguments: list[str] | None = None) -> int:
    parser = _parser()
    options = parser.parse_args(arguments)
    cases = options.cases or [_case(text) for text in _CASES]
    check_json(parser, options.json, *(case.model for case in cases))
    if not isinstance(options.engine, dict) or (options.logs and not options.logs.is_dir()):
        parser.error("--engine takes a JSON object, and --logs a folder that exists")
    try:
        version = importlib.metadata.version("vllm")
    except importlib.metadata.PackageNotFoundError:
        parser.exit(3, "This needs vLLM; run `pip install vllm`\n")
    device = use_device(parser, options.device)
    if device.type == "cpu" and any(case.model in MODELS for case in cases):
        parser.error("the built-in models are too large for the CPU back end; name a small config.json")
    report: dict[str, Any] = report_header("serving", device) | {"results": []}
    report["versions"]["vllm"] = version
    report |= {name: getattr(options, name) for name in ("batch", "prefill", "steps", "windows", "engine")}
    print(f"vLLM {version} on {report['device']}", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        for first in range(0, len(cases), options.together):
            _run_together(cases[first : first + options.together], Path(folder), options, report)
    if options.json:
        write_json(options.json, report)
    return int(any("failure" in row or row["status"] != "ok" for row in report["results"]))


if __name__ == "__main__":
    sys.exit(main())
