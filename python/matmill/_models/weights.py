"""Joining and splitting weights without requantizing. What cannot be done exactly raises ValueError."""

from collections.abc import Sequence
from typing import cast

import torch
from torch import Tensor

from matmill._checkpoint import Weight
from matmill._native.layout import Layout, cached_layout
from matmill._reordered import ReorderedWeight
from matmill._tensor import QuantizedTensor

_BLOCK_ROWS = 128
_SYMMETRIC_ZERO = 8


def is_quantized(w: Weight) -> bool:
    return isinstance(w, QuantizedTensor | ReorderedWeight)


def layout_of(w: Tensor) -> Layout:
    return cached_layout(w._layout) if isinstance(w, QuantizedTensor) else Layout("plain", str(w.dtype))


def concatenate(weights: Sequence[Weight]) -> Weight:
    """The rows of several matrices, one after the other."""
    first = weights[0]
    if len(weights) == 1:
        return first
    if reordered := [w for w in weights if isinstance(w, ReorderedWeight)]:
        if len(reordered) < len(weights) or not _all_equal([w.column_order for w in reordered]):
            raise ValueError("their columns are in different orders")
        joined = cast(QuantizedTensor, concatenate([w.weight for w in reordered]))
        return ReorderedWeight(joined, reordered[0].column_order)
    if not any(map(is_quantized, weights)):
        return torch.cat(cast(list[Tensor], weights))

    pieces = _alike(weights)
    if pieces[0].format == "fp8-tensor" and not _all_equal([_part(q, "scales") for q in pieces]):
        pieces = [_with_row_scales(q) for q in pieces]
    layout = layout_of(pieces[0])
    if layout.format == "nvfp4" and not _all_equal([_part(q, "tensor_scale") for q in pieces]):
        raise ValueError("their tensor scales differ")
    if layout.format == "fp8-block" and any(q.shape[0] % _BLOCK_ROWS for q in pieces[:-1]):
        raise ValueError(f"their rows are no multiples of {_BLOCK_ROWS}")
    parts = [
        _part(pieces[0], name) if _serves_all_rows(layout, name) else torch.cat([_part(q, name) for q in pieces])
        for name in layout.part_names()
    ]
    return QuantizedTensor(parts, [sum(q.shape[0] for q in pieces), first.shape[1]], layout.text(), pieces[0].dtype)


def split(w: Weight, sizes: list[int]) -> list[Weight]:
    """Undoes concatenate()."""
    if isinstance(w, ReorderedWeight):
        return [ReorderedWeight(cast(QuantizedTensor, q), w.column_order) for q in split(w.weight, sizes)]
    if not isinstance(w, QuantizedTensor):
        return list(w.split(sizes))
    canonical = w.unpack()
    layout = layout_of(canonical)

    def divided(name: str) -> Sequence[Tensor]:
        part = _part(canonical, name)
        if _serves_all_rows(layout, name):
            return [part] * len(sizes)
        per_block = layout.format == "fp8-block" and name == "scales"
        return part.split([-(-size // _BLOCK_ROWS) for size in sizes] if per_block else sizes)

    columns = zip(sizes, *map(divided, layout.part_names()), strict=True)
    return [QuantizedTensor(parts, [size, w.shape[1]], layout.text(), w.dtype) for size, *parts in columns]


def stack(weights: Sequence[Weight]) -> Tensor:
    """One matrix for each expert."""
    if not any(map(is_quantized, weights)):
        return torch.stack(cast(list[Tensor], weights))
    pieces = _alike(weights)
    layout = layout_of(pieces[0])
    parts = [torch.stack([_part(q, name) for q in pieces]) for name in layout.part_names()]
    return QuantizedTensor(parts, [len(pieces), *pieces[0].shape], layout.text(), pieces[0].dtype)


def _alike(weights: Sequence[Weight]) -> list[QuantizedTensor]:
    """The same values in one canonical layout."""
    if any(isinstance(w, ReorderedWeight) for w in weights):
        raise ValueError("they are in act-order")
    pieces = [w.unpack() for w in weights if isinstance(w, QuantizedTensor)]
    if any(q.format == "fp8-row" for q in pieces):
        pieces = [_with_row_scales(q) if q.format == "fp8-tensor" else q for q in pieces]
    if any(q.zero_points is not None for q in pieces):
        pieces = [_with_zero_points(q) if q.format == "int4" and q.zero_points is None else q for q in pieces]
    if len({layout_of(q).divisor for q in pieces}) > 1:
        pieces = [_without_divisor(q) if q.format == "nvfp4" else q for q in pieces]
    if len(pieces) < len(weights) or len({layout_of(q) for q in pieces}) > 1:
        raise ValueError("their formats differ")
    return pieces


def _with_row_scales(q: QuantizedTensor) -> QuantizedTensor:
    scales = _part(q, "scales").expand(q.shape[0], 1)
    return QuantizedTensor([q.codes, scales], q.shape, layout_of(q)._replace(format="fp8-row").text(), q.dtype)


def _with_zero_points(q: QuantizedTensor) -> QuantizedTensor:
    scales = _part(q, "scales")
    parts = [q.codes, scales, torch.full_like(scales, _SYMMETRIC_ZERO, dtype=torch.uint8)]
    return QuantizedTensor(parts, q.shape, layout_of(q)._replace(asymmetric=True).text(), q.dtype)


def _without_divisor(q: QuantizedTensor) -> QuantizedTensor:
    """A stack has one divisor, but a tensor scale for each expert. The quotient is rounded to float32."""
    layout = layout_of(q)
    parts = [q.codes, _part(q, "scales"), _part(q, "tensor_scale") / float(layout.divisor)]
    return QuantizedTensor(parts, q.shape, layout._replace(divisor="1.0").text(), q.dtype)


def _part(q: QuantizedTensor, name: str) -> Tensor:
    return getattr(q, name)


def _serves_all_rows(layout: Layout, name: str) -> bool:
    return name == "tensor_scale" or (name == "scales" and layout.format == "fp8-tensor")


def _all_equal(tensors: list[Tensor]) -> bool:
    return all(t.is_meta or torch.equal(t, tensors[0]) for t in tensors[1:])
