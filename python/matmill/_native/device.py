"""A tensor's device, stream and scratch memory, as the library takes them."""

from collections.abc import Callable
from functools import cache, partial

import torch
from torch import Tensor
from torch._C._dynamo import guards

from matmill._native import abi


def ordinal(device: torch.device) -> int:
    if device.type not in ("cpu", "cuda"):
        raise ValueError(f"the tensors are on {device}; matmill takes CPU and CUDA tensors")
    return abi.CPU if device.type == "cpu" else device.index


@cache
def stream_getter(device: torch.device) -> Callable[[], int]:
    # torch.cuda.current_stream() builds a Stream object, which takes several microseconds.
    return int if ordinal(device) == abi.CPU else partial(torch._C._cuda_getCurrentRawStream, device.index)


def allocator(
    device: torch.device, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype
) -> Callable[[], Tensor]:
    """Makes empty tensors as compiled graphs do, in a third of torch.empty()'s time."""
    if device.type == "cpu":
        return partial(guards._empty_strided_cpu, shape, strides, dtype)  # type: ignore[attr-defined]
    index, current, on_current = device.index, torch._C._cuda_getDevice, guards._empty_strided_cuda  # type: ignore[attr-defined]

    def allocate() -> Tensor:
        if current() == index:
            return on_current(shape, strides, dtype)
        return torch.empty_strided(shape, strides, dtype=dtype, device=device)

    return allocate


def context(device: torch.device, workspace_bytes: int = 0) -> abi.Context:
    """The current stream, and a workspace from PyTorch's allocator that lives as long as the result.

    Dropping it right after a launch is safe: the allocator hands the block out again only on the same stream.
    """
    result = abi.Context(stream_getter(device)())
    if workspace_bytes:
        result.owner = torch.empty(workspace_bytes, dtype=torch.uint8, device=device)
        result.workspace, result.workspace_bytes = result.owner.data_ptr(), workspace_bytes
    return result
