"""Learning from the calls that a piece of code makes: which kernels they run, and which they could need."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode

from matmill._moe import moe
from matmill._native import abi, plans
from matmill._native.layer import Layer
from matmill._native.layout import plain
from matmill._native.plans import Explanation
from matmill._native.product import Product

_KINDS = {
    torch.ops.matmill.run_linear.default: Product,
    torch.ops.matmill.run_linear_out.default: Product,
    torch.ops.matmill.run_linear_quantized.default: Product,
    torch.ops.matmill.run_moe.default: Layer,
    torch.ops.matmill.run_moe_out.default: Layer,
}


def explain_moe(*arguments: Any, **keywords: Any) -> Explanation:
    """Which kernels moe() runs with these arguments, and why. The layer itself does not run."""
    with torch.no_grad(), _Explaining() as mode:
        moe(*arguments, **keywords)
    return mode.found


@contextmanager
def warm() -> Iterator[None]:
    """Each product or layer that runs inside the block also loads the kernels that it would need with fewer rows.

    Run the largest batch inside it at start-up, after use_tuning(), and no later call waits for the compiler.
    """
    with _Warming():
        yield


class _Explaining(TorchDispatchMode):
    found: Explanation

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op not in _KINDS:
            return op(*args, **(kwargs or {}))
        tensors, text, *out = args
        call = plans.unflatten(_KINDS[op], tensors, text)
        self.found = plans.explain(call)
        return None if out else call.new_result().parts[0]


class _Warming(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self._seen: set[object] = set()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op in _KINDS:
            self._warm(_KINDS[op], *args)
        return op(*args, **(kwargs or {}))

    def _warm(self, kind: Any, tensors: list[Tensor], text: str, *out: Tensor) -> None:
        key = plans.key_of(text, [*tensors, *out])
        if key not in self._seen:
            self._seen.add(key)
            call = plans.unflatten(kind, tensors, text)
            result = plain(*out) if out else call.new_result()
            abi.check(call.entry().warm(call.in_c(result, is_new=not out)))
