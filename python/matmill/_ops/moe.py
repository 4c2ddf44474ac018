"""The mixture-of-experts layer's operators, and its gradient."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from matmill._native import layer_pass, plans
from matmill._native.layer import Layer
from matmill._native.layout import PLAIN, TYPE_NAMES, Operand, plain
from matmill._ops.cast import cast_weight
from matmill._ops.dispatch import (
    count_flops,
    define,
    define_differentiable,
    define_planned,
    records_gradient,
    refuse_second_derivatives,
    refuse_transforms,
)
from matmill._ops.quantize import with_quantized_weights


def _on_layer(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda tensors, text, *more: function(plans.unflatten(Layer, tensors, text), *more)


def _backward_flops(call: Layer, kept: Tensor, grad: Tensor, types: str) -> int:
    x, _, w_gate_up, w_down, *_ = (bool(type) for type in types.split(","))
    pair = 2 * call.topk_ids.numel() * call.x.shape[1]
    return pair * (call.w_gate_up.shape[1] * (x + w_gate_up) + call.w_down.shape[2] * (1 + w_down))


_run, _run_out = define_planned("moe", Layer)
_run_forward = define(
    "run_moe_forward",
    "(Tensor[] tensors, str text) -> Tensor[]",
    _on_layer(layer_pass.forward),
    _on_layer(layer_pass.new_forward),
)
_run_backward = define(
    "run_moe_backward",
    "(Tensor[] tensors, str text, Tensor kept, Tensor grad, str types) -> Tensor[]",
    _on_layer(layer_pass.backward),
    _on_layer(lambda call, kept, grad, types: list(layer_pass.new_gradients(call, types).values())),
)
count_flops(Layer, "run_moe_forward")
count_flops(Layer, "run_moe_backward", _backward_flops)


def _flat(call: Layer) -> tuple[list[Tensor], str]:
    return plans.flatten(with_quantized_weights(call, "w_gate_up", "w_down"))


def float_inputs(call: Layer) -> list[Tensor | None]:
    """In the order of abi.GRADIENTS."""
    weights = call.w_gate_up.parts[0], call.w_down.parts[0]
    return [call.x, call.topk_weights, *weights, call.gate_up_bias, call.down_bias]


def layer_into(call: Layer, out: Tensor) -> Tensor:
    refuse_transforms(*float_inputs(call), out)
    _run_out(*_flat(call), out)
    return out


def _layer(call: Layer) -> Tensor:
    inputs = float_inputs(call)
    refuse_transforms(*inputs)
    if not records_gradient(*inputs):
        return _run(*_flat(call))
    is_reordered = call.gate_up_order is not None or call.down_order is not None
    return (_WithoutGradient if is_reordered else _Differentiable).apply(call, *inputs)


layer = define_differentiable("moe", Layer, _layer)


def _with_weights(call: Layer, weights: Sequence[Operand]) -> Layer:
    """For weights that queued work may still be writing."""
    options = call.options._replace(constant_weights=False)
    return call._replace(w_gate_up=weights[0], w_down=weights[1], options=options)


def _passes(call: Layer) -> tuple[Layer, Layer]:
    """The layer as the forward pass takes it, and as the backward pass does. With fp8-block and plain weights, both
    follow the recipe for training. Any other quantizing on the way in counts as the identity."""
    weights = call.w_gate_up, call.w_down
    are_plain = all(w.layout == PLAIN for w in weights)
    if are_plain and call.options.format == "fp8-block":
        casts = [cast_weight(w.parts[0]) for w in weights]
        return _with_weights(call, [cast[0] for cast in casts]), _with_weights(call, [cast[1] for cast in casts])
    forward: Layer = with_quantized_weights(call, "w_gate_up", "w_down")
    bare = forward.options._replace(format="")
    kept = [plain(w.parts[0].to(call.x.dtype)) for w in weights] if are_plain else [forward.w_gate_up, forward.w_down]
    return forward, _with_weights(call._replace(activation_amax=None, options=bare), kept)


class _Differentiable(torch.autograd.Function):
    """Keeps only the inputs and the first product's result."""

    @staticmethod
    def forward(ctx: Any, call: Layer, *inputs: Tensor | None) -> Tensor:
        forward, backward = _passes(call)
        out, kept = _run_forward(*plans.flatten(forward))
        tensors, ctx.text = plans.flatten(backward)
        ctx.save_for_backward(kept, *tensors)
        wanted = zip(inputs, ctx.needs_input_grad[1:], strict=True)
        ctx.wanted = [(t.shape, t.dtype) if t is not None and wants else None for t, wants in wanted]
        return out  # type: ignore[no-any-return]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivatives("moe")
        kept, *tensors = ctx.saved_tensors
        types = [TYPE_NAMES[each[1]] if each else "" for each in ctx.wanted]
        types[-2:] = [type and "f32" for type in types[-2:]]  # a bias that all experts share is summed once more
        found = iter(_run_backward(tensors, ctx.text, kept, grad.to(kept.dtype).contiguous(), ",".join(types)))
        return None, *[each and next(found).sum_to_size(each[0]).to(each[1]) for each in ctx.wanted]


class _WithoutGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: Layer, *inputs: Tensor | None) -> Tensor:
        return _run(*_flat(call))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> NoReturn:
        raise RuntimeError("moe has no gradient with weights in act-order; dequantize() them, or use torch.no_grad()")
