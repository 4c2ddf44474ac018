"""The quantization configs, which give each layer its method."""

from typing import Any

import torch
from sglang.srt.layers.linear import LinearBase
from sglang.srt.layers.moe.fused_moe_triton import FusedMoE
from sglang.srt.layers.quantization import QUANTIZATION_METHODS, QuantizationConfig
from sglang.srt.layers.quantization.unquant import UnquantizedFusedMoEMethod, UnquantizedLinearMethod
from sglang.srt.runtime_context import get_exec

from matmill.integrations.serving.subclass import Extension
from matmill.integrations.sglang.methods import ExpertsMethod, LinearMethod, Method, tally

_CHECKPOINTS = ("fp8", "compressed-tensors", "awq", "gptq")


class PlainConfig(QuantizationConfig):  # type: ignore[misc]
    def get_name(self) -> str:
        return "matmill"

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float16]

    @classmethod
    def get_min_capability(cls) -> int:
        return 0

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    def get_scaled_act_names(self) -> list[str]:
        return []

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        return quantized_config(config)

    def is_linear_unquantized(self, prefix: str) -> bool:
        return True

    def get_quant_method(self, layer: Any, prefix: str) -> Any:
        return _method_for(layer, prefix, None, None)


class _QuantizedConfig(Extension):
    """The checkpoint's own config, which still decides what is quantized, and keeps attention."""

    checkpoint: dict[str, Any]

    def is_linear_unquantized(self, prefix: str) -> bool:
        return self.unextended().is_linear_unquantized(prefix)

    def get_quant_method(self, layer: Any, prefix: str) -> Any:
        stock = super().get_quant_method(layer, prefix)  # type: ignore[misc]
        return _method_for(layer, prefix, stock, self.checkpoint)


def quantized_config(config: dict[str, Any]) -> Any:
    name = config.get("quant_method")
    if name not in _CHECKPOINTS:
        raise ValueError(
            f"this checkpoint is {name}, and in SGLang matmill takes {', '.join(_CHECKPOINTS)}; drop the flag"
        )
    name += "_marlin" if name in ("awq", "gptq") else ""  # as SGLang would choose
    return _QuantizedConfig.of(QUANTIZATION_METHODS[name].from_config(config), checkpoint=config)


def _method_for(layer: Any, name: str, stock: Any, checkpoint: dict[str, Any] | None) -> Any:
    if name.endswith("block_sparse_moe.experts.0.w1"):
        raise ValueError("with matmill, SGLang would run Mixtral's experts one by one, which is slower; drop the flag")
    kind: type[Method]
    if isinstance(layer, FusedMoE):
        kind, stock = (
            ExpertsMethod,
            stock or UnquantizedFusedMoEMethod(layer.use_flashinfer_trtllm_moe, layer.use_deep_gemm),
        )
    elif isinstance(layer, LinearBase):
        kind, stock = LinearMethod, stock or UnquantizedLinearMethod()
    else:
        return stock
    if torch.cuda.is_available() and torch.cuda.get_device_capability() != (9, 0):
        tally.logger.warning_once("Every layer stays with SGLang: matmill is faster only on Hopper GPUs.")
        return stock
    offloads = get_exec().offload.cpu_offload_gb > 0 or get_exec().offload.offload_group_size > 0
    if refusal := "offloading" if offloads else kind.refusal(stock, layer, name):
        tally.leave(layer, refusal)
        return stock
    tally.expect(layer)
    return type(type(stock).__name__, (kind,), {})(stock, checkpoint)  # loaders go by the name
