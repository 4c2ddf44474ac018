"""The operators that quantize, decode and pack. They have no gradients."""

from typing import Any

from torch import Tensor

from matmill._native import conversions
from matmill._native.layout import PLAIN, Operand, allocate
from matmill._native.options import Options, Recipe, target_layout
from matmill._ops.dispatch import define

_MATRIX = "Tensor[] t, SymInt[] shape, str layout"


def _fake_quantize(t: Tensor, layout: str, *_: Any) -> list[Tensor]:
    return allocate(layout, t.shape, t).parts


def _fake_repack(parts: list[Tensor], shape: list[int], layout: str) -> list[Tensor]:
    return allocate(conversions.toggle_packing(layout), shape, parts[0]).parts


quantize = define(
    "quantize",
    "(Tensor t, str layout, str recipe, SymInt seed, Tensor? amax, Tensor? importance=None) -> Tensor[]",
    conversions.quantize,
    _fake_quantize,
)
quantize_delayed = define(
    "quantize_delayed",
    "(Tensor t, str layout, Tensor(a!) scale, Tensor(b!) amax_history, SymInt margin, bool most_recent) "
    "-> (Tensor, Tensor)",
    conversions.quantize_delayed,
    lambda *arguments: tuple(_fake_quantize(*arguments)),
)
dequantize = define(
    "dequantize",
    f"({_MATRIX}, ScalarType dtype) -> Tensor",
    conversions.dequantize,
    lambda parts, shape, _, dtype: parts[0].new_empty(shape, dtype=dtype),
)
pack = define("pack", f"({_MATRIX}) -> Tensor[]", conversions.pack, _fake_repack)
pack_out = define("pack_out", f"({_MATRIX}, Tensor(a!)[] out) -> ()", conversions.pack_out, lambda *_: None)
unpack = define("unpack", f"({_MATRIX}) -> Tensor[]", conversions.unpack, _fake_repack)


def with_quantized_weights(call: Any, *names: str) -> Any:
    """Quantizes the named operands of a call to its format, if they are plain."""
    options: Options = call.options
    encoding = options.encodings()[1]
    for name in names:
        w: Operand = getattr(call, name)
        if w.layout == PLAIN and encoding != "plain":
            layout = target_layout(encoding, w.parts[0].dtype).text()
            quantized = Operand(quantize(w.parts[0].detach(), layout, Recipe().text(), 0, None), w.shape, layout)
            # The quantizer that writes the weight is still queued.
            call = call._replace(**{name: quantized}, options=options._replace(constant_weights=False))
    return call
