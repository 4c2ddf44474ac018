"""The modules that take the place of a model's own. Their state_dict has the keys and shapes of the originals."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NamedTuple, cast

import torch
from torch import Tensor, nn

from matmill._checkpoint import Weight
from matmill._joining import is_quantized, layout_of
from matmill._models.encoder import ONE_SCALE, Encoder
from matmill._native.formats import W4A8
from matmill._native.layout import DTYPES
from matmill._products import linear
from matmill._quantize import pack
from matmill._reordered import ReorderedWeight
from matmill._tensor import QuantizedTensor

if TYPE_CHECKING:
    from matmill._models.fusion import SharedProduct

HALVES = (torch.bfloat16, torch.float16)
_is_any_autocast_enabled = torch._C._is_any_autocast_enabled


class Settings(NamedTuple):
    """How a layer multiplies."""

    quantize_activations: bool = False
    batch_invariant: bool = False
    fp8_activations: bool = False

    def format_for(self, w: Weight) -> str | None:
        """The product's `format`."""
        if self.fp8_activations and format_name(w) in W4A8:
            return W4A8[format_name(w)]
        return w.format if self.quantize_activations and isinstance(w, QuantizedTensor) and w.format != "int4" else None

    def check(self, name: str, w: Weight) -> None:
        if self.batch_invariant and self.format_for(w) in ONE_SCALE:
            raise ValueError(
                f"{name} would quantize its input to {format_name(w)}, by a scale from the whole batch; "
                "batch_invariant needs another format, or quantize_activations=False"
            )


def autocast_dtype(x: Tensor) -> torch.dtype | None:
    if _is_any_autocast_enabled() and not x.is_meta and torch.is_autocast_enabled(x.device.type):
        return torch.get_autocast_dtype(x.device.type)
    return None


def rounded_for(w: Weight, x: Tensor) -> Tensor:
    """x in a type that w can multiply."""
    if isinstance(w, (QuantizedTensor, ReorderedWeight)):
        return x if x.dtype in HALVES else x.to(torch.bfloat16)
    return x if x.dtype == w.dtype else x.to(w.dtype)


def product(x: Tensor, w: Weight, bias: Tensor | None, settings: Settings, activation: str | None = None) -> Tensor:
    """The result has the type that torch.nn.Linear's would have."""
    dtype = autocast_dtype(x)
    return linear(
        x if dtype else rounded_for(w, x),
        w,
        bias,
        out_dtype=dtype or x.dtype,
        format=settings.format_for(w),
        batch_invariant=settings.batch_invariant,
        activation=activation,
    )


class Converted(nn.Module):
    """Holds weights as [..., n, k], frozen unless they are tied to another module's.

    A weight in act-order is a ReorderedWeight, over the parameter `sorted_NAME` and the buffer `NAME_order`. No
    parameter has its own name, since an adapter or a merge would take the sorted columns for the layer's.

    Attributes:
        encoder: What made the weights, and what new plain ones go through.
        importance: From calibration, for each weight.
    """

    def __init__(self, tensors: dict[str, Weight | None], encoder: Encoder, settings: Settings) -> None:
        nn.Module.__init__(self)
        self.encoder, self.settings = encoder, settings
        self.importance: dict[str, Tensor] = {}
        self._reordered = tuple(name for name, value in tensors.items() if isinstance(value, ReorderedWeight))
        for name, value in tensors.items():
            if isinstance(value, ReorderedWeight):
                self.register_parameter(f"sorted_{name}", _frozen(value.weight))
                self.register_buffer(f"{name}_order", value.column_order, persistent=False)
            else:
                self.register_parameter(name, _frozen(value))
        self._expose_reordered()

    def held(self, name: str) -> Any:
        if name in self._parameters:
            return self._parameters[name]
        if name in self._reordered:
            return ReorderedWeight(getattr(self, f"sorted_{name}"), getattr(self, f"{name}_order"))
        return getattr(self, name)  # it has a parametrization

    def as_saved(self, name: str, value: Weight) -> Weight:
        """As the original module arranges it."""
        return value

    def as_held(self, name: str, value: Weight) -> Weight:
        """Undoes as_saved(), and quantizes a plain value for a weight that is."""
        current = self.held(name)
        if is_quantized(value) or not is_quantized(current) or value.shape != current.shape:
            return value
        plain = as_source_for(current, cast(Tensor, value))
        if isinstance(current, ReorderedWeight):
            columns = plain.gather(-1, current.column_order.long().unsqueeze(-2).expand(plain.shape))
            return ReorderedWeight(cast(QuantizedTensor, current.weight.clone().copy_(columns)), current.column_order)
        if self.encoder.quantizes:
            return self.encoder.encode([plain], [self.importance.get(name)])[0]
        return current.clone().copy_(plain)

    def _expose_reordered(self) -> None:
        vars(self).update({name: self.held(name) for name in self._reordered if name not in self._parameters})

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Converted":
        super()._apply(fn, recurse)
        self._expose_reordered()
        return self

    def _saved_names(self) -> list[str]:
        return [name.removeprefix("sorted_") for name, value in self._parameters.items() if value is not None]

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name in self._reordered:
            matrix = destination.pop(f"{prefix}sorted_{name}")
            destination.setdefault(prefix + name, ReorderedWeight(matrix, getattr(self, f"{name}_order")))
        for name in self._saved_names():
            destination[prefix + name] = self.as_saved(name, destination[prefix + name])

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *rest: Any) -> None:
        _, missing_keys, _, _ = rest
        for name in self._saved_names():
            key = prefix + name
            if not isinstance(state.get(key), (Tensor, ReorderedWeight)):
                continue
            value = self.as_held(name, state.pop(key))
            if isinstance(value, ReorderedWeight) != (name in self._reordered):
                raise ValueError(f"{key} is in act-order in only one of the model and the state_dict")
            if isinstance(value, ReorderedWeight):
                order = getattr(self, f"{name}_order")
                if order.is_meta or not torch.equal(order, value.column_order.to(order.device)):
                    setattr(self, f"{name}_order", value.column_order.to(order.device))  # others may share the old one
                key, value = f"{prefix}sorted_{name}", value.weight
            state[key] = pack(value) if metadata.get("assign_to_params_buffers") else value
        super()._load_from_state_dict(state, prefix, metadata, *rest)
        missing_keys[:] = [key.replace(f"{prefix}sorted_", prefix) for key in missing_keys]
        self._expose_reordered()


def as_source_for(w: Weight, plain: Tensor) -> Tensor:
    """New values for w. int4's scales follow the source's type, and keep theirs when the model is cast."""
    scales = layout_of(w).type if isinstance(w, QuantizedTensor) and w.format == "int4" else None
    was_cast = scales is not None and (scales == "f16") != (w.dtype == torch.float16)
    return plain.to(w.device, DTYPES[scales] if scales and was_cast else w.dtype)


def _frozen(t: Tensor | None) -> nn.Parameter | None:
    """A plain Parameter is tied to another module's, and stays as it is."""
    if t is None or type(t) is nn.Parameter:
        return t
    return nn.Parameter(pack(t), requires_grad=False)


class ConvertedLinear(Converted, nn.Linear):
    """`transposed` says that the original held its weight as [k, n]."""

    def __init__(
        self, w: Weight, bias: Tensor | None, encoder: Encoder, settings: Settings, transposed: bool = False
    ) -> None:
        Converted.__init__(self, {"weight": w, "bias": bias}, encoder, settings)
        self.out_features, self.in_features = w.shape
        self._transposed = transposed
        self._shared: SharedProduct | None = None  # during a call of its owner

    def forward(self, input: Tensor) -> Tensor:
        shared = self._shared
        result = None if shared is None else shared.result_of(self, input)
        return product(input, self.held("weight"), self.held("bias"), self.settings) if result is None else result

    def as_saved(self, name: str, value: Weight) -> Weight:
        return value.mT if self._transposed and name == "weight" and isinstance(value, Tensor) else value

    def as_held(self, name: str, value: Weight) -> Weight:
        return super().as_held(name, self.as_saved(name, value))

    def extra_repr(self) -> str:
        return f"{nn.Linear.extra_repr(self)}, format={format_name(self.weight)}"


def format_name(w: Weight) -> str:
    if isinstance(w, ReorderedWeight):
        return w.weight.format
    if isinstance(w, QuantizedTensor):
        return w.format
    return {torch.bfloat16: "bf16", torch.float16: "fp16", torch.float32: "fp32"}.get(w.dtype, str(w.dtype))
