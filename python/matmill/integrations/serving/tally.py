"""The log line that says how many layers run where."""

import gc
from collections import Counter
from typing import Any
from weakref import WeakKeyDictionary

from torch import nn


class Tally:
    """`method` is the class of the methods that we give to layers."""

    def __init__(self, engine: str, logger: Any, method: type) -> None:
        self.logger, self._engine, self._method = logger, engine, method
        self._places: WeakKeyDictionary[nn.Module, str | None] = WeakKeyDictionary()

    def expect(self, layer: nn.Module) -> None:
        """Its place is known once its weights are loaded."""
        self._places[layer] = None

    def leave(self, layer: nn.Module, reason: str) -> None:
        self._places[layer] = self._stays(reason.removeprefix("cannot load the layer: "))

    def take(self, layer: nn.Module, weight: object, product_format: str | None) -> None:
        if layer in self._places:  # and so not reloaded
            self._places[layer] = f"run on matmill in {product_format or getattr(weight, 'format', '16 bits')}"

    def log_when_complete(self) -> None:
        if sum(place is not None and place.startswith("run") for place in self._places.values()) == 1:
            gc.collect()  # models discard some of the layers that they build, such as a tied head
        waiting = (getattr(layer, "quant_method", None) for layer, place in self._places.items() if place is None)
        if self._places and not any(isinstance(method, self._method) for method in waiting):
            counts = Counter(place or self._stays("it chose another method") for place in self._places.values())
            self.logger.info("Layers: %s", "; ".join(f"{count} {place}" for place, count in counts.items()))
            self._places.clear()

    def _stays(self, reason: str) -> str:
        return f"stay with {self._engine} ({reason})"
