"""One matrix in the layout of compressed-tensors."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from matmill._joining import layout_of, with_group_size, with_one_scale
from matmill._native.formats import W4A8
from matmill._tensor import QuantizedTensor

_COLUMN_MULTIPLES = {"fp8-tensor": 1, "fp8-row": 1, "fp8-block": 128, "mxfp8": 32, "int4": 8, "nvfp4": 16, "mxfp4": 32}
_WEIGHTS: dict[str, tuple[str, dict[str, Any]]] = {
    "fp8-tensor": ("float-quantized", {"strategy": "tensor"}),
    "fp8-row": ("float-quantized", {"strategy": "channel"}),
    "fp8-block": ("float-quantized", {"strategy": "block", "block_structure": [128, 128]}),
    "mxfp8": ("mxfp8-quantized", {"strategy": "group", "group_size": 32, "scale_dtype": "torch.uint8"}),
    "int4": ("pack-quantized", {"strategy": "channel"}),
    "nvfp4": (
        "nvfp4-pack-quantized",
        {"strategy": "tensor_group", "group_size": 16, "scale_dtype": "torch.float8_e4m3fn"},
    ),
    "mxfp4": ("mxfp4-pack-quantized", {"strategy": "group", "group_size": 32, "scale_dtype": "torch.uint8"}),
}
_ACTIVATIONS: dict[str, dict[str, Any]] = {
    "fp8-tensor": {"strategy": "tensor"},
    "fp8-row": {"strategy": "token"},
    "fp8-block": {"strategy": "group", "group_size": 128},
    "mxfp8": {"strategy": "group", "group_size": 32, "scale_dtype": "torch.uint8"},
}
_FP8 = {"num_bits": 8, "type": "float"}


class Scheme(NamedTuple):
    format: str
    group_size: int
    asymmetric: bool
    quantize_activations: bool

    def config_group(self, targets: list[str]) -> dict[str, Any]:
        container, weights = _WEIGHTS[self.format]
        if self.group_size:
            weights = {"strategy": "group", "group_size": self.group_size}
        numbers = {
            "num_bits": 8 if self.format in _ACTIVATIONS else 4,
            "type": "int" if self.format == "int4" else "float",
        }
        dynamic = {**_FP8, **_ACTIVATIONS.get(self.format, _ACTIVATIONS["fp8-row"]), "symmetric": True, "dynamic": True}
        return {
            "format": container,
            "targets": targets,
            "weights": {**numbers, **weights, "symmetric": not self.asymmetric, "dynamic": False},
            "input_activations": dynamic if self.quantize_activations else None,
        }


def scheme_of(w: QuantizedTensor, product_format: str | None) -> Scheme:
    """FP4 activations would need a static scale."""
    layout, has_fp8_input = layout_of(w), product_format in (*_ACTIVATIONS, *W4A8.values())
    return Scheme(w.format, layout.group_size, layout.asymmetric, has_fp8_input)


def has_fp8_activations(config: Mapping[str, Any]) -> bool:
    """Whether a quantization_config has 4-bit weights, and gives all of them FP8 inputs."""
    groups = [group for group in (config.get("config_groups") or {}).values() if isinstance(group, Mapping)]
    inputs = [group.get("input_activations") for group in groups if (group.get("weights") or {}).get("num_bits") == 4]
    return bool(inputs) and all(isinstance(each, Mapping) and _FP8.items() <= each.items() for each in inputs)


def storable(w: QuantizedTensor, has_one_scale: bool) -> QuantizedTensor | None:
    """The same values in a form that the layout has, if there is one. It takes whole groups only.

    Args:
        has_one_scale: An fp8-row weight was fp8-tensor before it was fused.
    """
    w = w.unpack()
    layout, columns = layout_of(w), w.shape[-1]
    if w.format not in _COLUMN_MULTIPLES or columns % _COLUMN_MULTIPLES[w.format] or layout.type == "e5m2" or w.rotated:
        return None
    if layout.group_size and columns % layout.group_size:
        size = next((size for size in (64, 32) if columns % size == 0), None)
        return None if size is None else with_group_size(w, size)
    if w.format == "nvfp4":
        return with_one_scale(w)
    return narrowed if has_one_scale and (narrowed := with_one_scale(w)) is not None else w


def arrays_of(w: QuantizedTensor) -> dict[str, Tensor]:
    """By the ends of their names."""
    assert w.scales is not None
    if w.format in _ACTIVATIONS:
        return {"weight": w.codes, "weight_scale": w.scales.view(1) if w.format == "fp8-tensor" else w.scales}
    arrays = {"weight_packed": w.codes.contiguous(), "weight_scale": w.scales}
    if w.tensor_scale is not None:
        arrays["weight_global_scale"] = float(layout_of(w).divisor) / w.tensor_scale.view(1)
    if w.format == "int4":
        arrays |= {"weight_packed": arrays["weight_packed"].view(torch.int32), "weight_shape": torch.tensor(w.shape)}
    if w.zero_points is not None:  # eight rows share a word
        zeros = torch.nn.functional.pad(w.zero_points.T, (0, -len(w.zero_points) % 8))
        arrays["weight_zero_point"] = (
            (zeros[:, ::2] | zeros[:, 1::2] << 4).flatten().view(torch.int32).view(len(zeros), -1).T
        )
    return arrays
