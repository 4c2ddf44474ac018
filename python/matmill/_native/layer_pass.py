"""A layer's two passes in training, as the library takes them."""

import torch
from torch import Tensor

from matmill._arguments import check_devices, check_shape, check_tensor
from matmill._native import abi
from matmill._native.device import context
from matmill._native.layer import Layer
from matmill._native.layout import DTYPES, c_view, plain


def new_forward(call: Layer) -> list[Tensor]:
    """The result, and what is kept for the backward pass."""
    return [call.new_result().parts[0], call.x.new_empty(_kept_shape(call))]


def forward(call: Layer) -> list[Tensor]:
    out, kept = new_forward(call)
    _run(abi.MoePassProblem(call.in_c(plain(out), is_new=True), c_view("kept", kept)), out.device)
    return [out, kept]


def new_gradients(call: Layer, types: str) -> dict[str, Tensor]:
    """`types` has a name for each of abi.GRADIENTS that is wanted, and nothing between the commas of the others."""
    up, down = call.w_gate_up.shape, call.w_down.shape
    shapes = list(call.x.shape), list(call.topk_weights.shape), up, down, up[:2], down[:2]
    wanted = zip(abi.GRADIENTS, shapes, types.split(","), strict=True)
    return {name: call.x.new_empty(shape, dtype=DTYPES[type]) for name, shape, type in wanted if type}


def backward(call: Layer, kept: Tensor, grad: Tensor, types: str) -> list[Tensor]:
    check_tensor("kept", kept)
    check_shape("kept", kept, _kept_shape(call))
    check_devices(call.x.device, kept=kept)
    problem = abi.MoePassProblem(call.in_c(plain(grad), is_new=False), c_view("kept", kept), is_backward=True)
    gradients = new_gradients(call, types)
    for name, gradient in gradients.items():
        setattr(problem, name, c_view(name, gradient.unsqueeze(1) if name.endswith("bias") else gradient))
    _run(problem, grad.device)
    return list(gradients.values())


def _kept_shape(call: Layer) -> list[int]:
    return [call.topk_ids.numel(), call.w_gate_up.shape[1]]


def _run(problem: abi.MoePassProblem, device: torch.device) -> None:
    scratch = context(device, abi.size_from("matmill_moe_pass_workspace_bytes", problem))
    abi.check(abi.library.matmill_moe_pass(problem, scratch))
