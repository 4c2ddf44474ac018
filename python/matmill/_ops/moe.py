"""The mixture-of-experts layer's operators."""

from typing import Any, NoReturn

import torch
from torch import Tensor

from matmill._native import plans
from matmill._native.layer import Layer
from matmill._ops.dispatch import define_differentiable, define_planned, records_gradient, refuse_transforms
from matmill._ops.quantize import with_quantized_weights

_run, _run_out = define_planned("moe", Layer)


def _flat(call: Layer) -> tuple[list[Tensor], str]:
    return plans.flatten(with_quantized_weights(call, "w_gate_up", "w_down"))


def float_inputs(call: Layer) -> list[Tensor | None]:
    weights = call.w_gate_up.parts[0], call.w_down.parts[0]
    return [call.x, *weights, call.topk_weights, call.gate_up_bias, call.down_bias]


def layer_into(call: Layer, out: Tensor) -> Tensor:
    refuse_transforms(*float_inputs(call), out)
    _run_out(*_flat(call), out)
    return out


def _layer(call: Layer) -> Tensor:
    inputs = float_inputs(call)
    refuse_transforms(*inputs)
    return _WithoutGradient.apply(call, *inputs) if records_gradient(*inputs) else _run(*_flat(call))


layer = define_differentiable("moe", Layer, _layer)


class _WithoutGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Layer, *inputs: Tensor | None) -> Tensor:
        return _run(*_flat(call))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> NoReturn:
        raise RuntimeError("moe has no gradient; call it under torch.no_grad()")
