"""A replacement for torch.nn.Linear that can train in FP8."""

import math
from typing import Any

import torch
from torch import Tensor

from matmill._arguments import check_choice, check_devices, check_tensor
from matmill._native.layout import Layout, Operand
from matmill._native.options import Options
from matmill._native.product import Product
from matmill._ops.linear import product
from matmill._products import linear
from matmill._quantize import DelayedScaling, quantize_parts, quantize_parts_delayed
from matmill._tensor import QuantizedTensor

_FORWARD = Layout("fp8-tensor", "e4m3").text()
_GRADIENT = Layout("fp8-tensor", "e5m2").text()
_ROW_MULTIPLE = 16  # FP8 tensor cores take rows of whole 16 bytes


class Linear(torch.nn.Linear):
    """torch.nn.Linear, with the same parameters and initial values. Its weight may also be a QuantizedTensor.

    Args:
        fp8: "current" or "delayed" runs the forward product and both gradient products in FP8, with one scale for each
            tensor: E4M3 inputs and weights, E5M2 gradients. Parameters and their gradients keep their type. Current
            scaling measures each tensor before casting it. Delayed scaling saves that pass by using earlier steps'
            scales; outside training it measures too, and leaves its state alone.
        amax_history: How many steps delayed scaling remembers.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        fp8: str | None = None,
        amax_history: int = 1024,
    ) -> None:
        if fp8 is not None:
            check_choice("fp8", fp8, ("current", "delayed"))
        super().__init__(in_features, out_features, bias, device, dtype)
        self.fp8 = fp8
        if fp8 == "delayed":
            self.input_scaling = DelayedScaling(amax_history, device=device)
            self.weight_scaling = DelayedScaling(amax_history, device=device)
            self.grad_scaling = DelayedScaling(amax_history, device=device)

    def forward(self, input: Tensor) -> Tensor:
        if self.fp8 is None or isinstance(self.weight, QuantizedTensor):
            return linear(input, self.weight, self.bias)
        check_tensor("input", input)
        check_devices(input.device, weight=self.weight)
        if input.dim() == 0 or input.shape[-1] != self.in_features:
            raise ValueError(f"input has shape {list(input.shape)}; its last dimension must be {self.in_features}")
        kind = input.device.type
        autocast = kind in ("cpu", "cuda") and torch.is_autocast_enabled(kind)
        dtype = torch.get_autocast_dtype(kind) if autocast else input.dtype
        states: list[tuple[Any, ...]] = [(), (), ()]
        if self.fp8 == "delayed" and self.training:
            states = [scaling._state() for scaling in (self.input_scaling, self.weight_scaling, self.grad_scaling)]
        rows = input.reshape(math.prod(input.shape[:-1]), self.in_features)
        x, w = _cast(rows.detach(), _FORWARD, states[0]), _cast(self.weight.detach(), _FORWARD, states[1])
        out: Tensor = _Fp8Product.apply(rows, self.weight, self.bias, *x, *w, dtype, *states[2])
        return out.view(*input.shape[:-1], self.out_features)

    def extra_repr(self) -> str:
        return super().extra_repr() + (f", fp8={self.fp8!r}" if self.fp8 else "")


def _cast(t: Tensor, layout: str, state: tuple[Any, ...]) -> list[Tensor]:
    return quantize_parts_delayed(t, layout, *state) if state else quantize_parts(t, layout)


def _transposed(codes: Tensor, padding: int = 0) -> Tensor:
    """A copy, since FP8 tensor cores need both operands contiguous along the summed dimension."""
    return torch.nn.functional.pad(codes.view(torch.uint8).T, (0, padding)).contiguous().view(codes.dtype)


def _multiply(x: list[Tensor], w: list[Tensor], dtype: torch.dtype, bias: Tensor | None = None) -> Tensor:
    x_layout = _GRADIENT if x[0].dtype == torch.float8_e5m2 else _FORWARD
    operands = Operand(x, list(x[0].shape), x_layout), Operand(w, list(w[0].shape), _FORWARD)
    return product(Product(*operands, bias, None, "none", Options()), dtype)


class _Fp8Product(torch.autograd.Function):
    """Takes x and w as they were and as they were cast, and keeps only the FP8 copies for the backward pass."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, w: Tensor, bias: Tensor | None, *rest: Any) -> Tensor:
        x_codes, x_scale, w_codes, w_scale, dtype = rest[:5]
        ctx.grad_scaling = rest[5:]
        ctx.save_for_backward(x_codes, x_scale, w_codes, w_scale)
        ctx.dtypes = x.dtype, w.dtype, None if bias is None else bias.dtype
        return _multiply([x_codes, x_scale], [w_codes, w_scale], dtype, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x_codes, x_scale, w_codes, w_scale = ctx.saved_tensors
        codes, scale = _cast(grad.detach(), _GRADIENT, ctx.grad_scaling)
        x_grad = w_grad = bias_grad = None
        if ctx.needs_input_grad[0]:
            x_grad = _multiply([codes, scale], [_transposed(w_codes), w_scale], ctx.dtypes[0])
        if ctx.needs_input_grad[1]:
            padding = -len(codes) % _ROW_MULTIPLE
            tokens_last = [_transposed(codes, padding), scale], [_transposed(x_codes, padding), x_scale]
            w_grad = _multiply(*tokens_last, ctx.dtypes[1])
        if ctx.needs_input_grad[2]:
            bias_grad = grad.sum(0, dtype=torch.float32).to(ctx.dtypes[2])
        return x_grad, w_grad, bias_grad, *[None] * (5 + len(ctx.grad_scaling))
