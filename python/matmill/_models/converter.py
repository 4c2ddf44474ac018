"""Carrying out a plan."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from matmill._checkpoint import Weight
from matmill._joining import is_quantized
from matmill._models.calibration import measure_importance
from matmill._models.encoder import ONE_SCALE, Encoder
from matmill._models.experts import ConvertedExperts, Llama4Block, is_experts, is_llama4_experts, weight_names
from matmill._models.extension import extend, is_transformers_model
from matmill._models.fusion import fuse_group, fuse_swiglu
from matmill._models.layers import Converted, ConvertedLinear, Settings, as_source_for, format_name
from matmill._models.plan import Plan, qualified
from matmill._models.pretrained import ConvertedModel
from matmill._models.report import Conversion
from matmill._models.selection import has_device_hook, is_conv1d
from matmill._models.source import Source


@contextmanager
def undone_on_error(model: nn.Module) -> Iterator[None]:
    """Keeps every module and tensor of the model alive, and puts them back if the block raises."""
    tables = [table for each in model.modules() for table in (each._modules, each._parameters, each._buffers)]
    contents: list[tuple[Any, Any]] = [(table, dict(table)) for table in tables]
    values = [(p, p.detach()) for p in model.parameters() if not p.is_meta]
    try:
        yield
    except BaseException:
        for table, entries in contents:
            table.clear()
            table.update(entries)
        for p, value in values:
            if p.device != value.device:
                p.data = value
        raise


class Converter:
    """Takes the modules out of the plan as it goes, so that their memory can be freed."""

    def __init__(self, model: nn.Module, plan: Plan, encoder: Encoder, settings: Settings) -> None:
        self._model, self._plan, self._encoder, self._settings = model, plan, encoder, settings
        self._formats: dict[str, str] = {}
        self._importance: dict[str, Tensor] = {}
        self._llama4_blocks = [name.rpartition(".")[0] for name, m in plan.layers.items() if is_llama4_experts(m)]

    def calibrate(self, batches: Iterable[Any]) -> None:
        """Before any unit is replaced."""
        self._importance = measure_importance(self._model, self._plan.layers, batches)

    @torch.no_grad()
    def replace(self, unit: list[str], source: Source) -> None:
        """Changes nothing but the parents' children."""
        encoder = Encoder() if unit[0] in self._plan.heads else self._encoder

        def encode(*names: str) -> list[Weight]:
            return encoder.encode(list(map(source.matrix, names)), list(map(self._importance.get, names)))

        if is_experts(experts := self._plan.layers[unit[0]]):
            tensors = {
                leaf: encode(name)[0] if leaf in weight_names(experts) else source.tensor(name)
                for leaf, name in ((leaf, f"{unit[0]}.{leaf}") for leaf, _ in experts.named_parameters())
            }
            self._install(unit[0], ConvertedExperts(experts, tensors, encoder, self._settings), tensors["down_proj"])
            return
        for name, w in zip(unit, encode(*(f"{name}.weight" for name in unit)), strict=True):
            original = self._plan.layers[name]
            bias = None if original.bias is None else source.tensor(f"{name}.bias")
            self._install(name, ConvertedLinear(w, bias, encoder, self._settings, is_conv1d(original)), w)

    def _install(self, name: str, layer: Converted, w: Weight) -> None:
        original = self._plan.layers[name]
        if format_name(w) != layer.encoder.format:
            layer.encoder = Encoder()  # it came quantized, so new weights follow its layout
        self._settings.check(name, w)
        keys = {leaf: f"{name}.{leaf}" for leaf in layer._parameters}
        layer.importance = {leaf: self._importance[key] for leaf, key in keys.items() if key in self._importance}
        if has_device_hook(original):
            from accelerate.hooks import add_hook_to_module

            add_hook_to_module(layer, original._hf_hook)
        for alias in [alias for alias, module in self._plan.layers.items() if module is original]:
            self._model.set_submodule(alias, layer.train(original.training))
            self._formats[alias] = format_name(w)
            del self._plan.layers[alias]

    def finish(self, unused: list[str]) -> None:
        """Once every unit is replaced: fuses, and leaves the account on the model."""
        model, plan = self._model, self._plan
        report = getattr(model, "matmill_conversion", None) or Conversion()
        report.converted |= self._formats
        report.kept, report.unused = plan.kept, report.unused + unused
        model.matmill_conversion = report  # type: ignore[assignment]
        for name in self._llama4_blocks:
            extend(model.get_submodule(name), Llama4Block)
        for module in filter(is_transformers_model, model.modules()):
            extend(module, ConvertedModel)
        for unit in plan.units:
            if len(unit) > 1 and self._encoder.format in ONE_SCALE:
                owner = model.get_submodule(unit[0].rpartition(".")[0])
                owner.register_load_state_dict_pre_hook(partial(_encode_together, [n.rpartition(".")[2] for n in unit]))
        self._fuse(report)

    def _fuse(self, report: Conversion) -> None:
        for group in self._plan.groups:
            names, obstacle = [qualified(group.owner, member) for member in group.members], group.obstacle
            if obstacle is None:
                try:
                    fuse_group(self._model.get_submodule(group.owner), group.members)
                except ValueError as error:
                    obstacle = str(error)
            outcomes = report.fused if obstacle is None else report.not_fused
            outcomes.update(dict.fromkeys(names, obstacle or qualified(group.owner, group.name)))
        for owner, swiglu in self._plan.swiglus.items():
            names = [qualified(owner, member) for member in swiglu.inputs]
            if len(names) == 1 or names[0] in report.fused:
                fuse_swiglu(self._model.get_submodule(owner), swiglu)
                report.activated += names


def _encode_together(members: list[str], owner: nn.Module, state: dict[str, Any], prefix: str, *_: object) -> None:
    """New plain weights for a group get one tensor scale, as the first ones did."""
    layers = {
        key: layer
        for member in members
        if type(layer := owner._modules.get(member)) is ConvertedLinear
        and isinstance(state.get(key := f"{prefix}{member}.weight"), Tensor)
        and is_quantized(layer.weight)
        and layer.encoder.quantizes
    }
    if layers:
        weights = [as_source_for(layer.weight, state[key]) for key, layer in layers.items()]
        importances = [layer.importance.get("weight") for layer in layers.values()]
        state.update(zip(layers, next(iter(layers.values())).encoder.encode(weights, importances), strict=True))
