"""The product's operators, and its gradient."""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from matmill._native.layout import PLAIN, Layout, Operand, allocate, plain
from matmill._native.options import Options, parse_options
from matmill._native.product import Product, multiply
from matmill._ops.dispatch import define, library, matrix, needs_dispatcher, refuse_tangents, write

QUANTIZED_OUT = Layout("fp8-group", "e4m3").text()


def _activate(sums: Tensor, activation: str) -> Tensor:
    if activation == "swiglu":
        gate, up = sums.chunk(2, -1)
        return functional.silu(gate) * up
    return functional.gelu(sums, approximate="tanh" if activation == "gelu-tanh" else "none")


def product(call: Product, out_dtype: torch.dtype, out: Tensor | None = None) -> Tensor:
    x, w, bias, offsets, grouping, options = call
    inputs = x.parts[0], w.parts[0], bias
    refuse_tangents(*inputs, out)
    if (
        options.activation != "none"
        and torch.is_grad_enabled()
        and any(t is not None and t.requires_grad for t in inputs)
    ):
        sums = product(call._replace(options=options._replace(activation="none")), torch.float32)  # for the gradient
        return _activate(sums, options.activation).to(out_dtype)
    arguments = (*x, *w, bias, offsets, grouping, options.text())
    dispatch = needs_dispatcher(*x.parts, *w.parts, bias, offsets, out)
    if out is not None:
        (torch.ops.matmill.linear_out if dispatch else _linear_out)(*arguments, out)
        return out
    if not dispatch:
        return _linear(*arguments, out_dtype)
    if needs_dispatcher(*x.parts, *w.parts, bias, offsets, for_autograd=False):
        return torch.ops.matmill.linear(*arguments, out_dtype)
    return _RecordedProduct.apply(x.parts[0], w.parts[0], bias, (*arguments, out_dtype))


def quantized_product(call: Product) -> list[Tensor]:
    """The parts of a result in QUANTIZED_OUT. Like quantize(), it has no gradient."""
    x, w = (operand._replace(parts=[part.detach() for part in operand.parts]) for operand in (call.x, call.w))
    bias = None if call.bias is None else call.bias.detach()
    arguments = (*x, *w, bias, call.offsets, call.grouping, call.options.text())
    dispatch = needs_dispatcher(*x.parts, *w.parts, bias, call.offsets)
    return torch.ops.matmill.linear_quantized(*arguments) if dispatch else _linear_quantized(*arguments)


def _as_product(arguments: tuple[Any, ...]) -> Product:
    return Product(Operand(*arguments[:3]), Operand(*arguments[3:6]), *arguments[6:9], parse_options(arguments[9]))  # type: ignore[call-arg]


def _new_product(*arguments: Any) -> Tensor:
    call = _as_product(arguments)
    return call.x.parts[0].new_empty(call.out_shape(), dtype=arguments[-1])


def _new_quantized(*arguments: Any) -> Operand:
    call = _as_product(arguments)
    return allocate(QUANTIZED_OUT, call.out_shape(), call.x.parts[0])


def _linear(*arguments: Any) -> Tensor:
    return multiply(_as_product(arguments), plain(_new_product(*arguments)))[0]


def _linear_quantized(*arguments: Any) -> list[Tensor]:
    return multiply(_as_product(arguments), _new_quantized(*arguments))


def _linear_out(*arguments: Any) -> None:
    write(lambda out: multiply(_as_product(arguments), plain(out))[0], arguments)


def _save_for_backward(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    x, w, bias, offsets, ctx.grouping, options = _as_product(inputs)
    ctx.x, ctx.w = x._replace(parts=[None] * len(x.parts)), w._replace(parts=[None] * len(w.parts))  # type: ignore[list-item]
    ctx.bias = None if bias is None else (bias.shape, bias.dtype)
    ctx.dtype = x.parts[0].dtype if x.layout == PLAIN else output.dtype
    format = "tf32" if options.format == "tf32" else ""
    ctx.options = Options(format, batch_invariant=options.batch_invariant, max_sms=options.max_sms)
    ctx.is_activated = options.activation != "none"
    ctx.wanted = x.parts[0].requires_grad, w.parts[0].requires_grad, bias is not None and bias.requires_grad
    kept_x = x.parts if ctx.wanted[1] else ctx.x.parts
    kept_w = w.parts if ctx.wanted[0] else ctx.w.parts
    ctx.w_dtype = w.parts[0].dtype
    ctx.save_for_backward(offsets, *kept_x, *kept_w)


def _decoded(operand: Operand, dtype: torch.dtype) -> Tensor:
    return operand.parts[0].to(dtype) if operand.layout == PLAIN else torch.ops.matmill.dequantize(*operand, dtype)


def _linear_backward(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
    """Quantizing on the way in counts as the identity."""
    if ctx.is_activated:
        raise RuntimeError("this product was traced without gradients, with its activation fused; trace it with them")
    offsets, *saved = ctx.saved_tensors
    count = len(ctx.x.parts)
    x, w = ctx.x._replace(parts=saved[:count]), ctx.w._replace(parts=saved[count:])
    wants_x, wants_w, wants_bias = ctx.wanted
    if offsets is not None and (wants_w or wants_bias):
        raise RuntimeError("grouped_linear has a gradient for x only; detach w and bias, or use torch.no_grad()")
    x_grads, w_grads, bias_grad = list(ctx.x.parts), list(ctx.w.parts), None
    rounded = grad.to(ctx.dtype)
    if wants_x:
        call = Product(plain(rounded), plain(_decoded(w, ctx.dtype).mT), None, offsets, ctx.grouping, ctx.options)
        unowned_rows = None if offsets is None else rounded.new_zeros(x.shape)
        x_grads[0] = product(call, ctx.dtype, unowned_rows).sum_to_size(x.shape)
    if wants_w:
        call = Product(plain(rounded.mT), plain(_decoded(x, ctx.dtype).mT), None, None, "none", ctx.options)
        w_grads[0] = product(call, ctx.w_dtype).sum_to_size(w.shape)
    if wants_bias:
        bias_grad = grad.sum(-2, dtype=torch.float32).sum_to_size(ctx.bias[0]).to(ctx.bias[1])
    return x_grads, None, None, w_grads, None, None, bias_grad, None, None, None, None


class _RecordedProduct(torch.autograd.Function):
    """The same gradient without the dispatcher, whose handling of lists of tensors takes four times as long."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, w: Tensor, bias: Tensor | None, arguments: tuple[Any, ...]) -> Tensor:
        out = _linear(*arguments)
        _save_for_backward(ctx, arguments, out)
        return out

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x_grads, _, _, w_grads, _, _, bias_grad, *_ = _linear_backward(ctx, grad)
        return x_grads[0], w_grads[0], bias_grad, None


_PRODUCT = f"{matrix('x')}, {matrix('w')}, Tensor? bias, Tensor? offsets, str grouping, str options"
define("linear", f"({_PRODUCT}, ScalarType out_dtype) -> Tensor", _linear, _new_product)
define("linear_out", f"({_PRODUCT}, Tensor(a!) out) -> ()", _linear_out, lambda *_: None)
define("linear_quantized", f"({_PRODUCT}) -> Tensor[]", _linear_quantized, lambda *each: _new_quantized(*each).parts)
torch.library.register_autograd("matmill::linear", _linear_backward, setup_context=_save_for_backward, lib=library)
