"""The mixture-of-experts layer."""

import torch
from torch import Tensor

from matmill import _repeats
from matmill._arguments import check_devices, check_dims, check_tensor
from matmill._native.layer import Layer
from matmill._native.layout import TYPE_NAMES
from matmill._native.options import Swiglu, checked_options
from matmill._operands import autocast, check_operands, check_out, check_plain, dense, result_dtype
from matmill._ops.dispatch import records_gradient
from matmill._ops.moe import float_inputs, layer, layer_into
from matmill._reordered import ReorderedWeight
from matmill._tensor import QuantizedTensor, is_rotated, operand_of


def moe(
    x: Tensor,
    w_gate_up: Tensor | ReorderedWeight,
    w_down: Tensor | ReorderedWeight,
    topk_ids: Tensor,
    topk_weights: Tensor,
    *,
    expert_map: Tensor | None = None,
    activation: str | Swiglu = "swiglu",
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    weights_on_input: bool = False,
    activation_amax: Tensor | None = None,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    format: str | None = None,
    backend: str | None = None,
    batch_invariant: bool = False,
    constant_weights: bool = False,
    fast_accumulation: bool = False,
    max_sms: int | None = None,
) -> Tensor:
    """A mixture-of-experts layer, with linear()'s keywords.

    Every plain floating-point argument but activation_amax has a gradient.

    Args:
        x: [tokens, hidden], float16 or bfloat16.
        w_gate_up: [experts, 2 * intermediate, hidden], gate first; half the rows if the activation has no gate.
        w_down: [experts, hidden, intermediate], in the same format. Either may be a stack in act-order.
        topk_ids: [tokens, top_k], int32 or int64. An id that is negative or names no local expert is skipped.
        topk_weights: [tokens, top_k].
        expert_map: int32, the local id of each global id, or -1.
        gate_up_bias, down_bias: One value for each row of the weight: [experts, rows] or [rows].
        weights_on_input: topk_weights multiply each expert's input, and not its output.
        activation_amax: float32 [2]: static scales for fp8-tensor or fp8-row, as linear()'s x_amax, for x and then
            for the intermediate.
        format: An FP8 or -a8 format quantizes x and the intermediate too; without one, the products are weight-only.
            With "fp8-block" and plain weights, the backward pass runs in FP8 too, by the recipe for training.
    """
    flags = batch_invariant, constant_weights, fast_accumulation
    gate_up_order = down_order = None
    if isinstance(w_gate_up, ReorderedWeight):
        gate_up_order, w_gate_up = w_gate_up.column_order, w_gate_up.weight
    if isinstance(w_down, ReorderedWeight):
        down_order, w_down = w_down.column_order, w_down.weight
    optional = expert_map, gate_up_bias, down_bias, activation_amax, gate_up_order, down_order
    keywords = ("moe", out_dtype, format, backend, max_sms, activation, weights_on_input, *flags)
    result, lesson = _repeats.attempt(keywords, (x, w_gate_up, w_down, topk_ids, topk_weights, *optional), out)
    if result is not None:
        return result

    options = checked_options(format, backend, max_sms, activation or "none", *flags)
    _check_operands(x, w_gate_up, w_down)
    check_tensor("topk_ids", topk_ids, (torch.int32, torch.int64))
    check_tensor("topk_weights", topk_weights)
    check_devices(x.device, topk_ids=topk_ids)
    check_plain(x.device, topk_weights=topk_weights, gate_up_bias=gate_up_bias, down_bias=down_bias)
    if format == "fp8-block" and records_gradient(w_gate_up, w_down):  # float32 weights go straight to FP8
        options, (x,) = autocast(options, x)
    else:
        options, (x, w_gate_up, w_down) = autocast(options, x, w_gate_up, w_down)
    call = Layer(
        x,
        operand_of("w_gate_up", w_gate_up),
        operand_of("w_down", w_down),
        topk_ids,
        topk_weights,
        dense("expert_map", expert_map, torch.int32),
        gate_up_bias,
        down_bias,
        dense("activation_amax", activation_amax, torch.float32),
        dense("w_gate_up.column_order", gate_up_order, torch.int32),
        dense("w_down.column_order", down_order, torch.int32),
        options._replace(weights_on_input=bool(weights_on_input), result=TYPE_NAMES[result_dtype(x, out_dtype, out)]),
    )
    if out is not None:
        check_out(out, list(x.shape), *float_inputs(call))
    result = layer(call) if out is None else layer_into(call, out)
    _repeats.learn(lesson, call, result, out)
    return result


def _check_operands(x: Tensor, w_gate_up: Tensor, w_down: Tensor) -> None:
    check_operands(x=x, w_gate_up=w_gate_up, w_down=w_down)
    if isinstance(x, QuantizedTensor):
        raise TypeError(f"x is {x.format}; a layer takes it plain, and quantizes it as `format` says")
    check_dims("x", x, (2,), "[tokens, hidden]")
    check_dims("w_gate_up", w_gate_up, (3,), "[experts, 2 * intermediate, hidden]")
    check_dims("w_down", w_down, (3,), "[experts, hidden, intermediate]")
    if is_rotated(w_gate_up) or is_rotated(w_down):
        raise ValueError("a weight was quantized with hadamard=True, which a layer cannot undo; quantize it without")
