"""The keywords that the products share, and the recipes of the quantizers."""

import operator
from functools import cache
from typing import NamedTuple

import torch
from torch.fx.experimental.symbolic_shapes import guard_scalar

from matmill._arguments import check_choice, check_dtype
from matmill._native import abi
from matmill._native.formats import ENCODINGS, FORMATS
from matmill._native.layout import DTYPES, PLAIN, TYPE_NAMES, Layout, Operand, cached_layout

PLAIN_FORMATS = {name: DTYPES[row.plain_types[0]] for name, row in FORMATS.items() if row.weights[0] == "plain"}


_GATED = ("swiglu", "geglu", "geglu-tanh", "reglu2")


class Swiglu(NamedTuple):
    """The activation g * sigmoid(slope * g) * (u + up_offset), with g = min(gate, limit) and u = up within ±limit.

    gpt-oss has Swiglu(1.702, 7, 1). A limit of 0 stands for none.
    """

    slope: float = 1.0
    limit: float = 0.0
    up_offset: float = 0.0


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
    swiglu: str = "1.0 0.0 0.0"  # a Swiglu's fields; torch.compile would make floats symbolic
    grouping: str = "none"
    result: str = "bf16"  # its type
    quantizes_result: bool = False
    weights_on_input: bool = False

    def text(self) -> str:
        return ",".join([f"{value}" for value in self])

    def in_c(self) -> abi.Options:
        flags = (self.format == "tf32", self.fast_accumulation, self.constant_weights, self.batch_invariant)
        return abi.Options(abi.BACKENDS.index(self.backend), *flags, self.max_sms)

    def for_gradients(self) -> "Options":
        """For the bare products of a backward pass, on plain operands."""
        return Options(
            "tf32" if self.format == "tf32" else "",
            self.backend,
            batch_invariant=self.batch_invariant,
            max_sms=self.max_sms,
            grouping=self.grouping,
        )

    def swiglu_parameters(self) -> Swiglu:
        return Swiglu(*map(float, self.swiglu.split()))

    def activation_in_c(self) -> tuple[int, abi.SwigluParameters]:
        return abi.ACTIVATIONS.index(self.activation), abi.SwigluParameters(*self.swiglu_parameters())

    def is_gated(self) -> bool:
        return self.activation in _GATED

    def out_columns(self, n: int) -> int:
        return n // 2 if self.is_gated() else n

    def check_operand(self, name: str, operand: Operand) -> None:
        """Whether x or w is as the format, if there is one, multiplies it."""
        if not self.format:
            return
        row = FORMATS[self.format]
        encodings = (row.x,) if name == "x" else row.weights
        accepted = [DTYPES[type] for type in row.plain_types] if encodings[0] == "plain" else encodings
        found = operand.parts[0].dtype if operand.layout == PLAIN else cached_layout(operand.layout).format
        if found not in accepted:
            raise ValueError(f"{name} is {found}; format {self.format!r} needs {' or '.join(map(str, accepted))}")

    def encodings(self) -> tuple[str, str]:
        """What x and w are quantized to, if they come plain."""
        return (FORMATS[self.format].x, FORMATS[self.format].weights[0]) if self.format else ("plain", "plain")


@cache
def parse_options(text: str) -> Options:
    words = zip(text.split(","), map(type, Options()), strict=True)
    return Options._make(word == "True" if kind is bool else kind(word) for word, kind in words)


def _swiglu_text(swiglu: Swiglu) -> str:
    slope, limit, up_offset = [float(guard_scalar(value + 0.0)) for value in swiglu]
    if not slope > 0:
        raise ValueError(f"Swiglu's slope is {slope}; it must be above zero")
    return f"{slope} {limit} {up_offset}"


def checked_options(
    format: str | None, backend: str | None, max_sms: int | None, activation: str | Swiglu | None, *flags: bool
) -> Options:
    """The flags are those of Options, in its order."""
    if format is not None:
        check_choice("format", format, tuple(FORMATS))
    if backend is not None:
        check_choice("backend", backend, abi.BACKENDS)
    swiglu = Options().swiglu
    if isinstance(activation, Swiglu):
        swiglu, activation = _swiglu_text(activation), "swiglu"
    if activation is not None:
        check_choice("activation", activation, abi.ACTIVATIONS[1:])
    if max_sms is not None and not isinstance(max_sms, int):
        raise TypeError(f"max_sms is a {type(max_sms).__name__}; it must be an int")
    limit = 0 if max_sms is None else operator.index(max_sms)  # which torch.compile keeps constant
    if max_sms is not None and not 0 < limit < 2**31:
        raise ValueError(f"max_sms is {limit}; it must be a number of multiprocessors, or None for all")
    options = Options(format or "", backend or "auto", *[bool(flag) for flag in flags])  # type: ignore[arg-type]
    return options._replace(activation=activation or "none", max_sms=limit, swiglu=swiglu)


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
        return Layout(format, divisor=_NVFP4_DIVISORS[recipe.scale_rule, recipe.rounding], rotated=recipe.hadamard)
    if len(encoding.value_types) == 1:
        return Layout(format, rotated=recipe.hadamard)
    check_dtype("fp8_dtype", fp8_dtype, (torch.float8_e4m3fn, torch.float8_e5m2))
    return Layout(format, TYPE_NAMES[fp8_dtype])
