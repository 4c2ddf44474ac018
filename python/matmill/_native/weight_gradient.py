"""The gradient of a grouped product's weights, as the library takes it."""

from typing import NamedTuple

import torch
from torch import Tensor

from matmill._native import abi
from matmill._native.device import ordinal
from matmill._native.formats import ENCODINGS
from matmill._native.layout import DTYPES, Operand, c_array, c_tensor, plain
from matmill._native.options import Options


class WeightGradient(NamedTuple):
    """out[e] = x[:, range] @ w[:, range].T, for the ranges between offsets. Fields are named as in a matmill_call."""

    x: Tensor
    w: Tensor
    group_index: Tensor
    options: Options

    def entry(self) -> abi.Entry:
        return abi.PRODUCT

    def new_result(self) -> Operand:
        shape = self.group_index.shape[0] - 1, self.x.shape[0], self.w.shape[0]
        return plain(self.x.new_empty(shape, dtype=DTYPES[self.options.result]))

    def flops(self) -> int:
        return 2 * self.x.shape[0] * self.w.numel()

    def in_c(self, out: Operand, is_new: bool) -> abi.Problem:
        device = self.x.device
        return abi.Problem(
            ordinal(device),
            abi.GROUPINGS.index("offsets"),
            c_array("offsets", self.group_index, torch.int32, [out.shape[0] + 1], device),
            c_tensor("x", plain(self.x), device),
            c_tensor("w", plain(self.w), device),
            c_tensor("out", out, device),
            options=self.options.in_c(),
            quantize_x=ENCODINGS[self.options.encodings()[0]].code,
            groups_divide_k=True,
        )
