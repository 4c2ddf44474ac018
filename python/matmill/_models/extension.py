"""Changing some methods of one module, which stays an instance of its class and keeps that class's name.

Hooks could do some of this, but torch.compile would then compile each layer anew, since their ids differ.
"""

import copy
from functools import cache
from typing import Any

import torch
from torch import nn


def is_transformers_model(module: nn.Module) -> bool:
    return any(kind.__name__ == "PreTrainedModel" for kind in type(module).__mro__)


def is_transformers_class(module: object, name: str) -> bool:
    return type(module).__name__ == name and type(module).__module__.startswith("transformers.")


def empty_twin(model: Any) -> Any:
    """A Transformers model's plain architecture, on the meta device."""
    config = copy.deepcopy(model.config)
    vars(config).pop("quantization_config", None)
    with torch.device("meta"):
        return original_class(model)._from_config(config, dtype=model.dtype)  # type: ignore[attr-defined]


def extend(module: nn.Module, mixin: type) -> None:
    if not isinstance(module, mixin):
        module.__class__ = _extended(original_class(module), (mixin, *getattr(module, "_matmill_mixins", ())))


def original_class(module: nn.Module) -> type:
    return type(module).__bases__[-1] if "_matmill_mixins" in vars(type(module)) else type(module)


@cache
def _extended(kind: type, mixins: tuple[type, ...]) -> Any:
    def reduce(self: nn.Module, protocol: object) -> tuple[Any, ...]:
        return _new_extended, (kind, mixins), self.__getstate__()

    names = {"__module__": kind.__module__, "__qualname__": kind.__qualname__, "__doc__": kind.__doc__}
    return type(kind.__name__, (*mixins, kind), {**names, "_matmill_mixins": mixins, "__reduce_ex__": reduce})


def _new_extended(kind: type, mixins: tuple[type, ...]) -> nn.Module:
    return object.__new__(_extended(kind, mixins))
