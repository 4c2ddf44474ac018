"""The quantized tensor."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NoReturn

import torch
from torch import Tensor

from matmill._arguments import FLOATS, FP8, check_dtype
from matmill._native.layout import PART_NAMES, Operand, cached_layout, parse_layout, plain
from matmill._native.options import Recipe, target_layout
from matmill._native.plans import key_of
from matmill._ops import quantize as operators
from matmill._rotation import unrotate

_FILE_VERSION = 2
_STATE = (*PART_NAMES, "format", "packed", "rotated", "_layout", "_part_names", "_transposed", "_signature")
_SAMPLES = 64
aten = torch.ops.aten


class QuantizedTensor(Tensor):
    """A matrix, or a stack of matrices, quantized along its rows. It comes from quantize(), wrap() or pack().

    It can be a module's buffer or frozen parameter, and can be moved, copied, transposed and saved. Its `dtype` is
    only the type that dequantize() gives by default. For arithmetic, use matmill's products or dequantize it.

    Attributes:
        format: "fp8-block", "nvfp4" and so on.
        codes: FP8 values, or bytes with two 4-bit codes each. Those of a packed weight are opaque.
        scales, zero_points, tensor_scale: None where the format has none, or `codes` holds them.
        rotated: Whether the codes are those of the values after the Hadamard transform. Products and dequantize()
            allow for it.
    """

    format: str
    packed: bool
    rotated: bool
    codes: Tensor
    scales: Tensor | None
    zero_points: Tensor | None
    tensor_scale: Tensor | None
    _layout: str
    _part_names: list[str]
    _drops_gradient: bool  # it was quantized from a tensor that requires one
    _transposed: bool  # the parts describe the transpose of this tensor
    _signature: tuple[Any, ...] | None  # what _signature_and_parts() gave, and then the attributes behind it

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
        drops_gradient: bool = False,
    ) -> "QuantizedTensor":
        self = Tensor._make_wrapper_subclass(cls, shape, strides, dtype=dtype, device=parts[0].device)
        parsed = cached_layout(layout)
        self._part_names = parsed.part_names()
        found = dict(zip(self._part_names, parts, strict=True))
        for name in PART_NAMES:
            setattr(self, name, found.get(name))
        self.format, self.packed, self.rotated = parsed.format, parsed.packed, parsed.rotated
        self._layout, self._transposed, self._signature = layout, transposed, None
        self._drops_gradient = drops_gradient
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
        return QuantizedTensor(operators.unpack(*stored), self.shape, layout, self.dtype, self._transposed)

    @property
    def data(self) -> Tensor:
        alias = self.detach()
        if not torch.compiler.is_compiling():
            vars(alias)["_data_of"] = self  # so that a merge reaches it
        return alias

    @data.setter
    def data(self, value: Tensor) -> None:
        """Tensor's own would change the shape and keep the old codes. A plain value makes this tensor plain."""
        if isinstance(value, QuantizedTensor):
            Tensor.data.__set__(self, value)  # type: ignore[attr-defined]
            self.__dict__.update({name: getattr(value, name) for name in _STATE})
        elif isinstance(self, torch.nn.Parameter):
            _become(self, torch.nn.Parameter(value.detach(), self.requires_grad))
        else:
            _become(self, value.detach())

    def __iadd__(self, other: Any) -> Tensor:  # type: ignore[misc]
        """Makes this tensor plain, as merging an adapter must: quantizing again would round a small change away."""
        return self._become_plain((self.dequantize() + other).to(self.dtype))

    def copy_(self, other: Tensor, non_blocking: bool = False) -> Tensor:
        """peft copies a merged weight in with the very call that refills one, so only the caller tells them apart."""
        caller = "" if torch.compiler.is_compiling() else sys._getframe(1).f_globals.get("__name__", "")
        if caller.startswith("peft.") and not isinstance(other, QuantizedTensor):
            return self._become_plain(torch.empty(self.shape, dtype=self.dtype, device=self.device).copy_(other))
        return super().copy_(other, non_blocking)

    def _become_plain(self, values: Tensor) -> Tensor:
        for each in (vars(self).pop("_data_of", None), self):
            if isinstance(each, QuantizedTensor):
                each.data = values
        return self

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
        notes = ", packed" * self.packed + ", rotated" * self.rotated + ", transposed" * self._transposed
        return f"QuantizedTensor({self.format}{notes}, shape={list(self.shape)}, device={self.device})"

    def __copy__(self) -> Tensor:
        alias = _map(self, lambda part: part)
        return torch.nn.Parameter(alias, self.requires_grad) if isinstance(self, torch.nn.Parameter) else alias

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        """Files hold the canonical layout, which unlike the packed one is the same in every version."""
        canonical = self.unpack()
        parts = [part.view(torch.uint8) if part.dtype in FP8 else part for part in _parts(canonical)]  # for pickle
        state = (parts, list(self.shape), canonical._layout, self.dtype, self._transposed)
        samples = _samples(canonical) if self.packed else None
        return _restore, (_FILE_VERSION, *state, isinstance(self, torch.nn.Parameter), samples)

    def _signature_and_parts(self) -> tuple[str, list[Tensor]]:
        """The signature is equal for tensors that differ only in their addresses. A string keeps its hash."""
        known = self._signature
        if not (
            known
            and known[1] is self.codes
            and known[2] is self.scales
            and known[3] is self.zero_points
            and known[4] is self.tensor_scale
        ):
            parts = _parts(self)
            signature = repr((self.shape, self._transposed, self._drops_gradient, key_of(self._layout, parts)))
            known = ((signature, parts), self.codes, self.scales, self.zero_points, self.tensor_scale)
            self._signature = known
        return known[0]

    def __tensor_flatten__(self) -> tuple[list[str], tuple[str, torch.dtype, bool]]:
        return self._part_names, (self._layout, self.dtype, self._transposed)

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


def is_rotated(tensor: Tensor) -> bool:
    return isinstance(tensor, QuantizedTensor) and tensor.rotated


def refuse_gradient(name: str, tensor: Tensor) -> None:
    if isinstance(tensor, QuantizedTensor) and tensor.requires_grad and torch.is_grad_enabled():
        raise ValueError(
            f"{name} is {tensor.format} and requires a gradient, which a quantized tensor cannot get; freeze it with "
            "requires_grad_(False), or train what dequantize() gives under torch.no_grad()"
        )


def dequantize(q: QuantizedTensor, dtype: torch.dtype | None) -> Tensor:
    dtype = q.dtype if dtype is None else dtype
    check_dtype("dtype", dtype, FLOATS)
    refuse_gradient("the tensor", q)
    values: Tensor = operators.dequantize(*_stored(q), torch.float32 if q.rotated else dtype)
    if q.rotated:
        values = unrotate(values).to(dtype)
    return values.mT if q._transposed else values


def packed(q: QuantizedTensor) -> QuantizedTensor:
    layout = parse_layout(q._layout)._replace(packed=True).text()
    return QuantizedTensor(operators.pack(*_stored(q)), q.shape, layout, q.dtype, q._transposed)


def _parts(q: QuantizedTensor) -> list[Tensor]:
    return [part for part in (q.codes, q.scales, q.zero_points, q.tensor_scale) if part is not None]


def _swap_last(sizes: Sequence[int]) -> list[int]:
    return [*sizes[:-2], sizes[-1], sizes[-2]]


def _stored(q: QuantizedTensor) -> Operand:
    return Operand(_parts(q), _swap_last(q.shape) if q._transposed else list(q.shape), q._layout)


def _samples(q: QuantizedTensor) -> list[list[int]]:
    """Some bytes of each part."""
    flat = [] if q.is_meta else [part.flatten().view(torch.uint8) for part in _parts(q)]
    return [part[:: len(part) // _SAMPLES + 1].tolist() for part in flat]


def _restore(version: int, *state: Any) -> Tensor:
    if version == 1:
        state = (*state[:2], state[2] + ",False,False", *state[3:], None)
    elif version != _FILE_VERSION:
        raise ValueError(f"this quantized tensor was saved in format {version}; upgrade matmill to load it")
    parts, shape, layout, dtype, transposed, is_parameter, samples = state
    typed = [part.view(kind.dtype) for part, kind in zip(parts, parse_layout(layout).parts(shape), strict=True)]
    q = QuantizedTensor(typed, shape, layout, dtype, transposed)
    # torch.load() fills the tensors of a file in PyTorch's oldest format only at its end, too late to pack them.
    if samples is not None and (q.is_meta or _samples(q) == samples):
        q = packed(q)
    return torch.nn.Parameter(q, requires_grad=False) if is_parameter else q


torch.serialization.add_safe_globals([_restore])


def _map(q: QuantizedTensor, change: Callable[[Tensor], Tensor], dtype: torch.dtype | None = None) -> QuantizedTensor:
    dtype = dtype or q.dtype
    check_dtype("dtype", dtype, FLOATS)
    return QuantizedTensor([change(part) for part in _parts(q)], q.shape, q._layout, dtype, q._transposed, q.stride())


@contextmanager
def _viewing(q: QuantizedTensor) -> Iterator[None]:
    """Views of the parts are of their base's kind, whatever the mode, and autograd sees writes through them."""
    views = torch._C.DispatchKey.ADInplaceOrView
    with torch.inference_mode(q.is_inference()), torch._C._SetExcludeDispatchKeyGuard(views, False):
        yield


def _alias(q: QuantizedTensor) -> QuantizedTensor:
    with _viewing(q):
        return _map(q, Tensor.detach)


def _transpose(q: QuantizedTensor, first: int = 0, second: int = 1) -> Any:
    if {first % q.dim(), second % q.dim()} != {q.dim() - 2, q.dim() - 1}:
        return NotImplemented
    with _viewing(q):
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


def _become(q: QuantizedTensor, value: Tensor) -> None:
    try:
        torch.utils.swap_tensors(q, value)
    except RuntimeError as error:
        raise RuntimeError(f"{q} cannot become plain while a view, a graph or compiled code refers to it") from error


def _quantized_like(q: QuantizedTensor, values: Tensor) -> QuantizedTensor:
    """By the format's default rule."""
    layout = cached_layout(q._layout)._replace(packed=False, scale_per_row=False)
    recipe = Recipe(hadamard=q.rotated)
    if q.tensor_scale is not None:
        layout = target_layout(q.format, q.dtype, recipe)
    moved = values.detach().to(q.device)
    parts = operators.quantize(moved.mT if q._transposed else moved, layout.text(), recipe.text(), 0, None)
    return QuantizedTensor(parts, values.shape, layout.text(), q.dtype, q._transposed)


def _with_scales_like(q: QuantizedTensor, source: QuantizedTensor) -> QuantizedTensor:
    """Takes q's divisor, and repeats a scale for the whole matrix if q has one for each row."""
    wanted, layout, parts = cached_layout(q._layout), cached_layout(source._layout), _parts(source)
    if layout.format == wanted.format and layout.divisor != wanted.divisor:
        parts[-1] = (parts[-1].double() * float(wanted.divisor) / float(layout.divisor)).float()
        layout = layout._replace(divisor=wanted.divisor)
    by_rows = layout._replace(scale_per_row=True) if layout.format == "nvfp4" else layout._replace(format="fp8-row")
    has_one_scale = layout.format in ("nvfp4", "fp8-tensor") and not layout.scale_per_row
    if has_one_scale and (by_rows.format, by_rows.scale_per_row) == (wanted.format, wanted.scale_per_row):
        *stack, rows, _ = _stored(source).shape
        parts[-1], layout = parts[-1].reshape(*stack, 1, 1).expand(*stack, rows, 1).contiguous(), by_rows
    return QuantizedTensor(parts, source.shape, layout.text(), source.dtype, source._transposed)


def _decoded_for(op: Any) -> Callable[..., Tensor]:
    """For the operators with which adapters add to a weight."""
    return lambda *operands, **keywords: op(
        *(t.dequantize() if isinstance(t, QuantizedTensor) else t for t in operands), **keywords
    )


def _copy(target: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    """Packs or unpacks as the target needs, so that load_state_dict() refills a packed weight in place."""
    if not isinstance(target, QuantizedTensor):
        raise TypeError("copy_() cannot put a quantized tensor in a plain one; dequantize() the source")
    source = _with_scales_like(
        target, source if isinstance(source, QuantizedTensor) else _quantized_like(target, source)
    )
    kinds = [(list(q.shape), q._transposed, parse_layout(q._layout)._replace(packed=False)) for q in (source, target)]
    if kinds[0] != kinds[1]:
        raise ValueError(f"cannot copy {source} into {target}: {kinds[0][2]} must equal {kinds[1][2]}, as must shapes")
    if target.packed and not source.packed:
        moved = source if source.device == target.device else _to_copy(source, device=target.device)
        operators.pack_out(*_stored(moved), _parts(target))
    else:
        for to, values in zip(_parts(target), _parts(source if target.packed else source.unpack()), strict=True):
            to.copy_(values, non_blocking)
    torch.autograd.graph.increment_version(_parts(target))  # autograd saves the parts, and does not see in here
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
    **{op: _decoded_for(op) for op in (aten.add.Tensor, aten.baddbmm.default)},
}
