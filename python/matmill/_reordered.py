"""A weight that was quantized in act-order."""

from dataclasses import dataclass
from typing import NoReturn, cast

import torch
from torch import Tensor

from matmill._arguments import check_tensor
from matmill._quantize import pack
from matmill._tensor import QuantizedTensor, dequantize


@dataclass(frozen=True, eq=False)
class ReorderedWeight:
    """An int4 weight whose columns were sorted into their groups. linear() takes it, and gathers x to match.

    It is not a tensor, so that nothing can multiply by it and overlook the order.

    Attributes:
        weight: Its column j is the layer's input `column_order[j]`.
        column_order: int32 [k]; for a stack of experts, which moe() takes, [experts, k].
    """

    weight: QuantizedTensor
    column_order: Tensor

    @property
    def shape(self) -> torch.Size:
        return self.weight.shape

    @property
    def device(self) -> torch.device:
        return self.weight.device

    @property
    def dtype(self) -> torch.dtype:
        return self.weight.dtype

    @property
    def data(self) -> NoReturn:
        """Merging an adapter asks for this."""
        raise TypeError("a weight in act-order cannot be changed in place, since its columns are not the layer's")

    def gather(self, x: Tensor) -> Tensor:
        """The x that goes with `weight`."""
        check_tensor("x", x)
        if x.shape[-1:] != self.column_order.shape:
            raise ValueError(f"x has shape {list(x.shape)}; its last dimension must be {len(self.column_order)}")
        return x.index_select(-1, self.column_order)

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        """With the columns in the layer's own order."""
        places = self.column_order.argsort().unsqueeze(-2).expand(self.shape)
        return dequantize(self.weight, dtype).gather(-1, places)

    def pack(self) -> "ReorderedWeight":
        return ReorderedWeight(cast(QuantizedTensor, pack(self.weight)), self.column_order)

    def to(self, device: torch.device | str | int) -> "ReorderedWeight":
        target = torch.device(device)
        return ReorderedWeight(cast(QuantizedTensor, self.weight.to(target)), self.column_order.to(target))


torch.serialization.add_safe_globals([ReorderedWeight])
