"""Times F.linear in a CUDA graph with and without matmill.intercept(): decode, and training with its gradients."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

import matmill
from matmill.bench._timing import Rotation, time_in_turns

DEVICE = torch.device("cuda")
METHOD = {"warmup": 0, "iterations": None, "window_ms": 3, "rest_ms": 20, "windows": 5}
LLAMA_8B = [(6144, 4096), (4096, 4096), (14336, 4096), (4096, 14336)]
COLD_BYTES = 400_000_000


def decode(x: Tensor, w: Tensor) -> object:
    return torch.nn.functional.linear(x.detach(), w.detach())


def train(grad: Tensor, x: Tensor, w: Tensor) -> object:
    x, w = x.detach().requires_grad_(), w.detach().requires_grad_()
    return torch.autograd.grad(torch.nn.functional.linear(x, w), (x, w), grad)


def main() -> None:
    normal = partial(torch.randn, device=DEVICE, dtype=torch.bfloat16)
    for m in (1, 16, 64, 256, 16384):
        for n, k in LLAMA_8B:
            trains = m > 256
            step: Callable[[Tensor, Tensor], object] = partial(train, normal(m, n)) if trains else decode
            run, weights = (
                partial(step, normal(m, k)),
                [normal(n, k) for _ in range(2 if trains else COLD_BYTES // (2 * n * k) + 1)],
            )
            rotations = [Rotation(run, weights, DEVICE)]
            with matmill.intercept():
                rotations.append(Rotation(run, weights, DEVICE))
            stock, ours = (estimate.median for estimate in time_in_turns(rotations, METHOD, DEVICE))
            case = f"{'train' if trains else 'decode'} {m}x{n}x{k}"
            print(f"{case:26}{stock:9.1f} us{ours:9.1f} us{stock / ours:7.3f}x")


if __name__ == "__main__":
    main()
