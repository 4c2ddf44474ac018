"""Routed experts. vLLM routes, runs the shared experts and reduces across ranks."""

from typing import Any, cast

import torch
from torch import Tensor, nn

import matmill
from matmill.integrations.vllm import tally, weights
from matmill.integrations.vllm.settings import Settings
from matmill.integrations.vllm.subclass import Extension

_INTERLEAVED_METHODS = {"UnquantizedFusedMoEMethod", "GptOssMxfp4MoEMethod"}
_METHODS = _INTERLEAVED_METHODS | {
    "Fp8MoEMethod",
    "AutoGPTQMoEMethod",
    "AutoAWQMoEMethod",
    "CompressedTensorsW8A8Fp8MoEMethod",
    "CompressedTensorsWNA16MoEMethod",
    "CompressedTensorsW4A4Nvfp4MoEMethod",
    "CompressedTensorsW4A4Mxfp4MoEMethod",
    "ModelOptNvFp4FusedMoE",
}
_ACTIVATIONS = {
    "gelu": "geglu",
    "gelu_tanh": "geglu-tanh",
    "silu_no_mul": "silu",
    "gelu_no_mul": "gelu",
    "gelu_tanh_no_mul": "gelu-tanh",
    "relu2_no_mul": "relu2",
}


def activation_of(layer: Any) -> str | matmill.Swiglu | None:
    name, parameters = layer.activation.value, (layer.swiglu_alpha, layer.swiglu_limit, layer.swiglu_beta)
    if name not in ("silu", "swigluoai", "swigluoai_uninterleave"):
        return _ACTIVATIONS.get(name) if parameters == (None, None, None) else None
    defaults = (1.702, 7.0, 1.0) if name == "swigluoai" else (1.0, 0.0, 0.0)
    slope, limit, offset = (
        default if given is None else given for given, default in zip(parameters, defaults, strict=True)
    )
    return matmill.Swiglu(slope=slope, limit=limit, up_offset=offset)


def refusal(method: Any, layer: Any, settings: Settings) -> str | None:
    name, parallel = type(method).__name__, layer.moe_config.moe_parallel_config
    if name not in (_INTERLEAVED_METHODS if layer.activation.value == "swigluoai" else _METHODS):
        return name
    if activation_of(layer) is None:
        return f"the activation {layer.activation.value}"
    bits = getattr(method, "num_bits", None) or getattr(getattr(method, "quant_config", None), "weight_bits", 4)
    if bits != 4:
        return f"integers of {bits} bits"
    block = getattr(method, "weight_block_size", None)
    if getattr(method, "weight_scale_refine", None) or (block and list(block) != [128, 128]):
        return "FP8 blocks other than 128x128"
    if parallel.use_all2all_kernels or parallel.enable_eplb:
        return "all-to-all kernels or load balancing"
    return "adapters on experts" if settings.has_adapters else None


class ExpertsMethod(Extension):
    settings: Settings
    format: str | None
    activation: str | matmill.Swiglu
    moe: Any

    is_monolithic = supports_eplb = skip_forward_padding = has_unpadded_output = False
    topk_indices_dtype = None

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        return None

    def process_weights_after_loading(self, layer: Any) -> None:
        width, hidden = self.moe.intermediate_size_per_partition, self.moe.hidden_dim
        if layer.activation.value == "swigluoai":
            _separate_gate_and_up(layer)
        for prefix, widths, columns in (
            ("w13_", [width] * (1 + self.moe.is_act_and_mul), hidden),
            ("w2_", [hidden], width),
        ):
            weights.install(layer, self._stack(weights.arrays_of(layer, prefix), widths, columns, layer), prefix)
        self.format = weights.product_format(layer.w13_weight, quantizes_x=True)
        self.activation = cast(str | matmill.Swiglu, activation_of(layer))
        scales = [getattr(layer, f"{prefix}input_scale", None) for prefix in ("w13_", "w2_")]
        layer.matmill_amax = weights.static_amax(scales, self.format)
        biases = [getattr(layer, name, None) for name in ("w13_bias", "w2_bias")]
        self._has_biases = self.moe.has_bias or any(bias is not None and bool(bias.any()) for bias in biases)
        tally.take(layer, getattr(layer.w13_weight, "format", "16 bits"))
        tally.log_when_complete()

        def largest_layer() -> None:
            x = torch.zeros(self.settings.most_tokens, hidden, dtype=layer.params_dtype, device=layer.w2_weight.device)
            ids = torch.arange(len(x) * layer.top_k, dtype=torch.int32, device=x.device) % layer.global_num_experts
            self.apply(layer, x, torch.ones_like(ids, dtype=torch.float32).view(len(x), -1), ids.view(len(x), -1))

        kind = weights.kind_of(layer.w13_weight, layer.w2_weight, layer.matmill_amax)
        weights.warm((self.format, self.activation, self._has_biases, layer.top_k, kind), largest_layer)

    def apply(
        self,
        layer: Any,
        x: Tensor,
        topk_weights: Tensor,
        topk_ids: Tensor,
        shared_experts: object = None,
        shared_experts_input: object = None,
    ) -> Tensor:
        return matmill.moe(
            x,
            layer.w13_weight,
            layer.w2_weight,
            topk_ids,
            topk_weights,
            expert_map=layer.expert_map,
            activation=self.activation,
            gate_up_bias=layer.w13_bias if self._has_biases else None,
            down_bias=layer.w2_bias if self._has_biases else None,
            weights_on_input=layer.apply_router_weight_on_input,
            activation_amax=layer.matmill_amax,
            format=self.format,
            **self.settings.keywords,
        )

    def _stack(self, arrays: weights.Arrays, widths: list[int], columns: int, layer: Any) -> Tensor:
        if arrays.keys() == {"weight"}:
            return weights.in_format(arrays["weight"], self.settings.format)
        experts = [dict(zip(arrays, parts, strict=True)) for parts in zip(*arrays.values(), strict=True)]
        return cast(
            Tensor, matmill.stack([weights.matrix(each, widths, columns, layer, self.settings) for each in experts])
        )


def _separate_gate_and_up(layer: nn.Module) -> None:
    """gpt-oss alternates their rows."""
    for name, p in layer.named_parameters(recurse=False):
        if name.startswith("w13_"):
            p.data.copy_(torch.cat([p.data[:, ::2], p.data[:, 1::2]], 1))
