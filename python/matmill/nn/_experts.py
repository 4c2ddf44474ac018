"""Transformers' stacked experts, trained through moe()."""

import torch
from torch import Tensor

from matmill._arguments import FLOATS
from matmill._models.experts import (
    Llama4Block,
    is_experts,
    is_llama4_experts,
    note_activation,
    own_experts,
    why_unsupported,
)
from matmill._models.extension import extend
from matmill._tensor import QuantizedTensor


class _TrainedExperts:
    """Added to the class of a module of experts."""

    fp8: str | None

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        return own_experts(self, self.fp8 is not None).run(hidden_states, top_k_index, top_k_weights)


def can_train(module: torch.nn.Module, parent: torch.nn.Module) -> bool:
    if not is_experts(module) or why_unsupported(module, parent) is not None:
        return False
    return all(p.dtype in FLOATS and not isinstance(p, QuantizedTensor) for p in module.parameters())


def convert_experts(module: torch.nn.Module, parent: torch.nn.Module, fp8: str | None) -> None:
    """Experts have only the block recipe, which stands in for the others."""
    note_activation(module)
    extend(module, _TrainedExperts)
    vars(module)["fp8"] = fp8 and "block"
    if is_llama4_experts(module):
        extend(parent, Llama4Block)
