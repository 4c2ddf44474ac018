"""What convert() will do to a model. This needs no weights."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from torch import nn

from matmill._models.extension import original_class
from matmill._models.inspection import why_inputs_may_differ
from matmill._models.selection import is_linear, select
from matmill._models.tracing import SwigluMlp, find_swiglu

_FUSED = {
    ("q_proj", "k_proj", "v_proj"): "qkv_proj",
    ("wq", "wk", "wv"): "wqkv",
    ("gate_proj", "up_proj"): "gate_up_proj",
    ("w1", "w3"): "w13",
}
# Servers fuse these too, and take one tensor scale for each group.
SERVED_TOGETHER = (
    *_FUSED,
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_b", "in_proj_a"),
)


class Group(NamedTuple):
    """Children of one module that often share an input. `obstacle` says why these cannot share a product."""

    owner: str
    name: str
    members: tuple[str, ...]
    obstacle: str | None


class Plan(NamedTuple):
    """By the names of modules.

    Attributes:
        layers: The modules to convert. A shared one has several names.
        kept: Why each other module with a matrix is not converted.
        heads: The layers that keep their format.
        units: The layers, in sets that are quantized together.
        swiglus: The MLPs whose activation can run within their first product.
    """

    layers: dict[str, nn.Module]
    kept: dict[str, str]
    heads: set[str]
    units: list[list[str]]
    groups: list[Group]
    swiglus: dict[str, SwigluMlp]


def qualified(owner: str, name: str) -> str:
    return f"{owner}.{name}" if owner else name


def plan_conversion(model: nn.Module, skip: Sequence[str], quantize_head: bool, fuse: bool) -> Plan:
    layers, kept = select(model, skip)
    outputs = [] if quantize_head else [_output_head(module) for module in model.modules()]
    heads = {name for name, layer in layers.items() if layer in outputs}
    plan = Plan(layers, kept, heads, [], [], {})
    name_counts = Counter(layers.values())
    single = {name for name, layer in layers.items() if is_linear(layer) and name_counts[layer] == 1} - heads
    for prefix in dict.fromkeys(name.rpartition(".")[0] for name in layers if name in single):
        _plan_children(plan, model.get_submodule(prefix), prefix, single, fuse)
    grouped = {name for unit in plan.units for name in unit}
    first_names = {layer: name for name, layer in reversed(layers.items())}
    plan.units.extend([name] for name in first_names.values() if name not in grouped)
    place = {name: index for index, name in enumerate(layers)}
    plan.units.sort(key=lambda unit: place[unit[0]])
    return plan


def _output_head(module: nn.Module) -> nn.Module | None:
    return module.get_output_embeddings() if hasattr(type(module), "get_output_embeddings") else None  # type: ignore[operator]


def _plan_children(plan: Plan, owner: nn.Module, prefix: str, single: set[str], fuse: bool) -> None:
    children = {child for child in owner._modules if qualified(prefix, child) in single}
    swiglu = find_swiglu(owner) if fuse and "forward" not in vars(owner) else None
    fused = dict(_FUSED)
    if swiglu is not None and children.issuperset(swiglu.inputs):
        plan.swiglus[prefix] = swiglu
        fused = {swiglu.inputs: fused.get(swiglu.inputs, "_".join(swiglu.inputs))}
    for members in dict.fromkeys([*fused, *SERVED_TOGETHER]):
        present = [member for member in members if member in children]
        if len(present) < 2:
            continue
        children -= set(present)
        plan.units.append([qualified(prefix, member) for member in present])
        if members in fused and len(present) == len(members):
            plan.groups.append(Group(prefix, fused[members], members, _obstacle(owner, members, fuse)))


def _obstacle(owner: nn.Module, members: tuple[str, ...], fuse: bool) -> str | None:
    if "forward" in vars(owner):
        return "their owner's forward() was replaced"
    return why_inputs_may_differ(original_class(owner), members) or (None if fuse else "fuse is off")
