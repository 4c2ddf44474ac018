"""A layer's parameters, as the engine has loaded this rank's part of them, become one weight."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor, nn

import matmill
from matmill._native.formats import W4A8

Arrays = dict[str, Tensor]

_E4M3_MOST = 448.0
_LEFT_IN_PLACE = ("bias", "weight_shape", "input_scale", "input_global_scale")  # a reload may still be filling them
_PARTS = ("codes", "scales", "zero_points", "tensor_scale")
_warmed: set[object] = set()


class Source(NamedTuple):
    checkpoint: dict[str, Any] | None  # its quantization_config
    block: Sequence[int] | None  # the rows and columns that share a scale, in FP8


def linear_refusal(layer: Any, name: str) -> str | None:
    if _scheme(layer).endswith("Int"):  # without their integer activations, prefill would be slower
        return _scheme(layer)
    return "their weights are read by other kernels" if name.endswith(("kv_b_proj", "conv1d", "wo_a")) else None


def _scheme(layer: Any) -> str:
    return type(getattr(layer, "scheme", None)).__name__


def arrays_of(layer: nn.Module, prefix: str = "") -> Arrays:
    named = layer.named_parameters(recurse=False)
    arrays = {name.removeprefix(prefix): p.data for name, p in named if name.startswith(prefix)}
    return {name: array for name, array in arrays.items() if name not in _LEFT_IN_PLACE}


def matrix(arrays: Arrays, widths: Sequence[int], columns: int, source: Source) -> Tensor:
    """`widths` are the rows of each layer that is fused here. Raises ValueError for a layout that we lack."""
    if (w := _in_place(arrays, widths, source.block)) is not None:
        return w
    arrays, device = dict(arrays), next(iter(arrays.values())).device
    tensor_scales = None
    if "weight_global_scale" in arrays:
        arrays["weight"], arrays["weight_scale_2"] = arrays.pop("weight_packed"), 1 / arrays.pop("weight_global_scale")
    if "weight_scale_2" in arrays:
        tensor_scales = _for_each_row(arrays["weight_scale_2"].flatten(), widths)
        arrays["weight_scale_2"] = torch.ones(())

    config: dict[str, Any] | None = {"weight_block_size": source.block}
    if any(array.dtype == torch.int32 for array in arrays.values()):
        config = source.checkpoint or {}
        if not any(rule.get("desc_act") for rule in (config, *(config.get("dynamic") or {}).values())):
            arrays.pop("g_idx", None)  # the engine makes one even if the checkpoint has none to fill it
        if "weight_packed" in arrays:
            arrays["weight_shape"] = torch.tensor([sum(widths), columns])
    loaded = matmill.load(arrays, device, quantization_config=config)["weight"]
    if not isinstance(loaded, matmill.QuantizedTensor):
        raise ValueError(f"it is in act-order, or has the parameters {sorted(arrays)}")
    if tensor_scales is None:
        return loaded
    return matmill.wrap(loaded.codes, cast(Tensor, loaded.scales), "nvfp4", tensor_scale=tensor_scales)


def stack(arrays: Arrays, widths: Sequence[int], columns: int, source: Source) -> Tensor:
    """A matrix() for each expert."""
    if (w := _in_place(arrays, widths, source.block)) is not None:
        return w
    experts = [dict(zip(arrays, parts, strict=True)) for parts in zip(*arrays.values(), strict=True)]
    return cast(Tensor, matmill.stack([matrix(each, widths, columns, source) for each in experts]))


def _in_place(arrays: Arrays, widths: Sequence[int], block: Sequence[int] | None) -> Tensor | None:
    """Plain and FP8 weights, or stacks of them, which need not pass through the host as load()'s do."""
    w, scales = arrays.get("weight"), arrays.get("weight_scale", arrays.get("weight_scale_inv"))
    if w is None or len(arrays) == 1:
        return w if w is not None and w.dtype in (torch.bfloat16, torch.float16) else None
    if w.dtype != torch.float8_e4m3fn or len(arrays) > 2 or scales is None or not scales.is_floating_point():
        return None
    if block:
        return matmill.wrap(w, scales.float(), "fp8-block") if list(block) == [128, 128] else None
    scales = scales.float().reshape(*w.shape[:-2], -1)
    if scales.shape[-1] not in (1, len(widths), sum(widths)):
        return None
    return matmill.wrap(w, scales if scales.shape[-1] == sum(widths) else _for_each_row(scales, widths), "fp8-row")


def _for_each_row(scales: Tensor, widths: Sequence[int]) -> Tensor:
    """Each fused layer has a tensor scale of its own. The engines round them to one; we keep them all."""
    repeats = torch.tensor(widths, device=scales.device)
    return scales.expand(*scales.shape[:-1], len(widths)).repeat_interleave(repeats, -1)[..., None]


def in_format(w: Tensor, format: str | None) -> Tensor:
    return w if format is None else matmill.quantize(w, format.removesuffix("-a8"))


def product_format(layer: Any, w: Tensor, fp8_activations: bool | None = None) -> str | None:
    """As the checkpoint says, or for 4-bit weights `fp8_activations`. Hopper has no tensor cores for the other
    formats, so those are weight-only."""
    format, scheme = getattr(w, "format", None), _scheme(layer)
    if format in W4A8:
        if fp8_activations is None:  # a linear layer's scheme tells, and the name of the experts' method
            fp8_activations = "W4A8" in scheme or "W4A8" in type(layer.quant_method).__name__
        return W4A8[format] if fp8_activations else None
    is_weight_only = "A16" in scheme or getattr(layer, "fp8_weight_only", False)
    return format if format in ("fp8-row", "fp8-block") and not is_weight_only else None


def static_amax(scales: Sequence[Tensor | None], format: str | None) -> nn.Parameter | None:
    """For each input with a static scale. Fused layers and experts share the largest, as in the engines."""
    if format != "fp8-row" or any(scale is None for scale in scales):
        return None
    return nn.Parameter(torch.stack([cast(Tensor, scale).max().float() for scale in scales]) * _E4M3_MOST, False)


def install(layer: Any, w: Tensor, prefix: str = "") -> None:
    """Plain weights stay as they are. Of a quantized one, the engine sees only ordinary parameters, whose storage it
    can drop for sleep and refill on a reload."""
    if not isinstance(w, matmill.QuantizedTensor):
        return
    packed = matmill.pack(w)
    # Empty ones stay: models ask `weight` for its device, and other ranks' experts may yet be offered to the loaders.
    for name in dict.fromkeys(["weight", *arrays_of(layer, prefix)]):
        empty = nn.Parameter(torch.empty(0, dtype=layer.params_dtype, device=w.device), requires_grad=False)
        if loader := getattr(getattr(layer, prefix + name, None), "weight_loader", None):
            vars(empty)["weight_loader"] = loader
        layer.register_parameter(prefix + name, empty)
    for name in _PARTS:
        if (part := getattr(packed, name)) is not None:
            layer.register_parameter(f"matmill_{prefix}{name}", nn.Parameter(part, requires_grad=False))
    vars(layer).setdefault(f"matmill_{prefix}weight", packed)  # a reload copies the new parts into the first ones


def held(layer: nn.Module, prefix: str = "") -> Tensor:
    """Detached, since products take longer to check vLLM's classes of parameter."""
    packed: Tensor | None = getattr(layer, f"matmill_{prefix}weight", None)
    return getattr(layer, f"{prefix}weight").detach() if packed is None else packed


def warm(kind: object, product: Callable[[], object]) -> None:
    """Loads the kernels for this product and for all with fewer rows, once for each kind of layer."""
    if kind not in _warmed:
        with matmill.warm():
            product()
        _warmed.add(kind)


def largest_batch(layer: Any, w: Tensor, tokens: int, experts: int) -> tuple[Tensor, Tensor, Tensor]:
    """For warming experts: x, and the weights and ids of its routes."""
    x = torch.zeros(tokens, w.shape[2], dtype=layer.params_dtype, device=w.device)
    ids = torch.arange(tokens * layer.top_k, dtype=torch.int32, device=w.device).view(tokens, -1) % experts
    return x, torch.ones_like(ids, dtype=torch.float32), ids


def kind_of(*tensors: Tensor | None) -> tuple[object, ...]:
    """The size of a packed weight's codes tells its groups and zero points."""
    return tuple(
        (t.shape, getattr(t, "format", t.dtype), getattr(t, "codes", t).shape) for t in tensors if t is not None
    )
