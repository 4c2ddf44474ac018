"""Linear layers and the head."""

import re
from typing import Any

import torch
from torch import Tensor
from vllm.model_executor.layers.vocab_parallel_embedding import ParallelLMHead

import matmill
from matmill.integrations.vllm import tally, weights
from matmill.integrations.vllm.settings import Settings
from matmill.integrations.vllm.subclass import Extension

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
}
_ROUTER = re.compile(r"(^|\.)(gate|router|shared_expert_gate)(\.|$)")
_STAYS_PLAIN = re.compile(r"vision|visual|image|video|audio|projector|merger|head[^.]*$|^(?!.*\d\.)")


def refusal(method: Any, layer: Any, name: str) -> str | None:
    if type(method).__name__ not in _METHODS:
        return type(method).__name__
    if _ROUTER.search(name):
        return "routers"
    if name.endswith(("kv_b_proj", "conv1d")):
        return "their weights are read by other kernels"
    return "float32" if getattr(layer, "params_dtype", None) == torch.float32 else None


class LinearMethod(Extension):
    settings: Settings
    name: str
    format: str | None

    def process_weights_after_loading(self, layer: Any) -> None:
        if isinstance(layer, ParallelLMHead):
            widths, columns = [layer.num_embeddings_per_partition], layer.embedding_dim
        else:
            widths, columns = layer.output_partition_sizes, getattr(layer, "input_size_per_partition", layer.input_size)
        try:
            w = weights.matrix(weights.arrays_of(layer), widths, columns, layer, self.settings)
        except ValueError as error:
            tally.leave(layer, str(error).removeprefix("cannot load the layer: "))
            layer.quant_method = self.unextended()
            layer.quant_method.process_weights_after_loading(layer)
        else:
            self._take(layer, w if _STAYS_PLAIN.search(self.name) else weights.in_format(w, self.settings.format))
        tally.log_when_complete()

    def apply(self, layer: Any, x: Tensor, bias: Tensor | None = None) -> Tensor:
        amax = layer.matmill_amax
        return matmill.linear(x, layer.weight, bias, format=self.format, x_amax=amax, **self.settings.keywords)

    def _take(self, layer: Any, w: Tensor) -> None:
        weights.install(layer, w)
        is_weight_only = "A16" in type(getattr(layer, "scheme", None)).__name__
        self.format = weights.product_format(w, not is_weight_only)
        layer.matmill_amax = weights.static_amax([getattr(layer, "input_scale", None)], self.format)
        layer._input_quant_key = None  # or the layer before may quantize x for the stock kernel
        tally.take(layer, getattr(w, "format", "16 bits"))

        def largest_products() -> None:
            x = torch.zeros(self.settings.most_tokens, w.shape[1], dtype=layer.params_dtype, device=w.device)
            self.apply(layer, x)
            if bias is not None:  # which vLLM adds itself in some layers, and on one rank only in others
                self.apply(layer, x, bias)

        bias = getattr(layer, "bias", None)
        weights.warm((self.format, weights.kind_of(layer.weight, bias, layer.matmill_amax)), largest_products)
