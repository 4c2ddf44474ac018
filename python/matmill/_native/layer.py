"""A mixture-of-experts layer, as the library takes it."""

from typing import NamedTuple

import torch
from torch import Tensor

from matmill._arguments import check_dims, check_shape
from matmill._native import abi
from matmill._native.device import ordinal
from matmill._native.formats import FOUR_BIT, W4A8
from matmill._native.layout import DTYPES, Operand, c_array, c_tensor, c_view, plain
from matmill._native.options import Options
from matmill._native.product import c_bias


class Layer(NamedTuple):
    """Fields are named as in a matmill_moe_call."""

    x: Tensor
    w_gate_up: Operand
    w_down: Operand
    topk_ids: Tensor
    topk_weights: Tensor
    expert_map: Tensor | None
    gate_up_bias: Tensor | None
    down_bias: Tensor | None
    activation_amax: Tensor | None
    gate_up_order: Tensor | None
    down_order: Tensor | None
    options: Options

    def entry(self) -> abi.Entry:
        return abi.LAYER

    def new_result(self) -> Operand:
        return plain(self.x.new_empty(self.x.shape, dtype=DTYPES[self.options.result]))

    def flops(self) -> int:
        return 2 * self.topk_ids.numel() * sum(w.shape[1] * w.shape[2] for w in (self.w_gate_up, self.w_down))

    def in_c(self, out: Operand, is_new: bool) -> abi.MoeProblem:
        x, up, down, ids, weights, expert_map = self[:6]
        options, device = self.options, x.device
        check_dims("topk_ids", ids, (2,), "[tokens, top_k]")
        check_shape("topk_ids", ids, [len(x), ids.shape[1]])
        check_shape("topk_weights", weights, list(ids.shape))
        if options.encodings()[0] in FOUR_BIT:
            raise ValueError(f"format is {options.format}, but a layer keeps x in 16 bits; use {options.format}-a16")
        options.check_operand("w", up)

        operands = {"x": plain(x), "w_gate_up": up, "w_down": down, "out": out}
        problem = abi.MoeProblem(
            ordinal(device),
            ids.shape[1],
            *(c_tensor(name, operand, device) for name, operand in operands.items()),
            c_view("topk_ids", ids),
            c_view("topk_weights", weights),
            weight_only=options.encodings()[0] == "plain",
            options=options.in_c(),
            gate_up_bias=c_bias("gate_up_bias", self.gate_up_bias, up),
            down_bias=c_bias("down_bias", self.down_bias, down),
            activation_amax=c_array("activation_amax", self.activation_amax, torch.float32, [2], device),
            gate_up_order=c_array("w_gate_up.column_order", self.gate_up_order, torch.int32, up.shape[::2], device),
            down_order=c_array("w_down.column_order", self.down_order, torch.int32, down.shape[::2], device),
            weights_on_input=options.weights_on_input,
            fp8_activations=options.format in W4A8.values(),
        )
        problem.activation, problem.swiglu = options.activation_in_c()
        if expert_map is not None:
            if expert_map.dim() != 1 or not len(expert_map):
                shape = list(expert_map.shape)
                raise ValueError(f"expert_map has shape {shape}; it needs an entry for each global expert")
            problem.global_experts = len(expert_map)
            problem.expert_map = c_array("expert_map", expert_map, torch.int32, [len(expert_map)], device)
        return problem
