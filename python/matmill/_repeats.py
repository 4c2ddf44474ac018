"""Eager calls that repeat an earlier one skip its checks: one look-up, one allocation and one call into C."""

from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch._C import _is_any_autocast_enabled
from torch.autograd import forward_ad
from torch.compiler import is_compiling

from matmill._native.plans import allocator_like, flatten, key_of, plans, remember, run
from matmill._ops.dispatch import ORDINARY_TYPES, is_watched, needs_dispatcher
from matmill._tensor import QuantizedTensor

Lesson = tuple[object, list[Tensor]]  # a call's key, and its tensors as they came


def attempt(keywords: tuple[object, ...], arguments: tuple[Any, ...], out: Any) -> tuple[Tensor | None, Lesson | None]:
    """The result, if a call like this has run before. Otherwise what learn() needs, if it can be repeated at all.

    Args:
        arguments: In the order of the fields of the call that they become.
    """
    if is_compiling() or is_watched() or forward_ad._current_level >= 0:
        return None, None
    records = is_grad_enabled()
    key: list[object] = [keywords, records, _is_any_autocast_enabled() and _autocast_state()]
    tensors = []
    try:
        for t in arguments if out is None else (*arguments, out):
            if t is None:
                key.append(None)
            elif records and t.requires_grad:
                return None, None
            elif type(t) in ORDINARY_TYPES:
                key += t.shape, t.stride(), t.dtype, t.device, t.is_neg()
                tensors.append(t)
            elif type(t) is QuantizedTensor:
                signature, parts = t._signature_and_parts()
                key.append(signature)
                tensors += parts
            else:
                return None, None
        whole_key = tuple(key)
        plan = plans.get(whole_key)
    except (AttributeError, RuntimeError, TypeError):  # a bad argument, which the checks will name
        return None, None
    if out is not None:
        tensors.pop()
    if plan is None:
        return None, (whole_key, tensors)
    if out is not None:
        torch.autograd.graph.increment_version(out)
    try:
        return run(plan, tensors, out), None
    except ValueError:  # the long way copes with it, or names it
        return None, (whole_key, tensors)


def learn(lesson: Lesson | None, call: Any, result: Tensor, written: Tensor | None) -> None:
    """Files the plan of a call that has just run under its lesson's key, if it took its arguments without a copy.

    Args:
        written: `out` as the call took it, if it was given.
    """
    if lesson is None:
        return
    key, given = lesson
    tensors, text = flatten(call)
    if needs_dispatcher(*given, result) or [t.data_ptr() for t in given] != [t.data_ptr() for t in tensors]:
        return
    plan = plans.get(key_of(text, tensors if written is None else [*tensors, written]))
    if plan is not None:
        remember(key, plan._replace(new_result=allocator_like(result)))


def _autocast_state() -> tuple[object, ...]:
    return tuple(torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) for kind in ("cpu", "cuda"))
