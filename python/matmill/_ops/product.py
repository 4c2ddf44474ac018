"""The operators that run a product. They know nothing of gradients."""

from functools import partial

import torch
from torch import Tensor

from matmill._native import plans
from matmill._native.layout import PLAIN, Operand
from matmill._native.product import Product
from matmill._ops.dispatch import count_flops, define, define_planned, refuse_transforms
from matmill._ops.quantize import dequantize, with_quantized_weights


def _flat(call: Product) -> tuple[list[Tensor], str]:
    return plans.flatten(with_quantized_weights(call, "w"))


_run, _run_out = define_planned("linear", Product)
_run_quantized = define(
    "run_linear_quantized",
    "(Tensor[] tensors, str text) -> Tensor[]",
    partial(plans.compute_quantized, Product),
    lambda tensors, text: plans.unflatten(Product, tensors, text).new_result().parts,
)
count_flops(Product, "run_linear_quantized")


def new_product(call: Product) -> Tensor:
    return _run(*_flat(call))


def product_into(call: Product, out: Tensor) -> Tensor:
    refuse_transforms(call.x.parts[0], call.w.parts[0], call.bias, out)
    _run_out(*_flat(call), out)
    return out


def quantized_product(call: Product) -> list[Tensor]:
    """The parts of a result in QUANTIZED_OUT."""
    refuse_transforms(call.x.parts[0], call.w.parts[0], call.bias)
    return _run_quantized(*_flat(call))


def decoded(operand: Operand, dtype: torch.dtype) -> Tensor:
    return operand.parts[0].to(dtype) if operand.layout == PLAIN else dequantize(*operand, dtype)
