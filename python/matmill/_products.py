"""The products."""

import math

import torch
from torch import Tensor

from matmill import _repeats
from matmill._arguments import check_choice, check_dims, check_tensor
from matmill._native import abi, plans
from matmill._native.layout import DTYPES, TYPE_NAMES
from matmill._native.options import Options, Swiglu, checked_options
from matmill._native.plans import Explanation
from matmill._native.product import QUANTIZED_OUT, Product
from matmill._operands import autocast, check_operands, check_out, check_plain, dense, result_dtype
from matmill._ops.dispatch import records_gradient
from matmill._ops.linear import product
from matmill._ops.product import product_into, quantized_product
from matmill._ops.quantize import with_quantized_weights
from matmill._reordered import ReorderedWeight
from matmill._rotation import rotate
from matmill._tensor import QuantizedTensor, is_rotated, operand_of


def linear(
    x: Tensor,
    w: Tensor | ReorderedWeight,
    bias: Tensor | None = None,
    *,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    format: str | None = None,
    backend: str | None = None,
    batch_invariant: bool = False,
    constant_weights: bool = False,
    fast_accumulation: bool = False,
    max_sms: int | None = None,
    activation: str | Swiglu | None = None,
    accumulate: bool = False,
    out_format: str | None = None,
    x_amax: Tensor | None = None,
) -> Tensor:
    """`x @ w.T + bias`, accumulated in float32. A plain x with a quantized w is a weight-only product.

    Args:
        x: [..., k], plain or quantized.
        w: [n, k], plain, quantized, packed or reordered.
        bias: [n].
        out: Where to write the result. Such a call has no gradient.
        out_dtype: float32, float16 or bfloat16. By default x's type, or bfloat16 if x is quantized.
        format: A problem format such as "fp8-block" or "tf32". Plain operands are quantized to it on the way in.
        backend: "hopper", "mma", "cublaslt", "generic" or "cpu", in place of the automatic choice.
        batch_invariant: A row's bits must not depend on the number of rows or on other rows.
        constant_weights: A promise that no work still queued writes w, so that it can be fetched early.
        fast_accumulation: FP8 sums need not be promoted to float32 at intervals.
        max_sms: Leaves the other multiprocessors to kernels that run beside this one.
        activation: Applied before rounding: "gelu", "gelu-tanh", "silu" or "relu2"; or, with a gate, "geglu",
            "geglu-tanh", "swiglu", "reglu2" or a Swiglu. Then w and the bias have the gate's rows and as many more,
            and the result has n / 2 columns.
        accumulate: Adds the result to what `out` holds.
        out_format: "fp8-group" gives a QuantizedTensor that can be an fp8-block product's x. It has no gradient.
        x_amax: A static scale for the format fp8-tensor, fp8-row or nvfp4: a float32 that stands for x's largest
            magnitude. Larger values saturate.
    """
    if isinstance(w, ReorderedWeight):
        x, w = w.gather(x), w.weight
    flags = batch_invariant, constant_weights, fast_accumulation, accumulate
    keywords = (out_dtype, format, backend, max_sms, activation, out_format, flags)
    result, lesson = _repeats.attempt(keywords, (x, w, bias, x_amax), out)
    if result is not None:
        return result
    options = checked_options(format, backend, max_sms, activation, *flags)
    call = _with_result(_linear_call(x, w, bias, x_amax, options), x, out_dtype, out, out_format)
    return _run(call, [*x.shape[:-1], options.out_columns(w.shape[0])], out, lesson)


def matmul(
    a: Tensor,
    b: Tensor,
    *,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    format: str | None = None,
    backend: str | None = None,
    batch_invariant: bool = False,
    fast_accumulation: bool = False,
    max_sms: int | None = None,
    activation: str | Swiglu | None = None,
    accumulate: bool = False,
    out_format: str | None = None,
) -> Tensor:
    """`a @ b` by torch.matmul's rules, with linear()'s keywords. For a quantized weight w, b is `w.mT`."""
    options = checked_options(
        format, backend, max_sms, activation, batch_invariant, False, fast_accumulation, accumulate
    )
    check_operands(a=a, b=b)
    if a.dim() == 0 or b.dim() == 0 or a.shape[-1] != b.shape[max(b.dim() - 2, 0)]:
        raise ValueError(f"a has shape {list(a.shape)} and b {list(b.shape)}; they must be [..., m, k] and [..., k, n]")
    options, x, w = _matched(options, a, b.unsqueeze(0) if b.dim() == 1 else b.mT)
    stack = _broadcast(list(a.shape[:-2]), list(b.shape[:-2]))
    shape = [*stack, *a.shape[-2:-1], *([options.out_columns(b.shape[-1])] if b.dim() > 1 else [])]
    if w.dim() == 2 or x.dim() == 1:
        x = _rows(x)
    if len(stack) > 1 and w.dim() > 2:
        x, w = _one_stack("a", x, stack), _one_stack("b", w, stack)
    call = Product(operand_of("a", x), operand_of("b", w), None, None, None, options)
    return _run(_with_result(call, x, out_dtype, out, out_format), shape, out)


def grouped_linear(
    x: Tensor,
    w: Tensor,
    offsets: Tensor,
    bias: Tensor | None = None,
    *,
    grouping: str = "offsets",
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    format: str | None = None,
    backend: str | None = None,
    batch_invariant: bool = False,
    constant_weights: bool = False,
    fast_accumulation: bool = False,
    max_sms: int | None = None,
    activation: str | Swiglu | None = None,
    accumulate: bool = False,
    out_format: str | None = None,
    x_amax: Tensor | None = None,
) -> Tensor:
    """Multiplies each expert's rows of x by its weight, with linear()'s keywords.

    Rows that belong to no expert are zeros in a new result, and stay as they are in `out`. `offsets` is read on the
    device when the work runs. x, w and bias have gradients; with format="fp8-block", all three products then run in
    FP8, by the recipe for training.

    Args:
        x: [m, k], or [experts, capacity, k] if masked.
        w: [experts, n, k].
        offsets: int32, as `grouping` says.
        bias: [experts, n] or [n].
        grouping: "offsets": expert e has rows offsets[e] to offsets[e + 1]. "starts" or "ends": the same without the
            last or the first entry. "aligned": an expert for each row, -1 for padding, with experts starting at
            multiples of 128. "masked": each expert's count of rows.
    """
    flags = batch_invariant, constant_weights, fast_accumulation, accumulate
    keywords = (out_dtype, format, backend, max_sms, activation, out_format, flags, grouping)
    result, lesson = _repeats.attempt(keywords, (x, w, bias, offsets, x_amax), out)
    if result is not None:
        return result
    options = checked_options(format, backend, max_sms, activation, *flags)
    call = _with_result(_grouped_call(x, w, bias, offsets, grouping, x_amax, options), x, out_dtype, out, out_format)
    return _run(call, [*x.shape[:-1], options.out_columns(w.shape[1])], out, lesson)


def explain(
    x: Tensor,
    w: Tensor | ReorderedWeight,
    bias: Tensor | None = None,
    *,
    offsets: Tensor | None = None,
    grouping: str = "offsets",
    out_dtype: torch.dtype | None = None,
    format: str | None = None,
    backend: str | None = None,
    batch_invariant: bool = False,
    constant_weights: bool = False,
    fast_accumulation: bool = False,
    max_sms: int | None = None,
    activation: str | Swiglu | None = None,
    accumulate: bool = False,
    out_format: str | None = None,
    x_amax: Tensor | None = None,
) -> Explanation:
    """Which kernel linear() runs with these arguments, and why; with `offsets`, which grouped_linear() runs."""
    flags = batch_invariant, constant_weights, fast_accumulation, accumulate
    options = checked_options(format, backend, max_sms, activation, *flags)
    if isinstance(w, ReorderedWeight):
        x, w = w.gather(x), w.weight
    with torch.no_grad():
        if offsets is None:
            call = _linear_call(x, w, bias, x_amax, options)
        else:
            call = _grouped_call(x, w, bias, offsets, grouping, x_amax, options)
        return plans.explain(with_quantized_weights(_with_result(call, x, out_dtype, None, out_format), "w"))


def _matched(options: Options, x: Tensor, w: Tensor) -> tuple[Options, Tensor, Tensor]:
    """Follows autocast, and rotates a plain operand whose partner is rotated."""
    if isinstance(x, QuantizedTensor) and x._drops_gradient and torch.is_grad_enabled():
        raise ValueError(
            "x was quantized from a tensor that requires a gradient, which it would drop; pass that tensor with "
            "`format`, or detach() x"
        )
    options, (x, w) = autocast(options, x, w)
    if is_rotated(x) == is_rotated(w):
        return options, x, w
    if isinstance(x, QuantizedTensor) and isinstance(w, QuantizedTensor):
        raise ValueError("only one operand was quantized with hadamard=True; use it for both, or pass the other plain")
    if is_rotated(w):
        return options, rotate(x), w
    return options._replace(constant_weights=False), x, rotate(w)


def _rows(x: Tensor) -> Tensor:
    if x.dim() == 2 or isinstance(x, QuantizedTensor):
        return x
    return x.reshape(math.prod(x.shape[:-1]), x.shape[-1])


def _broadcast(a: list[int], b: list[int]) -> list[int]:
    result = [*a[: max(len(a) - len(b), 0)], *b[: max(len(b) - len(a), 0)]]
    for axis in range(-min(len(a), len(b)), 0):
        if a[axis] != 1 and b[axis] != 1 and a[axis] != b[axis]:
            raise ValueError(f"the leading dimensions of a, {a}, and of b, {b}, do not broadcast")
        result.append(b[axis] if a[axis] == 1 else a[axis])
    return result


def _one_stack(name: str, t: Tensor, stack: list[int]) -> Tensor:
    if t.dim() == 2:
        return t
    if isinstance(t, QuantizedTensor):
        raise ValueError(f"{name} is a quantized stack, so the other operand may have at most three dimensions")
    return t.expand(*stack, *t.shape[-2:]).reshape(math.prod(stack), *t.shape[-2:])


def _call(
    x: Tensor, w: Tensor, bias: Tensor | None, offsets: Tensor | None, x_amax: Tensor | None, options: Options
) -> Product:
    check_plain(x.device, bias=bias)
    if x.dim() == 0 or x.shape[-1] != w.shape[-1]:
        raise ValueError(f"x has shape {list(x.shape)} and w {list(w.shape)}; their last dimensions must both be k")
    options, rows, w = _matched(options, _rows(x) if offsets is None else x, w)
    arrays = dense("offsets", offsets, torch.int32), dense("x_amax", x_amax, torch.float32)
    return Product(operand_of("x", rows), operand_of("w", w), bias, *arrays, options)


def _linear_call(x: Tensor, w: Tensor, bias: Tensor | None, x_amax: Tensor | None, options: Options) -> Product:
    check_operands(x=x, w=w)
    check_dims("w", w, (2,), "[n, k]; for a stack of weights, use matmul or grouped_linear")
    return _call(x, w, bias, None, x_amax, options)


def _grouped_call(
    x: Tensor, w: Tensor, bias: Tensor | None, offsets: Tensor, grouping: str, x_amax: Tensor | None, options: Options
) -> Product:
    check_operands(x=x, w=w)
    check_tensor("offsets", offsets, (torch.int32,))
    check_choice("grouping", grouping, abi.GROUPINGS[1:])
    check_dims("w", w, (3,), "[experts, n, k]")
    check_dims("x", x, (3,) if grouping == "masked" else (2,), "[m, k], or [experts, capacity, k] if masked")
    return _call(x, w, bias, offsets, x_amax, options._replace(grouping=grouping))


def _with_result(
    call: Product, x: Tensor, out_dtype: torch.dtype | None, out: Tensor | None, out_format: str | None
) -> Product:
    options, n = call.options, call.w.shape[-2]
    if options.is_gated() and n % 2:
        raise ValueError(f"activation is {options.activation}, but n is {n}; it must be even, for gate and up")
    if out_format is not None:
        check_choice("out_format", out_format, ("fp8-group",))
    dtype = result_dtype(x if isinstance(x, QuantizedTensor) else call.x.parts[0], out_dtype, out)
    return call._replace(options=options._replace(result=TYPE_NAMES[dtype], quantizes_result=out_format is not None))


def _run(call: Product, shape: list[int], out: Tensor | None, lesson: _repeats.Lesson | None = None) -> Tensor:
    inputs, folded = (call.x.parts[0], call.w.parts[0], call.bias), call.out_shape()
    if call.options.accumulate and out is None:
        raise ValueError("accumulate adds to out, which is not given")
    if call.options.quantizes_result:
        if out is not None or len(shape) not in (2, 3):
            raise ValueError(f"out_format needs a new result of two or three dimensions, without out; this is {shape}")
        if records_gradient(*inputs):
            raise ValueError("out_format gives no gradient, but an argument requires one; use torch.no_grad()")
        parts = [part.view(*shape[:-1], part.shape[-1]) for part in quantized_product(call)]
        return QuantizedTensor(parts, shape, QUANTIZED_OUT, DTYPES[call.options.result])
    if out is None:
        result = product(call) if folded == shape else product(call).view(shape)
        _repeats.learn(lesson, call, result, None)
        return result
    check_out(out, shape, *inputs)
    if list(out.shape) != folded and not out.is_contiguous():
        return out.copy_(product_into(call, out.contiguous().view(folded)).view(shape))
    _repeats.learn(lesson, call, out, product_into(call, out.view(folded)))
    return out
