"""How much each column of a weight matters: the mean square of its input, over some batches."""

from collections.abc import Iterable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from matmill._models.activations import activate
from matmill._models.experts import is_experts, is_llama4_experts, is_transposed, weight_names

# Every expert also sees a few tokens that were not routed to it, faintly. They decide only if it gets no others.
_STRAY_TOKENS, _STRAY_WEIGHT = 32, 1e-3


@torch.no_grad()
def measure_importance(model: nn.Module, layers: dict[str, nn.Module], batches: Iterable[Any]) -> dict[str, Tensor]:
    """By the names of weights, on the CPU. Those of layers that no batch reaches are left out."""
    if isinstance(batches, Tensor | Mapping | str):
        raise TypeError(f"calibration is a {type(batches).__name__}; it must be a list of batches")
    observer = _Observer()
    device = next(model.parameters()).device
    with ExitStack() as restore:
        for module in model.modules():
            restore.callback(setattr, module, "training", module.training)
        for name, layer in layers.items():
            hook = partial(observer.of_experts if is_experts(layer) else observer.of_linear, name)
            restore.enter_context(layer.register_forward_pre_hook(hook, with_kwargs=True))
        model.eval()
        for batch in batches:
            observer.mask = batch.get("attention_mask") if isinstance(batch, Mapping) else None
            if isinstance(batch, Mapping):
                model(**{key: _moved(value, device) for key, value in batch.items()})
            else:
                model(*(_moved(value, device) for value in (batch if isinstance(batch, tuple | list) else [batch])))
    if not observer.sums:
        raise ValueError("calibration reached no layer; it must have at least one batch")
    return {name: _normalized(name, total) for name, total in observer.sums.items()}


def _moved(value: Any, device: torch.device) -> Any:
    if isinstance(value, str):
        raise TypeError("calibration has a text; its batches must be the model's inputs, such as a tokenizer's results")
    return value.to(device) if isinstance(value, Tensor) else value


def _normalized(name: str, total: Tensor) -> Tensor:
    if not total.isfinite().all():
        raise ValueError(f"the inputs of {name} were not finite during calibration")
    mean = total.mean(-1, keepdim=True)
    return (total / mean).where(mean > 0, 1).cpu()


def _squares(rows: Tensor) -> Tensor:
    return rows.float().square().sum(0)


class _Observer:
    """Sums the squares of each weight's inputs."""

    def __init__(self) -> None:
        self.sums: dict[str, Tensor] = {}
        self.mask: Tensor | None = None

    def of_linear(self, name: str, _: nn.Module, given: tuple[Any, ...], named: dict[str, Any]) -> None:
        x = [*given, *named.values()][0]
        self._add(f"{name}.weight", _squares(self._unpadded(x.reshape(-1, x.shape[-1]))))

    def of_experts(self, name: str, experts: Any, given: tuple[Any, ...], named: dict[str, Any]) -> None:
        x, *routing = [*given, *named.values()]
        first, second = weight_names(experts)
        matrices, bias = getattr(experts, first), getattr(experts, f"{first}_bias", None)
        x = x.to(matrices.device, matrices.dtype)
        if is_llama4_experts(experts):  # it gets every token for every expert, with zeros where it was not chosen
            blocks = [self._unpadded(block) for block in x.view(len(matrices), -1, x.shape[-1])]
            x, routed = torch.stack(blocks).sum(0), [block[block.any(-1)] for block in blocks]
        else:
            x, ids = self._unpadded(x), self._unpadded(routing[0].to(x.device))
            routed = [x[(ids == expert).any(-1)] for expert in range(len(matrices))]

        def squares(expert: int, rows: Tensor) -> Tensor:
            w = matrices[expert] if is_transposed(experts) else matrices[expert].T
            hidden = activate(experts, rows @ w + (0 if bias is None else bias[expert]))
            return torch.cat([_squares(rows), _squares(hidden)])

        strays = x[:: len(x) // _STRAY_TOKENS + 1]
        both = torch.stack([squares(e, rows) + _STRAY_WEIGHT * squares(e, strays) for e, rows in enumerate(routed)])
        for leaf, total in zip((first, second), both.tensor_split([x.shape[-1]], 1), strict=True):
            self._add(f"{name}.{leaf}", total)

    def _unpadded(self, rows: Tensor) -> Tensor:
        has_a_row_for_each_token = self.mask is not None and self.mask.dim() == 2 and self.mask.numel() == len(rows)
        return rows[self.mask.flatten().bool().to(rows.device)] if has_a_row_for_each_token else rows  # type: ignore[union-attr]

    def _add(self, name: str, squares: Tensor) -> None:
        self.sums[name] = squares + self.sums.get(name, 0)
