"""The quantized tensor."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch import Tensor

from matmill._arguments import FLOATS, check_dtype
from matmill._native import conversions
from matmill._native.layout import PART_NAMES, Operand, parse_layout, plain
from matmill._ops.dispatch import needs_dispatcher

_FILE_VERSION = 1
_STATE = (*PART_NAMES, "format", "packed", "_layout", "_transposed", "_signature")
aten = torch.ops.aten


class QuantizedTensor(Tensor):
    """A matrix, or a stack of matrices, quantized along its rows. It comes from quantize(), wrap() or pack().

    It can be a module's buffer or frozen parameter, and can be moved, copied, transposed and saved. Its `dtype` is
    only the type that dequantize() gives by default. For arithmetic, use matmill's products or dequantize it.

    Attributes:
        format: "fp8-block", "nvfp4" and so on.
        codes: FP8 values, or bytes with two 4-bit codes each. Those of a packed weight are opaque.
        scales, zero_points, tensor_scale: None where the format has none, or `codes` holds them.
    """

    format: str
    packed: bool
    codes: Tensor
    scales: Tensor | None
    zero_points: Tensor | None
    tensor_scale: Tensor | None
    _layout: str
    _transposed: bool  # the parts describe the transpose of this tensor
    _signature: tuple[Any, ...] | None  # for eager calls: a key, and the parts that it was made from

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def __new__(
        cls: type["QuantizedTensor"],
        parts: list[Tensor],
        shape: Sequence[int],
        layout: str,
        dtype: torch.dtype,
        transposed: bool = False,
        strides: Sequence[int] | None = None,
    ) -> "QuantizedTensor":
        self = Tensor._make_wrapper_subclass(cls, shape, strides, dtype=dtype, device=parts[0].device)
        parsed = parse_layout(layout)
        found = dict(zip(parsed.part_names(), parts, strict=True))
        for name in PART_NAMES:
            setattr(self, name, found.get(name))
        self.format, self.packed = parsed.format, parsed.packed
        self._layout, self._transposed, self._signature = layout, transposed, None
        return self

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        pass

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        """Decodes in float32 and rounds once to `dtype`."""
        return dequantize(self, dtype)

    def unpack(self) -> "QuantizedTensor":
        """The canonical layout of a packed weight, exactly as it was; any other tensor as it is."""
        if not self.packed:
            return self
        stored = _stored(self)
        layout = parse_layout(stored.layout)._replace(packed=False).text()
        return QuantizedTensor(torch.ops.matmill.unpack(*stored), self.shape, layout, self.dtype, self._transposed)

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, value: Tensor) -> None:
        """Tensor's own would change the shape and keep the old codes."""
        if not isinstance(value, QuantizedTensor):
            raise TypeError("the data of a quantized tensor must be quantized too; replace the tensor instead")
        Tensor.data.__set__(self, value)  # type: ignore[attr-defined]
        self.__dict__.update({name: getattr(value, name) for name in _STATE})

    def share_memory_(self) -> "QuantizedTensor":
        for part in _parts(self):  # Tensor's own would read this wrapper's storage, which has no memory
            part.share_memory_()
        return self

    def storage(self) -> NoReturn:
        """save_pretrained() and safetensors ask for this."""
        raise TypeError(
            "a QuantizedTensor has no single storage; use torch.save(), or `matmill quantize` for safetensors"
        )

    def is_shared(self) -> bool:
        return self.codes.is_shared()

    def __repr__(self) -> str:  # type: ignore[override]
        notes = ", packed" * self.packed + ", transposed" * self._transposed
        return f"QuantizedTensor({self.format}{notes}, shape={list(self.shape)}, device={self.device})"

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        """Files hold the canonical layout, which unlike the packed one is the same in every version."""
        canonical = self.unpack()
        state = (_parts(canonical), list(self.shape), canonical._layout, self.dtype, self._transposed)
        return _restore, (_FILE_VERSION, *state, isinstance(self, torch.nn.Parameter))

    def __tensor_flatten__(self) -> tuple[list[str], tuple[str, torch.dtype, bool]]:
        return parse_layout(self._layout).part_names(), (self._layout, self.dtype, self._transposed)

    @staticmethod
    def __tensor_unflatten__(
        parts: dict[str, Tensor], rest: tuple[str, torch.dtype, bool], shape: Sequence[int], strides: Sequence[int]
    ) -> "QuantizedTensor":
        return QuantizedTensor([parts[name] for name in PART_NAMES if name in parts], shape, *rest, strides)

    @classmethod
    @torch._disable_dynamo
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        result = _HANDLERS.get(op, op.decompose)(*args, **(kwargs or {}))
        if result is NotImplemented:
            raise TypeError(f"{op} does not take a QuantizedTensor; use matmill's products, or dequantize() it first")
        return result


def operand_of(name: str, tensor: Tensor) -> Operand:
    if not isinstance(tensor, QuantizedTensor):
        return plain(tensor)
    if tensor._transposed:
        raise ValueError(
            f"{name} is {tensor.format} with scales that run across the summed dimension; quantize its transpose"
        )
    return _stored(tensor)


def dequantize(q: QuantizedTensor, dtype: torch.dtype | None) -> Tensor:
    dtype = q.dtype if dtype is None else dtype
    check_dtype("dtype", dtype, FLOATS)
    stored = _stored(q)
    body = torch.ops.matmill.dequantize if needs_dispatcher(*stored.parts) else conversions.dequantize
    values: Tensor = body(*stored, dtype)
    return values.mT if q._transposed else values


def _parts(q: QuantizedTensor) -> list[Tensor]:
    return [part for part in (q.codes, q.scales, q.zero_points, q.tensor_scale) if part is not None]


def _swap_last(sizes: Sequence[int]) -> list[int]:
    return [*sizes[:-2], sizes[-1], sizes[-2]]


def _stored(q: QuantizedTensor) -> Operand:
    return Operand(_parts(q), _swap_last(q.shape) if q._transposed else list(q.shape), q._layout)


def _restore(version: int, *state: Any) -> Tensor:
    if version != _FILE_VERSION:
        raise ValueError(f"this quantized tensor was saved in format {version}; upgrade matmill to load it")
    *arguments, is_parameter = state
    q = QuantizedTensor(*arguments)
    return torch.nn.Parameter(q, requires_grad=False) if is_parameter else q


torch.serialization.add_safe_globals([_restore])


def _map(q: QuantizedTensor, change: Callable[[Tensor], Tensor], dtype: torch.dtype | None = None) -> QuantizedTensor:
    dtype = dtype or q.dtype
    check_dtype("dtype", dtype, FLOATS)
    return QuantizedTensor([change(part) for part in _parts(q)], q.shape, q._layout, dtype, q._transposed, q.stride())


def _alias(q: QuantizedTensor) -> QuantizedTensor:
    with torch.inference_mode(q.is_inference()):  # a view is of its base's kind, whatever the mode
        return _map(q, Tensor.detach)


def _transpose(q: QuantizedTensor, first: int = 0, second: int = 1) -> Any:
    if {first % q.dim(), second % q.dim()} != {q.dim() - 2, q.dim() - 1}:
        return NotImplemented
    with torch.inference_mode(q.is_inference()):
        parts = [part.detach() for part in _parts(q)]
        by_strides = q.format == "fp8-tensor"
        if by_strides:
            parts[0] = parts[0].mT
        transposed = not by_strides and not q._transposed
        return QuantizedTensor(parts, _swap_last(q.shape), q._layout, q.dtype, transposed, _swap_last(q.stride()))


def _permute(q: QuantizedTensor, dims: list[int]) -> Any:
    return _transpose(q, -2, -1) if [dim % q.dim() for dim in dims] == _swap_last(range(q.dim())) else NotImplemented


def _to_copy(
    q: QuantizedTensor, dtype: torch.dtype | None = None, device: Any = None, non_blocking: bool = False, **_: Any
) -> QuantizedTensor:
    return _map(q, lambda part: part.to(device or q.device, non_blocking=non_blocking, copy=True), dtype)


def _empty_like(q: QuantizedTensor, dtype: torch.dtype | None = None, device: Any = None, **_: Any) -> QuantizedTensor:
    return _map(q, lambda part: torch.empty_like(part, device=device), dtype)


def _copy(target: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    """Packs or unpacks as the target needs, so that load_state_dict() refills a packed weight in place."""
    if not (isinstance(target, QuantizedTensor) and isinstance(source, QuantizedTensor)):
        raise TypeError("copy_() needs two quantized tensors or two plain ones; quantize() or dequantize() the source")
    kinds = [(list(q.shape), q._transposed, parse_layout(q._layout)._replace(packed=False)) for q in (source, target)]
    if kinds[0] != kinds[1]:
        raise ValueError(f"cannot copy {source} into {target}: {kinds[0][2]} must equal {kinds[1][2]}, as must shapes")
    if target.packed and not source.packed:
        moved = source if source.device == target.device else _to_copy(source, device=target.device)
        conversions.convert("matmill_pack", _stored(moved), _stored(target))
        return target
    for to, values in zip(_parts(target), _parts(source if target.packed else source.unpack()), strict=True):
        to.copy_(values, non_blocking)
    return target


_HANDLERS: dict[Any, Callable[..., Any]] = {
    aten.alias.default: _alias,
    aten.detach.default: _alias,
    aten.clone.default: _to_copy,
    aten._to_copy.default: _to_copy,
    aten.empty_like.default: _empty_like,
    aten.copy_.default: _copy,
    aten.t.default: _transpose,
    aten.transpose.int: _transpose,
    aten.permute.default: _permute,
}
