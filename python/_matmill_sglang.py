"""SGLang's entry point, which runs in each of its processes. It loads matmill only for `--quantization matmill`."""

import importlib
from typing import Any


def _configs() -> Any:
    try:
        return importlib.import_module("matmill.integrations.sglang.config")
    except ImportError as error:
        raise ImportError(f"matmill supports SGLang 1.0, and cannot be loaded into this one: {error}") from error


class _Config:
    """Stands for the configs of matmill.integrations.sglang, which it makes."""

    def __new__(cls) -> Any:
        return _configs().PlainConfig()

    @staticmethod
    def from_config(config: dict[str, Any]) -> Any:
        return _configs().quantized_config(config)

    @staticmethod
    def override_quantization_method(config: Any, asked: str | None) -> str | None:
        return "matmill" if asked == "matmill" else None

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []


def register() -> None:
    from sglang.srt.arg_groups.choices import add_quantization_method_choices
    from sglang.srt.layers.quantization import QUANTIZATION_METHODS

    add_quantization_method_choices(["matmill"])
    others = dict(QUANTIZATION_METHODS)
    QUANTIZATION_METHODS.clear()  # the first that claims a checkpoint gets it, whatever the flag says
    QUANTIZATION_METHODS.update(matmill=_Config, **others)
