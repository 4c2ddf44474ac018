"""Making an existing model train in FP8."""

from collections.abc import Sequence
from fnmatch import fnmatchcase
from typing import TypeVar, cast

import torch

from matmill._arguments import FLOATS, check_choice
from matmill._tensor import QuantizedTensor
from matmill.nn._experts import can_train, convert_experts
from matmill.nn._fp8_product import RECIPES
from matmill.nn.linear import Linear

_Model = TypeVar("_Model", bound=torch.nn.Module)


def convert(
    model: _Model, fp8: str | None = "block", *, skip: str | Sequence[str] = (), amax_history: int = 1024
) -> _Model:
    """Turns a model's torch.nn.Linear layers into matmill.nn.Linear, and its experts into moe() calls, in place.

    Each stays the same object, with its parameters, hooks and state_dict keys, so an optimizer made earlier still
    works. Delayed scaling's state is not saved, and starts again by measuring. The output head, routers and LoRA's
    own matrices keep their precision, as do subclasses of torch.nn.Linear.

    Args:
        fp8: As for Linear. Experts take "block" for any recipe.
        skip: Names of further modules to leave alone, with all that they hold. `*` and `?` are wildcards.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model is a {type(model).__name__}; it must be a torch.nn.Module")
    if fp8 is not None:
        check_choice("fp8", fp8, RECIPES)
    if amax_history < 1:
        raise ValueError(f"amax_history is {amax_history}; it must be at least 1")
    kept = _skipped(model, [skip] if isinstance(skip, str) else skip)
    kept |= {module.get_output_embeddings() for module in model.modules() if hasattr(module, "get_output_embeddings")}  # type: ignore[operator]
    modules = {name: module for name, module in model.named_modules() if module not in kept}
    parents = {name: model.get_submodule(name.rpartition(".")[0]) for name in modules}
    chosen = {name: each for name, each in modules.items() if _suits(name, each) or can_train(each, parents[name])}
    if not chosen:
        raise ValueError("the model has no torch.nn.Linear or experts left to convert, apart from its head and routers")
    for name, layer in chosen.items():
        if "forward" in vars(layer):
            raise ValueError(f"{name} has its own forward(), as device_map leaves it; convert first, or skip it")
    for name, layer in chosen.items():
        if isinstance(layer, torch.nn.Linear):
            layer.__class__ = Linear
            cast(Linear, layer)._use(fp8, amax_history, saves_scaling=False)
        else:
            convert_experts(layer, parents[name], fp8)
    return model


def _skipped(model: torch.nn.Module, patterns: Sequence[str]) -> set[torch.nn.Module]:
    skipped: set[torch.nn.Module] = set()
    for pattern in patterns:
        named = [module for name, module in model.named_modules(remove_duplicate=False) if fnmatchcase(name, pattern)]
        if not named:
            raise ValueError(f"skip has {pattern!r}, which matches no module; model.named_modules() gives the names")
        skipped.update(inner for module in named for inner in module.modules())
    return skipped


def _suits(name: str, layer: torch.nn.Module) -> bool:
    if type(layer) not in (torch.nn.Linear, Linear):
        return False
    weight, parts = cast(Linear, layer).weight, name.split(".")
    # An MLP's gate may have that name too, but it widens its input.
    is_router = not {"gate", "router"}.isdisjoint(parts) and weight.shape[0] <= weight.shape[1]
    is_adapter = any(part.startswith("lora_") for part in parts)
    return weight.dtype in FLOATS and not (isinstance(weight, QuantizedTensor) or is_router or is_adapter)
