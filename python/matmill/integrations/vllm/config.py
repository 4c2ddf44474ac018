"""The quantization configs, which give each layer its method."""

from typing import Any

import torch
from vllm.model_executor.layers.fused_moe import RoutedExperts, UnquantizedFusedMoEMethod
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization import QuantizationConfig, get_quantization_config
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead, UnquantizedEmbeddingMethod
from vllm.platforms import current_platform

from matmill.integrations.serving.subclass import Extension
from matmill.integrations.vllm import experts, linear
from matmill.integrations.vllm.method import tally
from matmill.integrations.vllm.settings import Settings, configure_engine, known_hooks

# These know their checkpoints by more than quant_method.
_CHOSEN_BY_CONTENTS = ("inc", "modelopt", "modelopt_fp4", "modelopt_mxfp8", "modelopt_mixed")


class PlainConfig(QuantizationConfig):  # type: ignore[misc]
    @classmethod
    def get_name(cls) -> str:
        return "matmill"

    @classmethod
    def get_supported_act_dtypes(cls) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float16]

    @classmethod
    def get_min_capability(cls) -> int:
        return 80

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        return quantized_config(config)

    def get_quant_method(self, layer: Any, prefix: str) -> Any:
        return _method_for(layer, prefix, None, None)


class _QuantizedConfig(Extension):
    """The checkpoint's own config, which still decides what is quantized, and keeps attention."""

    checkpoint: dict[str, Any]

    def get_quant_method(self, layer: Any, prefix: str) -> Any:
        stock = super().get_quant_method(layer, prefix)  # type: ignore[misc]
        return _method_for(layer, prefix, stock, self.checkpoint)


def quantized_config(config: dict[str, Any]) -> Any:
    found = (get_quantization_config(each).override_quantization_method(config, None) for each in _CHOSEN_BY_CONTENTS)
    name = next(filter(None, found), config["quant_method"])
    return _QuantizedConfig.of(get_quantization_config(name).from_config(config), checkpoint=config)


@known_hooks()
def _method_for(layer: Any, name: str, stock: Any, checkpoint: dict[str, Any] | None) -> Any:
    if not isinstance(layer, RoutedExperts | LinearBase | ParallelLMHead):
        return stock
    settings = configure_engine(checkpoint)
    extension: type[Extension]
    if isinstance(layer, RoutedExperts):
        stock = stock or UnquantizedFusedMoEMethod(layer.moe_config)
        extension, refusal, format = experts.ExpertsMethod, experts.refusal(stock, layer, settings), settings.format
    else:
        stock = stock or (UnquantizedLinearMethod() if isinstance(layer, LinearBase) else UnquantizedEmbeddingMethod())
        extension, refusal = linear.LinearMethod, linear.refusal(stock, layer, name)
        format = None if linear.stays_plain(name) else settings.format
    refusal = refusal or _general_refusal(layer, format, settings)
    if refusal:
        tally.leave(layer, refusal)
        return stock
    tally.expect(layer)
    return extension.of(stock, settings=settings, name=name, new_format=format)


def _general_refusal(layer: Any, new_format: str | None, settings: Settings) -> str | None:
    if not (current_platform.is_cpu() or current_platform.is_device_capability(90) or new_format):
        tally.logger.warning_once(
            "matmill is faster only on Hopper GPUs, so it takes no layer that it does not quantize."
        )
        return "this GPU"
    if settings.offloads:
        tally.logger.warning_once("Every layer stays with vLLM, since weights are offloaded.")
        return "offloading"
    return "float32" if getattr(layer, "params_dtype", None) == torch.float32 else None
