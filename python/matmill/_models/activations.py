"""Recognising the activation of Transformers' experts by its values."""

import itertools
import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from matmill._native.options import Swiglu

_FUNCTIONS: dict[tuple[str, str], Callable[[Tensor], Tensor]] = {
    ("silu", "swiglu"): functional.silu,
    ("gelu", "geglu"): functional.gelu,
    ("gelu-tanh", "geglu-tanh"): partial(functional.gelu, approximate="tanh"),
    ("relu2", "reglu2"): lambda x: x.relu().square(),
}
Activation = str | Swiglu  # as moe() takes it


def is_gated(experts: Any) -> bool:
    return getattr(experts, "has_gate", True)


def is_interleaved(experts: Any) -> bool:
    """Whether the rows of gate and up alternate."""
    return is_gated(experts) and not getattr(experts, "is_concatenated", True)


def activate(experts: Any, sums: Tensor) -> Tensor:
    """By the module's own code."""
    if not is_gated(experts):
        return experts.act_fn(sums)
    if hasattr(experts, "_apply_gate"):
        return experts._apply_gate(sums)
    gate, up = sums.chunk(2, -1)
    return experts.act_fn(gate) * up


def find_activation(experts: Any) -> Activation | None:
    """Tries values from 0.01 to a million, so that a clamp shows. None if moe() has no such activation."""
    sizes = torch.cat([torch.linspace(0.01, 4, 9, device="cpu"), torch.logspace(0.7, 6, 9, device="cpu")]).double()
    values = torch.cat([-sizes, sizes])
    gate, up = torch.cartesian_prod(values, values).T
    sums = torch.stack([gate, up], int(is_interleaved(experts))).flatten() if is_gated(experts) else gate
    found = activate(experts, sums[None].clone())[0]
    candidates = _candidates(experts, gate, up if is_gated(experts) else None)
    return next((each for each, expected in candidates if torch.allclose(found, expected, 1e-5, 1e-5)), None)


def _candidates(experts: Any, gate: Tensor, up: Tensor | None) -> Iterator[tuple[Activation, Tensor]]:
    for (ungated, gated), function in _FUNCTIONS.items():
        yield (ungated, function(gate)) if up is None else (gated, function(gate) * up)
    numbers = [float(value) for value in vars(experts).values() if type(value) in (int, float) and value > 0]
    for slope, limit, offset in itertools.product([1.0, *numbers], [0.0, *numbers], (0.0, 1.0)):
        if up is not None:
            bound = limit or math.inf
            clamped = gate.clamp(max=bound)
            expected = clamped * (slope * clamped).sigmoid() * (up.clamp(-bound, bound) + offset)
            yield Swiglu(slope, limit, offset), expected
