import copy
import pickle
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn import functional

import matmill
from reference import relative_error
from tiny_models import assert_logits_match, count_calls, logits, tiny, tokens, twin_of

FORMATS = ["bf16", "fp8-tensor", "fp8-block", "int4", "nvfp4"]


def products(model):
    return count_calls(lambda: logits(model), "linear")


def test_fusing_saves_products_and_changes_no_sum():
    fused, apart = (matmill.convert(tiny("gemma3_text"), "nvfp4", fuse=fuse) for fuse in (True, False))
    assert torch.equal(logits(fused), logits(apart))
    assert [products(fused), products(apart)] == [2 * 4 + 1, 2 * 7 + 1]
    with ThreadPoolExecutor(2) as threads:
        inputs = [tokens(length=length) for length in range(2, 10)]
        for ids, got in zip(inputs, threads.map(torch.no_grad()(fused), inputs), strict=True):
            assert torch.equal(got.logits, apart(ids).logits)


@pytest.mark.parametrize("format", FORMATS)
def test_copies_and_moves_stay_fused_and_apart_from_the_original(format, device):
    model = matmill.convert(tiny("qwen2"), format).to(device)
    expected = logits(model)
    assigned = matmill.convert(tiny("qwen2", device), format)
    assigned.load_state_dict(copy.deepcopy(model.state_dict()), assign=True)
    copies = [copy.deepcopy(model), pickle.loads(pickle.dumps(model)), assigned]
    assert products(model.half()) == 2 * 4 + 1
    model.load_state_dict({name: 2 * t for name, t in tiny("qwen2").state_dict().items()})
    for each in copies:
        assert torch.equal(logits(each), expected)
        assert products(each) == 2 * 4 + 1


def rewrite(layer, format):
    w = 3 * torch.randn(layer.weight.shape, device=layer.weight.device).bfloat16() / 16
    layer.weight.data.copy_(w if format == "bf16" else matmill.quantize(w, format))


def set_data(layer, format):
    w = torch.randn(layer.weight.shape, device=layer.weight.device).bfloat16() / 8
    layer.weight.data = w if format == "bf16" else matmill.pack(matmill.quantize(w, format))


def assign(layer, format):
    layer.weight = nn.Parameter(torch.randn(layer.weight.shape, device=layer.weight.device).bfloat16() / 8, False)


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("change", [rewrite, set_data, assign])
def test_a_changed_weight_is_used_and_changes_no_other(format, change, device):
    model = matmill.convert(tiny("qwen2", device), format)
    block, before = model.model.layers[0], copy.deepcopy(matmill.decoded_state_dict(model))
    logits(model)
    change(block.self_attn.q_proj, format), change(block.mlp.up_proj, format)
    changed = {name for name, t in matmill.decoded_state_dict(model).items() if not torch.equal(t, before[name])}
    assert changed == {"model.layers.0.self_attn.q_proj.weight", "model.layers.0.mlp.up_proj.weight"}
    assert_logits_match(logits(model), logits(twin_of("qwen2", model)))
    assert products(model) == 2 * 4 + 1 + (0 if change is rewrite else 3)


@pytest.mark.parametrize("format", ["bf16", "int4"])
@torch.no_grad()
def test_a_compiled_mlp_sees_changed_weights(format):
    torch.compiler.reset()
    mlp, x = matmill.convert(tiny("qwen2"), format).model.layers[0].mlp, torch.randn(3, 128).bfloat16()
    compiled = torch.compile(mlp, backend="aot_eager", fullgraph=True)
    assert torch.equal(compiled(x), mlp(x))
    for change in (rewrite, set_data):
        change(mlp.up_proj, format)
        assert relative_error(compiled(x), mlp.down_proj(functional.silu(mlp.gate_proj(x)) * mlp.up_proj(x))) < 0.01


class Doubled(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return 2 * self.inner(x)


@pytest.mark.parametrize("name", ["self_attn.k_proj", "mlp.gate_proj", "mlp.act_fn", "mlp.down_proj"])
@pytest.mark.parametrize(
    "change",
    [
        lambda block, name: block.set_submodule(name, Doubled(block.get_submodule(name))),
        lambda block, name: block.get_submodule(name).register_forward_hook(lambda _, x, y: 2 * y),
        lambda block, name: block.get_submodule(name).register_forward_pre_hook(lambda _, x: x[0].mul_(2)),
        lambda block, name: setattr(layer := block.get_submodule(name), "forward", Doubled(layer.forward).forward),
    ],
    ids=["wrapped", "hooked", "writes its input", "patched"],
)
def test_a_wrapped_or_hooked_child_runs(name, change):
    model, original = matmill.convert(tiny("qwen2", dtype=torch.float32)), tiny("qwen2", dtype=torch.float32)
    for each in (model, original):
        change(each.model.layers[0], name)
    with torch.inference_mode():
        assert relative_error(logits(model), logits(original)) < 1e-5


def test_a_replaced_projection_is_the_one_used_and_saved():
    model, new = matmill.convert(tiny("qwen2"), "int4"), nn.Linear(128, 128, dtype=torch.bfloat16)
    model.model.layers[0].self_attn.q_proj = new
    assert torch.equal(model.state_dict()["model.layers.0.self_attn.q_proj.weight"], new.weight)
    assert_logits_match(logits(model), logits(twin_of("qwen2", model)))


class Projections(nn.Module):
    def __init__(self):
        super().__init__()
        self.q_proj, self.k_proj, self.v_proj = (nn.Linear(32, 16) for _ in range(3))

    def forward(self, x, y):
        return self.q_proj(x) + 2 * self.k_proj(x) + 3 * self.v_proj(x)


class CrossAttention(Projections):
    def forward(self, x, y):
        return self.q_proj(x) + 2 * self.k_proj(y) + 3 * self.v_proj(y)


class ChangesItsInput(Projections):
    def forward(self, x, y):
        q = self.q_proj(x)
        x.add_(y)
        return q + 2 * self.k_proj(x) + 3 * self.v_proj(x)


class ChangesAnAlias(Projections):
    def forward(self, x, y):
        alias = x[1:]
        q = self.q_proj(x)
        alias += 1
        return q + 2 * self.k_proj(x) + 3 * self.v_proj(x)


class Loops(Projections):
    def forward(self, x, y):
        for first in (True, False):
            y = self.q_proj(x) if first else y + self.k_proj(x) + self.v_proj(x)
            x.add_(1)
        return y


class CallsAgain(Projections):
    def again(self, x):
        return self.q_proj(x) + self.k_proj(x.mul_(2))

    def forward(self, x, y):
        q, k, v = self.q_proj(x).zero_(), self.k_proj(x), self.v_proj(x)
        return q + k + v + self.again(x)


class CallsAgainLater(CallsAgain):
    def forward(self, x, y):
        q, k, v = self.q_proj(x), self.k_proj(x), self.v_proj(x)
        return q.zero_() + k + v + self.again(x)


class ReadsAWeight(Projections):
    def forward(self, x, y):
        return self.q_proj(x) + 2 * self.k_proj(x) + x @ self.v_proj.weight.T


@pytest.mark.parametrize(
    ("kind", "line"),
    [
        *((kind, "v_proj  fp32, in qkv_proj") for kind in (Projections, CallsAgainLater)),
        *(
            (kind, "not fused: they may get different inputs")
            for kind in (CrossAttention, ChangesItsInput, ChangesAnAlias, Loops, CallsAgain)
        ),
        (ReadsAWeight, "v_proj  kept: the model reads its weight directly"),
    ],
)
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_only_safe_changes_are_made(kind, line, mode):
    original, (x, y) = kind().requires_grad_(False), torch.randn(2, 3, 32)
    model = matmill.convert(copy.deepcopy(original))
    assert line in str(model.matmill_conversion)
    with mode():
        torch.testing.assert_close(model(x.clone(), y), original(x.clone(), y))
        x = x.clone()
        model.q_proj(x)
        torch.testing.assert_close(model.k_proj(x.add_(1)), original.k_proj(x))


class Mlp(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate_proj, self.up_proj, self.down_proj = nn.Linear(32, 64), nn.Linear(32, 64), nn.Linear(64, 32)
        self.act_fn, self.gain = nn.SiLU(), 1.0

    def forward(self, x):
        return self.down_proj(self.act_fn(self.gate_proj(x)) * self.up_proj(x))


class Swapped(Mlp):
    def forward(self, x):
        return self.down_proj(self.gate_proj(x).mul(functional.silu(self.up_proj(x))))


class Clamped(Mlp):
    def forward(self, x):
        return self.down_proj(self.act_fn(self.gate_proj(x).clamp(max=100)) * self.up_proj(x))


class Scaled(Mlp):
    def forward(self, x):
        hidden = self.act_fn(self.gate_proj(x)) * self.up_proj(x)
        return self.down_proj(hidden if self.gain == 1 else self.gain * hidden)


class DropsInTraining(Mlp):
    def forward(self, x):
        hidden = self.act_fn(self.gate_proj(x)) * self.up_proj(x)
        return self.down_proj(functional.dropout(hidden, 1.0) if self.training else hidden)


class DoublesInPlace(Mlp):
    def forward(self, x):
        hidden = self.act_fn(self.gate_proj(x)) * self.up_proj(x)
        hidden.mul_(2)
        return self.down_proj(hidden)


@pytest.mark.parametrize("kind", [Mlp, Swapped, Clamped, Scaled, DropsInTraining, DoublesInPlace])
@torch.no_grad()
def test_swiglu_is_fused_only_where_that_is_all_that_the_mlp_does(kind):
    original, x = kind().eval(), 300 * torch.randn(3, 32)
    model = matmill.convert(copy.deepcopy(original))
    assert bool(model.matmill_conversion.activated) == (kind in (Mlp, Swapped))
    for each in (model, original):
        each.train().gain = 3.0
    assert relative_error(model(x), original(x)) < 1e-5


@pytest.mark.parametrize(("kind", "mlp"), [("llama", "mlp"), ("phi3", "mlp"), ("lfm2", "feed_forward")])
def test_an_mlp_is_two_products_unless_a_gradient_needs_its_steps(kind, mlp, device):
    model = matmill.convert(tiny(kind, device), "int4")
    ours, theirs = (each.model.layers[0].get_submodule(mlp) for each in (model, twin_of(kind, model)))
    x = torch.randn(5, 128, device=device).bfloat16()
    assert count_calls(lambda: ours(x), "linear") == 2
    with mock.patch.object(functional, "silu", side_effect=AssertionError):
        ours(x)
    assert relative_error(ours(x), theirs(x.float())) < 0.01
    x.requires_grad_()
    assert relative_error(*(torch.autograd.grad(y.square().sum(), x)[0] for y in (ours(x), theirs(x.float())))) < 0.02
