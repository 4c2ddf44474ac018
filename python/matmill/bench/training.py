"""Trains small language models in bf16 and with each FP8 recipe, and compares the losses; or times a sparse layer."""

import argparse
import copy
import sys
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import matmill
from matmill._native import abi
from matmill.bench._arguments import check_json, new_parser, positive, use_device, write_json
from matmill.bench._layer_training import LayerShape, measure_layer
from matmill.bench._models import import_transformers, report_header

_RECIPES = (None, "current", "delayed", "block")
_EXPERTS, _TOP_K = 8, 2
_POINTS = 10  # on each curve
_HELD_OUT_BATCHES = 8
_WORST_RATIO = 1.01


def _layer_shape(text: str) -> LayerShape:
    sizes = [positive(size) for size in text.lower().split("x")]
    if len(sizes) != len(LayerShape._fields) or sizes[2] > sizes[1] or sizes[3] % 8 or sizes[4] % 8:
        raise argparse.ArgumentTypeError(
            f"{text!r} is no layer; give five sizes, with top_k at most experts, and widths that are multiples of 8"
        )
    return LayerShape(*sizes)


def _parser() -> argparse.ArgumentParser:
    parser = new_parser("matmill.bench.training", __doc__)
    task = parser.add_mutually_exclusive_group(required=True)
    task.add_argument(
        "text", type=Path, nargs="?", help="a file whose first 128 MiB are the tokens; a tenth is held out"
    )
    task.add_argument(
        "--layer",
        type=_layer_shape,
        metavar="TOKENSxEXPERTSxTOP_KxHIDDENxINTERMEDIATE",
        help="time both passes of such a mixture-of-experts layer, as in 8192x128x8x2048x768",
    )
    parser.add_argument("--backend", choices=abi.BACKENDS, help="of --layer, in place of the automatic choice")
    parser.add_argument("--model", choices=("dense", "sparse"), help="train only this one (default: both)")
    for name, default in (("steps", 600), ("batch", 32), ("context", 256), ("layers", 4), ("heads", 8)):
        parser.add_argument(f"--{name}", type=positive, default=default, help="(default: %(default)s)")
    return parser


def _windows(tokens: Tensor, count: int, options: argparse.Namespace) -> Tensor:
    """[count, batch, context], at random places."""
    starts = torch.randint(len(tokens) - options.context, (count, options.batch, 1))
    return tokens[starts + torch.arange(options.context)]


def _loss(model: Any, batch: Tensor) -> Tensor:
    with torch.autocast(batch.device.type, torch.bfloat16):
        return model(batch.long(), labels=batch.long(), use_cache=False).loss


def _curve(model: Any, batches: Tensor, held_out: Tensor) -> dict[int, float]:
    """The loss on held-out text, by step."""
    steps, curve = len(batches), {}
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3, betas=(0.9, 0.95))
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(10 * (step + 1), steps - step) / steps)
    for step, batch in enumerate(batches, 1):
        optimizer.zero_grad()
        _loss(model.train(), batch).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        if step * _POINTS % steps < _POINTS:
            with torch.no_grad():
                curve[step] = float(sum(_loss(model.eval(), each) for each in held_out)) / len(held_out)
    return curve


def _config(transformers: Any, kind: str, options: argparse.Namespace) -> Any:
    heads = options.heads
    sizes = {"hidden_size": 64 * heads, "num_hidden_layers": options.layers, "num_attention_heads": heads}
    if kind == "dense":
        return transformers.LlamaConfig(**sizes, vocab_size=256, intermediate_size=192 * heads)
    routed = {"num_local_experts": _EXPERTS, "num_experts_per_tok": _TOP_K, "output_router_logits": True}
    return transformers.MixtralConfig(
        **sizes, **routed, vocab_size=256, intermediate_size=192 * heads // _TOP_K, num_key_value_heads=heads
    )


def _train(parser: argparse.ArgumentParser, options: argparse.Namespace, device: torch.device) -> list[dict[str, Any]]:
    try:
        with options.text.open("rb") as file:
            text = bytearray(file.read(1 << 27))
    except OSError as error:
        parser.error(f"cannot read {options.text}: {error}")
    if len(text) // 10 <= options.context:
        parser.error(f"{options.text} has {len(text)} bytes; its last tenth must be longer than --context")
    transformers = import_transformers(parser)
    seen, unseen = torch.frombuffer(text, dtype=torch.uint8).tensor_split([-(len(text) // 10)])
    batches, held_out = _windows(seen, options.steps, options), _windows(unseen, _HELD_OUT_BATCHES, options)
    rows = []
    for kind in [options.model] if options.model else ["dense", "sparse"]:
        config = _config(transformers, kind, options)
        start = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).to(device)
        for fp8 in _RECIPES:
            model = copy.deepcopy(start)
            curve = _curve(matmill.nn.convert(model, fp8) if fp8 else model, batches.to(device), held_out.to(device))
            if fp8 is None:
                stock_loss = curve[options.steps]
                print(f"{kind:8}" + "".join(f"{step:7}" for step in curve))
            ratio = curve[options.steps] / stock_loss
            status = "ok" if ratio <= _WORST_RATIO else "wrong"
            rows.append(
                {"model": kind, "recipe": fp8 or "bf16", "losses": curve, "change": ratio - 1, "status": status}
            )
            print(f"{fp8 or 'bf16':8}" + "".join(f"{loss:7.3f}" for loss in curve.values()) + f"{ratio - 1:+8.2%}")
    return rows


def _print_layer(rows: list[dict[str, Any]]) -> None:
    print(f"{'':12}{'time, us':>12}{'TFLOP/s':>10}{'speed-up':>10}{'peak, MiB':>11}")
    for row in rows:
        if row["status"] != "ok":
            print(f"{row['recipe']:12}WRONG: a gradient is off by {row['error']:.1%}")
            continue
        peak = "-" if row["peak_bytes"] is None else f"{row['peak_bytes'] / 2**20:.0f}"
        print(f"{row['recipe']:12}{row['time_us']:12.0f}{row['tflops']:10.1f}{row['speedup']:10.2f}{peak:>11}")


def main(arguments: list[str] | None = None) -> int:
    parser = _parser()
    options = parser.parse_args(arguments)
    check_json(parser, options.json, options.text)
    device = use_device(parser, options.device)
    torch.manual_seed(0)
    if options.layer is None:
        rows = _train(parser, options, device)
        settings = {name: getattr(options, name) for name in ("steps", "batch", "context", "layers", "heads")}
    else:
        rows, settings = measure_layer(options.layer, device, options.backend), options.layer._asdict()
        _print_layer(rows)
    if options.json:
        kind = "training" if options.layer is None else "layer-training"
        write_json(options.json, {**report_header(kind, device), **settings, "results": rows})
    return int(any(row["status"] != "ok" for row in rows))


if __name__ == "__main__":
    sys.exit(main())
