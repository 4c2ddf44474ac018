"""The Hadamard transform of quantize(hadamard=True), for the other operand of a product and for decoding."""

import torch
from torch import Tensor

_RUN = 16
_NEGATED = 0xD7E8  # bit i is set if value i of a run changes its sign


def rotate(t: Tensor) -> Tensor:
    """With the quantizer's own bits."""
    return _butterflies(_runs(t) * _factors(t)).flatten(-2).to(t.dtype)


def unrotate(t: Tensor) -> Tensor:
    return (_butterflies(_runs(t)) * _factors(t)).flatten(-2).to(t.dtype)


def _runs(t: Tensor) -> Tensor:
    return t.float().unflatten(-1, (t.shape[-1] // _RUN, _RUN))


def _factors(like: Tensor) -> Tensor:
    """Made on the device, since a copy from the host could not be captured in a graph."""
    places = torch.arange(_RUN, device=like.device)
    return torch.where((torch.full_like(places, _NEGATED) >> places) % 2 == 1, -0.25, 0.25).float()


def _butterflies(runs: Tensor) -> Tensor:
    for distance in (1, 2, 4, 8):
        first, second = runs.unflatten(-1, (_RUN // (2 * distance), 2, distance)).unbind(-2)
        runs = torch.stack((first + second, first - second), -2).flatten(-3)
    return runs
