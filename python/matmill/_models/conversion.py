"""Swapping a model's layers for ours."""

import os
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from matmill._joining import is_quantized
from matmill._models.checkpoint import ModelCheckpoint, config_beside, folder_of, open_for
from matmill._models.compressed_tensors import has_fp8_activations
from matmill._models.converter import Converter, undone_on_error
from matmill._models.encoder import PLAIN, Encoder
from matmill._models.extension import is_transformers_model
from matmill._models.layers import Converted, Settings
from matmill._models.loaded import foreign_config, forget_quantizer, has_foreign_quantizer, take_quantized_layers
from matmill._models.plan import plan_conversion
from matmill._models.report import Conversion
from matmill._models.selection import has_device_hook
from matmill._models.source import Source, rebuild_buffers
from matmill._native.formats import W4A8

_Model = TypeVar("_Model", bound=nn.Module)


def convert(
    model: _Model,
    format: str | None = None,
    *,
    checkpoint: str | os.PathLike[str] | None = None,
    device: torch.device | str | int | None = None,
    skip: str | Sequence[str] = (),
    allow_unused: str | Sequence[str] = (),
    quantize_activations: bool = False,
    fp8_activations: bool | None = None,
    quantize_head: bool = False,
    batch_invariant: bool = False,
    fuse: bool = True,
    scale_rule: str | None = None,
    group_size: int = 128,
    asymmetric: bool = False,
    calibration: Iterable[Any] | None = None,
) -> _Model:
    """Swaps a model's linear layers and experts for matmill's, in place, and returns the model.

    `model.matmill_conversion` then says what was converted, and why the rest was not. The new weights are frozen. After
    an error, the model is as it was.

    Args:
        format: What plain weights become: bf16, fp16, fp8-tensor, fp8-row, fp8-block, mxfp8, int4, nvfp4 or mxfp4. By
            default they stay as they are. Weights that are quantized already are never requantized. int4-a8 and
            mxfp4-a8 are int4 and mxfp4 with fp8_activations.
        checkpoint: Where to read every tensor, as for load(). The model may then be on the meta device.
        device: Where the model ends up. Layers are moved one at a time, so only the converted model must fit there.
        skip: Patterns such as "*.layers.0" or "*.down_proj". Modules that match, and all within them, are kept.
        allow_unused: Patterns of the checkpoint's tensors that this model does not need, such as "lm_head.*".
        quantize_activations: FP8 and FP4 layers quantize their inputs too, instead of being weight-only.
        fp8_activations: int4 and mxfp4 layers quantize their inputs to FP8. By default they do only if the format or
            the checkpoint's config says so.
        quantize_head: The output head takes `format` too.
        batch_invariant: As for linear().
        fuse: Run q, k and v as one product, and gate, up and SwiGLU as another, where that is seen to be the same.
        scale_rule, group_size, asymmetric: As for quantize(), but nvfp4's rule is "search" by default.
        calibration: Batches of the model's inputs: tensors, or mappings of its keywords. 4-bit scales are then searched
            for the least error in the columns that matter most.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model is a {type(model).__name__}; it must be a torch.nn.Module")
    encoder = Encoder(format, scale_rule, group_size, asymmetric)
    if checkpoint is None:
        check_activations(format, quantize_activations)
    fp8_activations = wants_fp8_activations(format, fp8_activations)
    if calibration is not None:
        encoder.check_calibration()
        if checkpoint is not None or has_foreign_quantizer(model) or any(p.is_meta for p in model.parameters()):
            raise ValueError("calibration runs the model, so it needs a plain one that is loaded, and no checkpoint")
    target = _target_device(model, device, checkpoint is not None)
    is_converted = any(isinstance(module, Converted) for module in model.modules())
    if is_converted and checkpoint is not None:
        raise ValueError("model is already converted; start from a fresh one")
    path = None if checkpoint is None else Path(checkpoint).expanduser()
    generation_config = None if path is None else _generation_config(model, folder_of(path))

    with undone_on_error(model):
        stored = take_quantized_layers(model)
        plan = plan_conversion(model, patterns(skip), quantize_head, fuse)
        if not plan.layers:
            reason = "is already converted; start from a fresh one" if is_converted else "has no layer to convert"
            raise ValueError(f"model {reason}\n{Conversion(kept=plan.kept)}")
        if path is not None and target is not None:
            stored = ModelCheckpoint(model, open_for(model, path, target), str(checkpoint))
            stored.check_complete(patterns(allow_unused))
            rebuild_buffers(model, target)
        source = Source(model, stored, target)
        if fp8_activations is None:
            fp8_activations = has_fp8_activations(foreign_config(model) if path is None else config_beside(path))
        converter = Converter(model, plan, encoder, Settings(quantize_activations, batch_invariant, fp8_activations))
        if calibration is not None:
            converter.calibrate(calibration)
        for unit in plan.units:
            converter.replace(unit, source)
        source.finish()
    del source
    forget_quantizer(model)
    converter.finish(stored.unused if stored else [])
    if generation_config is not None:
        model.generation_config = generation_config
    return model


def decoded_state_dict(model: nn.Module) -> dict[str, Tensor]:
    """A converted model's state with its weights dequantized, which the original architecture can load."""
    state = model.state_dict()
    return {name: value.dequantize() if is_quantized(value) else value for name, value in state.items()}


def patterns(given: str | Sequence[str]) -> list[str]:
    return [given] if isinstance(given, str) else list(given)


def check_activations(format: str | None, quantize_activations: bool) -> None:
    if quantize_activations and format in (*PLAIN, "int4"):
        hint = "; int4-a8 has FP8 activations" if format == "int4" else ""
        raise ValueError(f"quantize_activations applies only to FP8 and FP4 formats, not to {format}{hint}")


def wants_fp8_activations(format: str | None, fp8_activations: bool | None) -> bool | None:
    """None leaves it to the checkpoint."""
    if format not in W4A8.values():
        return fp8_activations
    if fp8_activations is False:
        raise ValueError(f"format is {format}, which has FP8 activations; leave out fp8_activations=False or the -a8")
    return True


def _target_device(model: nn.Module, device: torch.device | str | int | None, is_read: bool) -> torch.device | None:
    if (device is not None or is_read) and any(map(has_device_hook, model.modules())):
        raise ValueError("model has a device_map, so it takes neither a device nor a checkpoint")
    if device is None:
        return next((p.device for p in model.parameters() if not p.is_meta), torch.device("cpu")) if is_read else None
    if not is_read and any(p.is_meta for p in model.parameters()):
        raise ValueError("model is on the meta device, so it has no values to move; give a checkpoint")
    return torch.device(device)


def _generation_config(model: Any, folder: Path) -> Any:
    """It names the tokens at which generate() stops."""
    if not (is_transformers_model(model) and model.can_generate() and (folder / "generation_config.json").exists()):
        return None
    from transformers import GenerationConfig

    return GenerationConfig.from_pretrained(folder)
