"""Reading checkpoints."""

import ctypes
import os
import weakref
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from matmill._native import abi
from matmill._native.formats import ENCODING_NAMES
from matmill._native.layout import DTYPES, VIEW_NAMES, Layout
from matmill._reordered import ReorderedWeight
from matmill._tensor import QuantizedTensor

Weight = Tensor | ReorderedWeight


def load(path: str | os.PathLike[str], device: torch.device | str | int = "cpu") -> Mapping[str, Weight]:
    """The weights of a safetensors checkpoint, by the names that they have in the unquantized model.

    Each is read when it is looked up: as a plain tensor, as a QuantizedTensor with the file's own codes and scales,
    or, if it was quantized in act-order, as a ReorderedWeight. The files must not change in the meantime.

    Args:
        path: A model's folder, a .safetensors file, or the .index.json of shards.
    """
    return _Checkpoint(os.fsencode(os.path.expanduser(path)), torch.device(device))


class _Checkpoint(Mapping[str, Weight]):
    def __init__(self, path: bytes, device: torch.device) -> None:
        if b"\0" in path:
            raise ValueError(f"the path {path!r} holds a null byte")
        self._device, self._handle = device, ctypes.c_void_p()
        abi.check(abi.library.matmill_checkpoint_open(path, ctypes.byref(self._handle)))
        weakref.finalize(self, abi.library.matmill_checkpoint_close, self._handle)
        names, count = ctypes.POINTER(ctypes.c_char_p)(), ctypes.c_size_t()
        abi.check(abi.library.matmill_checkpoint_names(self._handle, ctypes.byref(names), ctypes.byref(count)))
        self._names = dict.fromkeys(names[index].decode() for index in range(count.value))

    def __reduce__(self) -> tuple[object, ...]:
        raise TypeError("an open checkpoint cannot be copied or pickled; dict() of it can")

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def __contains__(self, name: object) -> bool:
        return name in self._names

    def __getitem__(self, name: str) -> Weight:
        if name not in self._names:
            raise KeyError(name)
        loaded = abi.LoadedWeight()
        abi.check(abi.library.matmill_checkpoint_load(self._handle, name.encode(), ctypes.byref(loaded)))
        try:
            return _weight(loaded, self._device)
        finally:
            abi.library.matmill_loaded_weight_free(ctypes.byref(loaded))


def _weight(loaded: abi.LoadedWeight, device: torch.device) -> Weight:
    def copy(address: int, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
        host = torch.empty(shape, dtype=dtype, device="cpu")
        ctypes.memmove(host.data_ptr(), address, host.nbytes)
        return host.to(device)

    tensor, shape = loaded.tensor, loaded.shape[: loaded.dimensions]
    format, value_type = ENCODING_NAMES[tensor.encoding], abi.TYPES[tensor.values.type]
    if format == "plain":
        return copy(tensor.values.data, shape, DTYPES[value_type])
    if format == "int4":
        layout = Layout(format, abi.TYPES[tensor.scales.type], tensor.group_size, bool(tensor.asymmetric))
    else:
        layout = Layout(format, "" if value_type == "e2m1" else value_type, divisor=str(tensor.tensor_divisor))
    parts = [copy(getattr(tensor, VIEW_NAMES[part.name]).data, part.shape, part.dtype) for part in layout.parts(shape)]
    weight = QuantizedTensor(parts, shape, layout.text(), torch.float16 if layout.type == "f16" else torch.bfloat16)
    if not loaded.column_order:
        return weight
    return ReorderedWeight(weight, copy(loaded.column_order, shape[-1:], torch.int32))
