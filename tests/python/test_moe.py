"""The layer's variants, against plain PyTorch."""

import pytest
import torch
from torch.nn import functional

import matmill
from reference import encode, exact, layer_arguments, normal, relative_error


def gpt_oss(sums):
    gate, up = sums.chunk(2, -1)
    gate = gate.clamp(max=0.5)
    return gate * torch.sigmoid(1.702 * gate) * (up.clamp(-0.5, 0.5) + 1)


def swiglu(sums):
    return functional.silu(sums.chunk(2, -1)[0]) * sums.chunk(2, -1)[1]


def expected_layer(x, up, down, ids, weights, activate=swiglu, biases=(0, 0), weights_on_input=False):
    out = torch.zeros_like(exact(x))
    for token, choice in (ids >= 0).nonzero().tolist():
        expert, share = ids[token, choice], weights[token, choice].double()
        first, second = (bias if isinstance(bias, int) else exact(bias[expert]) for bias in biases)
        hidden = activate(up[expert] @ (exact(x[token]) * (share if weights_on_input else 1)) + first)
        out[token] += (down[expert] @ hidden + second) * (1 if weights_on_input else share)
    return out


@pytest.mark.parametrize("weights_on_input", [False, True])
@pytest.mark.parametrize(
    ("activation", "activate", "rows"),
    [
        (matmill.Swiglu(1.702, 0.5, 1), gpt_oss, 256),
        ("geglu", lambda sums: functional.gelu(sums[:128]) * sums[128:], 256),
        ("relu2", lambda sums: sums.relu() ** 2, 128),
    ],
)
def test_activations_and_biases(device, activation, activate, rows, weights_on_input):
    x, up, down, ids, weights = layer_arguments(None, device)
    up, biases = up[:, :rows], (normal(4, rows, device=device), normal(4, 256, device=device))
    expected = expected_layer(x, exact(up), exact(down), ids, weights, activate, biases, weights_on_input)
    keywords = {"activation": activation, "gate_up_bias": biases[0], "down_bias": biases[1]}
    for _ in range(2):  # the second call repeats the first one's plan
        out = matmill.moe(x, up, down, ids, weights, weights_on_input=weights_on_input, **keywords)
        assert relative_error(out, expected) < 0.01


def test_experts_in_act_order(device):
    x, *plain, ids, weights = layer_arguments(None, device)
    orders = [torch.rand(4, w.shape[2], device=device).argsort().int() for w in plain]
    up, down = (
        matmill.ReorderedWeight(encode(w, "int4"), order).pack() for w, order in zip(plain, orders, strict=True)
    )
    expected = expected_layer(x, up.dequantize().double(), down.dequantize().double(), ids, weights)
    for _ in range(2):
        assert relative_error(matmill.moe(x, up, down, ids, weights), expected) < 0.01


def test_static_scales_make_an_fp8_layer_batch_invariant(device):
    x, up, down, ids, weights = layer_arguments("fp8-tensor", device)
    keywords = {"format": "fp8-tensor", "batch_invariant": True, "activation_amax": torch.tensor([5.0, 9.0]).to(device)}
    out = matmill.moe(x, up, down, ids, weights, **keywords)
    assert 0.01 < relative_error(out, expected_layer(x, exact(up), exact(down), ids, weights)) < 0.08
    assert torch.equal(matmill.moe(x[:2], up, down, ids[:2], weights[:2], **keywords), out[:2])


def test_a_layer_is_explained_without_running(device):
    layer = layer_arguments("fp8-block", device)
    out = torch.zeros_like(layer[0])
    found = matmill.explain_moe(*layer, format="fp8-block", out=out)
    assert (found.format, matmill.explain_moe(*layer).format) == ("fp8-block", "fp8-a16")
    assert (found.backend == "cpu") == (device == "cpu")
    assert not out.any()


def test_calls_give_their_results_while_warming(device):
    layer, w = layer_arguments("int4", device), normal(64, 256, device=device)

    def calls():
        quantized = matmill.linear(layer[0], w, out_format="fp8-group")
        return matmill.moe(*layer), matmill.linear(layer[0], w, out=w.new_empty(5, 64)), quantized.dequantize()

    with matmill.warm():
        warmed = calls()
    assert all(map(torch.equal, warmed, calls()))
