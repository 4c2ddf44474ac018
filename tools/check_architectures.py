"""Checks `matmill quantize` against every architecture of the installed Transformers, by names alone.

    python tools/check_architectures.py build/matmill [MODEL_TYPE ...]

Each model is built on the meta device. The command gets tiny tensors under the names that the model saves, and its
config must then name exactly the modules whose tensors it quantized. What this prints belongs in the tables of
src/checkpoint/write/layer_names.cpp. It needs compressed-tensors, and takes about two minutes.
"""

import json
import subprocess
import sys
import tempfile
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from compressed_tensors.utils.match import is_match
from safetensors import safe_open
from safetensors.torch import save_file
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import rename_source_key, revert_weight_conversion
from transformers.models.auto import modeling_auto

TASKS = ("CAUSAL_LM", "IMAGE_TEXT_TO_TEXT", "SEQ_TO_SEQ_CAUSAL_LM", "SPEECH_SEQ_2_SEQ", "MASKED_LM")
LAYER_COUNTS = ("num_hidden_layers", "num_layers", "num_decoder_layers", "encoder_layers", "decoder_layers", "depth")
EXPERT_COUNTS = ("num_experts", "n_routed_experts", "num_local_experts")


def shrunk(config: Any) -> Any:
    for key, value in list(vars(config).items()):
        if isinstance(value, transformers.PreTrainedConfig):
            shrunk(value)
        elif isinstance(value, int) and key in LAYER_COUNTS + EXPERT_COUNTS:
            setattr(config, key, min(value, 5 if key in LAYER_COUNTS else 2))
    return config


def modules_by_saved_name(model: Any, folder: Path) -> dict[str, str]:
    """Writes the model's stand-in. Experts that Transformers stacks have no module."""
    state, rules = model.state_dict(), get_model_conversion_mapping(model)
    saved = revert_weight_conversion(model, {k: t for k, t in state.items() if k not in model.all_tied_weights_keys})
    stand_ins = {
        name: torch.ones((8,) * (t.dim() - 1) + (128,), dtype=torch.bfloat16)
        for name, t in saved.items()
        if t.dim() < 4
    }
    save_file(stand_ins, folder / "model.safetensors")
    model.config.to_json_file(folder / "config.json", use_diff=False)
    converters = [rule for rule in rules if hasattr(rule, "operations")]
    renamings = [rule for rule in rules if not hasattr(rule, "operations")]
    modules = {}
    for key in saved:
        name, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, state)
        if key.endswith(".weight") and "experts" not in (pattern or ""):
            modules[key.removesuffix(".weight")] = f"the converter {pattern}" if pattern else name.rpartition(".")[0]
    return modules


def faults(model: Any, modules: dict[str, str], output: Path) -> Iterator[str]:
    with safe_open(output / "model.safetensors", "pt") as file:
        names = set(file.keys())
    quantized = {module for layer, module in modules.items() if f"{layer}.weight_scale" in names}
    ignore = json.loads((output / "config.json").read_text())["quantization_config"]["ignore"]
    targeted = {name: module for name, module in model.named_modules() if is_match(name, module, "Linear", ignore)}
    yield from (f"{name} is quantized, but would not be decoded" for name in sorted(quantized - set(targeted)))
    yield from (f"{name} is plain, but would be decoded" for name in sorted(set(targeted) - quantized))
    if any(name.endswith("weight_packed") for name in names):
        weights = {module: module._parameters.pop("weight") for module in targeted.values()}
        try:
            model.initialize_weights()
        except AttributeError as error:
            yield f"its initialisation needs a packed layer's weight: {error}"
        for module, weight in weights.items():
            module.weight = weight


def check(command: str, model: Any) -> Iterator[str]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        modules = modules_by_saved_name(model, folder)
        some = [layer for layer in modules if ".1." in layer][::3] or list(modules)[:1]
        for flags in ("int4", f"fp8-row --ignore {','.join(some)}"):
            words = [
                command,
                "quantize",
                name,
                "-o",
                f"{name}/{flags[:3]}",
                "--format",
                *flags.split(),
            ]
            done = subprocess.run(words, capture_output=True, text=True, check=False)
            if done.returncode == 0:
                yield from faults(model, modules, folder / flags[:3])
            elif done.returncode == 2:
                print(f"{model.config.model_type} in {flags.split()[0]} is refused: {done.stderr.strip()}", flush=True)
            else:
                yield done.stderr


def main(command: str, *chosen: str) -> int:
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    tables = [getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES") for task in TASKS]
    checked, failed, unbuilt = 0, 0, []
    for name in sorted({name for table in tables for type, name in table.items() if type in chosen or not chosen}):
        try:
            kind = getattr(transformers, name)
            with torch.device("meta"):
                model = kind(shrunk(kind.config_class()))
        except Exception:
            unbuilt.append(name)
            continue
        found = list(check(command, model))
        checked, failed = checked + 1, failed + bool(found)
        if found:
            print(f"{model.config.model_type}: {found[0]}, and {len(found) - 1} more", flush=True)
    print(f"{failed} of {checked} models fail. {len(unbuilt)} have no default config that builds: {', '.join(unbuilt)}")
    return int(failed > 0)


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
