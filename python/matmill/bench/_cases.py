"""The cases, which come from a run of `matmill bench`, and their operands."""

import json
import subprocess
from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor

import matmill
from _matmill_command import command_path
from matmill._native.options import PLAIN_FORMATS, Options

Row = dict[str, Any]


def run_command(selection: list[str]) -> dict[str, Any]:
    """The command's report. If the command fails, it has said why, and its exit status becomes ours."""
    with TemporaryDirectory() as folder:
        report = Path(folder, "report.json")
        command = [str(command_path()), "bench", *selection, "--json", str(report)]
        status = subprocess.run(command, stdout=subprocess.DEVNULL, check=False).returncode
        if status:
            raise SystemExit(status)
        return json.loads(report.read_text())


def is_comparable(row: Row) -> bool:
    return row["status"] == "ok" and row["mode"] == "default" and row["suite"] not in ("quantize", "moe-layer", "chain")


@dataclass
class Case:
    format: str
    x: Tensor
    w: Tensor  # in the canonical layout
    group_rows: list[int] | None
    offsets: Tensor | None


@dataclass
class Contender:
    """`run(weight)` computes the case, for `weight` or any copy of it."""

    run: Callable[[Any], Tensor]
    weight: Any
    config: str = ""
    decoded_weight: Tensor | None = None  # if it has quantized the weight its own way


def make_case(row: Row, device: torch.device) -> Case:
    dtype = PLAIN_FORMATS.get(row["format"], torch.bfloat16)
    encodings = Options(row["format"]).encodings()

    def operand(shape: list[int], encoding: str, transposed: bool) -> Tensor:
        if transposed and encodings[1] == "plain":
            return torch.randn(shape[::-1], dtype=dtype, device=device).T
        values = torch.randn(shape, dtype=dtype, device=device)
        return values if encoding == "plain" else matmill.quantize(values, encoding)

    rows = row.get("group_rows")
    x = operand([row["m"], row["k"]], encodings[0], row["suite"] == "train-dw")
    stack = [len(rows)] if rows else []
    w = operand([*stack, row["n"], row["k"]], encodings[1], row["suite"] in ("train-fw", "train-dw", "tflops"))
    offsets = torch.tensor([0, *accumulate(rows)], dtype=torch.int32, device=device) if rows else None
    return Case(row["format"], x, w, rows, offsets)


def decoded(t: Tensor) -> Tensor:
    return t.dequantize(torch.float32) if isinstance(t, matmill.QuantizedTensor) else t.float()


def verify(case: Case, contender: Contender) -> tuple[float, bool]:
    """The relative error, and whether every element is as close to a float64 product as rounding explains."""
    out = contender.run(contender.weight)
    x, w = decoded(case.x), decoded(case.w if contender.decoded_weight is None else contender.decoded_weight)
    rows = case.group_rows or [len(x)]
    rounded_inside = case.format not in ("fp32", "fp16", "bf16")
    tolerance = (32 + x.shape[1] / 4) * 2**-23 + (2**-5 if rounded_inside else 0)
    squared_error = squared_norm = x.new_zeros((), dtype=torch.float64)
    right = x.new_ones((), dtype=torch.bool)
    for got, left, expert in zip(out.split(rows), x.split(rows), w if case.group_rows else [w], strict=True):
        expected = left.double() @ expert.double().T
        error = (got - expected).abs_()
        spread = (left.square() @ expert.square().T).sqrt_()
        right &= (error <= (torch.finfo(out.dtype).eps + tolerance) * expected.abs() + tolerance * spread).all()
        squared_error, squared_norm = squared_error + error.square().sum(), squared_norm + expected.square().sum()
    return float((squared_error / squared_norm).sqrt().nan_to_num(0)), bool(right)
