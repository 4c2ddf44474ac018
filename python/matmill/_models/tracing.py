"""Recognising a gated MLP by the operations that its forward() really performs."""

import operator
from typing import Any, NamedTuple

import torch
from torch import fx, nn
from torch.nn import functional

from matmill._models.extension import is_transformers_class, original_class

_SPELLINGS = {functional.silu: "silu", operator.mul: "mul", torch.mul: "mul", torch.chunk: "chunk"}


class SwigluMlp(NamedTuple):
    """The names of an MLP's children, if its forward(x) is exactly down(silu(gate(x)) * up(x)).

    Attributes:
        inputs: Gate and up, or one layer with the rows of both.
        activation: The child that computes SiLU, unless a function does.
    """

    inputs: tuple[str, ...]
    activation: str | None
    down: str


def is_silu(module: object) -> bool:
    return type(module) is nn.SiLU or is_transformers_class(module, "SiLUActivation")


def find_swiglu(owner: nn.Module) -> SwigluMlp | None:
    """Comparing numbers would miss a clamp that they do not reach, or a dropout that is off."""
    found = {_trace(owner, training) for training in (False, True)}
    return found.pop() if len(found) == 1 else None


def _trace(owner: nn.Module, training: bool) -> SwigluMlp | None:
    """Runs forward() on a stand-in with children alone, so it fails if it depends on any other attribute."""
    graph = fx.Graph()
    tracer = fx.proxy.GraphAppendingTracer(graph)

    def child(name: str) -> Any:
        return lambda x: tracer.create_proxy("call_module", name, (x,), {})

    stand_in: Any = object.__new__(original_class(owner))
    vars(stand_in).update(training=training, _modules={name: child(name) for name in owner._modules})
    try:
        result = stand_in.forward(fx.Proxy(graph.placeholder("x"), tracer))
    except Exception:
        return None
    if not isinstance(result, fx.Proxy) or any(not node.users for node in graph.nodes if node is not result.node):
        return None
    match _expression(result.node):
        case ("child", down, ("mul", left, right)):
            return _match(owner, left, right, down) or _match(owner, right, left, down)
    return None


def _expression(node: Any) -> Any:
    if not isinstance(node, fx.Node):
        return node
    if node.op == "placeholder":
        return "x"
    keywords = [value for name, value in node.kwargs.items() if name != "inplace"]
    arguments = map(_expression, [*node.args, *keywords])
    if node.op == "call_module":
        return ("child", node.target, *arguments)
    return (_SPELLINGS.get(node.target, node.target), *arguments)  # type: ignore[arg-type]


def _match(owner: nn.Module, activated: Any, up: Any, down: str) -> SwigluMlp | None:
    match activated:
        case ("silu", gate):
            activation = None
        case ("child", activation, gate) if is_silu(owner._modules[activation]):
            pass
        case _:
            return None
    match gate, up:
        case ("child", first, "x"), ("child", second, "x") if first != second:
            return SwigluMlp((first, second), activation, down)
        case (operator.getitem, ("chunk", ("child", both, "x"), 2, -1) as halves, 0), (operator.getitem, same, 1):
            return SwigluMlp((both,), activation, down) if same == halves else None
    return None
