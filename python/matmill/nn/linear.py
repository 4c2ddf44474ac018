"""A replacement for torch.nn.Linear that can train in FP8."""

import math
from typing import Any

import torch
from torch import Tensor

from matmill._arguments import check_choice, check_shape, check_tensor
from matmill._operands import autocast_dtype, check_plain
from matmill._ops.cast import Cast, cast, cast_delayed
from matmill._ops.dispatch import records_gradient, refuse_transforms
from matmill._products import linear
from matmill._quantize import DelayedScaling
from matmill._tensor import QuantizedTensor
from matmill.nn import _shared_input
from matmill.nn._fp8_product import RECIPES, Fp8Product


class Linear(torch.nn.Linear):
    """torch.nn.Linear, with the same parameters and initial values. Its weight may also be a QuantizedTensor.

    Args:
        fp8: Runs the forward product and both gradient products in FP8. Parameters and their gradients keep their type.
            "current" has one scale for each tensor, measured before the cast: E4M3 inputs and weights, E5M2 gradients.
            "delayed" saves that pass by using earlier steps' scales; outside training it measures, and leaves its state
            alone. "block" is E4M3 throughout, with a power of two for each 1x128 inputs or gradients and 128x128
            weights.
        amax_history: How many steps delayed scaling remembers.

    Attributes:
        main_grad: With fp8, set this to a float32 tensor shaped like the weight, and backward passes add the weight's
            gradient to it, without rounding, in place of `weight.grad`. Zeroing and reducing it is then up to you.
    """

    main_grad: Tensor | None = None

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        fp8: str | None = None,
        amax_history: int = 1024,
    ) -> None:
        if fp8 is not None:
            check_choice("fp8", fp8, RECIPES)
        super().__init__(in_features, out_features, bias, device, dtype)
        self._use(fp8, amax_history, saves_scaling=True)

    def _use(self, fp8: str | None, amax_history: int, saves_scaling: bool) -> None:
        self.fp8 = fp8
        for name in ("input_scaling", "weight_scaling", "grad_scaling"):
            self._modules.pop(name, None)
            if fp8 == "delayed":
                self.add_module(name, DelayedScaling(amax_history, device=self.weight.device, persistent=saves_scaling))

    def forward(self, input: Tensor) -> Tensor:
        weight = self.weight
        if self.fp8 is None or isinstance(weight, QuantizedTensor):
            if self.main_grad is not None:
                raise ValueError("main_grad is set, but only an FP8 layer fills it; give fp8, or set it to None")
            return linear(input, weight, self.bias)
        self._check(input)
        recipe = RECIPES[self.fp8]
        rows = input.reshape(math.prod(input.shape[:-1]), input.shape[-1])
        values = rows.detach()
        x = self._cast_input(input, values, recipe.x._replace(both_ways=records_gradient(weight)))
        w_cast = recipe.w._replace(both_ways=records_gradient(input))
        w = _cast(weight.detach(), w_cast, self._scaling("weight"), values)
        grad_scaling = self._scaling("grad")
        state = () if grad_scaling is None else grad_scaling._state()
        dtype = autocast_dtype(input.device) or input.dtype
        out: Tensor = Fp8Product.apply(rows, weight, self.bias, x, w, self.fp8, dtype, state, self.main_grad)
        return out.view(*input.shape[:-1], out.shape[-1])

    def extra_repr(self) -> str:
        return super().extra_repr() + (f", fp8={self.fp8!r}" if self.fp8 else "")

    def _load_from_state_dict(self, *arguments: Any) -> None:
        """With assign=True, state that the checkpoint lacks must still leave the meta device."""
        super()._load_from_state_dict(*arguments)
        for scaling in self.children():
            if isinstance(scaling, DelayedScaling) and scaling.scale.is_meta:
                scaling.to_empty(device=self.weight.device)

    def _check(self, input: Tensor) -> None:
        check_tensor("input", input)
        check_plain(input.device, input=input, weight=self.weight, bias=self.bias)
        refuse_transforms(input, self.weight, self.bias)
        if input.dim() == 0 or input.shape[-1] != self.weight.shape[-1]:
            raise ValueError(f"input has shape {list(input.shape)}; its last dimension must be {self.weight.shape[-1]}")
        if self.main_grad is not None:
            check_plain(input.device, (torch.float32,), main_grad=self.main_grad)
            check_shape("main_grad", self.main_grad, list(self.weight.shape))

    def _scaling(self, role: str) -> DelayedScaling | None:
        return getattr(self, f"{role}_scaling") if self.fp8 == "delayed" and self.training else None

    def _cast_input(self, input: Tensor, rows: Tensor, how: Cast) -> list[Tensor]:
        scaling = self._scaling("input")
        if not _shared_input.can_share(input, self.weight):
            return _cast(rows, how, scaling, rows)
        recipe = how, None if scaling is None else (scaling.margin, scaling.most_recent)
        shared = _shared_input.find(input, recipe, self)
        if shared is None:
            parts = _cast(rows, how, scaling, rows)
            _shared_input.keep(input, recipe, self, parts, scaling)
            return parts
        if scaling is not None and shared.scaling is not None:
            scaling._follow(shared.scaling)
        return shared.parts


def _cast(t: Tensor, how: Cast, scaling: DelayedScaling | None, layer_input: Tensor) -> list[Tensor]:
    if scaling is None:
        return cast(t, how.text())
    parts = cast_delayed(t, how._replace(both_ways=True).text(), *scaling._state(), scaling._log, layer_input)
    return list(parts if how.both_ways else parts[:2])
