"""Joining and splitting weights without requantizing. What cannot be done exactly raises ValueError."""

import math
from collections.abc import Sequence
from typing import Any, cast

import torch
from torch import Tensor

from matmill._native.layout import Layout, cached_layout
from matmill._reordered import ReorderedWeight
from matmill._tensor import QuantizedTensor

Weight = Tensor | ReorderedWeight
BLOCK_ROWS = 128
_SYMMETRIC_ZERO = 8


def concatenate(weights: Sequence[Weight]) -> Weight:
    """The rows of several matrices, or of several stacks, one after the other, with their values unchanged.

    Where scales for whole matrices differ, each row gets its own: fp8-tensor then becomes fp8-row.
    """
    _check_sizes(weights, lambda w: [*w.shape[:-2], w.shape[-1]] if len(w.shape) > 1 else [], "all but their rows")
    if len(weights) == 1:
        return weights[0]
    if reordered := [w for w in weights if isinstance(w, ReorderedWeight)]:
        if len(reordered) < len(weights) or not all_equal([w.column_order for w in reordered]):
            raise ValueError("their columns are in different orders")
        return _in_order_of(reordered[0], concatenate([w.weight for w in reordered]))
    if not any(map(is_quantized, weights)):
        return torch.cat(cast(list[Tensor], weights), max(-2, -len(weights[0].shape)))
    pieces = alike(weights)
    if (shared := _shared_scale(pieces[0])) and not all_equal([getattr(q, shared) for q in pieces]):
        pieces, shared = [with_row_scales(q) for q in pieces], None
    first = pieces[0]
    _check_blocks(first, [q.shape[-2] for q in pieces])
    parts = {name: torch.cat([getattr(q, name) for q in pieces], -2) for name in parts_of(first) if name != shared}
    return rebuilt(first, parts, [*first.shape[:-2], sum(q.shape[-2] for q in pieces), first.shape[-1]])


def split(w: Weight, sizes: Sequence[int]) -> list[Weight]:
    """Undoes concatenate(): pieces with these numbers of rows."""
    rows = w.shape[max(-2, -len(w.shape))]
    if sum(sizes) != rows:
        raise ValueError(f"sizes is {list(sizes)}; they must add up to the weight's {rows} rows")
    if isinstance(w, ReorderedWeight):
        return [_in_order_of(w, q) for q in split(w.weight, sizes)]
    if not isinstance(w, QuantizedTensor):
        return list(w.split(list(sizes), max(-2, -w.dim())))
    q = _canonical(w)
    _check_blocks(q, sizes)
    blocks = [-(-size // BLOCK_ROWS) for size in sizes] if q.format == "fp8-block" else list(sizes)
    divided = {
        name: part.split(blocks if name == "scales" else list(sizes), -2)
        for name, part in parts_of(q).items()
        if name != _shared_scale(q)
    }
    return [
        rebuilt(q, {name: pieces[index] for name, pieces in divided.items()}, [*q.shape[:-2], size, q.shape[-1]])
        for index, size in enumerate(sizes)
    ]


def stack(weights: Sequence[Weight]) -> Weight:
    """One matrix for each expert. They may differ in act-order, group size, zero points and tensor scale."""
    _check_sizes(weights, lambda w: list(w.shape), "their shapes")
    if any(isinstance(w, ReorderedWeight) for w in weights):
        unsorted = torch.arange(weights[0].shape[-1], dtype=torch.int32, device=weights[0].device)
        orders = [w.column_order if isinstance(w, ReorderedWeight) else unsorted for w in weights]
        matrices = stack([w.weight if isinstance(w, ReorderedWeight) else w for w in weights])
        return ReorderedWeight(cast(QuantizedTensor, matrices), torch.stack(orders))
    if not any(map(is_quantized, weights)):
        return torch.stack(cast(list[Tensor], weights))
    pieces = alike(weights)
    parts = {name: torch.stack([getattr(q, name) for q in pieces]) for name in parts_of(pieces[0])}
    return rebuilt(pieces[0], parts, [len(pieces), *pieces[0].shape])


def unstack(w: QuantizedTensor) -> list[QuantizedTensor]:
    q = _canonical(w)
    return [rebuilt(q, {name: part[e] for name, part in parts_of(q).items()}, q.shape[1:]) for e in range(len(q))]


def select_rows(w: Weight, rows: Tensor) -> Weight:
    """Of each matrix. For fp8-block they must be a run that starts a block."""
    if isinstance(w, ReorderedWeight):
        return _in_order_of(w, select_rows(w.weight, rows))
    if not isinstance(w, QuantizedTensor):
        return w[..., rows, :]
    q = _canonical(w)
    parts = {}
    for name, part in parts_of(q).items():
        if q.format == "fp8-block" and name == "scales":
            if rows[0] % BLOCK_ROWS or (rows.diff() != 1).any():
                raise ValueError(f"fp8-block's rows go in blocks of {BLOCK_ROWS}")
            parts[name] = part[..., rows[::BLOCK_ROWS] // BLOCK_ROWS, :]
        elif name != _shared_scale(q):
            parts[name] = part.index_select(-2, rows)
    return rebuilt(q, parts, [*q.shape[:-2], len(rows), q.shape[-1]])


def transposed_fp8(w: QuantizedTensor) -> QuantizedTensor:
    if w.format not in ("fp8-tensor", "fp8-block"):
        raise ValueError(f"its {w.format} scales run across the summed dimension")
    return rebuilt(w, {name: part.mT.contiguous() for name, part in parts_of(w).items()}, w.mT.shape)


def alike(weights: Sequence[Weight]) -> list[QuantizedTensor]:
    """The same values in one canonical layout."""
    pieces = [_canonical(w) for w in weights if isinstance(w, QuantizedTensor)]
    layouts = [layout_of(q) for q in pieces]
    if any(layout.format == "fp8-row" or layout.scale_per_row for layout in layouts):
        pieces = list(map(with_row_scales, pieces))
    if all(layout.format == "int4" for layout in layouts):
        if len(sizes := {layout.group_size for layout in layouts}) > 1:
            pieces = [with_group_size(q, math.gcd(*sizes)) for q in pieces]
        if any(layout.asymmetric for layout in layouts):
            pieces = list(map(_with_zero_points, pieces))
    if len({layout.divisor for layout in layouts}) > 1:
        pieces = [_without_divisor(q) if q.format == "nvfp4" else q for q in pieces]
    if len(pieces) < len(weights) or len({layout_of(q) for q in pieces}) > 1:
        raise ValueError("their formats differ")
    return pieces


def with_row_scales(q: QuantizedTensor) -> QuantizedTensor:
    """A scale for the whole matrix is repeated for each row."""
    name = _shared_scale(q)
    if name is None:
        return q
    scales = getattr(q, name).reshape(*q.shape[:-2], 1, 1).expand(*q.shape[:-1], 1).contiguous()
    changes: dict[str, Any] = {"scale_per_row": True} if q.format == "nvfp4" else {"format": "fp8-row"}
    return rebuilt(q, {name: scales}, **changes)


def with_one_scale(q: QuantizedTensor) -> QuantizedTensor | None:
    """Undoes with_row_scales() for a matrix, if its rows agree."""
    if _shared_scale(q):
        return q
    scales = parts_of(q)["tensor_scale" if q.format == "nvfp4" else "scales"]
    if not (scales == scales[0]).all():
        return None
    if q.format == "nvfp4":
        return rebuilt(q, {"tensor_scale": scales[0, 0]}, scale_per_row=False)
    return rebuilt(q, {"scales": scales[:1]}, format="fp8-tensor")


def with_group_size(q: QuantizedTensor, size: int) -> QuantizedTensor:
    """Smaller groups of int4, which repeat their scales."""
    count = -(-q.shape[-1] // size)
    repeats = layout_of(q).group_size // size or count
    parts = {
        name: part.repeat_interleave(repeats, -1)[..., :count] for name, part in parts_of(q).items() if name != "codes"
    }
    return rebuilt(q, parts, group_size=size)


def is_quantized(w: object) -> bool:
    return isinstance(w, QuantizedTensor | ReorderedWeight)


def layout_of(q: QuantizedTensor) -> Layout:
    return cached_layout(q._layout)


def parts_of(q: QuantizedTensor) -> dict[str, Tensor]:
    return {name: getattr(q, name) for name in layout_of(q).part_names()}


def stored_bytes(t: Tensor) -> int:
    return sum(part.nbytes for part in parts_of(t).values()) if isinstance(t, QuantizedTensor) else t.nbytes


def rebuilt(
    q: QuantizedTensor, parts: dict[str, Tensor], shape: Sequence[int] | None = None, **changes: Any
) -> QuantizedTensor:
    """With some other parts, and changes to its layout."""
    layout, every = layout_of(q)._replace(**changes), parts_of(q) | parts
    return QuantizedTensor([every[name] for name in layout.part_names()], shape or q.shape, layout.text(), q.dtype)


def all_equal(tensors: list[Tensor]) -> bool:
    return all(t.is_meta or torch.equal(t, tensors[0]) for t in tensors[1:])


def _canonical(q: QuantizedTensor) -> QuantizedTensor:
    if q._transposed:
        raise ValueError(f"a transposed {q.format} weight has no rows of its own")
    return q.unpack()


def _check_sizes(weights: Sequence[Weight], sizes_of: Any, what: str) -> None:
    if not weights:
        raise ValueError("weights is empty")
    if any(sizes_of(w) != sizes_of(weights[0]) for w in weights):
        raise ValueError(f"their shapes are {sorted({tuple(w.shape) for w in weights})}; {what} must agree")


def _check_blocks(q: QuantizedTensor, rows: Sequence[int]) -> None:
    if q.format == "fp8-block" and any(count % BLOCK_ROWS for count in rows[:-1]):
        raise ValueError(f"their rows are no multiples of {BLOCK_ROWS}")


def _in_order_of(model: ReorderedWeight, q: Weight) -> ReorderedWeight:
    return ReorderedWeight(cast(QuantizedTensor, q), model.column_order)


def _shared_scale(q: QuantizedTensor) -> str | None:
    """The part that serves all of a matrix's rows."""
    if q.format == "nvfp4" and not layout_of(q).scale_per_row:
        return "tensor_scale"
    return "scales" if q.format == "fp8-tensor" else None


def _with_zero_points(q: QuantizedTensor) -> QuantizedTensor:
    if q.zero_points is not None:
        return q
    zeros = torch.full_like(parts_of(q)["scales"], _SYMMETRIC_ZERO, dtype=torch.uint8)
    return rebuilt(q, {"zero_points": zeros}, asymmetric=True)


def _without_divisor(q: QuantizedTensor) -> QuantizedTensor:
    """A stack has one divisor, but a tensor scale for each expert. The quotient is rounded to float32."""
    return rebuilt(q, {"tensor_scale": parts_of(q)["tensor_scale"] / float(layout_of(q).divisor)}, divisor="1.0")
