"""vLLM's plain softmax routing, by a kernel that overlaps with the router's product and with the experts."""

import functools
from typing import Any

import torch
from torch import Tensor
from vllm import envs
from vllm.forward_context import get_forward_context, is_forward_context_available
from vllm.model_executor.layers.fused_moe.router.fused_topk_router import FusedTopKRouter
from vllm.triton_utils import tl, triton

from matmill._ops.dispatch import define
from matmill.integrations.serving.subclass import Extension

_MOST_EXPERTS, _MOST_CHOICES = 1024, 32  # one warp has a token, and a lane each of its choices


@triton.jit(do_not_specialize_on_alignment=["logits", "is_padding"])  # type: ignore[misc, untyped-decorator]
def _softmax_top_k_kernel(
    logits: tl.tensor,
    is_padding: tl.tensor,
    weights: tl.tensor,
    ids: tl.tensor,
    experts: tl.constexpr,
    padded: tl.constexpr,
    top_k: tl.constexpr,
    renormalize: tl.constexpr,
) -> None:
    token, expert, choice = tl.program_id(0).to(tl.int64), tl.arange(0, padded), tl.arange(0, 32)
    tl.extra.cuda.gdc_wait()
    tl.extra.cuda.gdc_launch_dependents()  # any sooner, and a layer with one token is slower
    row = tl.load(logits + token * experts + expert, expert < experts, float("-inf")).to(tl.float32)
    is_skipped = tl.load(is_padding + token, is_padding.to(tl.int64) != 0, False)
    # Integers in the order of the logits, since a warp finds the greatest integer in one instruction.
    bits, taken = row.to(tl.int32, bitcast=True), -(2**31)
    keys = tl.where(bits < 0, -(bits & 0x7FFFFFFF), bits)
    chosen, chosen_keys = tl.zeros_like(choice), tl.zeros_like(choice)
    keys = tl.where(expert < experts, keys, taken)
    for turn in tl.static_range(top_k):
        key = tl.max(keys)
        best = tl.min(tl.where(keys == key, expert, padded))
        keys = tl.where(expert == best, taken, keys)
        chosen, chosen_keys = tl.where(choice == turn, best, chosen), tl.where(choice == turn, key, chosen_keys)
    scores, greatest = tl.where(chosen_keys < 0, -chosen_keys | taken, chosen_keys), tl.max(row)
    shares = tl.where(choice < top_k, tl.exp(scores.to(tl.float32, bitcast=True) - greatest), 0.0)
    shares /= tl.sum(shares) if renormalize else tl.sum(tl.exp(row - greatest))
    tl.store(weights + token * top_k + choice, tl.where(is_skipped, 0.0, shares), choice < top_k)
    tl.store(ids + token * top_k + choice, tl.where(is_skipped, -1, chosen), choice < top_k)


@functools.cache
def _compiled(device: torch.device, dtype: torch.dtype, *constants: int) -> Any:
    arguments = dtype, torch.bool, torch.float32, torch.int32, *constants
    return _softmax_top_k_kernel.warmup(*arguments, grid=(1,), num_warps=1, launch_pdl=True)


def _new_results(logits: Tensor, top_k: int, *_: object) -> tuple[Tensor, Tensor]:
    shape = logits.shape[0], top_k
    return logits.new_empty(shape, dtype=torch.float32), logits.new_empty(shape, dtype=torch.int32)


def _run(logits: Tensor, top_k: int, renormalize: bool, is_padding: Tensor | None) -> tuple[Tensor, Tensor]:
    """Weights and ids, greatest first; of equal logits the first wins. Padding gets the id -1."""
    (tokens, experts), results = logits.shape, _new_results(logits, top_k)
    constants = experts, max(1 << (experts - 1).bit_length(), 32), top_k, renormalize
    launch = _compiled(logits.device, logits.dtype, *constants)[tokens, 1, 1]
    launch(logits.contiguous(), None if is_padding is None else is_padding.contiguous(), *results, *constants)
    return results


softmax_top_k = define(
    "softmax_top_k",
    "(Tensor logits, int top_k, bool renormalize, Tensor? is_padding) -> (Tensor, Tensor)",
    _run,
    _new_results,
)


def _padding(tokens: int) -> Tensor | None:
    """A batch that was gathered from other ranks has more rows than the engine's mask."""
    is_marked = envs.VLLM_MOE_SKIP_PADDING and is_forward_context_available()
    mask: Tensor | None = get_forward_context().is_padding if is_marked else None
    return mask if mask is not None and len(mask) >= tokens else None


class OverlappingRouter(Extension):
    """The base class still records the choices for those who ask, and converts their type."""

    top_k: int
    renormalize: bool

    def _compute_routing(self, hidden_states: Tensor, router_logits: Tensor, *_: Any, **__: Any) -> Any:
        return softmax_top_k(router_logits, self.top_k, self.renormalize, _padding(len(router_logits)))


def overlap_routing(runner: Any) -> None:
    """Any other router stays as it is, even a subclass."""
    router: Any = getattr(runner, "router", None)
    is_plain = type(router) is FusedTopKRouter and router.scoring_func == "softmax"
    if is_plain and router.global_num_experts <= _MOST_EXPERTS and router.top_k <= _MOST_CHOICES:
        runner.router = OverlappingRouter.of(router)
