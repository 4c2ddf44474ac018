"""Routed experts. vLLM calls the router, runs the shared experts and reduces across ranks."""

import dataclasses
from types import MethodType
from typing import Any, cast

import torch
from torch import Tensor, nn

import matmill
from matmill.integrations.serving import weights
from matmill.integrations.vllm.method import Method
from matmill.integrations.vllm.routing import overlap_routing
from matmill.integrations.vllm.settings import Settings

_INTERLEAVED_METHODS = {"UnquantizedFusedMoEMethod", "GptOssMxfp4MoEMethod"}
_METHODS = _INTERLEAVED_METHODS | {
    "Fp8MoEMethod",
    "AutoGPTQMoEMethod",
    "AutoAWQMoEMethod",
    "CompressedTensorsW8A8Fp8MoEMethod",
    "CompressedTensorsWNA16MoEMethod",
    "CompressedTensorsW4A8Fp8MoEMethod",
    "CompressedTensorsW4A8Mxfp4MoEMethod",
    "CompressedTensorsW4A4Nvfp4MoEMethod",
    "CompressedTensorsW4A4Mxfp4MoEMethod",
    "ModelOptFp8MoEMethod",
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
# Of FusedMoEConfig: those that we follow, and those that only the router, the runner or the stock kernels need.
_KNOWN_FIELDS = """
    num_experts experts_per_token hidden_dim intermediate_size num_local_experts num_logical_experts activation device
    in_dtype has_bias swiglu_limit swiglu_alpha swiglu_beta moe_parallel_config intermediate_size_per_partition
    hidden_dim_unpadded intermediate_size_per_partition_unpadded is_lora_enabled
    routing_method router_logits_dtype has_hash_routing shared_expert_prefix skip_final_all_reduce
    moe_backend max_num_tokens max_capture_size elastic_ep_max_dp_size require_decomposed_backend
""".split()  # noqa: SIM905
_SLAB_ROWS = 64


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
    for field in dataclasses.fields(layer.moe_config):
        is_set = (getattr(layer.moe_config, field.name) or None) != (field.default or None)
        if is_set and field.name not in _KNOWN_FIELDS:
            return f"the field {field.name}"
    bits = getattr(method, "num_bits", None) or getattr(getattr(method, "quant_config", None), "weight_bits", 4)
    if bits != 4:
        return f"integers of {bits} bits"
    block = getattr(method, "weight_block_size", None)
    if getattr(method, "weight_scale_refine", None) or (block and list(block) != [128, 128]):
        return "FP8 blocks other than 128x128"
    if parallel.use_all2all_kernels or parallel.enable_eplb:
        return "all-to-all kernels or load balancing"
    return "adapters on experts" if settings.has_adapters else None


class ExpertsMethod(Method):
    activation: str | matmill.Swiglu
    moe: Any

    is_monolithic = supports_eplb = skip_forward_padding = has_unpadded_output = False
    topk_indices_dtype = None

    @property
    def uses_meta_device(self) -> bool:
        """gpt-oss's loader writes plain experts straight into their parameters."""
        return super().uses_meta_device and self.moe.activation.value != "swigluoai"

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        return None

    def maybe_roundup_sizes(
        self, hidden_size: int, intermediate_size_per_partition: int, *_: Any, **__: Any
    ) -> tuple[int, int]:
        """The stock kernels' padding would only add bytes. gpt-oss's loader gives each rank whole blocks of MXFP4."""
        unit = _SLAB_ROWS if type(self).__name__ == "GptOssMxfp4MoEMethod" else 1
        return hidden_size, -(-intermediate_size_per_partition // unit) * unit

    def create_weights(self, layer: Any, *arguments: Any, **keywords: Any) -> None:
        super().create_weights(layer, *arguments, **keywords)
        if getattr(layer, "w13_input_scale", None) is not None and layer.w13_weight.dtype == torch.float8_e4m3fn:
            # A reload ends when as many values have come as the parameters hold, so each needs a place of its own.
            for name, shards in (("w13_input_scale", 1 + self.moe.is_act_and_mul), ("w2_input_scale", 1)):
                scales = nn.Parameter(torch.ones(len(layer.w2_weight), shards, dtype=torch.float32), False)
                scales.weight_loader = MethodType(_load_input_scale, layer)  # type: ignore[attr-defined]
                setattr(layer, name, scales)

    def read(self, layer: Any) -> dict[str, Tensor]:
        width, hidden = self.moe.intermediate_size_per_partition, self.moe.hidden_dim
        if getattr(getattr(layer, "w2_weight_packed", None), "is_transposed", False):
            raise ValueError("this vLLM transposes them as it loads")
        if layer.activation.value == "swigluoai":
            _separate_gate_and_up(layer)
        sizes = {"w13_": ([width] * (1 + self.moe.is_act_and_mul), hidden), "w2_": ([hidden], width)}
        return {
            prefix: weights.stack(weights.arrays_of(layer, prefix), *size, self.source(layer))
            for prefix, size in sizes.items()
        }

    def prepare(self, layer: Any) -> None:
        first, second = weights.held(layer, "w13_"), weights.held(layer, "w2_")
        self.format = weights.product_format(layer, first, self.settings.fp8_activations)
        self.activation = cast(str | matmill.Swiglu, activation_of(layer))
        scales = [getattr(layer, f"{prefix}input_scale", None) for prefix in ("w13_", "w2_")]
        layer.matmill_amax = weights.static_amax(scales, self.format)
        biases = [getattr(layer, name, None) for name in ("w13_bias", "w2_bias")]
        self._has_biases = self.moe.has_bias or any(bias is not None and bool(bias.any()) for bias in biases)
        if self.settings.can_overlap:
            overlap_routing(self.settings.modules.get(layer.layer_name))

        def largest_layer() -> None:
            self.apply(layer, *weights.largest_batch(layer, first, self.settings.most_tokens, layer.global_num_experts))

        kind = weights.kind_of(first, second, layer.matmill_amax)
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
            weights.held(layer, "w13_"),
            weights.held(layer, "w2_"),
            topk_ids,
            topk_weights,
            expert_map=layer.expert_map,
            activation=self.activation,
            gate_up_bias=layer.w13_bias if self._has_biases else None,
            down_bias=layer.w2_bias if self._has_biases else None,
            weights_on_input=layer.apply_router_weight_on_input,
            activation_amax=layer.matmill_amax,
            format=self.format,
            batch_invariant=self.settings.batch_invariant,
        )


def _load_input_scale(
    layer: Any,
    param: Tensor,
    loaded_weight: Tensor,
    weight_name: str,
    shard_id: str,
    expert_id: int,
    return_success: bool = False,
) -> bool:
    local: int = layer._map_global_expert_id_to_local_expert_id(expert_id)
    if local >= 0:
        param.data[local, int(shard_id == "w3")].copy_(loaded_weight.reshape(()))
    return local >= 0


def _separate_gate_and_up(layer: nn.Module) -> None:
    """gpt-oss alternates their rows."""
    for name, p in layer.named_parameters(recurse=False):
        if name.startswith("w13_"):
            p.data.copy_(torch.cat([p.data[:, ::2], p.data[:, 1::2]], 1))
