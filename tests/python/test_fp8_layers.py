"""matmill.nn.Linear in FP8: its casts, delayed scaling, and activation checkpointing."""

import copy
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

import matmill
from matmill._ops import cast
from reference import exact, normal, operator_calls, relative_error

RECIPES = ["current", "delayed", "block"]


def stack(fp8, device, depth=3):
    torch.manual_seed(0)
    layers = [each for _ in range(depth) for each in (matmill.nn.Linear(64, 64, fp8=fp8), nn.GELU())]
    return nn.Sequential(*layers).to(device)


def assert_same_step(model, reference):
    for (name, got), expected in zip(model.named_parameters(), reference.parameters(), strict=True):
        assert relative_error(got.grad, expected.grad) < 1e-6, name
    torch.testing.assert_close(model.state_dict(), reference.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("fp8", "x_format", "w_format", "grad_type", "rule"),
    [
        ("current", "fp8-tensor", "fp8-tensor", torch.float8_e5m2, None),
        ("block", "fp8-group", "fp8-block", torch.float8_e4m3fn, "ue8m0"),
    ],
)
@pytest.mark.parametrize("tokens", [0, 133, 256])
def test_each_product_takes_its_recipes_casts(device, fp8, x_format, w_format, grad_type, rule, tokens):
    def rounded(t, format, **options):
        return exact(matmill.quantize(t.detach(), format, scale_rule=rule, **options))

    layer = matmill.nn.Linear(272, 144, bias=False, fp8=fp8, device=device)
    x, grad = (normal(tokens, size, device=device, dtype=torch.float32) for size in (272, 144))
    w, out = layer.weight, layer(x.requires_grad_())
    out.backward(grad)
    for got, expected in (
        (out, rounded(x, x_format) @ rounded(w, w_format).T),
        (x.grad, rounded(grad, x_format, fp8_dtype=grad_type) @ rounded(w.T, w_format).T),
        (w.grad, rounded(grad.T, x_format, fp8_dtype=grad_type) @ rounded(x.T, x_format).T),
    ):
        assert (exact(got) - expected).norm() <= 1e-3 * expected.norm()


@pytest.mark.parametrize("fp8", RECIPES)
@pytest.mark.parametrize("size", [1e-12, 1e6])
def test_the_first_step_is_right_at_any_magnitude(device, fp8, size):
    models, x = (stack(fp8, device), stack(None, device)), torch.randn(128, 64).to(device)
    grad = size * torch.randn_like(x)
    for model in models:
        model(x).backward(grad)
    assert relative_error(*(model[0].weight.grad for model in models)) < 0.2


@pytest.mark.parametrize("fp8", RECIPES)
@pytest.mark.parametrize("bad", [torch.inf, torch.nan])
@pytest.mark.parametrize("bad_step", [0, 2])
def test_an_overflow_reaches_the_gradients_and_is_then_forgotten(device, fp8, bad, bad_step):
    layer, x = matmill.nn.Linear(64, 64, bias=False, fp8=fp8, device=device), torch.randn(32, 64).to(device)
    pattern = torch.randn_like(x)
    for step, size in enumerate([1, 1, 1, 50, 50]):
        grad = size * pattern
        if step == bad_step:
            grad[3, 5] = bad
        grads = torch.autograd.grad(layer(x.requires_grad_()), (x, layer.weight), grad)
        assert [bool(each.isfinite().all()) for each in grads] == [step != bad_step] * 2
    assert relative_error(grads[1], grad.T @ x) < 0.1


@pytest.mark.parametrize("fp8", RECIPES)
def test_a_loss_scaler_finds_its_level(device, fp8):
    layer, scaler = matmill.nn.Linear(64, 64, bias=False, fp8=fp8, device=device), torch.amp.GradScaler(device)
    optimizer, x = torch.optim.SGD(layer.parameters(), lr=0), torch.randn(32, 64).to(device)
    grad = 8 * torch.randn_like(x)
    for _ in range(10):
        optimizer.zero_grad()
        with torch.autocast(device, torch.float16):
            loss = (layer(x).float() * grad).sum()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() < 65504 / grad.abs().max()
    assert relative_error(layer.weight.grad, grad.T @ x) < 0.1


def one_after_another(forward, inputs):
    for x in inputs:
        forward(x).square().sum().backward()


def one_loss(forward, inputs):
    sum(forward(x).square().sum() for x in [*inputs, inputs[-1]]).backward()


def pipelined(forward, inputs):
    losses = [forward(inputs[0]).square().sum()]
    for x in inputs[1:]:
        losses.append(forward(x).square().sum())
        losses.pop(0).backward()
    losses[0].backward()


@pytest.mark.parametrize("fp8", RECIPES)
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("schedule", [one_after_another, one_loss, pipelined])
def test_checkpointing_changes_nothing(device, fp8, reentrant, schedule):
    direct, repeated = stack(fp8, device), stack(fp8, device)
    inputs = [(size * torch.randn(24, 64)).to(device).requires_grad_() for size in (1, 3, 0.5, 9)]
    schedule(lambda x: direct(direct(x)), inputs)
    schedule(partial(checkpoint, lambda x: repeated(repeated(x)), use_reentrant=reentrant), inputs)
    assert_same_step(repeated, direct)


@pytest.mark.parametrize("fp8", ["delayed", "block"])
@pytest.mark.parametrize("compiles_checkpoint", [False, True])
def test_checkpointing_changes_nothing_when_compiled(device, fp8, compiles_checkpoint):
    torch.compiler.reset()
    direct, repeated = stack(fp8, device, 1), stack(fp8, device, 1)
    compile = partial(torch.compile, fullgraph=True, backend="aot_eager")
    if compiles_checkpoint:
        forward = compile(lambda x: checkpoint(repeated, x, use_reentrant=False))
    else:
        forward = partial(checkpoint, compile(repeated), use_reentrant=False)
    inputs = [(size * torch.randn(24, 64)).to(device).requires_grad_() for size in (1, 3, 9)]
    one_after_another(direct, inputs)
    one_after_another(forward, inputs)
    assert_same_step(repeated, direct)


def test_quantize_repeats_a_delayed_cast_and_still_records_gradients():
    def run(wrap):
        forward, backward, w = matmill.DelayedScaling(4), matmill.DelayedScaling(4), torch.ones(8, requires_grad=True)
        w.register_hook(lambda grad: matmill.quantize(grad[None], "fp8-tensor", delayed=backward).dequantize()[0])
        for size in (1, 9, 3):
            x = size * torch.arange(32.0).view(4, 8)
            wrap(lambda x: matmill.quantize(x, "fp8-tensor", delayed=forward).dequantize() * w, x).sum().backward()
        assert forward.amax_history.count_nonzero() == backward.amax_history.count_nonzero() == 3
        return w.grad

    assert torch.equal(run(partial(checkpoint, use_reentrant=False)), run(lambda function, x: function(x)))


@pytest.mark.parametrize("fp8", RECIPES)
def test_layers_share_an_inputs_cast_while_it_is_fresh(device, fp8, monkeypatch):
    layers = nn.ModuleList(matmill.nn.Linear(64, 32, fp8=fp8, device=device) for _ in range(3))
    apart, shapes, run = copy.deepcopy(layers), [], cast._run
    monkeypatch.setattr(cast, "_run", lambda t, *rest: shapes.append(t.shape) or run(t, *rest))
    for size in (1, 4):
        x = (size * torch.randn(2, 5, 64)).to(device).requires_grad_().clone()
        sum(layer(x.clone()).square().sum() for layer in apart).backward()
        shapes.clear()
        sum(layer(x).square().sum() for layer in layers).backward()
        assert (shapes.count((10, 64)), shapes.count((32, 64))) == (1, 3)
        assert_same_step(layers, apart)

    first, second, third = layers.eval()
    first(x)
    assert torch.equal(second(x.mul_(2)), second(x.clone()))
    first(x)
    x.data.mul_(2)  # unseen by autograd, like a buffer that is refilled between steps
    assert torch.equal(first(x), first(x.clone()))
    first(x).sum().backward()
    x.data.mul_(2)
    assert torch.equal(third(x), third(x.clone()))


@pytest.mark.parametrize("frozen", [False, True])
def test_a_write_through_data_is_seen_wherever_autograd_allows_one(device, frozen):
    first, second = (matmill.nn.Linear(64, 32, fp8="current", device=device).requires_grad_(not frozen) for _ in "ab")
    x = torch.randn(5, 64, device=device, requires_grad=True)
    x = x.clone() if frozen else x
    first(x)
    x.data.mul_(2)
    assert torch.equal(second(x), second(x.clone()))


def test_only_what_a_gradient_needs_is_transposed():
    layer = matmill.nn.Linear(32, 16, fp8="block").requires_grad_(False)
    calls = operator_calls(lambda: layer(torch.randn(5, 32, requires_grad=True)).sum().backward())
    casts = [(list(t.shape), cast._parse(text).both_ways) for op, (t, text) in calls if op.name() == "matmill::cast"]
    assert casts == [([5, 32], False), ([16, 32], True), ([5, 16], False)]


@pytest.mark.parametrize("fp8", RECIPES)
def test_weight_gradients_accumulate_in_float32(device, fp8):
    layer = matmill.nn.Linear(128, 64, bias=False, fp8=fp8, device=device, dtype=torch.bfloat16)
    layer.main_grad = torch.zeros(64, 128, device=device)
    x, grad = normal(48, 128, device=device), normal(48, 64, device=device)
    layer(x).backward(grad)
    first = layer.main_grad.clone()
    assert relative_error(first, exact(grad).T @ exact(x)) < 0.1
    layer.main_grad += 4096  # bfloat16 would have steps of 32 here
    layer(x).backward(grad)
    assert relative_error(layer.main_grad - 4096, 2 * first) < 0.01
    assert layer.weight.grad is None


def test_a_compiled_layer_updates_its_scales_and_its_main_grad(device):
    torch.compiler.reset()
    eager, compiled = (stack("delayed", device, 1)[0] for _ in range(2))
    compiled.compile(fullgraph=True)
    inputs = [(size * torch.randn(24, 64)).to(device).requires_grad_() for size in (1, 3, 2)]
    for layer in (eager, compiled):
        layer.main_grad = torch.zeros_like(layer.weight)
        one_after_another(layer, inputs)
    assert relative_error(compiled.main_grad, eager.main_grad) < 1e-6
    torch.testing.assert_close(compiled.state_dict(), eager.state_dict(), rtol=0, atol=0)


def test_second_derivatives_are_refused():
    x = torch.randn(4, 16, requires_grad=True)
    with pytest.raises(RuntimeError, match="create_graph"):
        torch.autograd.grad(matmill.nn.Linear(16, 16, fp8="current")(x).sum(), x, create_graph=True)
