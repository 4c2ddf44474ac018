"""Quantizing while from_pretrained() loads."""

import copy
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers.core_model_loading import ConversionOps
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from matmill._joining import stored_bytes
from matmill._models.conversion import check_activations, patterns
from matmill._models.converter import Converter
from matmill._models.encoder import Encoder
from matmill._models.layers import Settings
from matmill._models.plan import plan_conversion
from matmill._models.source import Source
from matmill._native.formats import W4A8


@register_quantization_config("matmill")
class MatmillConfig(QuantizationConfigMixin):  # type: ignore[misc]
    """A quantization_config for from_pretrained(), with convert()'s arguments. Each layer is converted as it is read.

    With `calibration`, which runs the 16-bit model, that is loaded whole first.
    """

    def __init__(
        self,
        format: str = "int4",
        *,
        skip: str | Sequence[str] = (),
        quantize_activations: bool = False,
        quantize_head: bool = False,
        batch_invariant: bool = False,
        fuse: bool = True,
        scale_rule: str | None = None,
        group_size: int = 128,
        asymmetric: bool = False,
        calibration: Iterable[Any] | None = None,
        quant_method: str = "matmill",
    ) -> None:
        self.quant_method, self.format, self.skip = quant_method, format, patterns(skip)
        self.quantize_activations, self.quantize_head = quantize_activations, quantize_head
        self.batch_invariant, self.fuse = batch_invariant, fuse
        self.scale_rule, self.group_size, self.asymmetric = scale_rule, group_size, asymmetric
        self.calibration = calibration
        encoder = self.encoder()
        if calibration is not None:
            encoder.check_calibration()
        check_activations(format, quantize_activations)

    def __deepcopy__(self, memo: object) -> "MatmillConfig":
        """The batches may be large, or come from a generator."""
        return copy.copy(self)

    def to_dict(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "calibration"}

    def encoder(self) -> Encoder:
        return Encoder(self.format, self.scale_rule, self.group_size, self.asymmetric)


@register_quantizer("matmill")
class MatmillQuantizer(HfQuantizer):  # type: ignore[misc]
    is_trainable = is_compileable = True

    def __init__(self, quantization_config: MatmillConfig, **keywords: Any) -> None:
        super().__init__(copy.copy(quantization_config), **{**keywords, "pre_quantized": False})
        self._loading: _Loading | None = None

    def validate_environment(self, *arguments: Any, device_map: Any = None, **keywords: Any) -> None:
        if isinstance(device_map, dict):
            check_device_map(device_map)

    def is_serializable(self) -> bool:
        return True

    def param_needs_quantization(self, model: nn.Module, param_name: str, **keywords: Any) -> bool:
        """Every tensor passes by, since Transformers checks no shape for a quantizer."""
        return True

    def param_element_size(self, model: nn.Module, param_name: str, param: Tensor) -> float:
        is_encoded = self._loading is not None and param_name in self._loading.encoded
        return self._bytes_per_weight if is_encoded else param.element_size()

    def get_quantize_ops(self) -> "_Loading | None":
        return self._loading

    def _process_model_before_weight_loading(self, model: nn.Module, **keywords: Any) -> None:
        (sample,) = self.quantization_config.encoder().encode([torch.zeros(128, 1024, device="cpu")])
        self._bytes_per_weight = stored_bytes(sample) / sample.numel()
        self._loading = _Loading(model, self.quantization_config)

    def _process_model_after_weight_loading(self, model: nn.Module, **keywords: Any) -> nn.Module:
        assert self._loading is not None
        self._loading.finish()
        self._loading = self.quantization_config.calibration = None
        return model


def check_device_map(device_map: dict[str, Any]) -> None:
    places = {str(device) for device in device_map.values()}
    if "disk" in places or ("cpu" in places and len(places) > 1):
        raise ValueError(
            f"device_map offloads to {sorted(places)}; converted layers must stay on the device that runs them"
        )


class _Loading(ConversionOps):  # type: ignore[misc]
    """Converts each unit of layers as soon as its last tensor has arrived."""

    def __init__(self, model: Any, config: MatmillConfig) -> None:
        plan = plan_conversion(model, config.skip, config.quantize_head, config.fuse)
        settings = Settings(config.quantize_activations, config.batch_invariant, config.format in W4A8.values())
        self._model, self._converter = model, Converter(model, plan, config.encoder(), settings)
        self._source, self._units = Source(model), {tuple(unit): set() for unit in plan.units}  # type: ignore[var-annotated]
        self._shapes = {name: t.shape for name, t in model.state_dict().items()}
        self._unit_of: dict[str, tuple[str, ...]] = {}
        self.encoded: set[str] = set()
        tied = {*model.all_tied_weights_keys, *model.all_tied_weights_keys.values()}
        for unit, awaited in self._units.items():
            awaited.update(f"{name}.{leaf}" for name in unit for leaf, _ in plan.layers[name].named_parameters())
            if config.calibration is not None:
                continue
            if not awaited & tied:  # ties are made after loading
                self._unit_of |= dict.fromkeys(awaited, unit)
            if unit[0] not in plan.heads:
                self.encoded |= {name for name in awaited if not name.endswith("bias")}
        self._errors: list[str] = []
        self._calibration = config.calibration

    def convert(self, input_dict: dict[str, Any], missing_keys: set[str], **keywords: Any) -> dict[str, Tensor]:
        """Returns the tensors that Transformers is to set."""
        others = {}
        for name, given in input_dict.items():
            value = given[0] if isinstance(given, list) else given
            if value.shape != self._shapes.get(name, value.shape):
                shapes = list(value.shape), list(self._shapes[name])
                self._errors.append("the checkpoint's {} has shape {}; it must be {}".format(name, *shapes))
            elif name in self._unit_of:
                missing_keys.discard(name)
                self._receive(name, value)
            else:
                others[name] = value
        return others

    def _receive(self, name: str, value: Tensor) -> None:
        owner, _, leaf = name.rpartition(".")
        setattr(self._model.get_submodule(owner), leaf, _initialized(nn.Parameter(value)))
        unit = self._unit_of[name]
        self._units[unit].discard(name)
        if not self._units[unit]:
            del self._units[unit]
            self._converter.replace(list(unit), self._source)
            for layer in map(self._model.get_submodule, unit):
                for each in (*layer.modules(), *layer.parameters()):
                    _initialized(each)

    def finish(self) -> None:
        """What is left is tied, was not in the checkpoint, or waits for calibration."""
        if self._errors:
            raise ValueError(self._errors[0])
        if self._calibration is not None:
            self._converter.calibrate(self._calibration)
        source = Source(self._model)
        for unit in self._units:
            self._converter.replace(list(unit), source)
        self._converter.finish([])


def _initialized(thing: Any) -> Any:
    """Transformers gives all else random values."""
    thing._is_hf_initialized = True
    return thing
