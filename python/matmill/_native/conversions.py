"""The bodies of the quantizing, decoding and packing operators."""

import torch
from torch import Tensor

from matmill._arguments import check_devices, check_tensor
from matmill._native import abi
from matmill._native.device import context, ordinal
from matmill._native.layout import (
    PLAIN,
    VIEW_NAMES,
    Operand,
    allocate,
    c_tensor,
    cached_layout,
    plain,
    remember,
    signature_of,
)
from matmill._native.options import Recipe, parse_recipe, target_layout


class Quantizer:
    """A checked call that quantizes any tensor with the same shape, strides, type and device as the first."""

    def __init__(self, t: Tensor, layout: str, options: abi.QuantizeOptions) -> None:
        self._source = c_tensor("t", plain(t), t.device)
        self._device = t.device
        self._parts = cached_layout(layout).parts(t.shape)
        self._target = c_tensor("the result", allocate(layout, t.shape, t), t.device)
        arguments = (ordinal(t.device), self._source, self._target, options)
        self._workspace_bytes = abi.size_from("matmill_quantize_workspace_bytes", *arguments)

    def run(self, address: int, options: abi.QuantizeOptions | None = None) -> list[Tensor]:
        device = self._device
        source, target = abi.Tensor.from_buffer_copy(self._source), abi.Tensor.from_buffer_copy(self._target)
        source.values.data = address
        parts = [torch.empty(size=part.shape, dtype=part.dtype, device=device) for part in self._parts]
        for part, memory in zip(self._parts, parts, strict=True):
            getattr(target, VIEW_NAMES[part.name]).data = memory.data_ptr()
        scratch = context(device, self._workspace_bytes)
        abi.check(abi.library.matmill_quantize(ordinal(device), source, target, options, scratch))
        return parts


_quantizers: dict[object, Quantizer] = {}


def quantizer_for(t: Tensor, layout: str, options: abi.QuantizeOptions) -> Quantizer:
    recipe = options.scale_rule, options.rounding, options.hadamard, options.square_blocks
    key = (signature_of(t), layout, recipe, bool(options.amax), bool(options.delayed.scale))
    return _quantizers.get(key) or remember(_quantizers, key, Quantizer(t, layout, options))


def quantize(t: Tensor, layout: str, recipe: str, seed: int, amax: Tensor | None) -> list[Tensor]:
    options = parse_recipe(recipe).in_c()
    options.seed = seed
    if amax is not None:
        _check_per_matrix("amax", amax, t)
        amax = amax.contiguous()
        options.amax = amax.data_ptr()
    return _quantize(t, layout, options).parts


def quantize_delayed(
    t: Tensor, layout: str, scale: Tensor, amax_history: Tensor, margin: int, most_recent: bool
) -> tuple[Tensor, Tensor]:
    _check_per_matrix("delayed.scale", scale, t)
    _check_per_matrix("delayed.amax_history", amax_history, t, amax_history.shape[-1])
    if not (scale.is_contiguous() and amax_history.is_contiguous()):
        raise ValueError("delayed.scale and delayed.amax_history must be contiguous")
    state = abi.DelayedScaling(scale.data_ptr(), amax_history.data_ptr(), amax_history.shape[-1], margin, most_recent)
    codes, scales = _quantize(t, layout, abi.QuantizeOptions(delayed=state)).parts
    torch.autograd.graph.increment_version((scale, amax_history))
    return codes, scales


def quantize_if_plain(operand: Operand, format: str) -> Operand:
    if operand.layout != PLAIN or format == "plain":
        return operand
    (t,) = operand.parts
    return _quantize(t, target_layout(format, t.dtype).text(), Recipe().in_c())


def dequantize(parts: list[Tensor], shape: list[int], layout: str, dtype: torch.dtype) -> Tensor:
    result = parts[0].new_empty(shape, dtype=dtype)
    convert("matmill_dequantize", Operand(parts, shape, layout), plain(result))
    return result


def toggle_packing(layout: str) -> str:
    parsed = cached_layout(layout)
    return parsed._replace(packed=not parsed.packed).text()


def pack(parts: list[Tensor], shape: list[int], layout: str) -> list[Tensor]:
    target = allocate(toggle_packing(layout), shape, parts[0])
    target.parts[0].zero_()  # its spare bytes, so that equal weights pack to equal tensors
    return convert("matmill_pack", Operand(parts, shape, layout), target)


def unpack(parts: list[Tensor], shape: list[int], layout: str) -> list[Tensor]:
    return convert("matmill_unpack", Operand(parts, shape, layout), allocate(toggle_packing(layout), shape, parts[0]))


def convert(function: str, source: Operand, target: Operand) -> list[Tensor]:
    device = source.parts[0].device
    tensors = c_tensor("the tensor", source, device), c_tensor("out", target, device)
    abi.check(getattr(abi.library, function)(ordinal(device), *tensors, context(device)))
    return target.parts


def _check_per_matrix(name: str, values: Tensor, t: Tensor, each: int = 1) -> None:
    check_tensor(name, values, (torch.float32,))
    check_devices(t.device, **{name: values})
    count = each * (len(t) if t.dim() == 3 else 1)
    if values.numel() != count:
        raise ValueError(f"{name} has {values.numel()} elements; a tensor of shape {list(t.shape)} needs {count}")


def _quantize(t: Tensor, layout: str, options: abi.QuantizeOptions) -> Operand:
    return Operand(quantizer_for(t, layout, options).run(t.data_ptr(), options), list(t.shape), layout)
