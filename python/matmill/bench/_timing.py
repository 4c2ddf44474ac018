"""The method of `matmill bench`: graph replays timed by events, in short windows that contenders take in turns."""

import math
import statistics
import time
from collections.abc import Callable, Sequence
from itertools import accumulate
from typing import Any, NamedTuple

import torch


class Estimate(NamedTuple):
    median: float
    ci95: float  # half the width of the median's interval, between two order statistics


def estimate(samples: list[float]) -> Estimate:
    ordered, count = sorted(samples), len(samples)
    tails = accumulate(math.comb(count, below) / 2**count for below in range(count))
    dropped = max(sum(tail <= 0.025 for tail in tails) - 1, 0)
    return Estimate(statistics.median(ordered), (ordered[-1 - dropped] - ordered[dropped]) / 2)


class Rotation:
    """One call on each copy of a weight."""

    def __init__(self, run: Callable[[Any], object], weights: Sequence[Any], device: torch.device) -> None:
        self._run, self._weights = run, weights
        self._graph = torch.cuda.CUDAGraph() if device.type == "cuda" else None
        self._call_each()
        if self._graph is not None:
            with torch.cuda.graph(self._graph):
                self._call_each()

    def __len__(self) -> int:
        return len(self._weights)

    def _call_each(self) -> None:
        for weight in self._weights:
            self._run(weight)

    def time_us(self, repeats: int) -> float:
        """Per call."""
        if self._graph is None:
            began = time.perf_counter()
            for _ in range(repeats):
                self._call_each()
            return (time.perf_counter() - began) * 1e6 / (repeats * len(self))
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        self._graph.replay()  # so that the first timed replay does not wait for its launch
        start.record()
        for _ in range(repeats):
            self._graph.replay()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) * 1e3 / (repeats * len(self))


def _settle_launch_latency(device: torch.device) -> None:
    """Bursts of ordinary launches leave the card in the slower of its two states, as in the command."""
    if device.type != "cuda":
        return
    scratch, streams = torch.zeros(2**16, device=device), (torch.cuda.current_stream(), torch.cuda.Stream())
    for burst in range(24):
        torch.cuda.synchronize()
        with torch.cuda.stream(streams[burst % 2]):
            for _ in range(16):
                scratch.add_(0)
    torch.cuda.synchronize()


def time_in_turns(rotations: list[Rotation], method: dict[str, Any], device: torch.device) -> list[Estimate]:
    def repeats_for(rotation: Rotation) -> int:
        rotation.time_us(max(1, math.ceil(method["warmup"] / len(rotation))))
        if method["iterations"]:
            return math.ceil(method["iterations"] / len(rotation))
        return max(1, int(method["window_ms"] * 1e3 / max(rotation.time_us(1) * len(rotation), 1)))

    def window(rotation: Rotation, repeats: int) -> float:
        time.sleep(method["rest_ms"] / 1e3)
        return rotation.time_us(repeats)

    _settle_launch_latency(device)
    counts = [repeats_for(rotation) for rotation in rotations]
    rounds = [list(map(window, rotations, counts)) for _ in range(method["windows"])]
    return [estimate(list(samples)) for samples in zip(*rounds, strict=True)]
