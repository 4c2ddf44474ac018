"""The library's table of encodings and formats, read once, since torch.compile cannot trace a call into it."""

from collections.abc import Sequence
from ctypes import POINTER, Structure, byref, c_size_t
from typing import NamedTuple, TypeVar

from matmill._native import abi

_Row = TypeVar("_Row", bound=Structure)


class Encoding(NamedTuple):
    """See matmill_encoding_traits. Types go by their names in abi.TYPES."""

    code: int
    value_types: tuple[str, ...]
    scale_types: tuple[str, ...]
    block: tuple[int, int]  # the rows and columns that share a scale; 0 stands for all of them
    grouped: bool
    zero_points: bool
    tensor_scale: bool
    packs: bool


class Format(NamedTuple):
    """See matmill_format_traits."""

    x: str
    weights: tuple[str, ...]  # a plain w is quantized to the first
    plain_types: tuple[str, ...]


def _rows(function: str, kind: type[_Row]) -> list[_Row]:
    table, count = POINTER(kind)(), c_size_t()
    abi.check(getattr(abi.library, function)(byref(table), byref(count)))
    return [table[index] for index in range(count.value)]


def _members(bits: int, names: Sequence[str]) -> tuple[str, ...]:
    return tuple(name for index, name in enumerate(names) if bits >> index & 1)


ENCODINGS = {
    row.name.decode(): Encoding(
        code,
        _members(row.value_types, abi.TYPES),
        _members(row.scale_types, abi.TYPES),
        (row.block_rows, row.block_cols),
        *map(bool, (row.grouped, row.zero_points, row.tensor_scale, row.packs)),
    )
    for code, row in enumerate(_rows("matmill_encodings", abi.EncodingTraits))
}
ENCODING_NAMES = tuple(ENCODINGS)
FOUR_BIT = tuple(name for name, encoding in ENCODINGS.items() if encoding.value_types[0] in ("u4", "e2m1"))

FORMATS = {
    row.name.decode(): Format(
        ENCODING_NAMES[row.x],
        (ENCODING_NAMES[row.w], *_members(row.other_weights, ENCODING_NAMES)),
        _members(row.plain_types, abi.TYPES),
    )
    for row in _rows("matmill_formats", abi.FormatTraits)
}
# For a 4-bit encoding, the format that multiplies it by FP8 activations.
W4A8 = {row.weights[0]: name for name, row in FORMATS.items() if row.x == "fp8-row" and row.weights[0] in FOUR_BIT}
