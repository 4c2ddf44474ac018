"""A compiler pass that gives the norm between two of our products a kernel that overlaps with them.

Our kernels set themselves up and fetch their first weights while the kernel before them runs, if that one lets them.
Inductor's do not, so each norm would leave the card's memory idle for some microseconds.
"""

import functools
import operator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node
from vllm.triton_utils import tl, triton

from matmill._ops.dispatch import define

_MOST_COLUMNS = 16384  # a row stays in registers
_VIEWS = {torch.ops.aten.view.default, torch.ops.aten.reshape.default, torch.ops.aten.alias.default}


@triton.jit  # type: ignore[misc, untyped-decorator]
def _add_rms_norm_kernel(
    x: tl.tensor,
    residual: tl.tensor,
    weight: tl.tensor,
    normed: tl.tensor,
    added: tl.tensor,
    epsilon: float,
    columns: tl.constexpr,
    padded: tl.constexpr,
) -> None:
    column = tl.arange(0, padded)
    inside = column < columns
    at = tl.program_id(0).to(tl.int64) * columns + column
    lines = weight + tl.minimum(tl.arange(0, padded // 32) * 32, columns - 1)
    tl.inline_asm_elementwise("prefetch.global.L2 [$1]; mov.b32 $0, 0;", "=r,l", [lines], tl.int32, False, 1)
    tl.extra.cuda.gdc_launch_dependents()  # so that the next product is set up while the last one ends
    tl.extra.cuda.gdc_wait()
    gain = tl.load(weight + column, inside, 0)
    total = tl.load(x + at, inside, 0).to(tl.float32) + tl.load(residual + at, inside, 0).to(tl.float32)
    tl.store(added + at, total, inside)
    scaled = total * tl.rsqrt(tl.sum(total * total) / columns + epsilon)
    tl.store(normed + at, scaled.to(gain.dtype).to(tl.float32) * gain.to(tl.float32), inside)


def _new_results(x: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    return x.new_empty(x.shape), x.new_empty(x.shape)


@functools.cache
def _compiled(device: torch.device, dtype: torch.dtype, weight_dtype: torch.dtype, columns: int) -> tuple[Any, int]:
    """For aligned tensors, with the padded width. Triton's own look-up would slow a prefill that waits for the host."""
    padded = max(1 << (columns - 1).bit_length(), 256)
    arguments = dtype, dtype, weight_dtype, dtype, dtype, 0.0, columns, padded
    return _add_rms_norm_kernel.warmup(*arguments, grid=(1,), num_warps=min(padded // 256, 16), launch_pdl=True), padded


def _aligned(tensor: Tensor) -> Tensor:
    is_aligned = tensor.is_contiguous() and tensor.data_ptr() % 16 == 0
    return tensor if is_aligned else tensor.clone(memory_format=torch.contiguous_format)


def _run(x: Tensor, residual: Tensor, weight: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    (rows, columns), results = x.shape, _new_results(x)
    kernel, padded = _compiled(x.device, x.dtype, weight.dtype, columns)
    kernel[rows, 1, 1](_aligned(x), _aligned(residual), _aligned(weight), *results, epsilon, columns, padded)
    return results


add_rms_norm = define(
    "add_rms_norm", "(Tensor x, Tensor residual, Tensor weight, float epsilon) -> (Tensor, Tensor)", _run, _new_results
)


def _maker(node: Node) -> str | None:
    return getattr(node.target, "namespace", None)


def _before_views(node: Node) -> Node:
    return _before_views(node.all_input_nodes[0]) if node.target in _VIEWS else node


def _after_views(node: Node) -> list[Node]:
    return [last for user in node.users for last in (_after_views(user) if user.target in _VIEWS else [user])]


def _gains(norm: Node) -> bool:
    """Beside arithmetic of Inductor's own, the norm needs no kernel at all."""
    outputs = [user for user in norm.users if user.target is operator.getitem and user.args[1] == 0]
    neighbours = [_before_views(norm.all_input_nodes[0]), *(user for each in outputs for user in _after_views(each))]
    is_pointwise = [torch.Tag.pointwise in getattr(node.target, "tags", ()) for node in neighbours]
    return any(_maker(node) == "matmill" for node in neighbours) and not any(is_pointwise)


def _fits(x: Tensor, residual: Tensor, weight: Tensor | None, epsilon: float, variance_size: int | None = None) -> bool:
    return (
        weight is not None
        and variance_size is None
        and x.dtype == residual.dtype
        and all(t.dim() == 2 and t.is_contiguous() for t in (x, residual))
        and weight.shape == x.shape[1:]
        and x.shape == residual.shape
        and len(weight) <= _MOST_COLUMNS
    )


def overlap_norms(graph: Graph) -> None:
    for norm in graph.find_nodes(op="call_function", target=torch.ops.vllm_ir.fused_add_rms_norm.default):
        values = [each.meta["val"] if isinstance(each, Node) else each for each in norm.args]
        if not norm.kwargs and _fits(*values) and _gains(norm):
            with graph.inserting_before(norm):
                ours = graph.call_function(torch.ops.matmill.add_rms_norm.default, norm.args[:4])
            norm.replace_all_uses_with(ours, propagate_meta=True)
            graph.erase_node(norm)
