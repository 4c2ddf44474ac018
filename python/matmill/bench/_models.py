"""What the benchmarks of whole models share."""

import argparse
import copy
import importlib
import sys
from typing import Any, NamedTuple

import torch

import matmill

STOCK = "stock bf16"


class Variant(NamedTuple):
    name: str
    options: dict[str, Any]  # of convert()


def _variant(text: str) -> Variant:
    name = text.strip().lower()
    format, *details = name.split(":")
    options: dict[str, Any] = {"format": format}
    for detail in details:
        options |= {"group_size": int(detail)} if detail.isdecimal() else {"scale_rule": detail}
    try:
        matmill.convert(torch.nn.Sequential(torch.nn.Linear(128, 1)), **options)
    except ValueError as error:
        raise argparse.ArgumentTypeError(str(error)) from error
    return Variant(name, options)


def add_formats(parser: argparse.ArgumentParser, default: str) -> None:
    parser.add_argument(
        "--format",
        type=lambda text: [_variant(each) for each in text.split(",")],
        default=default,
        metavar="NAME,..",
        help="as for matmill.convert; a colon adds a group size or a scale rule, as in int4:32 (default: %(default)s)",
    )


def import_transformers(parser: argparse.ArgumentParser) -> Any:
    try:
        return importlib.import_module("transformers")
    except ImportError:
        parser.exit(3, "This needs Transformers; run `pip install transformers`\n")


def sharing_weights(model: Any) -> Any:
    """A copy whose modules can be replaced, at no cost in memory."""
    return copy.deepcopy(model, {id(parameter): parameter for parameter in model.parameters()})


def report_header(kind: str, device: torch.device) -> dict[str, Any]:
    return {
        "schema": f"{kind}/1",
        "device": torch.cuda.get_device_name(device) if device.type == "cuda" else "cpu",
        "versions": {
            name: sys.modules[name].__version__ for name in ("matmill", "torch", "transformers") if name in sys.modules
        },
    }
