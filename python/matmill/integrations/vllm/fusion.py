"""A compiler pass that moves an MLP's SwiGLU into the product before it, which spares a kernel and its memory traffic.

vLLM hands a method one layer at a time, so only the graph shows that nothing else reads gate and up.
"""

import sys
from typing import Any

import torch
from torch._inductor.pattern_matcher import (
    CallFunction,
    GraphPatternEntry,
    Ignored,
    KeywordArg,
    Match,
    PatternMatcherPass,
)

from matmill._native import plans
from matmill._native.product import Product

aten = torch.ops.aten
_RUN = torch.ops.matmill.run_linear.default
_GATE_ALIGNMENT = 64  # other widths would pass through a float32 workspace


def can_fuse(gate_rows: int) -> bool:
    return gate_rows % _GATE_ALIGNMENT == 0


def _pattern() -> CallFunction:
    """silu(y[:, :half]) * y[:, half:], as Inductor decomposes it."""
    convert = torch.ops.prims.convert_element_type.default
    y = CallFunction(_RUN, KeywordArg("tensors"), KeywordArg("text"), _users=2)
    gate = CallFunction(aten.slice.Tensor, y, 1, 0, KeywordArg("half"))
    up = CallFunction(aten.slice.Tensor, y, 1, KeywordArg("half"), sys.maxsize)
    wide = CallFunction(convert, gate, torch.float32, _users=2)
    divisor = CallFunction(aten.add.Tensor, CallFunction(aten.exp.default, CallFunction(aten.neg.default, wide)), 1)
    silu = CallFunction(convert, CallFunction(aten.div.Tensor, wide, divisor), Ignored())
    return CallFunction(aten.mul.Tensor, silu, up)


def _fuse(match: Match, tensors: list[torch.fx.Node], text: str, half: Any) -> None:
    call, result = plans.unflatten(Product, [node.meta["val"] for node in tensors], text), match.output_node()
    (product,) = (node for node in match.nodes if node.target is _RUN)
    y = product.meta["val"]
    is_swiglu = type(half) is int and list(y.shape[1:]) == [2 * half] and result.meta["val"].dtype == y.dtype
    if is_swiglu and call.options.activation == "none" and can_fuse(half):
        _, gated = plans.flatten(call._replace(options=call.options._replace(activation="swiglu")))
        with match.graph.inserting_before(product):  # x may be overwritten between there and the result
            fused = match.graph.call_function(_RUN, (tensors, gated))
        fused.meta.update(result.meta)
        result.replace_all_uses_with(fused)
        match.erase_nodes()


def fuse_swiglu(graph: torch.fx.Graph) -> None:
    patterns = PatternMatcherPass()
    GraphPatternEntry(_pattern(), lambda _: True, _fuse).register(patterns)
    patterns.apply(graph)
