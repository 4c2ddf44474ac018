"""The modules that take the place of a model's own. Their state_dict has the keys and shapes of the originals."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from matmill._checkpoint import Weight
from matmill._models.weights import layout_of
from matmill._moe import moe
from matmill._products import grouped_linear, linear
from matmill._quantize import pack
from matmill._reordered import ReorderedWeight
from matmill._tensor import QuantizedTensor

_HALVES = (torch.bfloat16, torch.float16)


def frozen(t: Tensor | None) -> nn.Parameter | None:
    """A Parameter is tied to another module's, and stays as it is."""
    if t is None or isinstance(t, nn.Parameter):
        return t
    return nn.Parameter(pack(t), requires_grad=False)


class Converted(nn.Module):
    """Holds weights as [..., n, k], and promises the kernels that no queued work writes them."""

    def __init__(self, quantize_activations: bool, transposed: tuple[str, ...]) -> None:
        nn.Module.__init__(self)
        self.quantize_activations = quantize_activations
        self._transposed = transposed  # the weights that the original holds as [..., k, n]

    def _format(self, w: Tensor) -> str | None:
        return w.format if self.quantize_activations and isinstance(w, QuantizedTensor) and w.format != "int4" else None

    def _rounded(self, x: Tensor, w: Tensor) -> Tensor:
        """x in a type that w can multiply."""
        if isinstance(w, QuantizedTensor):
            return x if x.dtype in _HALVES else x.to(torch.bfloat16)
        return x if x.dtype == w.dtype else x.to(w.dtype)

    def _wait_for_weights(self) -> None:
        for device in {w.device for w in self.parameters() if w.is_cuda}:
            torch.cuda.synchronize(device)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "Converted":
        super()._apply(fn, recurse)
        self._wait_for_weights()
        return self

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        for name in self._transposed:
            destination[prefix + name] = destination[prefix + name].mT

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *rest: Any) -> None:
        for name in self._parameters:
            value = state.get(prefix + name)
            if isinstance(value, Tensor) and value.dim() >= 2:
                value = value.mT if name in self._transposed else value
                state[prefix + name] = pack(value) if metadata.get("assign_to_params_buffers") else value
        super()._load_from_state_dict(state, prefix, metadata, *rest)
        self._wait_for_weights()


class ConvertedLinear(Converted, nn.Linear):
    column_order: Tensor | None

    def __init__(self, w: Weight, bias: Tensor | None, quantize_activations: bool, transposed: bool = False) -> None:
        matrix, order = (w.weight, w.column_order) if isinstance(w, ReorderedWeight) else (w, None)
        Converted.__init__(self, quantize_activations, ("weight",) if transposed else ())
        self.out_features, self.in_features = w.shape
        self.register_parameter("weight", frozen(matrix))
        self.register_parameter("bias", frozen(bias))
        self.register_buffer("column_order", order, persistent=False)
        self._wait_for_weights()

    def forward(self, input: Tensor) -> Tensor:
        w, order = self.weight, self.column_order
        x = self._rounded(input if order is None else input.index_select(-1, order), w)
        return linear(x, w, self.bias, out_dtype=input.dtype, format=self._format(w), constant_weights=True)

    def extra_repr(self) -> str:
        return f"{nn.Linear.extra_repr(self)}, format={format_name(self.weight)}"

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self.column_order is not None:
            destination[prefix + "weight"] = ReorderedWeight(self.weight.detach(), self.column_order)  # type: ignore[arg-type]

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *rest: Any) -> None:
        w = state.get(prefix + "weight")
        if w is not None and isinstance(w, ReorderedWeight) != (self.column_order is not None):
            raise ValueError(f"{prefix}weight is in act-order in only one of the model and the state_dict")
        if isinstance(w, ReorderedWeight) and self.column_order is not None:
            self.column_order.copy_(w.column_order)
            state[prefix + "weight"] = w.weight.mT if self._transposed else w.weight
        super()._load_from_state_dict(state, prefix, metadata, *rest)


class ConvertedExperts(Converted):
    """Transformers' gated experts. SwiGLU without biases is one fused layer; others are two grouped products."""

    gate_up_proj: Tensor
    down_proj: Tensor
    gate_up_proj_bias: Tensor | None
    down_proj_bias: Tensor | None
    WEIGHTS = ("gate_up_proj", "down_proj")
    BIASES = ("gate_up_proj_bias", "down_proj_bias")

    def __init__(self, original: Any, tensors: dict[str, Tensor], quantize_activations: bool) -> None:
        super().__init__(quantize_activations, self.WEIGHTS if original.is_transposed else ())
        for name in self.WEIGHTS + self.BIASES:
            self.register_parameter(name, frozen(tensors.get(name)))
        self.num_experts = len(self.down_proj)
        self.activation = copy.copy(original)  # for its _apply_gate(), which each architecture may define
        self.activation._parameters = {}
        layouts = {layout_of(tensors[name])._replace(divisor="") for name in self.WEIGHTS}
        self.is_fused = (
            original._apply_gate.__name__ == "_default_apply_gate"
            and type(original.act_fn).__name__ in ("SiLU", "SiLUActivation")
            and not original.has_bias
            and len(layouts) == 1
            and self._format(self.down_proj) not in ("nvfp4", "mxfp4")
        )
        self._wait_for_weights()

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        x = self._rounded(hidden_states, self.down_proj)
        needs_gradient = torch.is_grad_enabled() and (x.requires_grad or top_k_weights.requires_grad)
        if not self.is_fused or needs_gradient or x.dtype not in _HALVES:
            return self._by_groups(x, top_k_index, top_k_weights).to(hidden_states.dtype)
        return moe(
            x,
            self.gate_up_proj,
            self.down_proj,
            top_k_index,
            top_k_weights,
            out_dtype=hidden_states.dtype,
            format=self._format(self.down_proj),
            constant_weights=True,
        )

    def _by_groups(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        """Nothing here waits for the device, so it can be captured."""
        experts, pairs = ids.flatten().sort(stable=True)
        every_expert = torch.arange(self.num_experts + 1, dtype=ids.dtype, device=ids.device)
        offsets = torch.searchsorted(experts, every_expert, out_int32=True)
        gate_up = self._grouped(x[pairs // ids.shape[1]], self.gate_up_proj, offsets, self.gate_up_proj_bias)
        outputs = self._grouped(self.activation._apply_gate(gate_up), self.down_proj, offsets, self.down_proj_bias)
        by_token = torch.empty_like(outputs).index_copy(0, pairs, outputs).unflatten(0, ids.shape)
        is_routed = (ids >= 0) & (ids < self.num_experts)
        return (by_token.where(is_routed[..., None], 0).float() * weights[..., None]).sum(1)

    def _grouped(self, x: Tensor, w: Tensor, offsets: Tensor, bias: Tensor | None) -> Tensor:
        return grouped_linear(x, w, offsets, bias, format=self._format(w), constant_weights=True)

    def extra_repr(self) -> str:
        return f"num_experts={self.num_experts}, format={format_name(self.down_proj)}"


def format_name(w: Tensor) -> str:
    if isinstance(w, QuantizedTensor):
        return w.format
    return {torch.bfloat16: "bf16", torch.float16: "fp16", torch.float32: "fp32"}[w.dtype]
