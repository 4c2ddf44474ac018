"""The gradients of a grouped product. Nothing here waits for the device."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from matmill._native import plans
from matmill._native.layout import PLAIN, TYPE_NAMES, Operand, cached_layout, plain
from matmill._native.options import Options
from matmill._native.product import Product
from matmill._native.weight_gradient import WeightGradient
from matmill._ops.cast import cast_rows, cast_weight
from matmill._ops.dispatch import count_flops, define, define_new, refuse_second_derivatives
from matmill._ops.product import decoded, new_product, product_into

MOST_DECODED_BYTES = 256 << 20  # unless a single expert takes more
_ALIGNED_COLUMNS = 8


def _some_experts(w: Operand, experts: slice) -> Operand:
    parts = [part[experts] for part in w.parts]
    if cached_layout(w.layout).packed:
        parts[0] = w.parts[0].view(w.shape[0], -1)[experts].flatten()
    return Operand(parts, [experts.stop - experts.start, *w.shape[1:]], w.layout)


def _as_offsets(index: Tensor, grouping: str, rows: int) -> Tensor:
    if grouping == "starts":
        return torch.cat([index, index.new_full((1,), rows)])
    return functional.pad(index, (1, 0)) if grouping == "ends" else index


def _new_x_gradient(tensors: list[Tensor], text: str) -> Tensor:
    call = plans.unflatten(Product, tensors, text)
    return call.x.parts[0].new_zeros([*call.x.shape[:-1], call.w.shape[-1]])


def _x_gradient_in_pieces(tensors: list[Tensor], text: str) -> Tensor:
    """x @ w for a quantized w, of which a few experts are decoded at a time."""
    x, w, _, index, _, options = plans.unflatten(Product, tensors, text)
    assert index is not None
    out, grad, grouping = _new_x_gradient(tensors, text), x.parts[0], options.grouping
    if grouping in ("starts", "ends"):
        index, options = _as_offsets(index, grouping, len(grad)), options._replace(grouping="offsets")
    at_once = max(MOST_DECODED_BYTES // max(math.prod(w.shape[1:]) * grad.itemsize, 1), 1)
    for first in range(0, w.shape[0] if out.numel() and grad.numel() else 0, at_once):
        experts = slice(first, min(first + at_once, w.shape[0]))
        rows = experts if grouping == "masked" else slice(None)
        own = index - first if grouping == "aligned" else index[first : experts.stop + (grouping != "masked")]
        piece = plain(decoded(_some_experts(w, experts), grad.dtype).mT)
        product_into(Product(plain(grad[rows]), piece, None, own, None, options), out[rows])
        del piece  # before the next is decoded
    return out


_run_in_pieces = define(
    "run_grouped_x_gradient", "(Tensor[] tensors, str text) -> Tensor", _x_gradient_in_pieces, _new_x_gradient
)
count_flops(Product, "run_grouped_x_gradient", count=lambda call: 2 * call.x.parts[0].numel() * call.w.shape[-1])
_run_weight_gradient = define_new("weight_gradient", WeightGradient)


def _in_ranges(index: Tensor, grouping: str, experts: int, matrices: list[Tensor]) -> tuple[Tensor, list[Tensor]]:
    """Offsets, and the matrices with each expert's rows between them."""
    if grouping not in ("aligned", "masked"):
        return _as_offsets(index, grouping, matrices[0].shape[0]), matrices
    ids = torch.arange(experts + 1, dtype=index.dtype, device=index.device)
    if grouping == "masked":
        is_owned = torch.arange(matrices[0].shape[1], device=index.device) < index[:, None]
        index = torch.where(is_owned, ids[:-1, None], -1).flatten()
    owners, order = index.sort(stable=True)
    return torch.searchsorted(owners, ids, out_int32=True), [matrix.flatten(0, -2)[order] for matrix in matrices]


def _over_ranges(grad: Tensor, x: Tensor, offsets: Tensor, options: Options, dtype: torch.dtype) -> Tensor:
    typed = options._replace(result=TYPE_NAMES[dtype], batch_invariant=False)
    result: Tensor = _run_weight_gradient(*plans.flatten(WeightGradient(grad.T, x.T, offsets, typed)))
    return result


class GroupedProduct(torch.autograd.Function):
    """With fp8-block and plain operands, all three products follow the recipe for training. Any other quantizing on the
    way in counts as the identity."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, w: Tensor, bias: Tensor | None, call: Product) -> Tensor:
        wants_x, wants_w, *_ = ctx.needs_input_grad
        is_plain = call.x.layout == call.w.layout == PLAIN
        ctx.in_fp8 = is_plain and call.options.format == "fp8-block" and x.itemsize == 2 and call.x_amax is None
        kept_x, kept_w, ctx.options = call.x, call.w, call.options.for_gradients()
        if ctx.in_fp8:
            cast, kept_w = cast_weight(w, both_ways=wants_x)
            call = call._replace(x=cast_rows(x), w=cast, options=call.options._replace(constant_weights=False))
        out = new_product(call)
        x_parts, w_parts = kept_x.parts if wants_w else [], kept_w.parts if wants_x else []
        ctx.save_for_backward(call.group_index, *x_parts, *w_parts)
        ctx.x, ctx.w, ctx.x_count = kept_x._replace(parts=[]), kept_w._replace(parts=[]), len(x_parts)
        ctx.bias = None if bias is None else (bias.shape, bias.dtype)
        ctx.dtypes = x.dtype if kept_x.layout == PLAIN else out.dtype, w.dtype
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        index, *saved = ctx.saved_tensors
        x, w = ctx.x._replace(parts=saved[: ctx.x_count]), ctx.w._replace(parts=saved[ctx.x_count :])
        wants_x, wants_w, wants_bias, _ = ctx.needs_input_grad
        (dtype, w_dtype), options = ctx.dtypes, ctx.options
        if wants_w or wants_bias or w.layout != PLAIN:
            refuse_second_derivatives("grouped_linear")
        grad = grad.to(dtype).contiguous()
        x_grad = w_grad = bias_grad = None
        if wants_x:
            x_grad = _x_gradient(grad, w, index, options._replace(result=TYPE_NAMES[dtype]), ctx.in_fp8)
        if not (wants_w or wants_bias):
            return x_grad, None, None, None
        matrices = [grad, decoded(x, dtype)] if wants_w else [grad]
        offsets, (grad, *inputs) = _in_ranges(index, options.grouping, w.shape[0], matrices)
        if wants_w:
            recipe = options._replace(format="fp8-block") if ctx.in_fp8 else options
            w_grad = _over_ranges(grad, inputs[0], offsets, recipe, w_dtype)
        if wants_bias:
            sums = _over_ranges(grad, grad.new_ones(grad.shape[0], _ALIGNED_COLUMNS), offsets, options, torch.float32)
            bias_grad = sums[..., 0].sum_to_size(ctx.bias[0]).to(ctx.bias[1])
        return x_grad, w_grad, bias_grad, None


def _x_gradient(grad: Tensor, w: Operand, index: Tensor, options: Options, in_fp8: bool) -> Tensor:
    result: Tensor
    if in_fp8:
        result = new_product(Product(cast_rows(grad), w.transposed(), None, index, None, options))
    elif w.layout == PLAIN:
        turned = w.parts[0].to(grad.dtype).mT
        result = GroupedProduct.apply(
            grad, turned, None, Product(plain(grad), plain(turned), None, index, None, options)
        )
    else:
        result = _run_in_pieces(*plans.flatten(Product(plain(grad), w, None, index, None, options)))
    return result
