"""A converted model's state as Transformers and servers read it."""

import warnings
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from matmill._checkpoint import Weight
from matmill._joining import is_quantized, layout_of, select_rows, unstack
from matmill._models.compressed_tensors import Scheme, arrays_of, scheme_of, storable
from matmill._models.experts import ConvertedExperts, is_experts, is_llama4_experts
from matmill._models.extension import empty_twin, is_transformers_model
from matmill._models.layers import ConvertedLinear, format_name
from matmill._models.plan import SERVED_TOGETHER
from matmill._native.formats import FOUR_BIT
from matmill._tensor import QuantizedTensor

_INSTEAD = "save it with torch.save(model.state_dict(), ...), or convert with another format"


def compressed_state(model: Any, state: dict[str, Any]) -> tuple[dict[str, Tensor], dict[str, Any] | None]:
    """The tensors under their names in a checkpoint, and its quantization_config."""
    plain = {key: value.contiguous() for key, value in state.items() if not is_quantized(value)}
    writer = _Writer(model)
    decoded = [key for key, value in state.items() if is_quantized(value) and not writer.add(key, value)]
    if decoded:
        message = f"compressed-tensors has no layout for {len(decoded)} weights, such as {decoded[0]}"
        warnings.warn(f"{message}; they are saved decoded, with the same values", stacklevel=3)
    plain |= {key: state[key].dequantize() for key in decoded}
    writer.check_shared_scales()
    plain_layers = {key for key, value in plain.items() if value.dim() == 2}
    saved = _as_in_files(model, plain)
    if not writer.arrays:
        return saved, None
    for key in plain:
        _check_plain(model, key, is_saved_whole=key in saved)
    plain_layers |= {key for key, value in saved.items() if value.dim() == 2}
    ignored = sorted(key.removesuffix(".weight") for key in plain_layers if key.endswith(".weight"))
    settings = writer.quantization_config(ignored)
    return saved | writer.arrays, settings


def _check_plain(model: Any, key: str, is_saved_whole: bool) -> None:
    layer = model.get_submodule(key.rpartition(".")[0])
    original = layer.original if isinstance(layer, ConvertedExperts) else layer
    if is_experts(original) and (is_llama4_experts(original) or not is_saved_whole):
        raise ValueError(f"Transformers would not load the plain {key} beside quantized layers; {_INSTEAD}")


def _as_in_files(model: Any, state: dict[str, Tensor]) -> dict[str, Tensor]:
    from transformers.core_model_loading import revert_weight_conversion
    from transformers.modeling_utils import remove_tied_weights_from_state_dict

    wanted = {key: value for key, value in state.items() if key not in (model._keys_to_ignore_on_save or ())}
    return revert_weight_conversion(model, remove_tied_weights_from_state_dict(wanted, model))


def _failing_to_initialize(module: Any, owner: Any, prefix: str) -> Iterator[str]:
    """Transformers initializes as it loads, and some models then ask for a `weight` that a 4-bit layer lacks."""
    owner = module if is_transformers_model(module) else owner
    try:
        owner._init_weights(module)
    except AttributeError:
        yield prefix
    for name, child in module.named_children():
        yield from _failing_to_initialize(child, owner, f"{prefix}{name}.")


class _Writer:
    """Collects the quantized weights."""

    def __init__(self, model: Any) -> None:
        self._model = model
        self._twin = empty_twin(model)  # it has all the rules for names; a loaded model keeps those that it used
        layers = dict(model.named_modules())
        for name, empty in self._twin.named_modules():
            if isinstance(layers.get(name), ConvertedLinear) and format_name(layers[name].weight) in FOUR_BIT:
                del empty.weight
        self._read_at_loading = tuple(_failing_to_initialize(self._twin, self._twin, ""))
        self._expert_schemes: set[Scheme] = set()
        self.arrays: dict[str, Tensor] = {}
        self._targets: dict[Scheme, list[str]] = defaultdict(list)

    def add(self, key: str, value: Weight) -> bool:
        """False if readers would not find a quantized weight under this name."""
        name = key.rpartition(".")[0]
        layer = self._model.get_submodule(name)
        if not isinstance(value, QuantizedTensor) or key in self._model.all_tied_weights_keys:
            return False
        if value.format in FOUR_BIT and key.startswith(self._read_at_loading):
            return False
        if isinstance(layer, ConvertedExperts):
            matrices = self._each_expert(key, layer, value)
        else:
            places = self._places(key, value.shape)
            is_renamed = len(places) == 1 and next(iter(places.values())).equal(torch.arange(len(value)))
            matrices = dict.fromkeys(places, value) if is_renamed and not getattr(layer, "_transposed", False) else {}
        has_one_scale = getattr(getattr(layer, "encoder", None), "format", None) == "fp8-tensor"
        stored = {saved: storable(w, has_one_scale) for saved, w in matrices.items()}
        if not stored or any(w is None for w in stored.values()):
            return False
        for saved, w in stored.items():
            assert w is not None
            prefix = saved.removesuffix(".weight")
            scheme = scheme_of(w, layer.settings.format_for(w) if hasattr(layer, "settings") else None)
            self._targets[scheme] += [prefix, name]
            if isinstance(layer, ConvertedExperts) and not is_llama4_experts(layer.original):
                self._expert_schemes.add(scheme)
            self.arrays |= {f"{prefix}.{leaf}": array.to("cpu", copy=True) for leaf, array in arrays_of(w).items()}
        return True

    def _places(self, key: str, shape: torch.Size) -> dict[str, Tensor]:
        """The tensors of a file that this one becomes, each as the numbers of its rows, counted across experts."""
        rows = torch.arange(shape[:-1].numel()).view(*shape[:-1], 1).expand(*shape[:-1], 2)
        try:
            return {name: t[..., 0] for name, t in _as_in_files(self._twin, {key: rows}).items()}
        except Exception:  # the rule needs other tensors, or the columns
            return {}

    def _each_expert(self, key: str, layer: ConvertedExperts, value: QuantizedTensor) -> dict[str, QuantizedTensor]:
        name, _, leaf = key.rpartition(".")
        if is_llama4_experts(layer.original):  # Transformers then builds an MLP for each expert
            value = value.mT  # type: ignore[assignment]
            parts = ("gate_proj", "up_proj") if leaf == "gate_up_proj" else (leaf,)
            rows = torch.arange(value.shape[:2].numel()).view(len(value), len(parts), -1)
            (saved,) = self._places(f"{name}.weight", torch.Size([2, 2]))
            prefix = saved.removesuffix(".weight")
            places = {
                f"{prefix}.{e}.{part}.weight": rows[e, i] for e in range(len(value)) for i, part in enumerate(parts)
            }
        else:
            places = {} if layer._transposed else self._places(key, value.shape)
            if not places or any(rows.dim() != 1 for rows in places.values()):
                return {}
            if value.format in ("nvfp4", "mxfp8") or layout_of(value).asymmetric:
                lost = "zero points" if value.format == "int4" else "scales"
                raise ValueError(f"Transformers would misread the {value.format} {lost} of {key}; {_INSTEAD}")
        experts, count = unstack(value), value.shape[1]
        return {
            saved: select_rows(experts[int(rows[0]) // count], (rows % count).to(value.device))  # type: ignore[misc]
            for saved, rows in places.items()
        }

    def check_shared_scales(self) -> None:
        scales = {
            key.removesuffix(".weight_global_scale"): t for key, t in self.arrays.items() if "global_scale" in key
        }
        for name, scale in scales.items():
            owner, _, leaf = name.rpartition(".")
            for first in (group[0] for group in SERVED_TOGETHER if leaf in group):
                if not scale.equal(scales.get(f"{owner}.{first}", scale)):
                    raise ValueError(
                        f"{name} and {first} differ in their tensor scales, of which servers take one; {_INSTEAD}"
                    )

    def quantization_config(self, ignored: list[str]) -> dict[str, Any]:
        """Layers go by their names in both the model and the files, since readers differ in which they match."""
        schemes = sorted(self._targets, key=lambda each: (each not in self._expert_schemes, -len(self._targets[each])))
        if len(self._expert_schemes) > 1 or (self._expert_schemes and schemes[0].format == "fp8-block"):
            return self._as_deepseek(ignored)
        if any(scheme.format.endswith("fp4") for scheme in schemes) and self._model.dtype != torch.bfloat16:
            raise ValueError(
                f"Transformers would decode FP4 to bfloat16 in this {self._model.dtype} model; cast it first"
            )
        named = [scheme.config_group(sorted(set(self._targets[scheme]))) for scheme in schemes[1:]]
        others = schemes[0].config_group(["Linear"])
        # Transformers decodes experts by the first group, but warns that names after "Linear" match nothing.
        in_order = [others, *named] if self._expert_schemes else [*named, others]
        groups = {f"group_{i}": group for i, group in enumerate(in_order)}
        containers = {group["format"] for group in groups.values()}
        return {
            "quant_method": "compressed-tensors",
            "quantization_status": "compressed",
            "format": containers.pop() if len(containers) == 1 else "mixed-precision",
            "config_groups": groups,
            "ignore": ignored,
        }

    def _as_deepseek(self, ignored: list[str]) -> dict[str, Any]:
        """Transformers reads experts in fp8-block only from this layout, and all experts by one scheme."""
        if {scheme.format for scheme in self._targets} != {"fp8-block"}:
            raise ValueError(f"Transformers would misread experts in this mixture of formats; {_INSTEAD}")
        self.arrays = {f"{key}_inv" if key.endswith("_scale") else key: t for key, t in self.arrays.items()}
        blocks = {"activation_scheme": "dynamic", "weight_block_size": [128, 128]}
        return {"quant_method": "fp8", "fmt": "e4m3", **blocks, "modules_to_not_convert": ignored}
