"""The short way through linear() for a repeated eager call: one look-up, one allocation and one call into C."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

from matmill._native.conversions import Quantizer, quantizer_for
from matmill._native.layout import PLAIN, Operand, plain, remember
from matmill._native.options import Recipe
from matmill._native.product import Plan, Product
from matmill._ops.dispatch import ORDINARY_TYPES, is_intercepted, needs_dispatcher, overlaps, span_bytes
from matmill._tensor import QuantizedTensor, operand_of


class _Shortcut(NamedTuple):
    plan: Plan
    out_shape: tuple[int, ...]
    out_strides: tuple[int, ...]
    out_dtype: torch.dtype
    quantizer: Quantizer | None  # of x, on the way in
    x_layout: str
    spans: list[int]  # the bytes behind the addresses of x, w and the bias


_shortcuts: dict[object, _Shortcut] = {}
_is_grad_enabled = torch.is_grad_enabled
_is_autocast_enabled = torch._C._is_any_autocast_enabled
_empty_strided = torch.empty_strided


def _quantized(q: QuantizedTensor) -> tuple[str, tuple[int, ...]]:
    codes, scales, zero_points, tensor_scale = q.codes, q.scales, q.zero_points, q.tensor_scale
    seen = q._signature
    if not (seen and seen[1] is codes and seen[2] is scales and seen[3] is zero_points and seen[4] is tensor_scale):
        text = "transposed" if q._transposed else repr(operand_of("", q).signature())  # a string keeps its hash
        seen = q._signature = (text, codes, scales, zero_points, tensor_scale)
    return seen[0], (
        codes.data_ptr(),
        0 if scales is None else scales.data_ptr(),
        0 if zero_points is None else zero_points.data_ptr(),
        0 if tensor_scale is None else tensor_scale.data_ptr(),
    )


def attempt(x: Any, w: Any, bias: Any, out: Any, keywords: tuple[object, ...]) -> tuple[Tensor | None, object]:
    """The result if the call has a shortcut. Otherwise, the key under which to learn one, if it can have one."""
    if is_intercepted() or _is_autocast_enabled() or forward_ad._current_level >= 0:
        return None, None
    records = _is_grad_enabled()
    x_key: object
    w_key: object
    x_at: Sequence[int]
    w_at: Sequence[int]
    try:
        if type(x) in ORDINARY_TYPES and not (records and x.requires_grad):
            x_key, x_at = (x.shape, x.stride(), x.dtype, x.device, x.is_neg()), (x.data_ptr(), 0, 0, 0)
        elif type(x) is QuantizedTensor:
            x_key, x_at = _quantized(x)
        else:
            return None, None
        if type(w) in ORDINARY_TYPES and not (records and w.requires_grad):
            w_key, w_at = (w.shape, w.stride(), w.dtype, w.device, w.is_neg()), (w.data_ptr(), 0, 0, 0)
        elif type(w) is QuantizedTensor:
            w_key, w_at = _quantized(w)
        else:
            return None, None
        if bias is None:
            bias_key, bias_at = None, 0
        elif type(bias) in ORDINARY_TYPES and not (records and bias.requires_grad):
            bias_key, bias_at = (bias.shape, bias.stride(), bias.dtype, bias.device, bias.is_neg()), bias.data_ptr()
        else:
            return None, None
        if out is None:
            out_key = None
        elif type(out) is Tensor and not out.requires_grad:
            out_key = (out.shape, out.stride(), out.dtype, out.device, out.is_neg())
        else:
            return None, None
        key = (x_key, w_key, bias_key, out_key, keywords)
        shortcut = _shortcuts.get(key)
    except (RuntimeError, TypeError):  # a sparse tensor or an unhashable keyword, which the long way reports
        return None, None
    if shortcut is None:
        return None, key
    plan, shape, strides, dtype, quantizer, x_layout, spans = shortcut
    if out is None:
        out = _empty_strided(shape, strides, dtype=dtype, device=plan.device)
    elif overlaps(out.data_ptr(), out.nbytes, (*x_at, *w_at, bias_at), spans):
        return None, None
    else:
        torch.autograd.graph.increment_version(out)
    if quantizer is not None:
        quantized = Operand(quantizer.run(x_at[0]), [], x_layout)
        x_at = quantized.addresses()
    if plan.launch(*x_at, *w_at, out.data_ptr(), bias_at, 0):
        return None, key
    return out, None


def learn(key: object, x: Tensor, call: Product, out: Tensor) -> None:
    """Keeps a call that has just run, unless x or out had to be copied, or w quantized."""
    rows = call.x.parts[0]
    if needs_dispatcher(*call.x.parts, *call.w.parts, call.bias, out) or not out.is_contiguous():
        return
    if not isinstance(x, QuantizedTensor) and rows.data_ptr() != x.data_ptr():
        return
    if call.w.layout == PLAIN and call.options.encodings()[1] != "plain":
        return
    ready = call.quantized()
    quantizer = None if ready.x is call.x else quantizer_for(rows, ready.x.layout, Recipe().in_c())
    plan = Plan(ready, plain(out.view(call.out_shape())))
    spans = [span_bytes(t) for t in (*call.x.by_slot(), *call.w.by_slot(), call.bias)]
    shortcut = _Shortcut(plan, tuple(out.shape), out.stride(), out.dtype, quantizer, ready.x.layout, spans)
    remember(_shortcuts, key, shortcut)
