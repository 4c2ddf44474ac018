"""What the benchmarks' command lines share."""

import argparse
import json
import sys
from pathlib import Path
from typing import Any

import torch

from matmill._files import check_output, write_output


def _device(text: str) -> torch.device:
    kind, _, index = text.lower().partition(":")
    if text.lower() != "cpu" and (kind != "cuda" or not (index or "0").isdecimal()):
        raise argparse.ArgumentTypeError(f"{text!r} is no device; use cpu or cuda:N")
    return torch.device("cpu") if kind == "cpu" else torch.device("cuda", int(index or 0))


def positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above zero")
    return int(text)


def new_parser(module: str, description: str, epilog: str | None = None) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(f"python -m {module}", description=description, epilog=epilog, allow_abbrev=False)
    parser.add_argument("--device", type=_device, help="cpu or cuda:N (default: cuda:0 if there is one)")
    parser.add_argument("--json", type=Path, metavar="FILE", help="also write the results there")
    return parser


def check_json(parser: argparse.ArgumentParser, path: Path | None, *inputs: str | Path | None) -> None:
    """Before the run. An input that is a folder stands for its config.json."""
    try:
        if path is not None:
            check_output(path, [Path(name, leaf) for name in inputs if name for leaf in ("", "config.json")])
    except (OSError, ValueError) as error:
        parser.error(str(error))


def use_device(parser: argparse.ArgumentParser, device: torch.device | None) -> torch.device:
    device = device or _device("cuda" if torch.cuda.is_available() else "cpu")
    if device.type == "cuda":
        if device.index >= torch.cuda.device_count():
            parser.exit(3, f"PyTorch sees no {device}; use --device cpu, or install a build of it with CUDA\n")
        torch.cuda.set_device(device)
    return device


def write_json(path: Path, report: dict[str, Any]) -> None:
    finite = json.loads(json.dumps(report), parse_constant=lambda _: None)  # JSON has no NaN
    sys.stdout.flush()  # the path may be /dev/stdout
    write_output(path, json.dumps(finite, indent=1).encode() + b"\n")
