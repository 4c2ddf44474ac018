"""The log line that says how many layers run where."""

import gc
from collections import Counter
from weakref import WeakKeyDictionary

from torch import nn
from vllm.logger import init_logger

from matmill.integrations.vllm.subclass import Extension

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
    if _places and not any(place is None and _is_ours(layer) for layer, place in _places.items()):
        counts = Counter(place or "stay with vLLM (it chose another method)" for place in _places.values())
        logger.info("Layers: %s", "; ".join(f"{count} {place}" for place, count in counts.items()))
        _places.clear()


def _is_ours(layer: nn.Module) -> bool:
    return isinstance(getattr(layer, "quant_method", None), Extension)
