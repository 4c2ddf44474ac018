"""The layers of a model that Transformers loaded quantized."""

from typing import Any

from torch import Tensor, nn

from matmill._checkpoint import Weight, load
from matmill._models.checkpoint import ModelCheckpoint
from matmill._models.extension import empty_twin

# Other methods repack their weights for their own kernels as they load.
_READABLE = ("compressed-tensors", "fp8")


def _foreign_method(model: nn.Module) -> str | None:
    quantizer = getattr(model, "hf_quantizer", None)
    method = None if quantizer is None else quantizer.quantization_config.quant_method
    return None if method == "matmill" else getattr(method, "value", method)


def has_foreign_quantizer(model: nn.Module) -> bool:
    return _foreign_method(model) is not None


def foreign_config(model: Any) -> dict[str, Any]:
    return model.hf_quantizer.quantization_config.to_dict() if has_foreign_quantizer(model) else {}


def take_quantized_layers(model: Any) -> ModelCheckpoint | None:
    """Puts the architecture's own layers, on the meta device, in their place, and gives their tensors."""
    method = _foreign_method(model)
    if method is None:
        return None
    if method not in _READABLE or "hf_quantizer" not in vars(model):
        raise ValueError(f"model runs on the kernels of {method}; load it with matmill.from_pretrained() instead")
    settings = foreign_config(model)
    weights: dict[str, Weight] = {}
    for name, layer in empty_twin(model).named_modules():
        if any(p.dim() >= 2 for p in layer.parameters(recurse=False)):
            loaded = model.get_submodule(name)
            if loaded.state_dict().keys() != layer.state_dict().keys():
                weights |= _read(name, loaded, layer, settings)
                model.set_submodule(name, layer.train(loaded.training))
    return ModelCheckpoint(model, weights, "the quantized model")


def _read(name: str, loaded: nn.Module, layer: nn.Module, settings: dict[str, Any]) -> dict[str, Weight]:
    arrays: dict[str, Tensor] = loaded.state_dict(prefix=f"{name}.")
    if "_hf_hook" in vars(loaded):
        raise ValueError("model is quantized and spread over devices; load it with matmill.from_pretrained() instead")
    wanted = layer.state_dict(prefix=f"{name}.")
    if all(key in arrays and arrays[key].element_size() > 1 for key in wanted):  # its first call has decoded it
        return {key: arrays[key] for key in wanted}
    return dict(load(arrays, next(iter(arrays.values())).device, quantization_config=settings))


def forget_quantizer(model: Any) -> None:
    """Once its layers are gone."""
    if has_foreign_quantizer(model):
        if hook := vars(model).pop("ct_decompress_hook", None):
            hook.remove()
        model.hf_quantizer.remove_quantization_config(model)
