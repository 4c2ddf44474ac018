"""The operators that quantize, decode and pack."""

from typing import Any

from torch import Tensor

from matmill._native import conversions
from matmill._native.layout import allocate
from matmill._ops.dispatch import define, matrix


def _fake_quantize(t: Tensor, layout: str, *_: Any) -> list[Tensor]:
    return allocate(layout, t.shape, t).parts


def _fake_repack(parts: list[Tensor], shape: list[int], layout: str) -> list[Tensor]:
    return allocate(conversions.toggle_packing(layout), shape, parts[0]).parts


define(
    "quantize",
    "(Tensor t, str layout, str recipe, SymInt seed, Tensor? amax) -> Tensor[]",
    conversions.quantize,
    _fake_quantize,
)
define(
    "quantize_delayed",
    "(Tensor t, str layout, Tensor(a!) scale, Tensor(b!) amax_history, SymInt margin, bool most_recent) "
    "-> (Tensor, Tensor)",
    conversions.quantize_delayed,
    lambda *arguments: tuple(_fake_quantize(*arguments)),
)
define(
    "dequantize",
    f"({matrix('t')}, ScalarType dtype) -> Tensor",
    conversions.dequantize,
    lambda parts, shape, _, dtype: parts[0].new_empty(shape, dtype=dtype),
)
define("pack", f"({matrix('t')}) -> Tensor[]", conversions.pack, _fake_repack)
define("unpack", f"({matrix('t')}) -> Tensor[]", conversions.unpack, _fake_repack)
