"""A linear layer's three products in FP8."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from matmill._native.layout import TYPE_NAMES, Operand
from matmill._native.options import Options
from matmill._native.product import Product
from matmill._ops.cast import Cast, cast, cast_delayed
from matmill._ops.linear import product
from matmill._ops.product import product_into
from matmill.nn import _shared_input


class Recipe(NamedTuple):
    x: Cast
    w: Cast
    grad: Cast


_PER_TENSOR = Recipe(Cast("fp8-tensor"), Cast("fp8-tensor", pads=False), Cast("fp8-tensor", "e5m2"))
RECIPES = {
    "current": _PER_TENSOR,
    "delayed": _PER_TENSOR,
    "block": Recipe(Cast("fp8-group"), Cast("fp8-block", pads=False), Cast("fp8-group")),
}


def _call(x: Operand, w: Operand, dtype: torch.dtype, bias: Tensor | None = None, accumulate: bool = False) -> Product:
    return Product(x, w, bias, None, None, Options(result=TYPE_NAMES[dtype], accumulate=accumulate))


class Fp8Product(torch.autograd.Function):
    """Takes x and w as they were and as they were cast, and keeps only the transposed casts for the backward pass."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        w: Tensor,
        bias: Tensor | None,
        x_parts: list[Tensor],
        w_parts: list[Tensor],
        fp8: str,
        dtype: torch.dtype,
        grad_scaling: tuple[Any, ...],
        main_grad: Tensor | None,
    ) -> Tensor:
        recipe = RECIPES[fp8]
        ctx.save_for_backward(*x_parts[2:], *w_parts[2:])
        ctx.fp8, ctx.grad_scaling, ctx.main_grad = fp8, grad_scaling, main_grad
        ctx.dtypes = x.dtype, w.dtype, None if bias is None else bias.dtype
        return product(_call(recipe.x.operand(*x_parts[:2]), recipe.w.operand(*w_parts[:2]), dtype, bias))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        if not torch.compiler.is_compiling():
            if torch.is_grad_enabled():
                raise RuntimeError("an FP8 layer has no second derivatives; leave out create_graph, or use fp8=None")
            _shared_input.forget()
        recipe, saved = RECIPES[ctx.fp8], ctx.saved_tensors
        wants_x, wants_w, wants_bias = ctx.needs_input_grad[:3]
        if ctx.grad_scaling:
            parts = cast_delayed(grad, recipe.grad.text(), *ctx.grad_scaling, None, None)
        else:
            parts = cast(grad, recipe.grad._replace(both_ways=wants_w).text())
        x_grad = w_grad = bias_grad = None
        if wants_x:
            x_grad = product(_call(recipe.grad.operand(*parts[:2]), recipe.w.operand(*saved[-2:]), ctx.dtypes[0]))
        if wants_w:
            tokens_last = recipe.grad.operand(*parts[2:]), recipe.x.operand(*saved[:2])
            if ctx.main_grad is None:
                w_grad = product(_call(*tokens_last, ctx.dtypes[1]))
            else:
                product_into(_call(*tokens_last, torch.float32, accumulate=True), ctx.main_grad)
        if wants_bias:
            bias_grad = grad.sum(0, dtype=torch.float32).to(ctx.dtypes[2])
        return x_grad, w_grad, bias_grad, *[None] * 6
