"""Running PyTorch's own products on matmill."""

import math
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from matmill._arguments import FLOATS, check_choice
from matmill._operands import autocast_dtype
from matmill._ops.cast import cast
from matmill._ops.dispatch import records_gradient
from matmill._products import linear, matmul
from matmill.nn._fp8_product import RECIPES, Fp8Product

_HALVES = (torch.bfloat16, torch.float16)
_FP8_MULTIPLE = 16
_stock_linear = nn.functional.linear
_is_active = False


@contextmanager
def intercept(fp8: str | None = None) -> Iterator[None]:
    """Inside the block, PyTorch's 16-bit products run on matmill, in every thread.

    That covers F.linear, matmul, mm, addmm and bmm, their gradients, and the calls that torch.compile leaves to cuBLAS.
    matmill then runs its own kernel where it expects that to be faster, and cuBLASLt elsewhere.

    Args:
        fp8: "current" or "block" also runs F.linear, and so torch.nn.Linear, in that recipe of matmill.nn.Linear, if
            both sides of its weight are multiples of 16. Keep backward() inside the block if activations are
            checkpointed.
    """
    if fp8 == "delayed":
        raise ValueError('fp8 is "delayed", whose state needs a layer; use matmill.nn.convert(model, fp8="delayed")')
    if fp8 is not None:
        check_choice("fp8", fp8, RECIPES)
    with ExitStack() as undo:
        if not _is_active:
            undo.enter_context(_kernels_replaced())
        undo.callback(setattr, nn.functional, "linear", nn.functional.linear)
        nn.functional.linear = _stock_linear if fp8 is None else _FP8_LINEARS[fp8]
        yield


@contextmanager
def _kernels_replaced() -> Iterator[None]:
    """These lie below autograd and autocast, so those work as ever, and no other operator pays for a detour."""
    global _is_active
    library = torch.library.Library("aten", "IMPL")
    _is_active = True
    try:
        for name, ours in (("mm", _mm), ("bmm", _bmm), ("addmm", _addmm)):
            for operator in (getattr(torch.ops.aten, name).default, getattr(torch.ops.aten, name).out):
                for device in ("CPU", "CUDA") if torch.backends.cuda.is_built() else ("CPU",):
                    kernel = partial(_either, ours, torch.library.get_kernel(operator, device))
                    with warnings.catch_warnings():
                        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
                        library.impl(operator, kernel, device, with_keyset=True)
        yield
    finally:
        library._destroy()
        _is_active = False


def _either(ours: Callable[..., Tensor | None], stock: Any, keys: Any, *operands: Tensor, **keywords: Any) -> Tensor:
    """Whatever is unusual is PyTorch's, to compute or to refuse in its own words."""
    first, out = operands[0], keywords.get("out")
    tensors = operands if out is None else (*operands, out)
    is_ordinary = first.dtype in _HALVES and all(
        type(t) in (Tensor, nn.Parameter) and t.dtype == first.dtype and t.device == first.device and t.numel() > 0
        for t in tensors
    )
    if is_ordinary and autocast_dtype(first.device) is None and (out is None or out.is_contiguous()):
        with torch.no_grad():
            result = ours(*operands, **keywords)
        if result is not None:
            return result
    return stock.call_boxed(keys, *operands, **keywords)


def _fit(a: Tensor, b: Tensor, out: Tensor | None, dims: int) -> bool:
    if a.dim() != dims or b.dim() != dims or (*a.shape[:-2], a.shape[-1]) != b.shape[:-1]:
        return False
    return out is None or out.shape == (*a.shape[:-1], b.shape[-1])


def _mm(a: Tensor, b: Tensor, out: Tensor | None = None) -> Tensor | None:
    return linear(a, b.mT, out=out) if _fit(a, b, out, 2) else None


def _bmm(a: Tensor, b: Tensor, out: Tensor | None = None) -> Tensor | None:
    return matmul(a, b, out=out) if _fit(a, b, out, 3) else None


def _addmm(
    bias: Tensor, a: Tensor, b: Tensor, beta: Any = 1, alpha: Any = 1, out: Tensor | None = None
) -> Tensor | None:
    is_linear = _fit(a, b, out, 2) and bias.shape == b.shape[1:] and beta == alpha == 1
    return linear(a, b.mT, bias, out=out) if is_linear else None


def _fp8_linear(fp8: str, input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    dtype = autocast_dtype(input.device)
    operands = (input, weight) if bias is None else (input, weight, bias)
    if (
        not all(type(t) in (Tensor, nn.Parameter) and t.dtype in FLOATS and t.device == input.device for t in operands)
        or (dtype is None and weight.dtype != input.dtype)
        or weight.dim() != 2
        or input.shape[-1:] != weight.shape[1:]
        or (bias is not None and bias.shape != weight.shape[:1])
        or any(side % _FP8_MULTIPLE for side in weight.shape)
    ):
        return _stock_linear(input, weight, bias)
    recipe = RECIPES[fp8]
    rows = input.reshape(math.prod(input.shape[:-1]), input.shape[-1])
    x = cast(rows.detach(), recipe.x._replace(both_ways=records_gradient(weight)).text())
    w = cast(weight.detach(), recipe.w._replace(both_ways=records_gradient(input)).text())
    out: Tensor = Fp8Product.apply(rows, weight, bias, x, w, fp8, dtype or input.dtype, (), None)
    return out.view(*input.shape[:-1], out.shape[-1])


_FP8_LINEARS = {name: partial(_fp8_linear, name) for name in RECIPES}
