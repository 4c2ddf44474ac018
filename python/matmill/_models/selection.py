"""Which of a model's modules can be converted, and why the others cannot."""

import re
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase

import torch
from torch import nn

from matmill._arguments import FLOATS
from matmill._models.experts import is_experts, why_unsupported
from matmill._models.extension import is_transformers_class, original_class
from matmill._models.fusion import has_hooks
from matmill._models.inspection import reads_weight
from matmill._models.layers import Converted
from matmill._tensor import QuantizedTensor

_ROUTERS = ("gate", "router", "shared_expert_gate")


def is_conv1d(module: nn.Module) -> bool:
    """GPT-2's linear layer, whose weight is [k, n]."""
    return is_transformers_class(module, "Conv1D")


def is_linear(module: nn.Module) -> bool:
    is_ours = type(module).__module__ == "matmill.nn.linear"  # by name, since matmill.nn builds on this package
    return type(module) is nn.Linear or is_ours or is_transformers_class(module, "FalconLinear")


def wants_float32(model: nn.Module, name: str, dtype: torch.dtype) -> bool:
    """Whether Transformers loads this tensor in float32 when the rest is in `dtype`."""
    patterns = [*(getattr(model, "_keep_in_fp32_modules_strict", None) or ())]
    if dtype == torch.float16:
        patterns += getattr(model, "_keep_in_fp32_modules", None) or ()
    return any(re.search(pattern.replace("*", ".*"), name) for pattern in patterns)


def select(model: nn.Module, skip: Sequence[str]) -> tuple[dict[str, nn.Module], dict[str, str]]:
    """The modules to convert, and a reason for each other that holds a matrix. A shared module has several names."""
    modules = dict(model.named_modules(remove_duplicate=False))
    for pattern in skip:
        if not any(fnmatchcase(name, pattern) for name in modules):
            raise ValueError(f"skip has {pattern!r}, which matches no module; patterns are like '*.layers.0.mlp'")
    holders = {
        name: module
        for name, module in modules.items()
        if not isinstance(module, Converted) and any(p.dim() >= 2 for p in module.parameters(recurse=False))
    }
    is_partly_frozen = any(is_linear(module) and not _is_trained(module) for module in holders.values())
    reasons = {}
    for name, module in holders.items():
        why = _why_unwanted(name, modules, skip) or _why_unfit(name, modules)
        if why or (is_partly_frozen and _is_trained(module)):
            reasons[module] = why or "it is trained, while other layers are frozen"
    kept = {name: reasons[module] for name, module in holders.items() if module in reasons}
    return {name: module for name, module in holders.items() if name not in kept}, kept


def _is_trained(module: nn.Module) -> bool:
    return any(p.requires_grad and p.dim() >= 2 for p in module.parameters(recurse=False))


def _ancestors(name: str) -> Iterator[tuple[str, str]]:
    """The name of each, and the path from there."""
    steps = name.split(".")
    return ((".".join(steps[:depth]), ".".join(steps[depth:])) for depth in range(len(steps)))


def _why_unwanted(name: str, modules: dict[str, nn.Module], skip: Sequence[str]) -> str | None:
    lineage = [name, *(ancestor for ancestor, _ in _ancestors(name) if ancestor)]
    if any(fnmatchcase(each, pattern) for each in lineage for pattern in skip):
        return "skip"
    if isinstance(modules[name], nn.Embedding):
        return "an embedding"
    if any(step in _ROUTERS for step in name.split(".")):
        return "a router"
    for ancestor, path in _ancestors(name):
        if path.partition(".")[0] in getattr(type(modules[ancestor]), "adapter_layer_names", ()):  # as peft marks them
            return "an adapter"
        if wants_float32(modules[ancestor], path, torch.float16):
            return "the model asks for float32 there"
    return None


def _why_unfit(name: str, modules: dict[str, nn.Module]) -> str | None:
    module, parent = modules[name], modules[name.rpartition(".")[0]]
    if is_experts(module):
        if why := why_unsupported(module, parent):
            return why
    elif not is_linear(module) and not is_conv1d(module):
        return f"{type(module).__name__} is not a known layer"
    if not name:
        return "it is the model itself; put it in a torch.nn.Sequential"
    if any(type(p) not in (nn.Parameter, QuantizedTensor) or p.dtype not in FLOATS for p in module.parameters()):
        return "its weights are sharded, or not float32, float16 or bfloat16"
    if has_hooks(module) or ("forward" in vars(module) and not has_device_hook(module)):
        return "it has hooks"
    if name.endswith(".base_layer") and (is_conv1d(module) or is_experts(module)):
        return "its adapter depends on how it holds its weights; convert first, then add adapters"
    if any(reads_weight(original_class(modules[ancestor]), path) for ancestor, path in _ancestors(name)):
        return "the model reads its weight directly"
    return None


def has_device_hook(module: nn.Module) -> bool:
    """A device_map adds one that moves the inputs. One that also fetches the weights does not count."""
    hook = vars(module).get("_hf_hook")
    return type(hook).__name__ == "AlignDevicesHook" and not hook.offload  # type: ignore[union-attr]
