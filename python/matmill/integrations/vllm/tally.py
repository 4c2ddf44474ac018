"""The log line that says how many layers run where."""

import gc
from collections import Counter
from weakref import WeakKeyDictionary

from torch import nn
from vllm.logger import init_logger

logger = init_logger("vllm.matmill")
_places: WeakKeyDictionary[nn.Module, str | None] = WeakKeyDictionary()


def expect(layer: nn.Module) -> None:
    """Its place is known once its weights are loaded."""
    _places[layer] = None


def leave(layer: nn.Module, reason: str) -> None:
    _places[layer] = f"stay with vLLM ({reason})"


def take(layer: nn.Module, format: str) -> None:
    if layer in _places:  # and so not reloaded
        _places[layer] = f"run on matmill in {format}"


def log_when_complete() -> None:
    if sum(place is not None and place.startswith("run") for place in _places.values()) == 1:
        gc.collect()  # models discard some of the layers that they build, such as a tied head
    if _places and None not in _places.values():
        logger.info("Layers: %s", "; ".join(f"{count} {place}" for place, count in Counter(_places.values()).items()))
        _places.clear()
