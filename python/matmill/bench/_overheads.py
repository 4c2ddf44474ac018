"""What the Python layer costs: host time, the first call, and time inside a graph."""

import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from torch import Tensor

import matmill
from matmill.bench._cases import Row

_CALLS_PER_BURST = 100  # few enough that the launch queue never fills and makes the host wait
_BURSTS = 41
_LAYERS = 16


def report_overheads(rows: list[Row], device: torch.device) -> dict[str, float]:
    figures = {}
    print("\nHost time of an eager call, against torch.nn.functional.linear in bf16:")
    for m, format in ((16, "bf16"), (16, "int4"), (1024, "bf16")):
        x, w = _operands(m, device)
        weight = w if format == "bf16" else matmill.pack(matmill.quantize(w, format))
        ours, theirs = _host_us([partial(matmill.linear, x, weight), partial(torch.nn.functional.linear, x, w)], device)
        figures[f"host_time_ratio_{format}_m{m}"] = ours / theirs
        where = matmill.explain(x, weight).backend
        print(f"  {format}, m = {m}, on {where}: {ours:.2f} us / {theirs:.2f} us = {ours / theirs:.2f}")

    figures |= _report_stacks(device)

    figures["first_call_s"], compiled = _first_call_in_new_process(device)
    print(f"First call, with empty caches and a context: {figures['first_call_s']:.3f} s, {compiled} kernels compiled")

    ratios = [row["time_us"] / row["command_time_us"] for row in rows if row["chosen"] and row["status"] == "ok"]
    if ratios:
        figures |= {"graph_time_ratio": statistics.geometric_mean(ratios), "worst_graph_time_ratio": max(ratios)}
        print(f"Time over `matmill bench`'s: {figures['graph_time_ratio']:.3f} (worst {max(ratios):.3f})")
    return figures


@torch.inference_mode()
def _report_stacks(device: torch.device) -> dict[str, float]:
    """A compiled function costs time of its own, which a model spreads over its layers, each with its own weight."""
    size = 512 if device.type == "cuda" else 2
    x, w, experts = (
        torch.randn(shape, dtype=torch.bfloat16, device=device)
        for shape in ((16, size), (size, size), (8, 2 * size, size))
    )
    gates, ids = torch.rand(16, 8, device=device).topk(2)
    down = matmill.quantize(experts[:, :size], "fp8-block")
    layers: dict[str, tuple[Callable[[Tensor, Tensor], Tensor], Tensor]] = {
        "stock": (torch.nn.functional.linear, w),
        "int4": (matmill.linear, matmill.pack(matmill.quantize(w, "int4"))),
        "fp8-block": (partial(matmill.linear, format="fp8-block"), matmill.quantize(w, "fp8-block")),
        "moe": (
            lambda x, up: matmill.moe(x, up, down, ids, gates, format="fp8-block"),
            matmill.quantize(experts, "fp8-block"),
        ),
    }
    figures = {}
    for mode, stack in (("eager", _stack), ("compiled", torch.compile(_stack, fullgraph=True, dynamic=False))):
        print(f"Host time of each of {_LAYERS} {mode} layers, against the same:")
        calls = [partial(stack, layer, [w.clone() for _ in range(_LAYERS)], x) for layer, w in layers.values()]
        theirs, *times = (time / _LAYERS for time in _host_us(calls, device, calls_per_burst=2))
        for name, ours in zip(list(layers)[1:], times, strict=True):
            figures[f"host_time_ratio_{name}_{mode}"] = ours / theirs
            print(f"  {name}: {ours:.2f} us / {theirs:.2f} us = {ours / theirs:.2f}")
    return figures


def _stack(layer: Callable[[Tensor, Tensor], Tensor], weights: list[Tensor], x: Tensor) -> Tensor:
    for w in weights:
        x = layer(x, w)
    return x


def time_first_call(device: torch.device) -> float:
    x, w = _operands(16, device)
    _synchronize(device)
    began = time.perf_counter()
    matmill.linear(x, w)
    _synchronize(device)
    return time.perf_counter() - began


def _operands(m: int, device: torch.device) -> tuple[Tensor, Tensor]:
    n, k = (1280, 8192) if device.type == "cuda" else (2, 8)  # on the CPU, the product itself is host time
    x, w = (torch.randn(rows, k, dtype=torch.bfloat16, device=device) for rows in (m, n))
    return x, w


def _synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def _host_us(
    calls: Sequence[Callable[[], Tensor]], device: torch.device, calls_per_burst: int = _CALLS_PER_BURST
) -> list[float]:
    def burst(call: Callable[[], Tensor]) -> float:
        _synchronize(device)
        began = time.perf_counter()
        for _ in range(calls_per_burst):
            call()
        return (time.perf_counter() - began) * 1e6 / calls_per_burst

    rounds = [list(map(burst, calls)) for _ in range(_BURSTS)]
    return [statistics.median(samples) for samples in zip(*rounds, strict=True)]


def _first_call_in_new_process(device: torch.device) -> tuple[float, int]:
    program = f"import torch, {__name__} as module; print(module.time_first_call(torch.device('{device}')))"
    with TemporaryDirectory() as empty:
        environment = os.environ | {"MATMILL_CACHE_DIR": empty, "CUDA_CACHE_PATH": empty}
        seconds = float(subprocess.check_output([sys.executable, "-c", program], env=environment))
        return seconds, len(list(Path(empty).glob("kernels/*")))
