"""What the operators share."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad

library = torch.library.Library("matmill", "DEF")
ORDINARY_TYPES = (Tensor, torch.nn.Parameter)


def is_intercepted() -> bool:
    """Whether a mode, a transform or a tracer must see each operator."""
    return bool(
        torch._C._len_torch_dispatch_stack() or torch._C._are_functorch_transforms_active() or torch._C._is_tracing()
    )


def needs_dispatcher(*tensors: Tensor | None, for_autograd: bool = True) -> bool:
    if torch.compiler.is_compiling() or is_intercepted():
        return True
    records = for_autograd and torch.is_grad_enabled()
    return any(
        type(t) not in ORDINARY_TYPES or t.is_meta or t.is_neg() or (records and t.requires_grad)
        for t in tensors
        if t is not None
    )


def refuse_tangents(*tensors: Tensor | None) -> None:
    """PyTorch would drop them without a word. A transform's wrappers can hide them, so any transform counts."""
    if forward_ad._current_level >= 0 and (
        torch._C._are_functorch_transforms_active()
        or any(t is not None and forward_ad.unpack_dual(t).tangent is not None for t in tensors)
    ):
        raise NotImplementedError("matmill's products have no forward-mode derivative; use reverse mode")


def write(compute: Callable[[Tensor], Tensor], arguments: tuple[Any, ...]) -> None:
    """Computes into the last argument, by way of a copy if an input may lie in the same memory."""
    *inputs, out = arguments
    flat = [t for group in inputs for t in (group if isinstance(group, list) else [group]) if isinstance(t, Tensor)]
    if overlaps(out.data_ptr(), span_bytes(out), map(Tensor.data_ptr, flat), map(span_bytes, flat)):
        out.copy_(compute(out.clone()))
    else:
        torch.autograd.graph.increment_version(compute(out))


def span_bytes(t: Tensor | None) -> int:
    if t is None or t.is_contiguous():
        return 0 if t is None else t.nbytes
    return (sum((size - 1) * stride for size, stride in zip(t.shape, t.stride(), strict=True)) + 1) * t.element_size()


def overlaps(start: int, size: int, other_starts: Iterable[int], other_sizes: Iterable[int]) -> bool:
    return any(start - length < other < start + size for other, length in zip(other_starts, other_sizes, strict=True))


def define(name: str, schema: str, body: Callable[..., Any], fake: Callable[..., Any]) -> None:
    library.define(name + schema, tags=(torch.Tag.pt2_compliant_tag,))
    library.impl(name, body, "CompositeExplicitAutograd")
    torch.library.register_fake(f"matmill::{name}", fake, lib=library)


def matrix(name: str) -> str:
    return f"Tensor[] {name}, SymInt[] {name}_shape, str {name}_layout"
