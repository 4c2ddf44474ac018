"""Layers that take the same input one after the other, as q, k and v do, share its cast.

Only the latest cast is kept. It goes when the input changes or is freed, when a layer that has used it runs again, and
when a backward pass begins. A write through `.data` leaves no trace, so casts are shared only where autograd forbids
one anyway: the input is a result that it has recorded, and a weight's gradient needs it.
"""

import weakref
from typing import NamedTuple

import torch
from torch import Tensor

from matmill._native.device import stream_getter
from matmill._ops.cast import is_in_backward
from matmill._ops.dispatch import ORDINARY_TYPES, is_watched
from matmill._quantize import DelayedScaling


class SharedCast(NamedTuple):
    input: "weakref.ref[Tensor]"
    key: tuple[object, ...]
    parts: list[Tensor]
    scaling: DelayedScaling | None  # the one that made it
    users: set[int]


_latest: SharedCast | None = None


def can_share(input: Tensor, weight: Tensor) -> bool:
    """A compiler finds equal casts by itself, and a CUDA graph must not rely on work outside it."""
    if torch.compiler.is_compiling() or is_watched(by_profiler=False) or not torch.is_grad_enabled():
        return False
    if (
        type(input) not in ORDINARY_TYPES
        or input.is_meta
        or input.is_leaf
        or not weight.requires_grad
        or is_in_backward()
    ):
        return False
    return not (input.is_cuda and torch.cuda.is_current_stream_capturing())


def find(input: Tensor, recipe: object, layer: torch.nn.Module) -> SharedCast | None:
    latest = _latest
    if latest is None or latest.input() is not input or latest.key != _key(input, recipe) or id(layer) in latest.users:
        return None
    latest.users.add(id(layer))
    return latest


def keep(
    input: Tensor, recipe: object, layer: torch.nn.Module, parts: list[Tensor], scaling: DelayedScaling | None
) -> None:
    global _latest
    _latest = SharedCast(weakref.ref(input, forget), _key(input, recipe), parts, scaling, {id(layer)})


def forget(_: object = None) -> None:
    global _latest
    _latest = None


def _key(input: Tensor, recipe: object) -> tuple[object, ...]:
    return recipe, input._version, input.data_ptr(), input.shape, input.stride(), stream_getter(input.device)()
