"""How far an engine's products are from exact ones, layer by layer, and how far that carries."""

import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.nn import functional

from matmill.bench._random_checkpoint import RandomMatrix, decode


def relative_error(found: Tensor, exact: Tensor) -> float:
    return float((found.float() - exact.float()).norm() / exact.float().norm())


class LayerErrors:
    """Watches two uncompiled passes over the same tokens.

    In the first, each product is compared with float32's and replaced by it, so all engines see the same inputs.
    The second runs freely, and each layer's input and routes are compared with the first's.
    """

    def __init__(self, model: nn.Module, matrices: dict[str, RandomMatrix]) -> None:
        self._model, self._matrices = model, matrices
        self._inputs: dict[int, Tensor] = {}
        self._routes: dict[int, Tensor] = {}
        self.layers: dict[int, dict[str, Any]] = {}

    @contextmanager
    def watching(self, exact: bool) -> Iterator[None]:
        with ExitStack() as stack:
            for name, module in self._model.named_modules():
                replaced: dict[str, Any] = {"do_not_compile": True} if hasattr(module, "do_not_compile") else {}
                if found := re.search(r"\.(\d+)\.(.*)", name):
                    place = int(found[1]), found[2]
                    if matrix := self._matrices.get(f"{name}.weight"):
                        run = partial(self._linear, exact, place, matrix, module.forward)
                        replaced |= {"forward": run, "requires_unquantized_input": True}
                    elif first := self._matrices.get(f"{name}.w13_weight"):
                        stacks = first, self._matrices[f"{name}.w2_weight"]
                        replaced["forward_modular"] = partial(
                            self._experts, exact, place, stacks, module.forward_modular
                        )
                if replaced:
                    stack.enter_context(patch.dict(vars(module), replaced))
            yield

    def _linear(self, exact: bool, place: tuple[int, str], w: RandomMatrix, run: Callable[..., Any], x: Tensor) -> Any:
        layer = self.layers.setdefault(place[0], {"errors": {}})
        if exact:
            self._inputs.setdefault(place[0], x.clone())
        elif "drift" not in layer:
            layer["drift"] = relative_error(x, self._inputs[place[0]])
        result = run(x)
        if exact:
            self._correct(
                place, result[0] if isinstance(result, tuple) else result, x.float() @ decode(*w.draw(x.device)).T
            )
        return result

    def _experts(
        self,
        exact: bool,
        place: tuple[int, str],
        stacks: tuple[RandomMatrix, ...],
        run: Callable[..., Tensor],
        **call: Any,
    ) -> Tensor:
        routes = call["topk_ids"].sort().values
        if not exact:
            self.layers[place[0]]["other_routes"] = float((routes != self._routes[place[0]]).any(1).float().mean())
            return run(**call)
        self._routes[place[0]] = routes
        expected = _exact_experts(call["x"].float(), call["topk_ids"], call["topk_weights"], stacks)
        return self._correct(place, run(**call), expected)

    def _correct(self, place: tuple[int, str], found: Tensor, expected: Tensor) -> Tensor:
        self.layers[place[0]]["errors"][place[1]] = relative_error(found, expected)
        return found.copy_(expected)


def _exact_experts(x: Tensor, ids: Tensor, weights: Tensor, stacks: tuple[RandomMatrix, ...]) -> Tensor:
    drawn, result = [stack.draw(x.device) for stack in stacks], torch.zeros_like(x)
    for expert in range(len(drawn[0][0])):
        first, second = (decode(codes[expert], None if scales is None else scales[expert]) for codes, scales in drawn)
        tokens, choices = torch.where(ids == expert)
        gate, up = (x[tokens] @ first.T).chunk(2, -1)
        result[tokens] += (functional.silu(gate) * up) @ second.T * weights[tokens, choices, None]
    return result
