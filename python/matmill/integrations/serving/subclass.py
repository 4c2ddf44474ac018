"""Extending an object whose class the engine chose."""

from functools import cache
from typing import Any


class Extension:
    """Comes before one of the engine's classes, under that class's name, since weight loaders go by the name."""

    @classmethod
    def of(cls, stock: Any, **attributes: Any) -> Any:
        return _rebuild(cls, type(stock), vars(stock) | attributes)

    def __reduce__(self) -> tuple[Any, ...]:
        """Configs are pickled for the engine's processes."""
        return _rebuild, (*type(self).__bases__, vars(self))

    def unextended(self) -> Any:
        return _with_state(type(self).__bases__[1], vars(self))


@cache
def _joined(extension: type, stock: type) -> type:
    return type(stock.__name__, (extension, stock), {})


def _rebuild(extension: type, stock: type, state: dict[str, Any]) -> Any:
    return _with_state(_joined(extension, stock), state)


def _with_state(kind: type, state: dict[str, Any]) -> Any:
    instance: Any = object.__new__(kind)
    vars(instance).update(state)
    return instance
