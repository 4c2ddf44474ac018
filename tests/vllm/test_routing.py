"""The kernel that picks experts, and which routers get it."""

from types import SimpleNamespace

import pytest
import torch
from vllm.model_executor.layers.fused_moe.router.fused_topk_router import FusedTopKRouter

import matmill
from matmill.integrations.vllm import routing


def router_after(router):
    runner = SimpleNamespace(router=router)
    routing.overlap_routing(runner)
    return runner.router


@pytest.mark.parametrize(
    "router",
    [
        FusedTopKRouter(2, 8, "sigmoid"),
        FusedTopKRouter(2, 1025),
        FusedTopKRouter(33, 64),
        type("AModelsOwn", (FusedTopKRouter,), {})(2, 8),
        None,
    ],
)
def test_other_routers_stay(router):
    assert router_after(router) is router


@pytest.mark.parametrize(("marked", "is_passed"), [(3, True), (8, True), (2, False)])
def test_the_engine_marks_padding_and_records_our_choices(marked, is_passed, monkeypatch):
    def kernel(logits, top_k, renormalize, is_padding):
        assert (top_k, renormalize, is_padding is mask) == (2, False, is_passed)
        return logits.topk(top_k)

    mask, logits, recorded = torch.zeros(marked, dtype=torch.bool), torch.randn(3, 8), []
    monkeypatch.setenv("VLLM_MOE_SKIP_PADDING", "1")
    monkeypatch.setattr("vllm.forward_context._forward_context", SimpleNamespace(is_padding=mask))
    monkeypatch.setattr(routing, "softmax_top_k", kernel)
    router = router_after(FusedTopKRouter(2, 8, renormalize=False))
    router.set_capture_fn(recorded.append)
    _, ids = router.select_experts(logits, logits, topk_indices_dtype=torch.int32)
    assert ids.dtype == torch.int32
    assert ids.tolist() == recorded[0].tolist() == logits.topk(2).indices.tolist()


@pytest.mark.gpu
@pytest.mark.usefixtures("hopper")
@pytest.mark.parametrize(
    ("experts", "top_k", "renormalize", "dtype"),
    [
        (128, 8, True, torch.bfloat16),
        (60, 4, False, torch.bfloat16),
        (8, 2, True, torch.float16),
        (4, 4, False, torch.float32),
        (512, 10, True, torch.float32),
        (1024, 32, False, torch.bfloat16),
    ],
)
def test_choices_are_vllms_and_those_of_a_stable_sort(experts, top_k, renormalize, dtype):
    torch.manual_seed(0)
    stock = FusedTopKRouter(top_k, experts, renormalize=renormalize)
    logits = torch.randn(3000, experts, device="cuda").mul(2).to(dtype)
    logits[:500] = logits[:500].round()  # ties, and zeros of both signs
    logits[500:1000] -= 20
    logits[1000:1100, top_k:] = -torch.inf
    weights, ids = router_after(stock).select_experts(logits, logits)
    expected = (logits.double() + 0.0).sort(descending=True, stable=True).indices[:, :top_k]
    shares = logits.double().softmax(1).gather(1, expected)
    assert torch.equal(ids.long(), expected)
    shares = shares / shares.sum(1, keepdim=True) if renormalize else shares
    torch.testing.assert_close(weights.double(), shares, rtol=1e-5, atol=0)
    torch.testing.assert_close((weights, ids), stock.select_experts(logits, logits), rtol=1e-5, atol=0)


@pytest.mark.gpu
@pytest.mark.usefixtures("hopper")
def test_padding_and_rows_without_numbers_harm_no_other():
    logits, is_padding = torch.randn(9, 121, device="cuda")[:, 1::2], torch.arange(10, device="cuda")[1:] > 7
    clean = routing.softmax_top_k(logits, 4, True, None)
    logits[3], logits[4], logits[5, 7], logits[6] = torch.nan, -torch.inf, torch.inf, -torch.nan
    weights, ids = routing.softmax_top_k(logits, 4, True, is_padding)
    assert torch.equal(weights[:3], clean[0][:3])
    assert torch.equal(ids[:3], clean[1][:3])
    assert [len(set(row) & set(range(60))) for row in ids[:7].tolist()] == [4] * 7
    assert (ids[7:].tolist(), weights[7:].tolist()) == ([[-1] * 4] * 2, [[0] * 4] * 2)
    assert routing.softmax_top_k(logits[:0], 4, True, None)[1].shape == (0, 4)


@pytest.mark.gpu
@pytest.mark.usefixtures("hopper")
@pytest.mark.parametrize("tokens", [1, 16, 300])
def test_overlapping_kernels_see_each_others_results(tokens):
    def layer(between=lambda: None):
        logits = matmill.linear(x, gate)
        between()
        weights, ids = routing.softmax_top_k(logits, 8, True, None)
        between()
        return matmill.moe(x, first, second, ids, weights)

    shapes = (tokens, 2048), (128, 2048), (128, 256, 2048), (128, 2048, 128)
    x, gate, first, second = (torch.randn(shape, device="cuda").bfloat16() / 8 for shape in shapes)
    layer()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = layer()
    for _ in range(20):
        x.normal_(0, 0.125)
        graph.replay()
        assert torch.equal(result, layer(torch.cuda.synchronize))
