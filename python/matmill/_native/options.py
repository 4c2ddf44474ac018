"""The keywords that the products share, and the recipes of the quantizers."""

import operator
from functools import cache
from typing import NamedTuple

import torch

from matmill._arguments import check_choice, check_dtype
from matmill._native import abi
from matmill._native.formats import ENCODINGS, FORMATS
from matmill._native.layout import DTYPES, TYPE_NAMES, Layout

PLAIN_FORMATS = {name: DTYPES[row.plain_types[0]] for name, row in FORMATS.items() if row.weights[0] == "plain"}


class Options(NamedTuple):
    """Operators take these as text, like a Layout."""

    format: str = ""
    backend: str = "auto"
    batch_invariant: bool = False
    constant_weights: bool = False
    fast_accumulation: bool = False
    accumulate: bool = False
    activation: str = "none"
    max_sms: int = 0

    def text(self) -> str:
        flags = f"{self.batch_invariant},{self.constant_weights},{self.fast_accumulation},{self.accumulate}"
        return f"{self.format},{self.backend},{flags},{self.activation},{self.max_sms}"

    def in_c(self) -> abi.Options:
        flags = (self.format == "tf32", self.fast_accumulation, self.constant_weights, self.batch_invariant)
        return abi.Options(abi.BACKENDS.index(self.backend), *flags, self.max_sms)

    def out_columns(self, n: int) -> int:
        return n // 2 if self.activation == "swiglu" else n

    def encodings(self) -> tuple[str, str]:
        """What x and w are quantized to, if they come plain."""
        return (FORMATS[self.format].x, FORMATS[self.format].weights[0]) if self.format else ("plain", "plain")


@cache
def parse_options(text: str) -> Options:
    format, backend, *flags, activation, max_sms = text.split(",")
    return Options._make((format, backend, *(flag == "True" for flag in flags), activation, int(max_sms)))


def checked_options(
    format: str | None, backend: str | None, max_sms: int | None, activation: str | None, *flags: bool
) -> Options:
    """The flags are those of Options, in its order."""
    if format is not None:
        check_choice("format", format, tuple(FORMATS))
    if backend is not None:
        check_choice("backend", backend, abi.BACKENDS)
    if activation is not None:
        check_choice("activation", activation, abi.ACTIVATIONS[1:])
    if max_sms is not None and not isinstance(max_sms, int):
        raise TypeError(f"max_sms is a {type(max_sms).__name__}; it must be an int")
    limit = 0 if max_sms is None else operator.index(max_sms)  # which torch.compile keeps constant
    if max_sms is not None and not 0 < limit < 2**31:
        raise ValueError(f"max_sms is {limit}; it must be a number of multiprocessors, or None for all")
    options = Options(format or "", backend or "auto", *[bool(flag) for flag in flags])  # type: ignore[arg-type]
    return options._replace(activation=activation or "none", max_sms=limit)


class Recipe(NamedTuple):
    """How values become codes."""

    scale_rule: str = "auto"
    rounding: str = "nearest"
    hadamard: bool = False
    square_blocks: bool = False

    def text(self) -> str:
        return f"{self.scale_rule},{self.rounding},{self.hadamard},{self.square_blocks}"

    def in_c(self) -> abi.QuantizeOptions:
        rule, rounding = abi.SCALE_RULES.index(self.scale_rule), abi.ROUNDINGS.index(self.rounding)
        return abi.QuantizeOptions(rule, rounding, hadamard=self.hadamard, square_blocks=self.square_blocks)


def parse_recipe(text: str) -> Recipe:
    scale_rule, rounding, *flags = text.split(",")
    return Recipe(scale_rule, rounding, *(flag == "True" for flag in flags))


def _nvfp4_divisor(recipe: Recipe) -> str:
    """1 for a rule that nvfp4 does not take, which the library reports when it is asked to quantize."""
    storage, target = abi.Storage(ENCODINGS["nvfp4"].code), abi.Tensor()
    refused = abi.library.matmill_describe_quantized(storage, abi.Tensor(), recipe.in_c(), target)
    return str(1.0 if refused else target.tensor_divisor)


# Looked up once, because torch.compile cannot trace a call into the library.
_NVFP4_DIVISORS = {
    (rule, rounding): _nvfp4_divisor(Recipe(rule, rounding)) for rule in abi.SCALE_RULES for rounding in abi.ROUNDINGS
}


def int4_layout(scale_dtype: torch.dtype, group_size: int, asymmetric: bool) -> Layout:
    for size in (0, 32, 64, 128):
        if size == group_size:  # the literal stays constant where torch.compile has made group_size symbolic
            return Layout("int4", TYPE_NAMES[scale_dtype], size, bool(asymmetric))
    raise ValueError(f"group_size is {group_size}; it must be 32, 64, 128, or 0 for a whole row")


def target_layout(
    format: str,
    dtype: torch.dtype,
    recipe: Recipe = Recipe(),  # noqa: B008
    fp8_dtype: torch.dtype = torch.float8_e4m3fn,
    group_size: int = 128,
    asymmetric: bool = False,
) -> Layout:
    """The layout that quantizing a tensor of `dtype` gives."""
    encoding = ENCODINGS[format]
    if encoding.grouped:
        return int4_layout(torch.float16 if dtype == torch.float16 else torch.bfloat16, group_size, asymmetric)
    if asymmetric or group_size != 128:
        raise ValueError(f"asymmetric and group_size apply only to int4, not to {format}")
    if encoding.tensor_scale:
        return Layout(format, divisor=_NVFP4_DIVISORS[recipe.scale_rule, recipe.rounding])
    if len(encoding.value_types) == 1:
        return Layout(format)
    check_dtype("fp8_dtype", fp8_dtype, (torch.float8_e4m3fn, torch.float8_e5m2))
    return Layout(format, TYPE_NAMES[fp8_dtype])
