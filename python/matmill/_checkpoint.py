"""Reading checkpoints."""

import ctypes
import json
import os
import weakref
from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from matmill._arguments import check_tensor
from matmill._native import abi
from matmill._native.formats import ENCODING_NAMES
from matmill._native.layout import DTYPES, VIEW_NAMES, Layout
from matmill._reordered import ReorderedWeight
from matmill._tensor import QuantizedTensor

Weight = Tensor | ReorderedWeight

_STORED_TYPES = {
    torch.bool: "BOOL",
    torch.uint8: "U8",
    torch.int8: "I8",
    torch.int16: "I16",
    torch.int32: "I32",
    torch.int64: "I64",
    torch.float4_e2m1fn_x2: "U8",
    torch.float8_e4m3fn: "F8_E4M3",
    torch.float8_e5m2: "F8_E5M2",
    torch.float8_e8m0fnu: "F8_E8M0",
    torch.float16: "F16",
    torch.bfloat16: "BF16",
    torch.float32: "F32",
    torch.float64: "F64",
}


def load(
    path: str | os.PathLike[str] | Mapping[str, Tensor],
    device: torch.device | str | int = "cpu",
    *,
    quantization_config: Mapping[str, object] | None = None,
) -> Mapping[str, Weight]:
    """The weights of a checkpoint, by the names that they have in the unquantized model.

    Each is read when it is looked up: as a plain tensor, as a QuantizedTensor with the checkpoint's own codes and
    scales, or, if it was quantized in act-order, as a ReorderedWeight. A lookup raises if its file has been changed.

    Args:
        path: A model's folder, a .safetensors file, or the .index.json of shards. Or tensors on any device, named and
            laid out as in a file: one layer's "qweight", "qzeros" and "scales" give "weight".
        quantization_config: For tensors: the object of that name in the model's config.json.
    """
    if isinstance(path, Mapping):
        arrays = {name: _on_host(name, tensor) for name, tensor in path.items()}
        return _Checkpoint(_open_arrays(arrays, quantization_config), torch.device(device), arrays)
    if quantization_config is not None:
        raise ValueError("quantization_config goes with tensors; files take theirs from the config.json beside them")
    target, handle = torch.device(device), ctypes.c_void_p()
    abi.check(abi.library.matmill_checkpoint_open(_c_text(os.fsencode(os.path.expanduser(path))), ctypes.byref(handle)))
    return _Checkpoint(handle, target)


def _c_text(text: bytes) -> bytes:
    if b"\0" in text:
        raise ValueError(f"{text!r} holds a null byte")
    return text


def _on_host(name: str, tensor: Tensor) -> Tensor:
    check_tensor(name, tensor, tuple(_STORED_TYPES))
    if isinstance(tensor, QuantizedTensor) or tensor.is_meta or tensor.dim() > 8:
        raise ValueError(f"{name} must be an ordinary tensor that has values, of at most 8 dimensions")
    return tensor.detach().cpu().contiguous()


def _open_arrays(arrays: Mapping[str, Tensor], config: Mapping[str, object] | None) -> ctypes.c_void_p:
    named, handle = (abi.NamedArray * len(arrays))(), ctypes.c_void_p()
    for array, (name, tensor) in zip(named, arrays.items(), strict=True):
        array.name, array.dtype = _c_text(name.encode()), _STORED_TYPES[tensor.dtype].encode()
        array.dimensions, array.shape[: tensor.dim()], array.data = tensor.dim(), tensor.shape, tensor.data_ptr()
    text = None if config is None else json.dumps(dict(config), default=str).encode()
    abi.check(abi.library.matmill_checkpoint_open_arrays(named, len(named), text, ctypes.byref(handle)))
    return handle


class _Checkpoint(Mapping[str, Weight]):
    def __init__(self, handle: ctypes.c_void_p, device: torch.device, memory: object = None) -> None:
        """`memory` is what the library reads from, and must live as long."""
        self._handle, self._device, self._memory = handle, device, memory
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
