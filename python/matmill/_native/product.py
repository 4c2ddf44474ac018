"""A product, checked and run."""

from typing import NamedTuple

import torch
from torch import Tensor

from matmill._arguments import check_devices, check_shape, check_tensor
from matmill._native import abi
from matmill._native.conversions import quantize_if_plain
from matmill._native.device import ordinal, stream_getter
from matmill._native.formats import FORMATS
from matmill._native.layout import PLAIN, Operand, c_tensor, c_view, cached_layout, remember, signature_of
from matmill._native.options import PLAIN_FORMATS, Options


class Explanation(NamedTuple):
    """What a call runs, and why."""

    format: str
    backend: str
    config: str
    reason: str

    def __str__(self) -> str:
        return f"{self.format} on {self.backend} ({self.config}): {self.reason}"


class Product(NamedTuple):
    """out = activation(x @ w.mT + bias), in two or three dimensions."""

    x: Operand
    w: Operand
    bias: Tensor | None
    offsets: Tensor | None
    grouping: str
    options: Options

    def out_shape(self) -> list[int]:
        stack = self.x.shape[:-2]
        if self.offsets is None and len(self.w.shape) == 3 and (not stack or stack[0] == 1):
            stack = self.w.shape[:1]
        return [*stack, self.x.shape[-2], self.options.out_columns(self.w.shape[-2])]

    def quantized(self) -> "Product":
        """With operands in the format that the options name."""
        if not self.options.format:
            return self
        (w,), options = quantize_weights(self.options, self.w)
        x = quantize_if_plain(self.x, options.encodings()[0])
        _check_format(options, x, "x", 0)
        return self._replace(x=x, w=w, options=options)

    def in_c(self, out: Operand) -> abi.Problem:
        device = self.x.parts[0].device
        problem = abi.Problem(ordinal(device), abi.GROUPINGS.index(self.grouping), options=self.options.in_c())
        problem.x, problem.w = c_tensor("x", self.x, device), c_tensor("w", self.w, device)
        problem.out = c_tensor("out", out, device)
        problem.activation = abi.ACTIVATIONS.index(self.options.activation)
        problem.accumulate = self.options.accumulate
        check_devices(device, bias=self.bias, offsets=self.offsets)
        if self.bias is not None:
            check_tensor("bias", self.bias)
            shapes = [self.w.shape[-2:-1], self.w.shape[:-1]]
            check_shape("bias", self.bias, *shapes[: len(self.w.shape) - 1])
            strides = self.bias.stride()
            problem.bias = c_view(self.bias, (strides[0] if self.bias.shape[:-1].numel() > 1 else 0, 0, strides[-1]))
        if self.offsets is not None:
            experts = problem.w.batches
            length = {"offsets": experts + 1, "aligned": problem.x.rows}.get(self.grouping, experts)
            check_tensor("offsets", self.offsets, (torch.int32,))
            check_shape("offsets", self.offsets, [length])
            problem.group_index = self.offsets.data_ptr()
        return problem

    def explain(self, out: Operand) -> Explanation:
        found = abi.Explanation()
        abi.check(abi.library.matmill_explain(self.in_c(out), found))
        return Explanation(*(text.decode() for text in (found.format, found.backend_name, found.config, found.reason)))


class Plan:
    """A checked product that runs at any addresses."""

    __slots__ = ("device", "problem", "stream", "workspace_bytes")

    def __init__(self, product: Product, out: Operand) -> None:
        problem = product.in_c(out)
        self.problem = bytes(problem)
        self.workspace_bytes = abi.size_from("matmill_workspace_bytes", problem)
        self.device = out.parts[0].device
        self.stream = stream_getter(self.device)

    def launch(self, *addresses: int, out_scales: int = 0) -> int:
        """Takes the addresses of a matmill_call and returns the status.

        Addresses aligned unlike the first ones can need a larger workspace. That fails, and a new plan serves.
        """
        size = self.workspace_bytes
        if not size:
            return abi.matmul_at(self.problem, abi.pack_call(*addresses, self.stream(), 0, 0, out_scales))
        workspace = torch.empty(size, dtype=torch.uint8, device=self.device)
        call = abi.pack_call(*addresses, self.stream(), workspace.data_ptr(), size, out_scales)
        return abi.matmul_at(self.problem, call)


_plans: dict[object, Plan] = {}


def multiply(product: Product, out: Operand) -> list[Tensor]:
    product = product.quantized()
    if product.offsets is not None:
        product = product._replace(offsets=product.offsets.contiguous())
    x, w, bias, offsets, grouping, options = product
    key = (x.signature(), w.signature(), out.signature(), signature_of(bias), signature_of(offsets), grouping, options)
    values, scales, _, _ = out.addresses()
    addresses = (*x.addresses(), *w.addresses(), values, *(0 if t is None else t.data_ptr() for t in (bias, offsets)))
    plan = _plans.get(key)
    if plan is None or plan.launch(*addresses, out_scales=scales):
        abi.check(remember(_plans, key, Plan(product, out)).launch(*addresses, out_scales=scales))
    return out.parts


def quantize_weights(options: Options, *weights: Operand) -> tuple[list[Operand], Options]:
    quantized = [quantize_if_plain(w, options.encodings()[1]) for w in weights]
    _check_format(options, quantized[0], "w", 1)
    if any(new is not old for new, old in zip(quantized, weights, strict=True)):
        options = options._replace(constant_weights=False)  # the quantizer that writes them is still queued
    return quantized, options


def _check_format(options: Options, operand: Operand, name: str, side: int) -> None:
    found = operand.parts[0].dtype if operand.layout == PLAIN else cached_layout(operand.layout).format
    accepted: tuple[object, ...] = (PLAIN_FORMATS.get(options.format, options.encodings()[side]),)
    if accepted == ("plain",):
        accepted = (torch.bfloat16, torch.float16)
    elif side == 1 and options.format not in PLAIN_FORMATS:
        accepted = FORMATS[options.format].weights
    if found not in accepted:
        raise ValueError(f"{name} is {found}; format {options.format!r} needs {' or '.join(map(str, accepted))}")
