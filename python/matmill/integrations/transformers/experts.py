"""experts_implementation="matmill"."""

import importlib.abc
import importlib.util
import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from matmill._models.experts import note_activation, own_experts

_REGISTRY = "transformers.integrations.moe"


def run_experts(module: Any, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
    """On the module's weights as they lie."""
    if getattr(module, "has_post_expert_norm", False):
        raise ValueError(f"{type(module).__name__} has a norm after each expert; choose another experts_implementation")
    if "_matmill_activation" not in vars(module) and not torch.compiler.is_compiling():
        note_activation(module)
    return own_experts(module).run(hidden_states, top_k_index, top_k_weights)


def register() -> None:
    """Now, or when Transformers is imported: it has no entry points, and importing it takes seconds."""
    if _REGISTRY in sys.modules:
        _register_in(sys.modules[_REGISTRY])
    else:
        sys.meta_path.insert(0, _AfterImport())


def _register_in(registry: ModuleType) -> None:
    if hasattr(registry, "ExpertsInterface"):
        registry.ExpertsInterface.register("matmill", run_experts)


class _AfterImport(importlib.abc.MetaPathFinder):
    """Lets the other finders find the registry, and then leaves."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != _REGISTRY:
            return None
        sys.meta_path.remove(self)
        spec = importlib.util.find_spec(name)
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module

            def execute_and_register(module: ModuleType) -> None:
                execute(module)
                _register_in(module)

            spec.loader.exec_module = execute_and_register  # type: ignore[method-assign]
        return spec
