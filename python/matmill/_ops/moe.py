"""The mixture-of-experts layer's operators."""

from typing import Any, NoReturn

import torch
from torch import Tensor

from matmill._native.layer import Layer, run_layer
from matmill._native.layout import Operand
from matmill._native.options import parse_options
from matmill._ops.dispatch import define, library, matrix, needs_dispatcher, refuse_tangents, write


def layer(call: Layer, out_dtype: torch.dtype, out: Tensor | None) -> Tensor:
    x, w_gate_up, w_down, *routing, options = call
    refuse_tangents(x, w_gate_up.parts[0], w_down.parts[0], call.topk_weights)
    arguments = (x, *w_gate_up, *w_down, *routing, options.text())
    dispatch = needs_dispatcher(x, *w_gate_up.parts, *w_down.parts, *routing, out)
    if out is not None:
        (torch.ops.matmill.moe_out if dispatch else _moe_out)(*arguments, out)
        return out
    return torch.ops.matmill.moe(*arguments, out_dtype) if dispatch else _moe(*arguments, out_dtype)


def _as_layer(arguments: tuple[Any, ...]) -> Layer:
    weights = Operand(*arguments[1:4]), Operand(*arguments[4:7])
    return Layer._make((arguments[0], *weights, *arguments[7:10], parse_options(arguments[10])))


def _new_layer(*arguments: Any) -> Tensor:
    return arguments[0].new_empty(arguments[0].shape, dtype=arguments[-1])


def _moe(*arguments: Any) -> Tensor:
    return run_layer(_as_layer(arguments), _new_layer(*arguments))


def _moe_out(*arguments: Any) -> None:
    write(lambda out: run_layer(_as_layer(arguments), out), arguments)


def _moe_backward(ctx: Any, grad: Tensor) -> NoReturn:
    raise RuntimeError("moe has no gradient; call it under torch.no_grad()")


_LAYER = (
    f"Tensor x, {matrix('w_gate_up')}, {matrix('w_down')}, "
    "Tensor topk_ids, Tensor topk_weights, Tensor? expert_map, str options"
)

define("moe", f"({_LAYER}, ScalarType out_dtype) -> Tensor", _moe, _new_layer)
define("moe_out", f"({_LAYER}, Tensor(a!) out) -> ()", _moe_out, lambda *_: None)
torch.library.register_autograd("matmill::moe", _moe_backward, lib=library)
