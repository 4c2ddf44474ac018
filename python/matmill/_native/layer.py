"""A mixture-of-experts layer, checked and run."""

from typing import NamedTuple

import torch
from torch import Tensor

from matmill._arguments import check_devices, check_dims, check_shape, check_tensor
from matmill._native import abi
from matmill._native.device import context, ordinal
from matmill._native.layout import Operand, c_tensor, c_view, plain
from matmill._native.options import Options
from matmill._native.product import quantize_weights


class Layer(NamedTuple):
    """A mixture-of-experts layer."""

    x: Tensor
    w_gate_up: Operand
    w_down: Operand
    topk_ids: Tensor
    topk_weights: Tensor
    expert_map: Tensor | None
    options: Options


def run_layer(layer: Layer, out: Tensor) -> Tensor:
    x, w_gate_up, w_down, topk_ids, topk_weights, expert_map, options = layer
    device = x.device
    check_devices(device, topk_ids=topk_ids, topk_weights=topk_weights, expert_map=expert_map)
    check_tensor("topk_ids", topk_ids, (torch.int32, torch.int64))
    check_tensor("topk_weights", topk_weights)
    check_dims("topk_ids", topk_ids, (2,), "[tokens, top_k]")
    check_shape("topk_ids", topk_ids, [len(x), topk_ids.shape[1]])
    check_shape("topk_weights", topk_weights, list(topk_ids.shape))
    if options.format in ("nvfp4", "mxfp4"):
        raise ValueError(f"format is {options.format}, but a layer keeps x in 16 bits; use {options.format}-a16")
    if options.format:
        (w_gate_up, w_down), options = quantize_weights(options, w_gate_up, w_down)

    operands = {"x": plain(x), "w_gate_up": w_gate_up, "w_down": w_down, "out": plain(out)}
    problem = abi.MoeProblem(
        ordinal(device),
        topk_ids.shape[1],
        *(c_tensor(name, operand, device) for name, operand in operands.items()),
        c_view(topk_ids),
        c_view(topk_weights),
        weight_only=options.encodings()[0] == "plain",
        options=options.in_c(),
    )
    if expert_map is not None:
        check_tensor("expert_map", expert_map, (torch.int32,))
        if expert_map.dim() != 1 or not len(expert_map):
            raise ValueError(f"expert_map has shape {list(expert_map.shape)}; it needs an entry for each global expert")
        expert_map = expert_map.contiguous()
        problem.expert_map, problem.global_experts = expert_map.data_ptr(), len(expert_map)
    workspace_bytes = abi.size_from("matmill_moe_workspace_bytes", problem)
    abi.check(abi.library.matmill_moe(problem, context(device, workspace_bytes)))
    return out
