"""Decoding speed with random weights: a stock Transformers model beside its conversions."""

import argparse
import json
import sys
import time
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import matmill
from matmill.bench._arguments import check_json, new_parser, positive, use_device, write_json
from matmill.bench._decoder import Decoder
from matmill.bench._models import STOCK, add_formats, import_transformers, report_header, sharing_weights
from matmill.bench._timing import estimate

_LLAMA_8B = {
    "model_type": "llama",
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "rope_theta": 500000.0,
    "rms_norm_eps": 1e-5,
}
# Rounding errors grow through random layers: to 6% after 32. So the stock model's own error sets our limit.
_ERROR_OVER_STOCK = 2.5
_LEAST_LIMIT, _GREATEST_LIMIT = 0.03, 0.25


def _parser() -> argparse.ArgumentParser:
    parser = new_parser("matmill.bench.decode", __doc__)
    parser.add_argument("--model", type=Path, help="a config.json or its folder (default: Llama-3.1-8B's sizes)")
    add_formats(parser, "bf16,fp8-row,int4")
    for flag, default, meaning in (
        ("--batch", 1, "sequences"),
        ("--prompt", 192, "tokens before the first step"),
        ("--steps", 64, "steps in a timed window"),
        ("--windows", 5, "timed windows"),
    ):
        parser.add_argument(flag, type=positive, default=default, help=f"{meaning} (default: {default})")
    parser.add_argument("--attention", choices=("sdpa", "eager"), help="(default: Transformers' choice)")
    parser.add_argument("--compiler", choices=("inductor", "eager"), default="inductor", help="torch.compile's backend")
    parser.add_argument("--no-fuse", action="store_true", help="leave q, k and v apart, and gate and up")
    return parser


def _build(parser: argparse.ArgumentParser, options: argparse.Namespace, device: torch.device) -> Any:
    transformers = import_transformers(parser)
    path = options.model / "config.json" if options.model and options.model.is_dir() else options.model
    length = options.prompt + options.steps
    try:
        settings = json.loads(path.read_text(encoding="utf-8-sig")) if path else _LLAMA_8B
        config = transformers.AutoConfig.for_model(**settings)
        for key in ("sliding_window", "max_position_embeddings"):
            if length > (getattr(config, key, None) or length):
                parser.error(f"--prompt and --steps add up to {length}, but {key} is {getattr(config, key)}")
        if unknown := set(getattr(config, "layer_types", None) or ()) - {"full_attention", "sliding_attention"}:
            parser.error(f"the model has {', '.join(sorted(unknown))} layers, whose state this benchmark cannot hold")
        with device:
            create = transformers.AutoModelForCausalLM.from_config
            return create(config, dtype=torch.bfloat16, attn_implementation=options.attention).eval()
    except (OSError, TypeError, ValueError) as error:
        parser.error(f"cannot build a language model from {path}: {str(error).splitlines()[0][:200]}")


def _logit_error(decoder: Decoder, twin: Any) -> float:
    """Against one eager pass without a cache. The median over tokens, since rounding can change a token's experts."""
    tokens, logits = decoder.trace()
    expected = twin(tokens, use_cache=False, logits_to_keep=logits.shape[1]).logits.float()
    return float(((logits - expected).norm(dim=-1) / expected.norm(dim=-1)).quantile(0.5))


def _prepare(
    stock: Any, conversion: dict[str, Any] | None, prompt: Tensor, options: argparse.Namespace
) -> tuple[Decoder, float]:
    model, twin = sharing_weights(stock), sharing_weights(stock)
    if conversion is not None:
        matmill.convert(model, **conversion, fuse=not options.no_fuse)
        twin.load_state_dict(matmill.decoded_state_dict(model), assign=True)
    decoder = Decoder(model, prompt, options.steps, options.compiler)
    return decoder, _logit_error(decoder, twin)


@torch.no_grad()
def main(arguments: list[str] | None = None) -> int:
    parser = _parser()
    options = parser.parse_args(arguments)
    check_json(parser, options.json, options.model)
    device = use_device(parser, options.device)
    if device.type == "cpu" and options.model is None:
        parser.error("Llama-3.1-8B is too large for the CPU back end; name a small config.json with --model")
    torch.manual_seed(0)
    stock = _build(parser, options, device)
    prompt = torch.randint(stock.get_input_embeddings().num_embeddings, (options.batch, options.prompt), device=device)

    rows: list[dict[str, Any]] = []
    timed: list[tuple[dict[str, Any], Decoder]] = []
    for name, conversion in [(STOCK, None), *options.format]:
        began = time.perf_counter()
        decoder, error = _prepare(stock, conversion, prompt, options)
        scaled = _ERROR_OVER_STOCK * rows[0]["logit_error"] if rows else _GREATEST_LIMIT
        limit = min(max(scaled, _LEAST_LIMIT), _GREATEST_LIMIT)
        agrees = error < limit
        rows.append({"format": name, "status": "ok" if agrees else "wrong", "logit_error": error, "limit": limit})
        if agrees:
            timed.append((rows[-1], decoder))
        print(f"{name}: ready in {time.perf_counter() - began:.0f} s", file=sys.stderr, flush=True)

    turns = [[decoder.seconds_per_step() for _, decoder in timed] for _ in range(options.windows)]
    for (row, _), samples in zip(timed, zip(*turns, strict=True), strict=True):
        median, ci95 = estimate(list(samples))
        row |= {"step_ms": median * 1e3, "ci95_ms": ci95 * 1e3, "tokens_per_second": options.batch / median}
        row["speed"] = rows[0]["step_ms"] / row["step_ms"] if "step_ms" in rows[0] else None

    report = report_header("decode", device) | {"model": str(options.model or "Llama-3.1-8B")}
    report |= {name: getattr(options, name) for name in ("batch", "prompt", "steps", "windows", "compiler", "no_fuse")}
    report |= {"attention": stock.config._attn_implementation, "results": rows}
    _print(report)
    if options.json:
        write_json(options.json, report)
    return int(len(timed) < len(rows))


def _print(report: dict[str, Any]) -> None:
    print("{model} on {device}: batch {batch}, {steps} steps after {prompt} tokens, {attention}".format(**report))
    print(f"{'format':16}{'logit error':>12}{'tokens/s':>10}{'ms/step':>10}{'±':>8}{'speed':>8}")
    for row in report["results"]:
        figures = f"  WRONG: the limit is {row['limit']:.2%}, so it was not timed"
        if row["status"] == "ok":
            figures = "{tokens_per_second:10.1f}{step_ms:10.3f}{ci95_ms:8.3f}".format(**row)
            figures += f"{row['speed']:7.2f}x" if row["speed"] else ""
        print(f"{row['format']:16}{row['logit_error']:12.2%}{figures}")


if __name__ == "__main__":
    sys.exit(main())
