"""The gradients of grouped_linear and moe, against PyTorch's autograd in float64."""

import pytest
import torch
from torch.nn import functional
from torch.utils.flop_counter import FlopCounterMode

import matmill
from reference import encode, exact, normal, operator_calls, relative_error

LIMITS = {None: 0.012, "fp8-block": 0.09}
OWNERS = [-1, 0, 0, 0, 2, 2, 2, 2, 2, -1]  # of three experts


def gradients(function, inputs, grad):
    leaves = [t.detach().requires_grad_() for t in inputs]
    out = function(*leaves)
    return [out, *torch.autograd.grad(out, leaves, grad.to(out.dtype))]


def assert_like_autograd(ours, theirs, inputs, grad, limit):
    found = gradients(ours, inputs, grad)
    for index, expected in enumerate(gradients(theirs, [exact(t) for t in inputs], grad)):
        assert found[index].shape == expected.shape
        assert relative_error(found[index], expected) < limit, index
    assert [g.dtype for g in found[1:]] == [t.dtype for t in inputs]
    return found[1:]


def grouped(grouping, device):
    """An index, and each row's expert."""
    if grouping == "masked":
        return torch.tensor([2, 0, 9]).int().to(device), torch.tensor([[0, 0, -1], [-1] * 3, [2] * 3]).to(device)
    owners = {"starts": [*OWNERS[:-1], 2], "ends": [0, *OWNERS[1:]], "aligned": [2] * 5 + [-1] * 123 + [0] * 3}
    index = {"offsets": [1, 4, 4, 9], "starts": [1, 4, 4], "ends": [4, 4, 9], "aligned": owners["aligned"]}
    return torch.tensor(index[grouping]).int().to(device), torch.tensor(owners.get(grouping, OWNERS)).to(device)


def by_rows(x, w, owners, bias=None):
    products = (w[owners] @ x[..., None])[..., 0] + (0 if bias is None else bias.expand(w.shape[:2])[owners])
    return products * (owners >= 0)[..., None]


@pytest.mark.parametrize("format", LIMITS)
@pytest.mark.parametrize("grouping", ["offsets", "starts", "ends", "aligned", "masked"])
def test_grouped_linear(device, grouping, format):
    index, owners = grouped(grouping, device)
    x, w = normal(*owners.shape, 136, device=device), normal(3, 40, 136, device=device)
    bias = normal(*([40] if grouping == "ends" else [3, 40]), device=device, dtype=torch.float32)
    grad = normal(*owners.shape, 40, device=device) * 1e-8
    poison = torch.where(owners < 0, torch.nan, 0).bfloat16()[..., None]

    def ours(x, w, bias):
        out = matmill.grouped_linear(x + poison, w, index, bias, grouping=grouping, format=format)
        out.register_hook(lambda grad: grad + poison)
        return out

    theirs = lambda x, w, bias: by_rows(x, w, owners, bias)  # noqa: E731
    found = assert_like_autograd(ours, theirs, [x, w, bias], grad, LIMITS[format])
    assert not found[1][1].any()


@pytest.mark.parametrize(
    ("grouping", "encoding"),
    [("offsets", "int4"), ("starts", "nvfp4"), ("ends", "fp8-block"), ("aligned", "mxfp4"), ("masked", "fp8-tensor")],
)
def test_frozen_experts_are_decoded_a_few_at_a_time(device, grouping, encoding, monkeypatch):
    monkeypatch.setattr("matmill._ops.grouped.MOST_DECODED_BYTES", 2 * 64 * 128 * 2)
    sizes, decode = [], matmill._ops.grouped.decoded
    monkeypatch.setattr("matmill._ops.grouped.decoded", lambda w, dtype: sizes.append(w.shape[0]) or decode(w, dtype))
    (index, owners), w = grouped(grouping, device), encode(normal(3, 64, 128, device=device), encoding)
    assert_like_autograd(
        lambda x: matmill.grouped_linear(x, matmill.pack(w), index, grouping=grouping),
        lambda x: by_rows(x, exact(w), owners),
        [normal(*owners.shape, 128, device=device)],
        normal(*owners.shape, 64, device=device),
        0.012,
    )
    assert sizes == [2, 1]


def clamped(sums):
    gate, up = sums.chunk(2, -1)
    return gate.clamp(max=8) * torch.sigmoid(1.702 * gate.clamp(max=8)) * (up.clamp(-8, 8) + 1)


ACTIVATIONS = {
    "swiglu": lambda sums: functional.silu(sums[..., :72]) * sums[..., 72:],
    "geglu": lambda sums: functional.gelu(sums[..., :72]) * sums[..., 72:],
    "gelu-tanh": lambda sums: functional.gelu(sums, approximate="tanh"),
    "relu2": lambda sums: sums.relu().square(),
    matmill.Swiglu(1.702, 8, 1): clamped,
}


def layer(device, activation="swiglu", tokens=12, dtype=torch.bfloat16):
    """Ids, some repeated or skipped and none of expert 3, and then x, both weights, the router's and both biases."""
    rows = 72 if activation in ("gelu-tanh", "relu2") else 144
    shapes = (tokens, 128), (4, rows, 128), (4, 128, 72), (tokens, 3), (4, rows), (128,)
    x, up, down, weights, *biases = (normal(*shape, device=device, dtype=dtype) for shape in shapes)
    return torch.randint(-1, 3, (tokens, 3)).to(device), [x, up / 11, down / 8, weights.float(), *biases]


def expected_layer(ids, activation="swiglu", on_input=False):
    def run(x, up, down, weights, up_bias=None, down_bias=None):
        rows = x[:, None] * (weights if on_input else torch.ones_like(weights))[..., None]
        outputs = by_rows(ACTIVATIONS[activation](by_rows(rows, up, ids, up_bias)), down, ids, down_bias)
        return (outputs if on_input else outputs * weights[..., None]).sum(1)

    return run


def our_layer(ids, **keywords):
    def run(x, up, down, weights, up_bias=None, down_bias=None):
        return matmill.moe(x, up, down, ids, weights, gate_up_bias=up_bias, down_bias=down_bias, **keywords)

    return run


@pytest.mark.parametrize("format", LIMITS)
@pytest.mark.parametrize(("activation", "on_input"), [*((each, False) for each in ACTIVATIONS), ("swiglu", True)])
def test_a_layer(device, activation, on_input, format):
    ids, inputs = layer(device, activation)
    ours = our_layer(ids, activation=activation, weights_on_input=on_input, format=format)
    grad = normal(12, 128, device=device) * 1e-8
    found = assert_like_autograd(ours, expected_layer(ids, activation, on_input), inputs, grad, LIMITS[format])
    assert not found[1][3].any()
    assert not found[3][ids < 0].any()
    assert all(map(torch.equal, found, gradients(ours, inputs, grad)[1:]))


@pytest.mark.parametrize("format", LIMITS)
def test_any_one_gradient_alone_has_the_same_bits(device, format):
    (ids, inputs), grad = layer(device, dtype=torch.float16), normal(12, 128, device=device)
    ours = our_layer(ids * 2, expert_map=torch.tensor([2, -1, 0, -1, -1]).int().to(device), format=format)
    mapped = torch.tensor([2, 0, -1, -1], device=device)[ids]
    for index, expected in enumerate(assert_like_autograd(ours, expected_layer(mapped), inputs, grad, LIMITS[format])):
        alone = gradients(lambda t: ours(*inputs[:index], t, *inputs[index + 1 :]), [inputs[index]], grad)  # noqa: B023
        assert torch.equal(alone[1], expected), index


@pytest.mark.parametrize(("encoding", "format"), [("int4", None), ("mxfp4", None), ("fp8-block", "fp8-block")])
def test_a_layer_with_frozen_quantized_weights(device, encoding, format):
    ids, (x, *plain, weights, _, _) = layer(device)
    frozen = [encode(w, encoding) for w in plain]
    assert_like_autograd(
        lambda x, weights: our_layer(ids, format=format)(x, *map(matmill.pack, frozen), weights),
        lambda x, weights: expected_layer(ids)(x, *map(exact, frozen), weights),
        [x, weights],
        normal(12, 128, device=device),
        LIMITS[format],
    )


@pytest.mark.parametrize("format", [None, "fp8-block", "fp8-row"])
def test_transposed_float32_weights_under_autocast(device, format):
    ids, (x, up, down, weights, _, _) = layer(device, dtype=torch.float32)
    inputs = [x, up.mT.contiguous().mT, down.mT.contiguous().mT, weights]
    ours = torch.autocast(device, torch.bfloat16)(our_layer(ids, format=format))
    assert_like_autograd(ours, expected_layer(ids), inputs, normal(12, 128, device=device), LIMITS.get(format, 0.09))


@pytest.mark.parametrize("format", LIMITS)
def test_no_tokens_give_zeros_and_an_overflow_reaches_a_loss_scaler(device, format):
    ids, inputs = layer(device, tokens=0)
    assert not any(g.any() for g in gradients(our_layer(ids, format=format), inputs, inputs[0]))
    ids, inputs = layer(device)
    grad = normal(12, 128, device=device).index_fill(1, torch.tensor([5], device=device), torch.inf)
    assert not any(g.isfinite().all() for g in gradients(our_layer(ids, format=format), inputs, grad)[1:])


def test_little_is_kept_and_weights_are_cast_once():
    (ids, inputs), saved = layer("cpu"), []
    run = lambda **keywords: gradients(our_layer(ids, **keywords), inputs, normal(12, 128))  # noqa: E731
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        run()
    given = {t.data_ptr() for t in (ids, *inputs)}
    assert [t.shape for t in saved if t.data_ptr() not in given] == [(12 * 3, 144)]
    names = [op.name().removeprefix("matmill::") for op, _ in operator_calls(lambda: run(format="fp8-block"))]
    assert names == ["cast", "cast", "run_moe_forward", "run_moe_backward"]
    with FlopCounterMode(display=False) as counter:
        run()
    assert counter.get_total_flops() == 3 * 2 * ids.numel() * 128 * (144 + 72)


def test_what_has_no_gradient_says_so():
    ids, (x, up, down, weights, _, _) = layer("cpu")
    x.requires_grad_()
    with pytest.raises(RuntimeError, match="no second derivatives"):
        torch.autograd.grad(our_layer(ids)(x, up, down, weights).sum(), x, create_graph=True)
    reordered = matmill.ReorderedWeight(encode(up, "int4"), torch.rand(4, 128).argsort().int())
    with pytest.raises(RuntimeError, match="act-order"):
        our_layer(ids)(x, reordered, encode(down, "int4"), weights).sum().backward()


@torch._dynamo.config.patch(error_on_recompile=True)
@pytest.mark.parametrize("format", LIMITS)
def test_one_graph_trains_any_number_of_tokens(device, format):
    torch.compiler.reset()
    frozen = matmill.pack(encode(normal(4, 128, 128, device=device) / 11, "int4"))

    def run(ids, ends, x, up, down, weights, up_bias, down_bias):
        x = matmill.grouped_linear(x, frozen, ends, grouping="ends")
        sums = matmill.grouped_linear(x, up, ends, up_bias, grouping="ends", format=format)
        return our_layer(ids, format=format)(x, up, down, weights, up_bias, down_bias) + sums[:, :128]

    compiled = torch.compile(run, fullgraph=True, dynamic=True, backend="inductor" if device == "cuda" else "aot_eager")
    for tokens in (7, 13):
        (ids, inputs), grad = layer(device, tokens=tokens), normal(tokens, 128, device=device)
        ends = torch.tensor([2, 2, 5, tokens]).int().to(device)
        results = [gradients(lambda *t: each(ids, ends, *t), inputs, grad) for each in (compiled, run)]  # noqa: B023
        assert max(map(relative_error, *results)) < 0.01


@pytest.mark.gpu
@pytest.mark.parametrize("format", LIMITS)
def test_nothing_waits_for_the_device(format):
    (ids, inputs), grad = layer("cuda"), normal(12, 128, device="cuda")
    counts = torch.tensor([1, 0, 3, 2]).int().cuda()

    def run(x, up, *rest):
        sums = matmill.grouped_linear(x.view(4, 3, 128), up, counts, grouping="masked", format=format)
        return our_layer(ids, format=format)(x, up, *rest) + sums.view(12, 144)[:, :128]

    expected, graph = gradients(run, inputs, grad), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        found = gradients(run, inputs, grad)
    graph.replay()
    assert all(map(torch.equal, found, expected))
