"""What the user and the engine ask of us."""

from dataclasses import dataclass
from typing import Any

from vllm import envs
from vllm.config import get_current_vllm_config

import matmill

_FORMATS = ("fp8-row", "fp8-block", "mxfp8", "int4", "nvfp4", "mxfp4")


@dataclass(frozen=True)
class Settings:
    checkpoint: dict[str, Any] | None  # its quantization_config
    format: str | None  # for a plain checkpoint's layers
    batch_invariant: bool
    most_tokens: int
    has_adapters: bool

    @property
    def keywords(self) -> dict[str, Any]:
        """Of every product. Weights change only between steps, and other kernels start each step."""
        return {"batch_invariant": self.batch_invariant, "constant_weights": True}


def current_settings(checkpoint: dict[str, Any] | None) -> Settings:
    engine = get_current_vllm_config()
    options = engine.additional_config.setdefault("matmill", {})
    if not isinstance(options, dict) or options.keys() - {"format", "version"}:
        raise ValueError(f'additional_config["matmill"] is {options!r}; it takes only a format: {{"format": "int4"}}')
    format = options.get("format")
    if format is not None and format not in _FORMATS:
        raise ValueError(f"matmill's format is {format!r}; it must be one of {', '.join(_FORMATS)}")
    if format is not None and checkpoint is not None:
        raise ValueError(f"matmill's format {format} is for a plain checkpoint, and this one is quantized")
    options["version"] = matmill.__version__  # additional_config is part of the compile cache's key
    most_tokens = engine.scheduler_config.max_num_batched_tokens
    return Settings(checkpoint, format, bool(envs.VLLM_BATCH_INVARIANT), most_tokens, engine.lora_config is not None)
