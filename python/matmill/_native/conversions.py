"""The bodies of the quantizing, decoding and packing operators."""

from collections.abc import Callable
from itertools import product

import torch
from torch import Tensor

from matmill._arguments import check_devices, check_memory, check_shape, check_tensor
from matmill._native import abi
from matmill._native.device import context, ordinal
from matmill._native.layout import VIEW_NAMES, Operand, allocate, c_tensor, cached_layout, plain
from matmill._native.options import parse_recipe
from matmill._native.plans import allocator_like, key_of, plans, remember

_NewTargets = Callable[[], tuple[list[Tensor], list[Operand]]]


class _Quantizer:
    """A checked call that quantizes any tensor with the same shape, strides, type and device as the first."""

    def __init__(self, t: Tensor, options: abi.QuantizeOptions, parts: list[Tensor], targets: list[Operand]) -> None:
        self._function = abi.library.matmill_quantize if len(targets) == 1 else abi.library.matmill_quantize_both_ways
        self._source = c_tensor("t", plain(t), t.device)
        self._targets = [c_tensor("the result", target, t.device) for target in targets]
        self._views = [VIEW_NAMES[name] for name in cached_layout(targets[0].layout).part_names()]
        self._allocators = [allocator_like(part) for part in parts]
        arguments = (ordinal(t.device), self._source, self._targets[0], options)
        self._workspace_bytes = abi.size_from("matmill_quantize_workspace_bytes", *arguments)

    def run(self, t: Tensor, options: abi.QuantizeOptions) -> list[Tensor]:
        check_memory("t", t)
        source, *targets = map(abi.Tensor.from_buffer_copy, (self._source, *self._targets))
        source.values.data = t.data_ptr()
        parts = [new_part() for new_part in self._allocators]
        for (target, view), part in zip(product(targets, self._views), parts, strict=True):
            getattr(target, view).data = part.data_ptr()
        scratch = context(t.device, self._workspace_bytes)
        abi.check(self._function(ordinal(t.device), source, *targets, options, scratch))
        return parts


def run_quantizer(t: Tensor, text: str, options: abi.QuantizeOptions, new_targets: _NewTargets) -> list[Tensor]:
    """Gives the parts of one target, or of two if the second is for t's transpose.

    Args:
        text: Tells this kind of targets from others.
        new_targets: Gives the parts, and the targets that start at their addresses.
    """
    recipe = options.scale_rule, options.rounding, options.hadamard, options.square_blocks
    key = (key_of(text, [t]), recipe, bool(options.amax), bool(options.delayed.scale))
    quantizer: _Quantizer = plans.get(key) or remember(key, _Quantizer(t, options, *new_targets()))
    return quantizer.run(t, options)


def quantize(
    t: Tensor, layout: str, recipe: str, seed: int, amax: Tensor | None, importance: Tensor | None = None
) -> list[Tensor]:
    options = parse_recipe(recipe).in_c()
    options.seed = seed
    if amax is not None:
        _check_per_matrix("amax", amax, t)
        amax = amax.contiguous()
        options.amax = amax.data_ptr()
    if importance is not None:
        options.importance_per_batch = importance.dim() == 2 and t.dim() == 3
        check_shape("importance", importance, [len(t), t.shape[-1]] if options.importance_per_batch else [t.shape[-1]])
        _check_floats("importance", importance, t)
        importance = importance.contiguous()
        options.importance = importance.data_ptr()
    return _quantize(t, layout, options)


def delayed_options(
    t: Tensor, scale: Tensor, amax_history: Tensor, margin: int, most_recent: bool
) -> abi.QuantizeOptions:
    _check_per_matrix("delayed.scale", scale, t)
    _check_per_matrix("delayed.amax_history", amax_history, t, amax_history.shape[-1])
    if not (scale.is_contiguous() and amax_history.is_contiguous()):
        raise ValueError("delayed.scale and delayed.amax_history must be contiguous")
    state = abi.DelayedScaling(scale.data_ptr(), amax_history.data_ptr(), amax_history.shape[-1], margin, most_recent)
    return abi.QuantizeOptions(delayed=state)


def quantize_delayed(
    t: Tensor, layout: str, scale: Tensor, amax_history: Tensor, margin: int, most_recent: bool
) -> tuple[Tensor, Tensor]:
    codes, scales = _quantize(t, layout, delayed_options(t, scale, amax_history, margin, most_recent))
    torch.autograd.graph.increment_version((scale, amax_history))
    return codes, scales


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


def pack_out(parts: list[Tensor], shape: list[int], layout: str, out: list[Tensor]) -> None:
    convert("matmill_pack", Operand(parts, shape, layout), Operand(out, shape, toggle_packing(layout)))


def unpack(parts: list[Tensor], shape: list[int], layout: str) -> list[Tensor]:
    return convert("matmill_unpack", Operand(parts, shape, layout), allocate(toggle_packing(layout), shape, parts[0]))


def convert(function: str, source: Operand, target: Operand) -> list[Tensor]:
    device = source.parts[0].device
    tensors = c_tensor("the tensor", source, device), c_tensor("out", target, device)
    abi.check(getattr(abi.library, function)(ordinal(device), *tensors, context(device)))
    return target.parts


def _check_floats(name: str, values: Tensor, t: Tensor) -> None:
    check_tensor(name, values, (torch.float32,))
    check_devices(t.device, **{name: values})
    check_memory(name, values)


def _check_per_matrix(name: str, values: Tensor, t: Tensor, each: int = 1) -> None:
    _check_floats(name, values, t)
    count = each * (len(t) if t.dim() == 3 else 1)
    if values.numel() != count:
        raise ValueError(f"{name} has {values.numel()} elements; a tensor of shape {list(t.shape)} needs {count}")


def _quantize(t: Tensor, layout: str, options: abi.QuantizeOptions) -> list[Tensor]:
    def new_targets() -> tuple[list[Tensor], list[Operand]]:
        target = allocate(layout, t.shape, t)
        return target.parts, [target]

    return run_quantizer(t, layout, options, new_targets)
