"""The products."""

import math

import torch
from torch import Tensor

from matmill import _eager, _ops
from matmill._arguments import FLOATS, check_choice, check_devices, check_dims, check_dtype, check_shape, check_tensor
from matmill._native import abi
from matmill._native.layer import Layer
from matmill._native.layout import PLAIN, allocate, plain
from matmill._native.options import Options, checked_options
from matmill._native.product import Explanation, Product
from matmill._reordered import ReorderedWeight
from matmill._tensor import QuantizedTensor, operand_of

_is_compiling = torch.compiler.is_compiling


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
    activation: str | None = None,
    accumulate: bool = False,
    out_format: str | None = None,
) -> Tensor:
    """`x @ w.T + bias`, accumulated in float32. A plain x with a quantized w is a weight-only product.

    Args:
        x: [..., k], plain or quantized.
        w: [n, k], plain, quantized, packed or reordered.
        bias: [n].
        out: Where to write the result. Such a call has no gradient.
        out_dtype: float32, float16 or bfloat16. By default x's type, or bfloat16 if x is quantized.
        format: A problem format such as "fp8-block" or "tf32". Plain operands are quantized to it on the way in.
        backend: "hopper", "cublaslt", "generic" or "cpu", in place of the automatic choice.
        batch_invariant: A row's bits must not depend on the number of rows or on other rows.
        constant_weights: A promise that no work still queued writes w, so that it can be fetched early.
        fast_accumulation: FP8 sums need not be promoted to float32 at intervals.
        max_sms: Leaves the other multiprocessors to kernels that run beside this one.
        activation: "gelu", "gelu-tanh" or "swiglu", applied before rounding. For SwiGLU, w and the bias have the
            gate's rows and then as many more, and the result has n / 2 columns.
        accumulate: Adds the result to what `out` holds.
        out_format: "fp8-group" gives a QuantizedTensor that can be an fp8-block product's x. It has no gradient.
    """
    if isinstance(w, ReorderedWeight):
        x, w = w.gather(x), w.weight
    key = None
    flags = batch_invariant, constant_weights, fast_accumulation, accumulate
    if out_format is None and not _is_compiling():
        result, key = _eager.attempt(x, w, bias, out, (out_dtype, format, backend, max_sms, activation, flags))
        if result is not None:
            return result
    options = checked_options(format, backend, max_sms, activation, *flags)
    call = _linear_call(x, w, bias, options)
    result = _run(call, [*x.shape[:-1], options.out_columns(w.shape[0])], out_dtype, out, out_format)
    if key is not None:
        _eager.learn(key, x, call, result)
    return result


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
    activation: str | None = None,
    accumulate: bool = False,
    out_format: str | None = None,
) -> Tensor:
    """`a @ b` by torch.matmul's rules, with linear()'s keywords. For a quantized weight w, b is `w.mT`."""
    options = checked_options(
        format, backend, max_sms, activation, batch_invariant, False, fast_accumulation, accumulate
    )
    _check_operands(a=a, b=b)
    if a.dim() == 0 or b.dim() == 0 or a.shape[-1] != b.shape[max(b.dim() - 2, 0)]:
        raise ValueError(f"a has shape {list(a.shape)} and b {list(b.shape)}; they must be [..., m, k] and [..., k, n]")
    x, w = _autocast(a), _autocast(b.unsqueeze(0) if b.dim() == 1 else b.mT)
    stack = _broadcast(list(a.shape[:-2]), list(b.shape[:-2]))
    shape = [*stack, *a.shape[-2:-1], *([options.out_columns(b.shape[-1])] if b.dim() > 1 else [])]
    if w.dim() == 2 or x.dim() == 1:
        x = _rows(x)
    if len(stack) > 1 and w.dim() > 2:
        x, w = _one_stack("a", x, stack), _one_stack("b", w, stack)
    call = Product(operand_of("a", x), operand_of("b", w), None, None, "none", options)
    return _run(call, shape, out_dtype, out, out_format)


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
    activation: str | None = None,
    accumulate: bool = False,
    out_format: str | None = None,
) -> Tensor:
    """Multiplies each expert's rows of x by its weight, with linear()'s keywords.

    Rows that belong to no expert are not written. `offsets` is read on the device when the work runs.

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
    options = checked_options(format, backend, max_sms, activation, *flags)
    call = _grouped_call(x, w, bias, offsets, grouping, options)
    return _run(call, [*x.shape[:-1], options.out_columns(w.shape[1])], out_dtype, out, out_format)


def moe(
    x: Tensor,
    w_gate_up: Tensor,
    w_down: Tensor,
    topk_ids: Tensor,
    topk_weights: Tensor,
    *,
    expert_map: Tensor | None = None,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
    format: str | None = None,
    backend: str | None = None,
    batch_invariant: bool = False,
    constant_weights: bool = False,
    fast_accumulation: bool = False,
    max_sms: int | None = None,
) -> Tensor:
    """A mixture-of-experts layer with SwiGLU, with linear()'s keywords but no epilogue. It has no gradient.

    Args:
        x: [tokens, hidden], float16 or bfloat16.
        w_gate_up: [experts, 2 * intermediate, hidden], gate first.
        w_down: [experts, hidden, intermediate], in the same format.
        topk_ids: [tokens, top_k], int32 or int64. An id that is negative or names no local expert is skipped.
        topk_weights: [tokens, top_k].
        expert_map: int32, the local id of each global id, or -1.
        format: An FP8 format quantizes x and the intermediate too; without one, the products are weight-only.
    """
    options = checked_options(format, backend, max_sms, None, batch_invariant, constant_weights, fast_accumulation)
    _check_operands(x=x, w_gate_up=w_gate_up, w_down=w_down, topk_weights=topk_weights)
    if isinstance(x, QuantizedTensor):
        raise TypeError(f"x is {x.format}; a layer takes it plain, and quantizes it as `format` says")
    check_tensor("topk_ids", topk_ids, (torch.int32, torch.int64))
    if expert_map is not None:
        check_tensor("expert_map", expert_map, (torch.int32,))
    check_dims("x", x, (2,), "[tokens, hidden]")
    check_dims("w_gate_up", w_gate_up, (3,), "[experts, 2 * intermediate, hidden]")
    check_dims("w_down", w_down, (3,), "[experts, hidden, intermediate]")
    up, down = operand_of("w_gate_up", w_gate_up), operand_of("w_down", w_down)
    dtype = _result_dtype(x.dtype, list(x.shape), out_dtype, out, [x, up.parts[0], down.parts[0], topk_weights])
    return _ops.moe.layer(Layer(x, up, down, topk_ids, topk_weights, expert_map, options), dtype, out)


def explain(
    x: Tensor,
    w: Tensor,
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
    activation: str | None = None,
    accumulate: bool = False,
    out_format: str | None = None,
) -> Explanation:
    """Which kernel linear() runs with these arguments, and why; with `offsets`, which grouped_linear() runs."""
    flags = batch_invariant, constant_weights, fast_accumulation, accumulate
    options = checked_options(format, backend, max_sms, activation, *flags)
    if offsets is None:
        call = _linear_call(x, w, bias, options)
    else:
        call = _grouped_call(x, w, bias, offsets, grouping, options)
    dtype = _result_dtype(_default_dtype(call), [], out_dtype, None, [])
    _check_epilogue(call, out_format)
    like, shape = call.x.parts[0], call.out_shape()
    out = allocate(_ops.linear.QUANTIZED_OUT, shape, like) if out_format else plain(like.new_empty(shape, dtype=dtype))
    return call.quantized().explain(out)


def _check_operands(**tensors: Tensor | None) -> None:
    """The first two are required."""
    for index, (name, tensor) in enumerate(tensors.items()):
        if index < 2 or tensor is not None:
            check_tensor(name, tensor)
        if index >= 2 and name != "w_down" and isinstance(tensor, QuantizedTensor):
            raise TypeError(f"{name} is {tensor.format}; it must be plain")
    first = next(iter(tensors.values()))
    assert first is not None
    check_devices(first.device, **tensors)


def _autocast(t: Tensor) -> Tensor:
    kind = t.device.type
    if isinstance(t, QuantizedTensor) or kind not in ("cpu", "cuda") or not torch.is_autocast_enabled(kind):
        return t
    return t.to(torch.get_autocast_dtype(kind))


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
    x: Tensor, w: Tensor, bias: Tensor | None, offsets: Tensor | None, grouping: str, options: Options
) -> Product:
    if x.dim() == 0 or x.shape[-1] != w.shape[-1]:
        raise ValueError(f"x has shape {list(x.shape)} and w {list(w.shape)}; their last dimensions must both be k")
    cast = _autocast(w)
    if cast.dtype != w.dtype:
        options = options._replace(constant_weights=False)
    rows = _autocast(_rows(x) if offsets is None else x)
    return Product(operand_of("x", rows), operand_of("w", cast), bias, offsets, grouping, options)


def _linear_call(x: Tensor, w: Tensor, bias: Tensor | None, options: Options) -> Product:
    _check_operands(x=x, w=w, bias=bias)
    check_dims("w", w, (2,), "[n, k]; for a stack of weights, use matmul or grouped_linear")
    return _call(x, w, bias, None, "none", options)


def _grouped_call(
    x: Tensor, w: Tensor, bias: Tensor | None, offsets: Tensor, grouping: str, options: Options
) -> Product:
    _check_operands(x=x, w=w, bias=bias)
    check_tensor("offsets", offsets, (torch.int32,))
    check_devices(x.device, offsets=offsets)
    check_choice("grouping", grouping, abi.GROUPINGS[1:])
    check_dims("w", w, (3,), "[experts, n, k]")
    check_dims("x", x, (3,) if grouping == "masked" else (2,), "[m, k], or [experts, capacity, k] if masked")
    return _call(x, w, bias, offsets, grouping, options)


def _default_dtype(call: Product) -> torch.dtype:
    return call.x.parts[0].dtype if call.x.layout == PLAIN else torch.bfloat16


def _result_dtype(
    default: torch.dtype, shape: list[int], out_dtype: torch.dtype | None, out: Tensor | None, inputs: list[Tensor]
) -> torch.dtype:
    if out_dtype is not None:
        check_dtype("out_dtype", out_dtype, FLOATS)
    if out is None:
        return out_dtype or default
    check_tensor("out", out, FLOATS if out_dtype is None else (out_dtype,))
    if isinstance(out, QuantizedTensor):
        raise TypeError(f"out is {out.format}; it must be plain")
    check_devices(inputs[0].device, out=out)
    check_shape("out", out, shape)
    if torch.is_grad_enabled() and any(t.requires_grad for t in [out, *inputs]):
        raise ValueError("out is given, but an argument requires a gradient; leave it out, or use torch.no_grad()")
    return out.dtype


def _check_epilogue(call: Product, out_format: str | None) -> None:
    if out_format is not None:
        check_choice("out_format", out_format, ("fp8-group",))
    if call.options.activation == "swiglu" and call.w.shape[-2] % 2:
        raise ValueError(f"activation is swiglu, but n is {call.w.shape[-2]}; it must be even, for gate and up")


def _run(
    call: Product, shape: list[int], out_dtype: torch.dtype | None, out: Tensor | None, out_format: str | None
) -> Tensor:
    _check_epilogue(call, out_format)
    if call.options.accumulate and out is None:
        raise ValueError("accumulate adds to out, which is not given")
    inputs = [call.x.parts[0], call.w.parts[0], *([] if call.bias is None else [call.bias])]
    dtype = _result_dtype(_default_dtype(call), shape, out_dtype, out, inputs)
    if out_format is not None:
        if out is not None or len(shape) not in (2, 3):
            raise ValueError(f"out_format needs a new result of two or three dimensions, without out; this is {shape}")
        parts = [part.view(*shape[:-1], part.shape[-1]) for part in _ops.linear.quantized_product(call)]
        return QuantizedTensor(parts, shape, _ops.linear.QUANTIZED_OUT, dtype)
    folded = call.out_shape()
    if out is None:
        result = _ops.linear.product(call, dtype)
        return result if folded == shape else result.view(shape)
    if list(out.shape) == folded or out.is_contiguous():
        _ops.linear.product(call, dtype, out.view(folded))
        return out
    return out.copy_(_ops.linear.product(call, dtype, out.contiguous().view(folded)).view(shape))
