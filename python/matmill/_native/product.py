"""A product, as the library takes it."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from matmill._arguments import check_devices, check_shape, check_tensor
from matmill._native import abi
from matmill._native.device import ordinal
from matmill._native.formats import ENCODINGS
from matmill._native.layout import DTYPES, PLAIN, Layout, Operand, allocate, c_array, c_tensor, c_view, plain
from matmill._native.options import Options

QUANTIZED_OUT = Layout("fp8-group", "e4m3").text()


class Product(NamedTuple):
    """out = activation(x @ w.mT + bias), in two or three dimensions. Fields are named as in a matmill_call."""

    x: Operand
    w: Operand
    bias: Tensor | None
    group_index: Tensor | None
    x_amax: Tensor | None
    options: Options

    def entry(self) -> abi.Entry:
        return abi.PRODUCT

    def out_shape(self) -> list[int]:
        stack = self.x.shape[:-2]
        if self.group_index is None and len(self.w.shape) == 3 and (not stack or stack[0] == 1):
            stack = self.w.shape[:1]
        return [*stack, self.x.shape[-2], self.options.out_columns(self.w.shape[-2])]

    def new_result(self) -> Operand:
        if self.options.quantizes_result:
            return allocate(QUANTIZED_OUT, self.out_shape(), self.x.parts[0])
        return plain(self.x.parts[0].new_empty(self.out_shape(), dtype=DTYPES[self.options.result]))

    def flops(self) -> int:
        return 2 * math.prod([*self.out_shape()[:-1], *self.w.shape[-2:]])

    def in_c(self, out: Operand, is_new: bool) -> abi.Problem:
        x, w, bias, group_index, x_amax, options = self
        device = x.parts[0].device
        problem = abi.Problem(ordinal(device), abi.GROUPINGS.index(options.grouping), options=options.in_c())
        problem.x, problem.w = c_tensor("x", x, device), c_tensor("w", w, device)
        problem.out = c_tensor("out", out, device)
        problem.activation, problem.swiglu = options.activation_in_c()
        problem.accumulate = options.accumulate
        problem.bias = c_bias("bias", bias, w)
        options.check_operand("w", w)
        if x.layout == PLAIN and options.encodings()[0] != "plain":
            problem.quantize_x = ENCODINGS[options.encodings()[0]].code
        else:
            options.check_operand("x", x)
        problem.x_amax = c_array("x_amax", x_amax, torch.float32, [problem.x.batches], device)
        experts = problem.w.batches
        length = {"offsets": experts + 1, "aligned": problem.x.rows}.get(options.grouping, experts)
        problem.group_index = c_array("offsets", group_index, torch.int32, [length], device)
        problem.zero_unowned_rows = is_new and group_index is not None
        return problem


def c_bias(name: str, bias: Tensor | None, w: Operand) -> abi.View:
    """One value for each row of w, or of each matrix in a stack."""
    if bias is None:
        return abi.View()
    check_tensor(name, bias)
    check_devices(w.parts[0].device, **{name: bias})
    check_shape(name, bias, *[w.shape[-2:-1], w.shape[:-1]][: len(w.shape) - 1])
    strides = bias.stride()
    return c_view(name, bias, (strides[0] if bias.shape[:-1].numel() > 1 else 0, 0, strides[-1]))
