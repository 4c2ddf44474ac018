"""A checkpoint's tensors under the names that a model has for them."""

import copy
import json
import re
from collections import ChainMap, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from matmill._checkpoint import Weight, load
from matmill._joining import concatenate, is_quantized, stack, transposed_fp8
from matmill._models.activations import is_interleaved
from matmill._models.experts import in_order, interleaving
from matmill._models.extension import is_transformers_model
from matmill._tensor import QuantizedTensor

# Scales of activations, which are measured instead, and of a cache that is not quantized; and old constant buffers.
_HARMLESS = r"((input|input_global|activation|[qkv]|kv|prob)_scale|input_zero_point|\.inv_freq|\.masked_bias)$"
_ONE_EXPERT = re.compile(r"(.*\.experts)\.\d+\.(gate|up|down)_proj\.weight")
_EXPERTS = ([("MergeModulelist", 0)], [("MergeModulelist", 0), ("Concatenate", 1)])


def open_for(model: nn.Module, path: Path, device: torch.device) -> Mapping[str, Weight]:
    """What load() gives, and the integer tables that a Transformers model saves, which load() leaves out."""
    weights = load(path, device)
    tables = {name.rpartition(".")[2] for name, t in model.state_dict().items() if not t.is_floating_point()}
    if not tables or not is_transformers_model(model):
        return weights
    from safetensors import safe_open

    integers: dict[str, Weight] = {}
    for shard in [path] if path.suffix == ".safetensors" else sorted(folder_of(path).glob("*.safetensors")):
        with safe_open(shard, "pt") as file:
            integers |= {key: file.get_tensor(key) for key in file.keys() if key.rpartition(".")[2] in tables}  # noqa: SIM118
    return ChainMap(integers, weights)  # type: ignore[arg-type]


def folder_of(path: Path) -> Path:
    return path if path.is_dir() else path.parent


def config_beside(path: Path) -> Mapping[str, Any]:
    """The quantization_config of a checkpoint that load() has opened."""
    file = folder_of(path) / "config.json"
    config = json.loads(file.read_bytes()) if file.exists() else {}
    places = config, config.get("text_config") or {}
    keys = "quantization_config", "compression_config"
    return next((place[key] for place in places for key in keys if place.get(key)), {})


@dataclass
class _Pieces:
    """What makes one tensor of the model.

    Attributes:
        rule: Transformers' converter, if it has one.
        first_name: The name that the rule gives; it may make further tensors.
        keys: By their place in a row-wise concatenation, and then by expert.
    """

    rule: Any = None
    first_name: str = ""
    keys: dict[int, list[str]] = field(default_factory=lambda: defaultdict(list))


class ModelCheckpoint:
    """Follows Transformers' renamings and ties, and stacks experts that the files hold one by one.

    Attributes:
        unused: The keys for which the model has no place.
        missing: The model's tensors that nothing fills.
    """

    def __init__(self, model: nn.Module, weights: Mapping[str, Weight], label: str) -> None:
        self._model, self._weights, self._label = model, weights, label
        expected = model.state_dict(keep_vars=True)
        self._shapes = {name: tensor.shape for name, tensor in expected.items()}
        self._pieces: dict[str, _Pieces] = {}
        self.unused: list[str] = []
        names = _Names(model, expected)
        for key in sorted(weights, key=_numbers_in_order):
            targets, rule, place = names.find(key)
            for name in targets:
                self._pieces.setdefault(name, _Pieces(rule, targets[0])).keys[place].append(key)
            if not targets:
                self.unused.append(key)
        self._stored_as = self._follow_ties(expected)
        self.missing = [name for name in expected if name not in self._stored_as]

    def check_complete(self, allow_unused: Sequence[str]) -> None:
        """A tensor that is left out may shape the result, as AWQ's act.scales does."""
        if self.missing:
            examples = ", ".join(self.missing[:3])
            raise ValueError(f"{self._label} lacks {len(self.missing)} of the model's tensors, such as {examples}")
        ignored = [_HARMLESS, *(getattr(self._model, "_keys_to_ignore_on_load_unexpected", None) or ())]
        refused = [
            key
            for key in self.unused
            if not any(re.search(pattern, key) for pattern in ignored)
            and not any(fnmatchcase(key, pattern) for pattern in allow_unused)
            and not self._changes_nothing(key)
        ]
        if refused:
            raise ValueError(
                f"{self._label} has {len(refused)} tensors for which the model has no place, such as "
                f"{', '.join(refused[:3])}; check the model's config, or name them in allow_unused if it needs none"
            )

    def stored_as(self, name: str) -> str | None:
        """The name itself, or that of the tensor to which it is tied. None for a buffer that is never saved."""
        return self._stored_as.get(name)

    def read(self, name: str, transposed: bool) -> Weight:
        """A quantized tensor as [..., n, k]; a plain one as the model holds it, [..., k, n] if `transposed`."""
        pieces, shape = self._pieces[name], self._shapes[name]
        try:
            value = self._assemble(name, pieces, transposed)
        except (ValueError, RuntimeError) as error:
            raise ValueError(f"cannot make {name} of the tensors in {self._label}: {error}") from error
        expected = [*shape[:-2], shape[-1], shape[-2]] if transposed and is_quantized(value) else list(shape)
        if list(value.shape) != expected:
            raise ValueError(f"the checkpoint's {name} has shape {list(value.shape)}; it must be {expected}")
        return value

    def _changes_nothing(self, key: str) -> bool:
        """GPTQ gives every layer a bias, if only of zeros, and older files hold buffers that are now computed."""
        if key.endswith(".bias"):
            value = self._weights[key]
            return isinstance(value, Tensor) and not value.any()
        return any(f".{name}".endswith(f".{key}") for name, _ in self._model.named_buffers())

    def _follow_ties(self, expected: dict[str, Tensor]) -> dict[str, str]:
        """As Transformers does, a tensor that is stored with values of its own is not tied."""
        ties: dict[str, str] = getattr(self._model, "all_tied_weights_keys", {})
        families = defaultdict(list)  # the source comes first
        for name in sorted(expected, key=lambda name: name in ties):
            families[id(expected.get(ties.get(name, name), expected[name]))].append(name)
        stored_as = {}
        for names in families.values():
            if source := next((name for name in names if name in self._pieces), None):
                for name in names:
                    is_own = name != source and name in self._pieces and not self._are_equal(name, source)
                    stored_as[name] = name if is_own else source
        return stored_as

    def _are_equal(self, *names: str) -> bool:
        first, second = (self._assemble(name, self._pieces[name], False) for name in names)
        return not is_quantized(first) and not is_quantized(second) and torch.equal(first, second)  # type: ignore[arg-type]

    def _assemble(self, name: str, pieces: _Pieces, transposed: bool) -> Weight:
        places = {place: [self._weights[key] for key in keys] for place, keys in sorted(pieces.keys.items())}
        operations = pieces.rule.operations if pieces.rule else []
        steps = [(type(step).__name__, getattr(step, "dim", None)) for step in operations]
        first = next(iter(places.values()))[0]
        if len(first.shape) == 3 and isinstance(first, QuantizedTensor) and len(places) == 1:
            return self._oriented(name, first, transposed, steps)
        if steps and steps not in _EXPERTS and (steps != [("Concatenate", 0)] or len(first.shape) > 2):
            if any(is_quantized(w) for weights in places.values() for w in weights):
                raise ValueError("Transformers rearranges them as it loads, which quantized ones do not allow")
            return self._by_rule(name, pieces, places)
        if name.endswith(".gate_up_proj_bias"):
            weight_key = pieces.keys[0][0].removesuffix("_bias")
            if weight_key in self._weights and _comes_in_halves(self._weights[weight_key]):
                return self._interleaved(name, first)
        joined = [concatenate(parts) for parts in zip(*places.values(), strict=True)]
        if len(joined) == 1 and len(joined[0].shape) == len(self._shapes[name]):
            return joined[0]
        stacked: Any = stack(joined)
        return stacked.mT if transposed and not is_quantized(stacked) else stacked

    def _oriented(self, name: str, w: QuantizedTensor, transposed: bool, steps: list[tuple[str, Any]]) -> Weight:
        """Experts in one tensor. In FP8 they lie as plain ones would."""
        if steps not in ([], [("Transpose", None)]):
            raise ValueError("Transformers rearranges them as it loads, which quantized ones do not allow")
        if _comes_in_halves(w):
            return self._interleaved(name, w) if name.endswith(".gate_up_proj") else w
        is_flipped_by_rule = bool(steps) and w.shape != self._shapes[name]
        return transposed_fp8(w) if is_flipped_by_rule != transposed else w

    def _interleaved(self, name: str, halves: Weight) -> Weight:
        if not is_interleaved(self._model.get_submodule(name.rpartition(".")[0])):
            return halves
        return in_order(halves, interleaving(halves.shape[1], halves.device), name.endswith("_bias"))

    def _by_rule(self, name: str, pieces: _Pieces, places: dict[int, list[Weight]]) -> Tensor:
        rule = copy.deepcopy(pieces.rule)
        for place, weights in places.items():
            for key, w in zip(pieces.keys[place], weights, strict=True):
                rule.add_tensor(pieces.first_name, key, rule.source_patterns[place], w)
        value = rule.convert(pieces.first_name, model=self._model, config=self._model.config)[name]
        return value[0] if isinstance(value, list) else value


def _comes_in_halves(w: Weight) -> bool:
    """load() gives gpt-oss's MXFP4 experts, and their bias, with the gate's rows first."""
    return isinstance(w, QuantizedTensor) and w.format == "mxfp4"


class _Names:
    def __init__(self, model: Any, expected: dict[str, Tensor]) -> None:
        self._model, self._expected = model, expected
        self._renamings: list[Any] = []
        self._converters: list[Any] = []
        if is_transformers_model(model):
            from transformers.conversion_mapping import get_model_conversion_mapping

            for rule in get_model_conversion_mapping(model):
                (self._converters if hasattr(rule, "operations") else self._renamings).append(rule)

    def find(self, key: str) -> tuple[list[str], Any, int]:
        """The model's names for what this tensor goes into, Transformers' rule for that, and its place there."""
        name, pattern = self._renamed(key)
        if name in self._expected and pattern is not None:
            rule = next(rule for rule in self._converters if pattern in rule.source_patterns)
            names = [name.replace(rule.target_patterns[0], target) for target in rule.target_patterns]
            return [name for name in names if name in self._expected], rule, rule.source_patterns.index(pattern)
        if known := [each for each in (name, key) if each in self._expected]:
            return known[:1], None, 0
        if expert := _ONE_EXPERT.fullmatch(key):  # of a family whose plain checkpoints are stacked, such as Llama 4
            name, _ = self._renamed(f"{expert[1]}.{'down_proj' if expert[2] == 'down' else 'gate_up_proj'}")
            return [name] if name in self._expected else [], None, int(expert[2] == "up")
        return [], None, 0

    def _renamed(self, key: str) -> tuple[str, str | None]:
        if not is_transformers_model(self._model):
            return key, None
        from transformers.core_model_loading import rename_source_key

        return rename_source_key(key, self._renamings, self._converters, self._model.base_model_prefix, self._expected)


def _numbers_in_order(key: str) -> list[str]:
    return [piece.zfill(20) if piece.isdecimal() else piece for piece in re.split(r"(\d+)", key)]
