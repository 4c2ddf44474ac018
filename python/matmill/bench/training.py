"""Trains a small language model on a text in bf16 and with each FP8 recipe, and compares the losses."""

import argparse
import copy
import sys
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

import matmill
from matmill.bench._arguments import check_json, new_parser, positive, use_device, write_json
from matmill.bench._models import import_transformers, report_header

_RECIPES = (None, "current", "delayed", "block")
_POINTS = 10  # on each curve
_HELD_OUT_BATCHES = 8
_WORST_RATIO = 1.01


def _parser() -> argparse.ArgumentParser:
    parser = new_parser("matmill.bench.training", __doc__)
    parser.add_argument("text", type=Path, help="a file whose bytes are the tokens; its last tenth is held out")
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


def main(arguments: list[str] | None = None) -> int:
    parser = _parser()
    options = parser.parse_args(arguments)
    check_json(parser, options.json, options.text)
    device = use_device(parser, options.device)
    try:
        text = bytearray(options.text.read_bytes())
    except OSError as error:
        parser.error(f"cannot read {options.text}: {error}")
    if len(text) // 10 <= options.context:
        parser.error(f"{options.text} has {len(text)} bytes; its last tenth must be longer than --context")
    transformers = import_transformers(parser)

    torch.manual_seed(0)
    seen, unseen = torch.frombuffer(text, dtype=torch.uint8).tensor_split([-(len(text) // 10)])
    batches, held_out = _windows(seen, options.steps, options), _windows(unseen, _HELD_OUT_BATCHES, options)
    sizes = {"hidden_size": 64 * options.heads, "intermediate_size": 192 * options.heads, "vocab_size": 256}
    config = transformers.LlamaConfig(**sizes, num_hidden_layers=options.layers, num_attention_heads=options.heads)
    start = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32).to(device)
    rows: list[dict[str, Any]] = []
    for fp8 in _RECIPES:
        model = copy.deepcopy(start)
        curve = _curve(matmill.nn.convert(model, fp8) if fp8 else model, batches.to(device), held_out.to(device))
        if not rows:
            print(f"{'step':8}" + "".join(f"{step:7}" for step in curve))
        ratio = curve[options.steps] / (rows[0]["losses"] if rows else curve)[options.steps]
        rows.append({"recipe": fp8 or "bf16", "losses": curve, "change": ratio - 1})
        print(f"{fp8 or 'bf16':8}" + "".join(f"{loss:7.3f}" for loss in curve.values()) + f"{ratio - 1:+8.2%}")
    if options.json:
        settings = {name: getattr(options, name) for name in ("steps", "batch", "context", "layers", "heads")}
        write_json(options.json, {**report_header("training", device), **settings, "results": rows})
    return int(not all(row["change"] + 1 <= _WORST_RATIO for row in rows))


if __name__ == "__main__":
    sys.exit(main())
