"""What a module's source code says about how it uses its layers."""

import ast
import inspect
import re
import textwrap
from functools import cache

_SETUP = re.compile(r"__init__|_?(init|reset|tie|prune|resize)_?\w*")
_ONLY_DESCRIBED = r"\.(dtype|device|shape)\b|, torch\.Tensor\)"
_REPEATED = (ast.For, ast.While, ast.ListComp, ast.GeneratorExp, ast.Lambda, ast.FunctionDef)


@cache
def _methods(kind: type) -> dict[str, str]:
    """The source of those that may run in a forward pass. Methods without one are left out."""
    found = {}
    for name, method in inspect.getmembers(kind, inspect.isfunction):
        is_framework = method.__module__ in ("torch.nn.modules.module", "transformers.modeling_utils")
        if not is_framework and not _SETUP.fullmatch(name):
            try:
                found[name] = textwrap.dedent(inspect.getsource(method))
            except OSError:
                continue
    return found


def _mentions(kind: type, pattern: str) -> bool:
    return any(re.search(pattern, source) for source in _methods(kind).values())


@cache
def reads_weight(kind: type, path: str) -> bool:
    """Whether the class computes with the weight of its descendant, instead of calling it."""
    return _mentions(kind, rf"self\.{re.escape(path)}\.(weight|gate_up_proj|down_proj)\b(?!{_ONLY_DESCRIBED})")


@cache
def why_inputs_may_differ(kind: type, members: tuple[str, ...]) -> str | None:
    try:
        nodes = list(ast.walk(ast.parse(_methods(kind)["forward"])))
    except (KeyError, SyntaxError):
        return "their owner's source cannot be read"
    if _mentions(kind, rf"self\.({'|'.join(members)})\.(weight|bias)"):
        return "their owner looks at their weights"
    called = sorted(f"self.{member}" for member in members)
    calls = [node for node in nodes if isinstance(node, ast.Call) and ast.unparse(node.func) in called]
    inputs = [call.args[0] for call in calls if len(call.args) == 1 and isinstance(call.args[0], ast.Name)]
    once_each = sorted(ast.unparse(call.func) for call in calls) == called and len(inputs) == len(calls)
    if not once_each or len({name.id for name in inputs}) != 1:
        return "they may get different inputs"

    # Any other use of the input among the calls could change it, as could a write to what may be its alias.
    described = [node.value for node in nodes if isinstance(node, ast.Attribute) and node.attr in ("shape", "dtype")]
    lines = [name.lineno for name in inputs]
    for node in nodes:
        is_other_use = isinstance(node, ast.Name) and node.id == inputs[0].id and node not in inputs + described
        is_among = (is_other_use or _writes_in_place(node)) and min(lines) <= node.lineno <= max(lines)  # type: ignore[attr-defined]
        is_deferred = isinstance(node, _REPEATED) and node is not nodes[1] and any(n in calls for n in ast.walk(node))
        if is_among or is_deferred:
            return "they may get different inputs"
    return None


def _writes_in_place(node: ast.AST) -> bool:
    match node:
        case ast.AugAssign() | ast.Subscript(ctx=ast.Store()) | ast.keyword(arg="out" | "inplace"):
            return True
    return isinstance(node, ast.Attribute) and node.attr.endswith("_")
