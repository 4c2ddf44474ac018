"""The product with its gradient."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from matmill._native.layout import DTYPES, PLAIN, TYPE_NAMES, plain
from matmill._native.options import Options
from matmill._native.product import Product
from matmill._ops.dispatch import define_differentiable, records_gradient, refuse_transforms
from matmill._ops.grouped import GroupedProduct
from matmill._ops.product import decoded, new_product

_FUNCTIONS = {
    ("gelu", "geglu"): functional.gelu,
    ("gelu-tanh", "geglu-tanh"): lambda sums: functional.gelu(sums, approximate="tanh"),
    ("silu", "swiglu"): functional.silu,
    ("relu2", "reglu2"): lambda sums: sums.relu().square(),
}


def _product(call: Product) -> Tensor:
    inputs, options = (call.x.parts[0], call.w.parts[0], call.bias), call.options
    refuse_transforms(*inputs)
    if not records_gradient(*inputs):
        return new_product(call)
    function = _Differentiable if call.group_index is None else GroupedProduct
    if options.activation == "none":
        return function.apply(*inputs, call)
    bare = options._replace(activation="none", swiglu=Options().swiglu, result="f32")
    return _activate(function.apply(*inputs, call._replace(options=bare)), options).to(DTYPES[options.result])


product = define_differentiable("linear", Product, _product)


def _activate(sums: Tensor, options: Options) -> Tensor:
    (ungated, _), function = next(entry for entry in _FUNCTIONS.items() if options.activation in entry[0])
    if options.activation == ungated:
        return function(sums)
    gate, up = sums.chunk(2, -1)
    if options.swiglu == Options().swiglu:
        return function(gate) * up
    slope, limit, up_offset = options.swiglu_parameters()
    if limit:
        gate, up = gate.clamp(max=limit), up.clamp(-limit, limit)
    return gate * torch.sigmoid(slope * gate) * (up + up_offset)


class _Differentiable(torch.autograd.Function):
    """Quantizing on the way in counts as the identity."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, w: Tensor, bias: Tensor | None, call: Product) -> Tensor:
        out = new_product(call)
        wants_x, wants_w, *_ = ctx.needs_input_grad
        x_parts, w_parts = call.x.parts if wants_w else [], call.w.parts if wants_x else []
        ctx.save_for_backward(*x_parts, *w_parts)
        ctx.x, ctx.w, ctx.x_count = call.x._replace(parts=[]), call.w._replace(parts=[]), len(x_parts)
        ctx.bias = None if bias is None else (bias.shape, bias.dtype)
        ctx.dtypes, ctx.options = (x.dtype if call.x.layout == PLAIN else out.dtype, w.dtype), call.options
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        saved = list(ctx.saved_tensors)
        x, w = ctx.x._replace(parts=saved[: ctx.x_count]), ctx.w._replace(parts=saved[ctx.x_count :])
        wants_x, wants_w, wants_bias, _ = ctx.needs_input_grad
        dtype, w_dtype = ctx.dtypes

        def multiply(a: Tensor, b: Tensor, result: torch.dtype) -> Tensor:
            typed = ctx.options.for_gradients()._replace(backend="auto", result=TYPE_NAMES[result])
            return product(Product(plain(a), plain(b.mT), None, None, None, typed))

        rounded = grad.to(dtype)
        x_grad = multiply(rounded, decoded(w, dtype), dtype).sum_to_size(x.shape) if wants_x else None
        w_grad = multiply(rounded.mT, decoded(x, dtype), w_dtype).sum_to_size(w.shape) if wants_w else None
        bias_grad = grad.sum(-2, dtype=torch.float32).sum_to_size(ctx.bias[0]).to(ctx.bias[1]) if wants_bias else None
        return x_grad, w_grad, bias_grad, None
