"""vLLM's entry point, which runs in each of its processes. It loads matmill only for `--quantization matmill`."""

import importlib
import logging
from typing import Any

HOOKS_CHANGED = "matmill supports vLLM 0.26 to 0.36, and this version's hooks differ: %s"


def _configs() -> Any:
    try:
        return importlib.import_module("matmill.integrations.vllm.config")
    except ImportError as error:
        if (error.name or "").startswith("vllm"):
            raise ImportError(HOOKS_CHANGED % error) from error
        raise


def register() -> None:
    try:
        from vllm.model_executor.layers.quantization import QuantizationConfig, register_quantization_config
    except ImportError as error:  # raising would stop engines that never asked for us
        logging.getLogger("vllm.matmill").warning(HOOKS_CHANGED, error)
        return

    class Matmill(QuantizationConfig):  # type: ignore[misc]
        """Stands for the configs of matmill.integrations.vllm, which it makes."""

        def __new__(cls) -> Any:
            return _configs().PlainConfig()

        @classmethod
        def from_config(cls, config: dict[str, Any]) -> Any:
            return _configs().quantized_config(config)

        @classmethod
        def override_quantization_method(cls, config: Any, asked: str | None, hf_config: Any = None) -> str | None:
            return "matmill" if asked == "matmill" else None

        @staticmethod
        def get_config_filenames() -> list[str]:
            return []

    register_quantization_config("matmill")(Matmill)
