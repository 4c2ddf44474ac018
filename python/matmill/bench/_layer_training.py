"""Times a mixture-of-experts layer's forward and backward passes, eagerly, as a training loop runs them."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

import matmill
from matmill.bench._models import STOCK
from matmill.bench._timing import estimate

_MOST_ERRORS = {"bf16": 0.03, "fp8-block": 0.12}  # from the stock gradients, in the Frobenius norm
_WINDOWS = 7
_STEPS = 5  # in each window


class LayerShape(NamedTuple):
    tokens: int
    experts: int
    top_k: int
    hidden: int
    intermediate: int


def _stock_layer(x: Tensor, up: Tensor, down: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
    owners, pairs = ids.flatten().sort()
    ends = torch.searchsorted(owners, torch.arange(len(up), device=x.device), right=True, out_int32=True)
    gate, value = torch._grouped_mm(x[pairs // ids.shape[1]], up.mT, ends).chunk(2, -1)
    outputs = torch._grouped_mm(functional.silu(gate) * value, down.mT, ends)
    return (outputs[pairs.argsort()].unflatten(0, ids.shape) * weights[..., None].to(x.dtype)).sum(1)


def _steps(shape: LayerShape, device: torch.device, backend: str | None) -> dict[str, Callable[[], tuple[Tensor, ...]]]:
    tokens, experts, top_k, hidden, intermediate = shape
    normal = partial(torch.randn, device=device, dtype=torch.bfloat16)
    weights, ids = normal(tokens, experts).float().softmax(-1).topk(top_k)
    up = normal(experts, 2 * intermediate, hidden).div_(hidden**0.5)
    down = normal(experts, hidden, intermediate).div_(intermediate**0.5)
    x, grad = normal(tokens, hidden), normal(tokens, hidden)
    leaves = [t.requires_grad_() for t in (x, up, down, weights)]

    def step(layer: Callable[..., Tensor]) -> tuple[Tensor, ...]:
        return torch.autograd.grad(layer(x, up, down, ids, weights), leaves, grad)

    layers = {
        STOCK: _stock_layer,
        **{format: partial(matmill.moe, format=format, backend=backend) for format in _MOST_ERRORS},
    }
    return {name: partial(step, layer) for name, layer in layers.items()}  # type: ignore[arg-type]


def _window_us(step: Callable[[], object], device: torch.device) -> float:
    synchronize = torch.get_device_module(device).synchronize
    synchronize()
    began = time.perf_counter()
    for _ in range(_STEPS):
        step()
    synchronize()
    return (time.perf_counter() - began) * 1e6 / _STEPS


def _peak_bytes(step: Callable[[], object], device: torch.device) -> int | None:
    """Beyond the inputs, and with the gradients."""
    if device.type != "cuda":
        return None
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step()
    return torch.cuda.max_memory_allocated() - before


def measure_layer(shape: LayerShape, device: torch.device, backend: str | None) -> list[dict[str, Any]]:
    """A row for the stock layer, and one for each format. A wrong one is not timed."""
    steps = _steps(shape, device, backend)
    expected = steps[STOCK]()
    rows: list[dict[str, Any]] = []
    for name, step in steps.items():
        pairs = zip(step(), expected, strict=True)
        error = float(torch.stack([(a - b).float().norm() / b.float().norm() for a, b in pairs]).max())
        rows.append({"recipe": name, "error": error, "status": "ok" if error <= _MOST_ERRORS.get(name, 1) else "wrong"})
    right = [row for row in rows if row["status"] == "ok"]
    windows = [[_window_us(steps[row["recipe"]], device) for row in right] for _ in range(_WINDOWS)]
    flops = 18 * shape.tokens * shape.top_k * shape.hidden * shape.intermediate
    for row, samples in zip(right, zip(*windows, strict=True), strict=True):
        us, ci95 = estimate(list(samples))
        row |= {"time_us": us, "ci95_us": ci95, "tflops": flops / us / 1e6}
        row |= {"speedup": right[0]["time_us"] / us, "peak_bytes": _peak_bytes(steps[row["recipe"]], device)}
    return rows
