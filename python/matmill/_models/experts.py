"""Transformers' experts as one moe() call."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from matmill._checkpoint import Weight
from matmill._joining import select_rows
from matmill._models.activations import Activation, activate, find_activation, is_gated, is_interleaved
from matmill._models.encoder import Encoder
from matmill._models.extension import is_transformers_class
from matmill._models.layers import HALVES, Converted, Settings, autocast_dtype, format_name, rounded_for
from matmill._moe import moe
from matmill._native.formats import FOUR_BIT
from matmill._ops.dispatch import records_gradient
from matmill._products import grouped_linear
from matmill._reordered import ReorderedWeight


def is_llama4_experts(module: nn.Module) -> bool:
    return is_transformers_class(module, "Llama4TextExperts")


def is_experts(module: nn.Module) -> bool:
    """Transformers' use_experts_implementation() sets these, and fixes what the module computes."""
    return is_llama4_experts(module) or all(name in vars(module) for name in ("is_transposed", "has_bias", "has_gate"))


def is_transposed(experts: nn.Module) -> bool:
    """Whether it holds its weights as [experts, k, n]."""
    return is_llama4_experts(experts) or bool(experts.is_transposed)


def weight_names(experts: nn.Module) -> tuple[str, str]:
    return "gate_up_proj" if is_gated(experts) else "up_proj", "down_proj"


def why_unsupported(experts: nn.Module, parent: nn.Module) -> str | None:
    known = {name + suffix for name in weight_names(experts) for suffix in ("", "_bias")}
    if not set(experts.state_dict()) <= known or getattr(experts, "has_post_expert_norm", False):
        return "experts with a norm, or with parameters of their own"
    if is_llama4_experts(experts) and (not is_transformers_class(parent, "Llama4TextMoe") or "forward" in vars(parent)):
        return "their block's forward() was replaced"
    return None


def interleaving(rows: int, device: torch.device) -> Tensor:
    """Selecting these rows of gate and up as halves makes them alternate."""
    return torch.arange(rows, device=device).view(2, -1).T.flatten()


def in_order(value: Weight, order: Tensor, is_bias: bool) -> Weight:
    return value[..., order] if is_bias else select_rows(value, order)  # type: ignore[index]


class Experts(NamedTuple):
    """Weights as [experts, n, k].

    Attributes:
        activation: None if moe() cannot apply it to the rows as they lie.
        activate: The same in PyTorch.
        trains_in_fp8: Plain weights are cast at every call, by the block recipe.
    """

    first: Weight
    second: Weight
    first_bias: Tensor | None
    second_bias: Tensor | None
    activation: Activation | None
    activate: Callable[[Tensor], Tensor]
    settings: Settings
    weights_on_input: bool = False
    trains_in_fp8: bool = False

    def run(self, hidden_states: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        dtype = autocast_dtype(hidden_states)
        if dtype is None and self.trains_in_fp8:
            dtype = hidden_states.dtype if hidden_states.dtype in HALVES else torch.bfloat16
        x = hidden_states.to(dtype) if dtype else rounded_for(self.first, hidden_states)
        if not self._fits_one_call(x, weights):
            return self._by_groups(x, ids, weights).to(hidden_states.dtype)
        return moe(x, self.first, self.second, ids, weights, out_dtype=hidden_states.dtype, **self.keywords())

    def keywords(self) -> dict[str, Any]:
        """For moe()."""
        return {
            "format": self._format_for(self.first),
            "batch_invariant": self.settings.batch_invariant,
            "activation": self.activation,
            "gate_up_bias": self.first_bias,
            "down_bias": self.second_bias,
            "weights_on_input": self.weights_on_input,
        }

    def _format_for(self, w: Weight) -> str | None:
        return "fp8-block" if self.trains_in_fp8 else self.settings.format_for(w)

    def _fits_one_call(self, x: Tensor, weights: Tensor) -> bool:
        is_reordered = isinstance(self.first, ReorderedWeight) or isinstance(self.second, ReorderedWeight)
        if is_reordered and records_gradient(x, weights, self.first_bias, self.second_bias):
            return False
        if self.settings.format_for(self.first) in FOUR_BIT:  # moe() does not quantize its input to four bits
            return False
        return self.activation is not None and x.dtype in HALVES and format_name(self.first) == format_name(self.second)

    def _by_groups(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        """Two products, with PyTorch around them. Nothing here waits for the device."""
        count = self.first.shape[0]
        experts, pairs = ids.flatten().sort(stable=True)
        offsets = torch.searchsorted(
            experts, torch.arange(count + 1, dtype=ids.dtype, device=ids.device), out_int32=True
        )
        rows = x[pairs // ids.shape[1]]
        if self.weights_on_input:
            rows = (rows * weights.flatten()[pairs, None]).to(x.dtype)
        sums = self._grouped(rows, self.first, self.first_bias, experts, offsets)
        outputs = self._grouped(self.activate(sums), self.second, self.second_bias, experts, offsets)
        by_token = torch.empty_like(outputs).index_copy(0, pairs, outputs).unflatten(0, ids.shape).float()
        return (by_token if self.weights_on_input else by_token * weights[..., None]).sum(1)

    def _grouped(self, x: Tensor, w: Weight, bias: Tensor | None, experts: Tensor, offsets: Tensor) -> Tensor:
        if isinstance(w, ReorderedWeight):
            x, w = x.gather(1, w.column_order[experts.clamp(0, w.shape[0] - 1)].long()), w.weight
        format, invariant = self._format_for(w), self.settings.batch_invariant
        return grouped_linear(x, w, offsets, bias, format=format, batch_invariant=invariant)


def note_activation(module: nn.Module) -> None:
    """For own_experts(). torch.compile cannot trace the search."""
    vars(module)["_matmill_activation"] = None if is_interleaved(module) else find_activation(module)


def own_experts(module: Any, trains_in_fp8: bool = False) -> Experts:
    """A module of Transformers, with its weights as they lie."""
    first, second = (getattr(module, name) for name in weight_names(module))
    biases = [
        getattr(module, f"{name}_bias") if getattr(module, "has_bias", False) else None for name in weight_names(module)
    ]
    return Experts(
        first.mT if is_transposed(module) else first,
        second.mT if is_transposed(module) else second,
        biases[0],
        biases[1],
        getattr(module, "_matmill_activation", None),
        partial(activate, module),
        Settings(),
        is_llama4_experts(module),
        trains_in_fp8,
    )


class ConvertedExperts(Converted):
    """`tensors` has the weights as [experts, n, k], with the original's order of rows."""

    def __init__(self, original: Any, tensors: dict[str, Weight], encoder: Encoder, settings: Settings) -> None:
        first, second = weight_names(original)
        self._names = (first, second, f"{first}_bias", f"{second}_bias")
        self._transposed, self._weights_on_input = is_transposed(original), is_llama4_experts(original)
        # A block's scale serves alternating rows of both, so those cannot be parted.
        self._parted = is_interleaved(original) and format_name(tensors[first]) != "fp8-block"
        held = {name: self._reorder(name, tensors[name], False) if name in tensors else None for name in self._names}
        super().__init__(held, encoder, settings)
        self.num_experts = tensors[second].shape[0]
        self.activation = find_activation(original) if self._parted or not is_interleaved(original) else None
        self.original = copy.copy(original)  # without its weights, for its activation
        vars(self.original).update(_parameters={})
        for name in ("forward", "_old_forward", "_hf_hook"):
            vars(self.original).pop(name, None)

    @property
    def is_transposed(self) -> bool:
        """peft asks this before it adapts the weights, and would add its rows in the original's order."""
        if self._parted:
            raise ValueError("these experts' rows were reordered, so they take no adapter; pass skip='*.experts'")
        return False

    def experts(self) -> Experts:
        return Experts(
            *map(self.held, self._names), self.activation, self._activate, self.settings, self._weights_on_input
        )  # type: ignore[call-arg]

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        return self.experts().run(hidden_states, top_k_index, top_k_weights)

    def _activate(self, sums: Tensor) -> Tensor:
        return activate(self.original, sums.unflatten(-1, (2, -1)).mT.flatten(-2) if self._parted else sums)

    def _reorder(self, name: str, value: Weight, interleave: bool) -> Weight:
        if not self._parted or not name.startswith("gate_up_proj"):
            return value
        order = interleaving(value.shape[1], value.device)
        return in_order(value, order if interleave else order.argsort(), name.endswith("_bias"))

    def _flip(self, name: str, value: Weight) -> Weight:
        return value.mT if self._transposed and name in self._names[:2] and isinstance(value, Tensor) else value

    def as_saved(self, name: str, value: Weight) -> Weight:
        return self._flip(name, self._reorder(name, value, True))

    def as_held(self, name: str, value: Weight) -> Weight:
        return super().as_held(name, self._reorder(name, self._flip(name, value), False))

    def extra_repr(self) -> str:
        return f"num_experts={self.num_experts}, format={format_name(self.held('down_proj'))}"


class Llama4Block:
    """Added to the class of Llama 4's block, whose own forward() sends every token through every expert."""

    def forward(self: Any, hidden_states: Tensor) -> tuple[Tensor, Tensor]:
        x = hidden_states.reshape(-1, self.hidden_dim)
        scores, logits = self.router(x)
        weights, ids = scores.topk(self.top_k)
        return self.shared_expert(x) + self.experts(x, ids, weights), logits
