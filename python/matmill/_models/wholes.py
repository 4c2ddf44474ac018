"""Layers whose weights are consecutive rows of one matrix, the whole.

A write to a layer's weight is then a write to the whole, which therefore is never stale. Whatever gives a layer other
memory parts it from the whole, and each call looks for that.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import Tensor, nn

from matmill._joining import BLOCK_ROWS, alike, all_equal, layout_of, parts_of, rebuilt, with_row_scales
from matmill._models.layers import ConvertedLinear, Settings, autocast_dtype, product
from matmill._native.layout import SLAB_ROWS
from matmill._ops.dispatch import define
from matmill._quantize import in_aligned_rows, pack
from matmill._reordered import ReorderedWeight
from matmill._tensor import QuantizedTensor


class Whole:
    def __init__(self, weight: Tensor, bias: Tensor | None) -> None:
        self.weight, self.bias = weight, bias


# By the memory of their layers. The layers' owner keeps them alive.
_wholes: WeakValueDictionary[tuple[object, ...], Whole] = WeakValueDictionary()


def _key(tensors: Sequence[Tensor]) -> tuple[object, ...]:
    return tuple([(t.data_ptr(), t.shape, t.stride()) for t in tensors])


def _parts(matrices: Sequence[Tensor]) -> list[Tensor]:
    parts = []
    for w in matrices:
        every = (w.codes, w.scales, w.zero_points, w.tensor_scale) if isinstance(w, QuantizedTensor) else (w,)
        parts += [part for part in every if part is not None]
    return parts


def _operands(layers: Sequence[ConvertedLinear]) -> tuple[list[Tensor], list[Tensor], list[Tensor]]:
    """Their matrices, their biases, and their orders of columns."""
    matrices, biases, orders = [], [], []
    for layer in layers:
        w, bias = layer.held("weight"), layer.held("bias")
        if isinstance(w, ReorderedWeight):
            orders.append(w.column_order)
            w = w.weight
        matrices.append(w)
        if bias is not None:
            biases.append(bias)
    return matrices, biases, orders


def _why_apart(layers: Sequence[ConvertedLinear], biases: list[Tensor], orders: list[Tensor]) -> str | None:
    if any(layer.settings != layers[0].settings for layer in layers):
        return "their settings differ"
    if 0 < len(biases) < len(layers):
        return "only some have a bias"
    if orders and (len(orders) < len(layers) or any(order is not orders[0] for order in orders)):
        return "their columns are in different orders"
    return None


def join(layers: Sequence[ConvertedLinear]) -> Whole:
    """Moves the parameters' values into one allocation, unless they lie in one. Raises ValueError if they cannot."""
    matrices, biases, orders = _operands(layers)
    if len({t.device for t in matrices + biases}) > 1 or len({w.shape[1] for w in matrices}) > 1:
        raise ValueError("their devices or the widths of their inputs differ")
    if any(type(t) not in (nn.Parameter, QuantizedTensor) for t in matrices + biases):
        raise ValueError("their weights are not their own")
    if len(orders) == len(layers) and all_equal(orders):
        for layer in layers:
            layer.weight_order = orders[0]
    if why := _why_apart(layers, biases, _operands(layers)[2]):
        raise ValueError(why)
    with torch.inference_mode(matrices[0].is_inference()), torch.no_grad():
        is_plain = not any(isinstance(w, QuantizedTensor) for w in matrices)
        weight, pieces = _join_plain(matrices) if is_plain else _join_quantized(matrices)
        bias, bias_pieces = _join_plain(biases) if biases else (None, [])
        for parameter, piece in zip(matrices + biases, pieces + bias_pieces, strict=True):
            parameter.data = piece
    whole = Whole(weight, bias)
    return whole if weight.is_meta else _wholes.setdefault(_key(_parts(matrices) + biases), whole)


def _join_plain(tensors: Sequence[Tensor], are_values: bool = True) -> tuple[Tensor, list[Tensor]]:
    """The whole, and a view of it for each."""
    first, sizes = tensors[0].detach(), [len(t) for t in tensors]
    if any(t.dtype != first.dtype for t in tensors):
        raise ValueError("their types differ")
    starts = accumulate([size * first.stride(0) for size in sizes], initial=first.storage_offset())
    lie_in_turn = not first.is_meta and all(
        t.untyped_storage() is first.untyped_storage() and (t.storage_offset(), t.stride()) == (start, first.stride())
        for t, start in zip(tensors, starts, strict=False)
    )
    if lie_in_turn:
        whole = first.as_strided([sum(sizes), *first.shape[1:]], first.stride())
    else:
        whole = torch.cat([t.detach() for t in tensors])
        whole = in_aligned_rows(whole) if are_values else whole
    return whole, list(whole.unsafe_split_with_sizes(sizes))


def _join_quantized(matrices: Sequence[Any]) -> tuple[Tensor, list[Tensor]]:
    """Each row gets its own tensor scale, so that writing one layer cannot change another."""
    if len({layout_of(w) if isinstance(w, QuantizedTensor) else None for w in matrices}) > 1:
        matrices = [pack(w) for w in alike(matrices)]
    first = matrices[0]
    multiple = SLAB_ROWS if first.packed else BLOCK_ROWS if first.format == "fp8-block" else 1
    if any(len(w) % multiple for w in matrices[:-1]):
        raise ValueError(f"their rows are no multiples of {multiple}")
    matrices = list(map(with_row_scales, matrices))
    joined = {
        name: _join_plain([getattr(w, name) for w in matrices], name == "codes") for name in parts_of(matrices[0])
    }
    shape = [sum(map(len, matrices)), first.shape[1]]
    pieces = [rebuilt(w, {name: views[i] for name, (_, views) in joined.items()}) for i, w in enumerate(matrices)]
    return rebuilt(matrices[0], {name: whole for name, (whole, _) in joined.items()}, shape), [*pieces]


def joined_product(x: Tensor, layers: Sequence[ConvertedLinear], activation: str | None = None) -> Tensor | None:
    """The layers' results side by side, without a gradient. None if they must run apart."""
    matrices, biases, orders = _operands(layers)
    if _why_apart(layers, biases, orders):
        return None
    if torch.compiler.is_compiling():
        return _traced_product(
            x.index_select(-1, orders[0]) if orders else x, matrices, biases, layers[0].settings, activation
        )
    try:
        whole = _wholes.get(_key(_parts(matrices) + biases))
    except RuntimeError:  # the tensors of a transform or a tracer have no memory
        return None
    if whole is None:
        return None
    w: Any = ReorderedWeight(whole.weight, orders[0]) if orders else whole.weight  # type: ignore[arg-type]
    return product(x, w, whole.bias, layers[0].settings, activation)


def _traced_product(
    x: Tensor, matrices: list[Any], biases: list[Tensor], settings: Settings, activation: str | None
) -> Tensor | None:
    """No guard of a compiled graph sees addresses, so an operator looks for the whole when it runs."""
    layouts = [w._layout if isinstance(w, QuantizedTensor) else "" for w in matrices]
    if any(layout != layouts[0] for layout in layouts):
        return None
    dtype = autocast_dtype(x)
    if dtype is not None and not layouts[0] and any(w.dtype != dtype for w in matrices):
        return None
    parts, rows = _parts(matrices), [w.shape[0] for w in matrices]
    return _joined_linear_operator(x.to(dtype or x.dtype), parts, biases, rows, layouts[0], *settings, activation)


def _joined_linear(
    x: Tensor, parts: list[Tensor], biases: list[Tensor], rows: list[int], layout: str, *rest: Any
) -> Tensor:
    *flags, activation = rest
    count, settings = len(parts) // len(rows), Settings(*flags)
    whole = _wholes.get(_key(parts + biases))
    if whole is not None:
        return product(x, whole.weight, whole.bias, settings, activation)
    results = []
    for i, size in enumerate(rows):
        w = (
            QuantizedTensor(parts[i * count : (i + 1) * count], [size, x.shape[-1]], layout, x.dtype)
            if layout
            else parts[i]
        )
        results.append(product(x, w, biases[i] if biases else None, settings))
    return nn.functional.silu(results[0]) * results[1] if activation else torch.cat(results, -1)


def _new_result(x: Tensor, parts: list[Tensor], biases: list[Tensor], rows: list[int], *rest: Any) -> Tensor:
    return x.new_empty(*x.shape[:-1], rows[0] if rest[-1] else sum(rows))


_joined_linear_operator = define(
    "joined_linear",
    "(Tensor x, Tensor[] parts, Tensor[] biases, SymInt[] rows, str layout, bool quantize_activations, "
    "bool batch_invariant, bool fp8_activations, str? activation) -> Tensor",
    _joined_linear,
    _new_result,
)
