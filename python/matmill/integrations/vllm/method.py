"""What the methods of linear layers and of experts share: the steps from vLLM's parameters to our weights."""

from typing import Any

import torch
from torch import Tensor
from vllm.logger import init_logger
from vllm.model_executor.model_loader.reload.layerwise import get_layerwise_info, initialize_online_processing

from matmill.integrations.serving import weights
from matmill.integrations.serving.subclass import Extension
from matmill.integrations.serving.tally import Tally
from matmill.integrations.vllm.settings import Settings, known_hooks


class Method(Extension):
    settings: Settings
    name: str
    new_format: str | None  # to which the layer's plain weights are quantized
    format: str | None  # of its products, once they are prepared

    def read(self, layer: Any) -> dict[str, Tensor]:
        """The weights, by the prefix of their parameters. Raises ValueError for a layout that we lack."""
        raise NotImplementedError

    def prepare(self, layer: Any) -> None:
        """For apply(), once the weights are in place."""
        raise NotImplementedError

    @property
    def uses_meta_device(self) -> bool:
        """Then a layer gets memory when its last tensor has been read, and is quantized at once."""
        return self.new_format is not None

    def create_weights(self, layer: Any, *arguments: Any, **keywords: Any) -> None:
        with torch.device("meta" if self.uses_meta_device else torch.get_default_device()):
            super().create_weights(layer, *arguments, **keywords)  # type: ignore[misc]
        if self.uses_meta_device:
            initialize_online_processing(layer)

    @known_hooks()
    def process_weights_after_loading(self, layer: Any) -> None:
        if self.uses_meta_device:
            if getattr(layer, "_already_called_process_weights_after_loading", False):
                return
            if not (get_layerwise_info(layer).loaded_weights or self.settings.has_dummy_weights):
                raise ValueError(
                    f"no weight of {self.name} passed through its loader, so it cannot be quantized as it loads; "
                    "serve the output of `matmill quantize`"
                )
            layer._already_called_process_weights_after_loading = True  # vLLM takes this off before a reload
        try:
            found = self.read(layer)
        except ValueError as error:
            tally.leave(layer, str(error))
            layer.quant_method = self.unextended()
            layer.quant_method.process_weights_after_loading(layer)
        else:
            for prefix, w in found.items():
                weights.install(layer, weights.in_format(w, self.new_format), prefix)
            self.prepare(layer)
            tally.take(layer, weights.held(layer, prefix), self.format)
        tally.log_when_complete()

    def source(self, layer: Any) -> weights.Source:
        return weights.Source(self.settings.checkpoint, getattr(layer, "weight_block_size", None))


tally = Tally("vLLM", init_logger("vllm.matmill"), Method)
