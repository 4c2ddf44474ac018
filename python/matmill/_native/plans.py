"""Calls that are checked once and then run at any addresses.

A call is a named tuple of operands, tensors and None that ends with its options. Operators take it as a list of
tensors and one text. The text and the tensors' shapes, strides, types and devices are the key to its plan.
"""

import ctypes
import struct
from collections.abc import Callable, Sequence
from itertools import islice
from operator import itemgetter
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from matmill._arguments import check_memory
from matmill._native import abi
from matmill._native.device import allocator, stream_getter
from matmill._native.layout import Operand, parse_operand, plain, slots_of
from matmill._native.options import parse_options

_MOST_PLANS = 16384
_WORD = ctypes.sizeof(ctypes.c_void_p)
# A view of freed storage has its offset for an address, and no offset is this large.
_LEAST_SURE_ADDRESS = 1 << 40
_T = TypeVar("_T")
_data_ptr = Tensor.data_ptr

plans: dict[object, Any] = {}


class Plan(NamedTuple):
    launch: Callable[[bytes, bytes], int]
    problem: bytes
    pack: Callable[..., bytes]  # fills a matmill_call several times faster than ctypes would
    arrange: Callable[[list[int]], tuple[int, ...]]  # puts run()'s addresses in that struct's order
    stream: Callable[[], int]
    new_result: Callable[[], Tensor]
    new_workspace: Callable[[], Tensor]
    workspace_bytes: int


def remember(key: object, plan: _T) -> _T:
    """Keeps what was prepared for a key, in bounded memory."""
    if len(plans) >= _MOST_PLANS:
        plans.clear()
    plans[key] = plan
    return plan


def key_of(text: str, tensors: Sequence[Tensor]) -> tuple[object, ...]:
    key: list[object] = [text]
    for t in tensors:
        key += t.shape, t.stride(), t.dtype, t.device
    return tuple(key)


def flatten(call: Any) -> tuple[list[Tensor], str]:
    tensors, words = [], [call.options.text()]
    for argument in call[:-1]:
        if isinstance(argument, Operand):
            tensors += argument.parts
            words.append(argument.text())
        elif argument is None:
            words.append("")
        else:
            tensors.append(argument)
            words.append("tensor")
    return tensors, "|".join(words)


def unflatten(kind: Callable[..., _T], tensors: Sequence[Tensor], text: str) -> _T:
    options, *words = text.split("|")
    rest = iter(tensors)
    arguments = [None if not word else next(rest) if word == "tensor" else parse_operand(word, rest) for word in words]
    return kind(*arguments, parse_options(options))


def new_plan(call: Any, out: Operand, is_new: bool) -> Plan:
    """Checks a call. `is_new` says that `out` holds nothing that must be kept."""
    problem, entry, device = call.in_c(out, is_new), call.entry(), out.parts[0].device
    workspace_bytes = abi.size_from(entry.workspace_bytes, problem)

    offsets = []
    for name, argument in islice(call._asdict().items(), len(call) - 1):
        slots = slots_of(argument.layout) if isinstance(argument, Operand) else [] if argument is None else [0]
        offsets += [getattr(entry.call, name).offset + _WORD * slot for slot in slots]
    offsets += [getattr(entry.call, name).offset for name in ("out_scales", "out")[-len(out.parts) :]]
    offsets += [entry.call.context.offset + _WORD * word for word in range(3)]
    words = ("Q" if offset in offsets else f"{_WORD}x" for offset in range(0, ctypes.sizeof(entry.call), _WORD))
    return Plan(
        entry.launch,
        bytes(problem),
        struct.Struct("".join(words)).pack,
        itemgetter(*sorted(range(len(offsets)), key=offsets.__getitem__)),
        stream_getter(device),
        allocator_like(out.parts[0]),
        allocator(device, (workspace_bytes,), (1,), torch.uint8),
        workspace_bytes,
    )


def allocator_like(t: Tensor) -> Callable[[], Tensor]:
    return allocator(t.device, tuple(t.shape), t.stride(), t.dtype)


def run(plan: Plan, tensors: list[Tensor], out: Tensor | None = None) -> Tensor:
    """`tensors` are the call's, and then the scales of a quantized result.

    Raises:
        ValueError: before any work is queued, if `out` overlaps an input, or if addresses aligned unlike the first
            ones need a larger workspace.
    """
    launch, problem, pack, arrange, stream, new_result, new_workspace, workspace_bytes = plan
    if out is None:
        out = new_result()
    addresses = [*map(_data_ptr, tensors), out.data_ptr()]
    if min(addresses) < _LEAST_SURE_ADDRESS:
        for t, address in zip((*tensors, out), addresses, strict=True):
            if address == t.storage_offset() * t.itemsize:
                check_memory("an argument", t)
    if workspace_bytes:
        workspace = new_workspace()  # safe to drop after the launch: only this stream gets the block again
        addresses += stream(), workspace.data_ptr(), workspace_bytes
    else:
        addresses += stream(), 0, 0
    status = launch(problem, pack(*arrange(addresses)))
    if status:
        abi.check(status)
    return out


def attempt(key: object, tensors: list[Tensor], out: Tensor | None = None) -> Tensor | None:
    """None if no plan is known, or if it does not serve these addresses. A new one then does, or names the fault."""
    plan = plans.get(key)
    try:
        return None if plan is None else run(plan, tensors, out)
    except ValueError:
        return None


def compute(kind: Any, tensors: list[Tensor], text: str) -> Tensor:
    """The body of an operator that gives a new, plain result."""
    key = key_of(text, tensors)
    result = attempt(key, tensors)
    if result is not None:
        return result
    call = unflatten(kind, tensors, text)
    out = call.new_result()
    return run(remember(key, new_plan(call, out, is_new=True)), tensors, out.parts[0])


def compute_quantized(kind: Any, tensors: list[Tensor], text: str) -> list[Tensor]:
    key, call = key_of(text, tensors), unflatten(kind, tensors, text)
    out = call.new_result()
    codes, scales = out.parts
    if attempt(key, [*tensors, scales], codes) is None:
        run(remember(key, new_plan(call, out, is_new=True)), [*tensors, scales], codes)
    return out.parts


def compute_into(kind: Any, tensors: list[Tensor], text: str, out: Tensor) -> None:
    """Goes by way of a copy if the library finds that `out` overlaps an input."""
    key = key_of(text, [*tensors, out])
    torch.autograd.graph.increment_version(out)
    if attempt(key, tensors, out) is not None:
        return
    call = unflatten(kind, tensors, text)
    remember(key, new_plan(call, plain(out), is_new=False))
    if attempt(key, tensors, out) is None:
        copy = out.clone()
        out.copy_(run(new_plan(call, plain(copy), is_new=False), tensors, copy))


class Explanation(NamedTuple):
    """What a call runs, and why."""

    format: str
    backend: str
    config: str
    reason: str

    def __str__(self) -> str:
        return f"{self.format} on {self.backend} ({self.config}): {self.reason}"


def explain(call: Any) -> Explanation:
    found = abi.Explanation()
    abi.check(call.entry().explain(call.in_c(call.new_result(), is_new=True), found))
    return Explanation(*(text.decode() for text in (found.format, found.backend_name, found.config, found.reason)))
