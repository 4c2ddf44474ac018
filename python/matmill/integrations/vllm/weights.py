"""A layer's parameters, as vLLM has loaded this rank's part of them, become one weight."""

from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
from torch import Tensor, nn

import matmill
from matmill.integrations.vllm.settings import Settings

Arrays = dict[str, Tensor]

_E4M3_MOST = 448.0
_LEFT_IN_PLACE = ("bias", "weight_shape", "input_scale", "input_global_scale")  # a reload may still be filling them
_warmed: set[object] = set()


def arrays_of(layer: nn.Module, prefix: str = "") -> Arrays:
    named = layer.named_parameters(recurse=False)
    arrays = {name.removeprefix(prefix): p.data for name, p in named if name.startswith(prefix)}
    return {name: array for name, array in arrays.items() if name not in _LEFT_IN_PLACE}


def matrix(arrays: Arrays, widths: Sequence[int], columns: int, layer: Any, settings: Settings) -> Tensor:
    """`widths` are the rows of each layer that vLLM has fused here. Raises ValueError for a layout that we lack."""
    if arrays.keys() == {"weight"}:
        return arrays["weight"]
    arrays, device = dict(arrays), next(iter(arrays.values())).device

    def for_each_row(scales: Tensor) -> Tensor:
        return scales.flatten().expand(len(widths)).repeat_interleave(torch.tensor(widths, device=device))[:, None]

    # Each fused layer has a tensor scale of its own. vLLM's methods round them to one; we keep them all.
    tensor_scales = None
    if "weight_global_scale" in arrays:
        arrays["weight"], arrays["weight_scale_2"] = arrays.pop("weight_packed"), 1 / arrays.pop("weight_global_scale")
    if "weight_scale_2" in arrays:
        tensor_scales, arrays["weight_scale_2"] = for_each_row(arrays["weight_scale_2"]), torch.ones(())
    elif "weight" in arrays and "weight_scale" in arrays and arrays["weight_scale"].dim() < 2:
        is_per_row = arrays["weight_scale"].numel() == sum(widths)
        arrays["weight_scale"] = arrays["weight_scale"] if is_per_row else for_each_row(arrays["weight_scale"])

    config: dict[str, Any] | None = {"weight_block_size": getattr(layer, "weight_block_size", None)}
    if any(array.dtype == torch.int32 for array in arrays.values()):
        config = settings.checkpoint
        if "weight_packed" in arrays:
            arrays["weight_shape"] = torch.tensor([sum(widths), columns])
    w = matmill.load(arrays, device, quantization_config=config)["weight"]
    if not isinstance(w, matmill.QuantizedTensor):
        raise ValueError(f"it is in act-order, or has the parameters {sorted(arrays)}")
    if tensor_scales is None:
        return w
    return matmill.wrap(w.codes, cast(Tensor, w.scales), "nvfp4", tensor_scale=tensor_scales)


def in_format(w: Tensor, format: str | None) -> Tensor:
    if format != "int4":
        return w if format is None else matmill.quantize(w, format)
    return matmill.quantize(w, format, group_size=next((size for size in (128, 64) if w.shape[-1] % size == 0), 32))


def product_format(w: Tensor, quantizes_x: bool) -> str | None:
    """Hopper has no tensor cores for the other formats, so those are weight-only."""
    format = getattr(w, "format", None)
    return format if quantizes_x and format in ("fp8-row", "fp8-block") else None


def static_amax(scales: Sequence[Tensor | None], format: str | None) -> nn.Parameter | None:
    """For each input with a static scale. Fused layers and experts share the largest, as in vLLM."""
    if format != "fp8-row" or any(scale is None for scale in scales):
        return None
    return nn.Parameter(torch.stack([cast(Tensor, scale).max().float() for scale in scales]) * _E4M3_MOST, False)


def install(layer: nn.Module, w: Tensor, prefix: str = "") -> None:
    """As a parameter, so that vLLM refills it in place on a reload, and keeps it through sleep. Plain ones stay."""
    if isinstance(w, matmill.QuantizedTensor):
        for name in arrays_of(layer, prefix):
            delattr(layer, prefix + name)
        setattr(layer, f"{prefix}weight", nn.Parameter(matmill.pack(w), requires_grad=False))


def warm(kind: object, product: Callable[[], object]) -> None:
    """Loads the kernels for this product and for all with fewer rows, once for each kind of layer."""
    if kind not in _warmed:
        with matmill.warm():
            product()
        _warmed.add(kind)


def kind_of(*tensors: Tensor | None) -> tuple[object, ...]:
    """The size of a packed weight's codes tells its groups and zero points."""
    return tuple(
        (t.shape, getattr(t, "format", t.dtype), getattr(t, "codes", t).shape) for t in tensors if t is not None
    )
