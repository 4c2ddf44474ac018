"""Loading a model by its name, whether or not its checkpoint is quantized."""

import os
from typing import Any

import torch
import transformers
from huggingface_hub import snapshot_download
from torch import nn

from matmill._joining import stored_bytes
from matmill._models.conversion import convert
from matmill.integrations.transformers.quantizer import check_device_map


def from_pretrained(
    name: str | os.PathLike[str],
    format: str | None = None,
    *,
    model_class: Any = None,
    dtype: torch.dtype | None = None,
    device_map: Any = None,
    attn_implementation: str | None = None,
    revision: str | None = None,
    **options: Any,
) -> Any:
    """A Transformers model on matmill, from a plain, GPTQ, AWQ, FP8 or FP4 checkpoint in safetensors.

    Quantized weights keep their codes and scales, and plain ones take `format`. Other keywords are convert()'s.

    Args:
        name: A folder, or a model on the Hugging Face Hub.
        model_class: Such as AutoModelForCausalLM. By default, the architecture that the checkpoint names.
        dtype: Of activations and plain tensors. By default the checkpoint's.
        device_map: A device, "auto", or a device for each module, as in Transformers.
    """
    folder = os.path.expanduser(name)
    if not os.path.isdir(folder):
        files = {"allow_patterns": ["*.json", "*.safetensors"], "ignore_patterns": ["*/*", "consolidated*"]}
        folder = snapshot_download(str(name), revision=revision, **files)
    config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
    config.name_or_path = str(name)
    for each in (config, config.get_text_config()):
        vars(each).pop("quantization_config", None)
    kind = model_class or getattr(transformers, (config.architectures or [""])[0], transformers.AutoModelForCausalLM)
    build = getattr(kind, "from_config", None) or kind._from_config
    with torch.device("meta"):
        model = build(config, dtype=dtype or config.dtype or torch.bfloat16, attn_implementation=attn_implementation)
    if device_map == "auto" and torch.cuda.device_count() < 2:
        device_map = "cuda" if torch.cuda.is_available() else "cpu"
    if device_map != "auto" and not isinstance(device_map, dict):
        return convert(model.eval(), format, checkpoint=folder, **{"device": device_map, **options})
    return _spread(convert(model.eval(), format, checkpoint=folder, **options), device_map)


def _spread(model: Any, device_map: Any) -> nn.Module:
    from accelerate import dispatch_model

    if device_map == "auto":
        device_map = _balanced(model, torch.cuda.device_count())
    check_device_map(device_map)
    for name, device in sorted(device_map.items()):  # accelerate cannot move a quantized parameter
        if name in dict(model.named_modules()):
            model.get_submodule(name).to(device)
    return dispatch_model(model, device_map, skip_keys=list(model._skip_keys_device_placement))


def _balanced(model: Any, devices: int) -> dict[str, int]:
    """Gives each device a run of layers with an equal share of the bytes. Tied modules stay together."""
    total, used = model.get_memory_footprint(), 0
    homes: dict[int, int] = {}
    device_map = {}
    for name, block in _blocks(model, "", model._no_split_modules):
        tensors = [*block.parameters(), *block.buffers()]
        device = next((homes[id(t)] for t in tensors if id(t) in homes), min(used * devices // total, devices - 1))
        used += sum(stored_bytes(t) for t in tensors if id(t) not in homes)
        homes |= dict.fromkeys(map(id, tensors), device)
        device_map[name] = device
    return device_map


def _blocks(module: nn.Module, name: str, whole: set[str]) -> list[tuple[str, nn.Module]]:
    has_tensors = [*module.parameters(recurse=False), *module.buffers(recurse=False)]
    if type(module).__name__ in whole or has_tensors or not module._modules:
        return [(name, module)]
    return [
        block
        for leaf, child in module.named_children()
        for block in _blocks(child, f"{name}.{leaf}".lstrip("."), whole)
    ]
