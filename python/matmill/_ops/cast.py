"""The operators that cast a matrix, or a stack of them, to FP8 for training: as it is, and transposed."""

from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor

from matmill._native import abi
from matmill._native.conversions import delayed_options, run_quantizer
from matmill._native.layout import Layout, Operand, cached_layout
from matmill._ops.dispatch import define

_ROW_MULTIPLE = 16  # FP8 tensor cores take rows of whole 16 bytes
_LEAST_AMAX = 2.0**-60  # the usual floor of 1e-4 would flush small gradients to zero
_SAMPLES = 32
# A row for each recent cast, newest first: samples of the layer's input, then the state's scale and newest record.
LOG_SHAPE = (256, _SAMPLES + 2)


class Cast(NamedTuple):
    """Operators take it as text."""

    format: str
    type: str = "e4m3"
    both_ways: bool = True
    pads: bool = True  # the transposed rows end in zeros, up to a length that tensor cores take

    def text(self) -> str:
        return f"{self.format},{self.type},{self.both_ways},{self.pads}"

    def layout(self) -> str:
        return Layout(self.format, self.type).text()

    def operand(self, codes: Tensor, scales: Tensor) -> Operand:
        return Operand([codes, scales], list(codes.shape), self.layout())


@cache
def _parse(text: str) -> Cast:
    format, type, *flags = text.split(",")
    return Cast(format, type, *(flag == "True" for flag in flags))


def _allocate(t: Tensor, text: str, *_: Any) -> list[Tensor]:
    """Codes and scales, and then those of the transpose."""
    how, (*stack, rows, cols) = _parse(text), t.shape
    padded = (rows + _ROW_MULTIPLE - 1) // _ROW_MULTIPLE * _ROW_MULTIPLE if how.pads else rows
    parts = []
    for shape in [(*stack, rows, cols), (*stack, cols, padded)][: 1 + how.both_ways]:
        codes, scales = cached_layout(how.layout()).parts(shape)
        parts.append(t.new_empty(codes.shape, dtype=codes.dtype))
        if how.format == "fp8-group":  # column-major, as cuBLASLt reads them
            parts.append(t.new_empty([*stack, *scales.shape[-2:][::-1]], dtype=scales.dtype).mT)
        else:
            parts.append(t.new_empty(scales.shape, dtype=scales.dtype))
    return parts


def _run(t: Tensor, text: str, options: abi.QuantizeOptions) -> list[Tensor]:
    how, rows = _parse(text), t.shape[-2]

    def new_targets() -> tuple[list[Tensor], list[Operand]]:
        parts = _allocate(t, text)
        transposed = [how.operand(parts[2][..., :rows], parts[3])] if how.both_ways else []
        return parts, [how.operand(*parts[:2]), *transposed]

    parts = run_quantizer(t, text, options, new_targets)
    if how.both_ways and parts[2].shape[-1] > rows:
        parts[2].view(torch.uint8)[..., rows:].zero_()
    return parts


def _cast(t: Tensor, text: str) -> list[Tensor]:
    if _parse(text).format == "fp8-tensor":
        return _run(t, text, abi.QuantizeOptions())
    return _run(t, text, abi.QuantizeOptions(abi.SCALE_RULES.index("ue8m0"), least_amax=_LEAST_AMAX))


def is_in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def _cast_delayed(
    t: Tensor,
    text: str,
    scale: Tensor,
    amax_history: Tensor,
    margin: int,
    most_recent: bool,
    log: Tensor | None,
    layer_input: Tensor | None,
) -> tuple[Tensor, ...]:
    """With a log, this is a cast of a forward pass."""
    if log is not None and layer_input is not None:
        scale, amax_history = repeatable(scale, amax_history, log, layer_input)
    parts = _run(t, text, delayed_options(t, scale, amax_history, margin, most_recent))
    torch.autograd.graph.increment_version((scale, amax_history))
    return tuple(parts)


def repeatable(scale: Tensor, amax_history: Tensor, log: Tensor, witness: Tensor) -> tuple[Tensor, Tensor]:
    """The state for a cast of a forward pass. One that runs inside a backward pass is being repeated for activation
    checkpointing: it must use the first one's scale, and is no new step, so it gets a copy from the log."""
    samples = witness.reshape(-1)[:: witness.numel() // _SAMPLES + 1].float()
    if is_in_backward():
        return _logged_state(log, samples).split(1)
    write_log(log, samples, log[0, len(samples) : _SAMPLES], scale, amax_history[:1])
    return scale, amax_history


def write_log(log: Tensor, *row: Tensor) -> None:
    log.copy_(torch.cat([*row, log[:-1].flatten()]).view(LOG_SHAPE))


def _logged_state(log: Tensor, samples: Tensor) -> Tensor:
    """Finds the first pass by its input, so that passes may be repeated in any order, as in a pipeline. Of those with
    equal inputs it takes the newest that has not been repeated yet, which it then marks by a negative scale."""
    scales = log[:, _SAMPLES]
    matches = torch.threshold((log[:, : len(samples)] == samples).sum(1), len(samples) // 2, 0)  # fewer are chance
    index = (2 * matches + ~scales.signbit()).argmax().view(1)
    state = log.index_select(0, index)[0, _SAMPLES:].abs()
    scales.index_copy_(0, index, -state[:1])
    return state


cast = define("cast", "(Tensor t, str text) -> Tensor[]", _cast, _allocate)
cast_delayed = define(
    "cast_delayed",
    "(Tensor t, str text, Tensor(a!) scale, Tensor(b!) amax_history, SymInt margin, bool most_recent, "
    "Tensor(c!)? log, Tensor? layer_input) -> (Tensor, Tensor, Tensor, Tensor)",
    _cast_delayed,
    lambda *arguments: tuple(_allocate(*arguments)),
)


def cast_rows(t: Tensor) -> Operand:
    """An input or a gradient, by the block recipe."""
    how = Cast("fp8-group", both_ways=False)
    return how.operand(*cast(t.detach(), how.text()))


def cast_weight(w: Tensor, both_ways: bool = True) -> tuple[Operand, Operand]:
    """The same blocks in w's shape: contiguous along k and then, if `both_ways`, along n, for the backward pass."""
    lies_transposed = w.stride(-1) != 1 and w.stride(-2) == 1
    how = Cast("fp8-block", both_ways=both_ways or lies_transposed, pads=False)
    parts = cast(w.detach().mT if lies_transposed else w.detach(), how.text())
    straight = how.operand(*parts[-2:] if lies_transposed else parts[:2])
    if not how.both_ways:
        return straight, straight
    return straight, how.operand(*parts[:2] if lies_transposed else parts[2:]).transposed()
