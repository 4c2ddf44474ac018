"""The methods of a Transformers model that quantized weights would mislead."""

from typing import Any

from matmill._joining import is_quantized, stored_bytes
from matmill._models.saving import compressed_state


class ConvertedModel:
    """Added to the class of a converted model."""

    def get_memory_footprint(self: Any, return_buffers: bool = True) -> int:
        """The bytes that the parameters and buffers occupy."""
        return sum(map(stored_bytes, [*self.parameters(), *(self.buffers() if return_buffers else ())]))

    def save_pretrained(self: Any, save_directory: Any, *arguments: Any, **keywords: Any) -> Any:
        """Quantized weights are written in the layout of compressed-tensors."""
        save = super().save_pretrained  # type: ignore[misc]
        if getattr(self, "_hf_peft_config_loaded", False):  # then only the adapter is saved
            return save(save_directory, *arguments, **keywords)
        state, settings = keywords.get("state_dict") or self.state_dict(), None
        if any(map(is_quantized, state.values())):
            state, settings = compressed_state(self, state)
            keywords["save_original_format"] = False  # the names are already those of the files
        keywords["state_dict"] = {key: value.contiguous() for key, value in state.items()}
        quantizer, previous = vars(self).pop("hf_quantizer", None), vars(self.config).pop("quantization_config", None)
        if settings is not None:
            self.config.quantization_config = settings
        try:
            return save(save_directory, *arguments, **keywords)
        finally:
            vars(self.config).pop("quantization_config", None)
            if previous is not None:
                self.config.quantization_config = previous
            if quantizer is not None:
                self.hf_quantizer = quantizer
