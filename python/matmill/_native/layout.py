"""How a matrix is stored: which tensors hold it, and how the library is told of them."""

import math
import operator
from collections.abc import Iterator, Sequence
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from matmill._arguments import check_devices, check_memory, check_shape, check_tensor
from matmill._native import abi
from matmill._native.formats import ENCODINGS, FOUR_BIT

TYPE_NAMES = {
    torch.float32: "f32",
    torch.float16: "f16",
    torch.bfloat16: "bf16",
    torch.float8_e4m3fn: "e4m3",
    torch.float8_e5m2: "e5m2",
    torch.int32: "i32",
    torch.int64: "i64",
}
DTYPES = {name: dtype for dtype, name in TYPE_NAMES.items()}
PART_NAMES = ("codes", "scales", "zero_points", "tensor_scale")
VIEW_NAMES = dict(zip(PART_NAMES, ("values", *PART_NAMES[1:]), strict=True))  # in a matmill_tensor

_TYPE_CODES = {name: code for code, name in enumerate(abi.TYPES)}
SLAB_ROWS = 64  # a packed weight lies in runs of this many rows
_STORAGE_ALIGNMENT = 256


class Part(NamedTuple):
    name: str
    shape: list[int]
    dtype: torch.dtype


class Layout(NamedTuple):
    """All that describes a matrix, apart from its sizes. Operators take it as text, which tracing keeps constant."""

    format: str
    type: str = ""  # of FP8 codes or of int4's scales
    group_size: int = 0
    asymmetric: bool = False
    divisor: str = "1.0"  # of nvfp4; torch.compile would make a float symbolic
    packed: bool = False
    rotated: bool = False  # by the Hadamard transform, which the library leaves to its caller
    scale_per_row: bool = False  # of nvfp4: each row has its own tensor scale

    def text(self) -> str:
        flags = f"{self.packed},{self.rotated},{self.scale_per_row}"
        return f"{self.format},{self.type},{self.group_size},{self.asymmetric},{self.divisor},{flags}"

    def part_names(self) -> list[str]:
        present = (True, not self.packed, self.asymmetric and not self.packed, ENCODINGS[self.format].tensor_scale)
        return [PART_NAMES[i] for i in range(len(PART_NAMES)) if present[i]]

    def parts(self, shape: Sequence[int]) -> list[Part]:
        """The tensors of a quantized matrix. Sizes may be symbolic, unless it is packed."""
        *stack, rows, cols = shape
        encoding = ENCODINGS[self.format]
        block = (1, self.group_size) if encoding.grouped else encoding.block
        blocks = [*stack, _count(rows, block[0]), _count(cols, block[1])]
        if self.packed:
            codes = Part("codes", [_packed_bytes(self, shape)], torch.uint8)
        elif self.format in FOUR_BIT:
            codes = Part("codes", [*stack, rows, _count(cols, 2)], torch.uint8)
        else:
            codes = Part("codes", [*stack, rows, cols], DTYPES[self.type])
        every = (
            codes,
            Part("scales", blocks, DTYPES.get(self.view_types()[1], torch.uint8)),
            Part("zero_points", blocks, torch.uint8),
            Part("tensor_scale", [*stack, rows, 1] if self.scale_per_row else stack, torch.float32),
        )
        return [part for part in every if part.name in self.part_names()]

    def view_types(self) -> tuple[str, str, str, str]:
        values, scales = ENCODINGS[self.format].value_types, ENCODINGS[self.format].scale_types
        return self.type if len(values) > 1 else values[0], self.type if len(scales) > 1 else scales[0], "u8", "f32"


PLAIN = Layout("plain").text()


def parse_layout(text: str) -> Layout:
    format, type, group_size, asymmetric, divisor, *flags = text.split(",")
    return Layout(format, type, int(group_size), asymmetric == "True", divisor, *[flag == "True" for flag in flags])


cached_layout = cache(parse_layout)  # for code that torch.compile does not trace


class Operand(NamedTuple):
    """A plain or quantized matrix, or a stack of them, as the operators take it."""

    parts: list[Tensor]
    shape: list[int]
    layout: str

    def text(self) -> str:
        """The layout, and the last sizes if the codes do not show them. A trace keeps those constant."""
        layout = parse_layout(self.layout)
        hidden = self.shape if layout.packed else self.shape[-1:] if layout.format in FOUR_BIT else []
        return " ".join([self.layout, *[f"{operator.index(size)}" for size in hidden]])

    def transposed(self) -> "Operand":
        """The same memory, of one that is plain or fp8-block."""
        return Operand(
            [part.mT for part in self.parts], [*self.shape[:-2], self.shape[-1], self.shape[-2]], self.layout
        )


def parse_operand(text: str, tensors: Iterator[Tensor]) -> Operand:
    layout, *hidden = text.split()
    parts = [next(tensors) for _ in slots_of(layout)]
    shown = parts[0].shape[:-1] if hidden else parts[0].shape
    return Operand(parts, [*shown, *map(int, hidden)], layout)


@cache
def slots_of(layout: str) -> list[int]:
    """The place of each part in PART_NAMES, and in a matmill_addresses."""
    return [0] if layout == PLAIN else [PART_NAMES.index(name) for name in cached_layout(layout).part_names()]


def plain(tensor: Tensor) -> Operand:
    return Operand([tensor], list(tensor.shape), PLAIN)


def allocate(layout: str, shape: Sequence[int], like: Tensor) -> Operand:
    parts = [like.new_empty(part.shape, dtype=part.dtype) for part in cached_layout(layout).parts(shape)]
    return Operand(parts, list(shape), layout)


def check_parts(name: str, parts: list[Tensor], expected: list[Part]) -> None:
    if len(parts) != len(expected):
        raise ValueError(f"{name} has {len(parts)} tensors; it needs {', '.join(part.name for part in expected)}")
    for index, part in enumerate(expected):
        label = f"{name}.{part.name}" if name else part.name
        check_tensor(label, parts[index], (part.dtype,))
        check_shape(label, parts[index], part.shape)
        check_devices(parts[0].device, **{label: parts[index]})


def c_array(name: str, array: Tensor | None, dtype: torch.dtype, shape: list[int], device: torch.device) -> int | None:
    """The address of a dense array. One of a single element may have any shape."""
    if array is None:
        return None
    check_tensor(name, array, (dtype,))
    check_devices(device, **{name: array})
    if shape != [1] or array.numel() != 1:
        check_shape(name, array, shape)
    if not array.is_contiguous():
        raise ValueError(f"{name} has strides {array.stride()}; it must be contiguous")
    check_memory(name, array)
    return array.data_ptr()


def c_view(name: str, tensor: Tensor, strides: Sequence[int] | None = None, type: str = "") -> abi.View:
    """Missing strides are the leading ones."""
    check_memory(name, tensor)
    padded = (0, 0, 0, *(tensor.stride() if strides is None else strides))
    return abi.View(tensor.data_ptr(), _TYPE_CODES[type or TYPE_NAMES[tensor.dtype]], 0, *padded[-3:])


def c_tensor(name: str, operand: Operand, device: torch.device) -> abi.Tensor:
    """Checks the parts first, since the library cannot know how much memory lies behind a pointer."""
    if len(operand.shape) not in (2, 3):
        raise ValueError(f"{name} has shape {operand.shape}; it must have two or three dimensions")
    first = operand.parts[0]
    check_devices(device, **{name: first})
    if operand.layout == PLAIN:
        check_tensor(name, first)
        check_shape(name, first, operand.shape)
        return abi.Tensor(0, 0, *(1, *operand.shape)[-3:], c_view(name, first))

    layout = cached_layout(operand.layout)
    check_parts(name, operand.parts, layout.parts(operand.shape))
    result = _without_memory(layout, operand.shape)
    for part_name, part in zip(layout.part_names(), operand.parts, strict=True):
        strides = part.stride()
        if part_name == "tensor_scale" and not layout.scale_per_row:
            strides = (*strides, 0, 0)
        elif part_name == "codes" and layout.format in FOUR_BIT:
            if part.shape[-1] > 1 and part.numel() > 0 and strides[-1] != 1:
                raise ValueError(f"{name}.codes has strides {strides}; 4-bit codes must be contiguous along a row")
            strides = (*(2 * stride for stride in strides[:-1]), 1)
        view = c_view(f"{name}.{part_name}", part, strides, layout.view_types()[PART_NAMES.index(part_name)])
        setattr(result, VIEW_NAMES[part_name], view)
    return result


def _count(size: int, block: int) -> int:
    return (size + block - 1) // block if block else 1


def _without_memory(layout: Layout, shape: Sequence[int]) -> abi.Tensor:
    views = (abi.View(None, _TYPE_CODES[type], 0, 0, 0, 1) for type in layout.view_types())
    head = (ENCODINGS[layout.format].code, layout.group_size, *(1, *map(int, shape))[-3:])
    return abi.Tensor(*head, *views, float(layout.divisor), layout.asymmetric, layout.packed, layout.scale_per_row)


def _packed_bytes(layout: Layout, shape: Sequence[int]) -> int:
    """Of the slabs alone, so that runs of rows can be views. C's storage adds padding and the tensor scale."""
    sizes = (_without_memory(layout, [runs * SLAB_ROWS, shape[-1]]) for runs in (1 + _STORAGE_ALIGNMENT, 1))
    more, fewer = (abi.size_from("matmill_storage_bytes", tensor) for tensor in sizes)
    return math.prod(map(int, shape[:-2])) * _count(int(shape[-2]), SLAB_ROWS) * ((more - fewer) // _STORAGE_ALIGNMENT)
