"""Checks whose errors name the argument."""

from collections.abc import Collection
from difflib import get_close_matches

import torch
from torch import Tensor

FLOATS = (torch.float32, torch.float16, torch.bfloat16)
FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)


def check_choice(name: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        nearest = get_close_matches(str(value).lower().replace("_", "-"), choices, n=1)
        hint = f"; did you mean {nearest[0]!r}?" if nearest else ""
        raise ValueError(f"{name} is {value!r}; it must be one of {', '.join(choices)}{hint}")


def check_dtype(name: str, dtype: object, dtypes: tuple[torch.dtype, ...]) -> None:
    if dtype not in dtypes:
        raise TypeError(f"{name} is {dtype}; it must be {' or '.join(map(str, dtypes))}")


def check_tensor(name: str, value: object, dtypes: tuple[torch.dtype, ...] = FLOATS) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} is a {type(value).__name__}; it must be a torch.Tensor")
    if value.layout != torch.strided or value.is_nested:
        raise TypeError(f"{name} is sparse or nested; it must be dense")
    check_dtype(name, value.dtype, dtypes)


def check_dims(name: str, tensor: Tensor, dims: tuple[int, ...], expected: str) -> None:
    if tensor.dim() not in dims:
        raise ValueError(f"{name} has shape {list(tensor.shape)}; it must be {expected}")


def check_shape(name: str, tensor: Tensor, *shapes: list[int]) -> None:
    for shape in shapes:
        if tensor.dim() == len(shape) and list(tensor.shape) == shape:
            return
    raise ValueError(f"{name} has shape {list(tensor.shape)}; it must be {' or '.join(map(str, shapes))}")


def check_devices(device: torch.device, **tensors: Tensor | None) -> None:
    for name, tensor in tensors.items():
        if tensor is not None and tensor.device != device:
            raise ValueError(f"{name} is on {tensor.device}; it must be on {device}, like the first argument")


def check_memory(name: str, tensor: Tensor) -> None:
    """Sharding frees a parameter's storage and leaves its views their shapes."""
    reach = sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    needed, held = (tensor.storage_offset() + reach + 1) * tensor.itemsize, tensor.untyped_storage().nbytes()
    if tensor.numel() and held < needed:
        raise ValueError(f"{name} needs {needed} bytes, but its storage was freed or shrunk to {held}; restore it")
