"""Linear layers and the head."""

import re
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

import matmill
from matmill.integrations.serving import weights
from matmill.integrations.vllm import fusion
from matmill.integrations.vllm.method import Method

# Those whose parameters are all that they apply. Others add transforms, say.
_METHODS = {
    "UnquantizedLinearMethod",
    "UnquantizedEmbeddingMethod",
    "Fp8LinearMethod",
    "CompressedTensorsLinearMethod",
    "AutoGPTQLinearMethod",
    "AutoAWQLinearMethod",
    "AutoAWQMarlinLinearMethod",
    "ModelOptLinearMethod",
    *(f"ModelOpt{kind}LinearMethod" for kind in ("Fp8", "Fp8PcPt", "NvFp4", "NvFp4W4A16", "MxFp8")),
}
_ROUTERS = r"(^|\.)(gate|router|shared_expert_gate)(\.|$)"
_TOWERS_AND_HEADS = r"vision|visual|image|video|audio|projector|merger|head[^.]*$|^(?!.*\d\.)"
_READ_ELSEWHERE_IF_PLAIN = r"fused_qkv_a_proj$"


def refusal(method: Any, layer: Any, name: str) -> str | None:
    return weights.linear_refusal(layer, name) if type(method).__name__ in _METHODS else type(method).__name__


def stays_plain(name: str) -> bool:
    return any(re.search(pattern, name) for pattern in (_ROUTERS, _TOWERS_AND_HEADS, _READ_ELSEWHERE_IF_PLAIN))


class LinearMethod(Method):
    def create_weights(self, layer: Any, *arguments: Any, **keywords: Any) -> None:
        super().create_weights(layer, *arguments, **keywords)
        for name in ("input_quant_key", "_input_quant_key"):  # or the layer before may quantize x for the stock kernel
            vars(layer).pop(name, None)

    def read(self, layer: Any) -> dict[str, Tensor]:
        return {"": weights.matrix(weights.arrays_of(layer), *_sizes(layer), self.source(layer))}

    def prepare(self, layer: Any) -> None:
        w, bias, (widths, columns) = weights.held(layer), getattr(layer, "bias", None), _sizes(layer)
        self.format = weights.product_format(layer, w, self.settings.fp8_activations)
        layer.matmill_amax = weights.static_amax([getattr(layer, "input_scale", None)], self.format)
        self.fp8_linear = None  # or vLLM may warm the stock kernel, on parameters that are gone
        may_fuse = self.settings.fuses_swiglu and widths == widths[:1] * 2 and fusion.can_fuse(widths[0])

        def largest_products() -> None:
            x = torch.zeros(self.settings.most_tokens, columns, dtype=layer.params_dtype, device=w.device)
            # vLLM adds the bias itself in some layers, and on one rank only in others.
            for added in (None,) if bias is None else (None, bias):
                for activation in (None, "swiglu") if may_fuse else (None,):
                    self._multiply(layer, x, added, activation)

        weights.warm((self.format, may_fuse, weights.kind_of(w, bias, layer.matmill_amax)), largest_products)

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        return self._multiply(layer, x, bias, None)

    def _multiply(self, layer: Any, x: Tensor, bias: Tensor | None, activation: str | None) -> Tensor:
        return matmill.linear(
            x,
            weights.held(layer),
            bias,
            format=self.format,
            batch_invariant=self.settings.batch_invariant,
            activation=activation,
            x_amax=layer.matmill_amax,
        )


def _sizes(layer: Any) -> tuple[list[int], int]:
    """On this rank: the rows of each layer that vLLM has fused here, and the columns."""
    if isinstance(layer, ParallelLMHead):
        return [layer.num_embeddings_per_partition], layer.embedding_dim
    return list(layer.output_partition_sizes), getattr(layer, "input_size_per_partition", layer.input_size)
