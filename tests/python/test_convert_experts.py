import copy
import importlib

import pytest
import torch
from torch import nn

import matmill
from reference import relative_error
from tiny_models import (
    assert_logits_match,
    count_calls,
    from_checkpoint,
    int4_arrays,
    int4_settings,
    logits,
    tiny,
    tiny_config,
    twin_of,
    write_checkpoint,
)

SPARSE = ["mixtral", "qwen3_moe", "deepseek_v3", "gpt_oss", "llama4_text", "granitemoe", "jamba", "nemotron_h"]


@pytest.mark.parametrize("kind", SPARSE)
def test_a_familys_experts_are_one_call(kind, device):
    model = matmill.convert(tiny(kind, device), "int4")
    layers = sum(name.endswith("experts") for name in model.matmill_conversion.converted)
    assert count_calls(lambda: logits(model), "moe") == layers > 0
    assert_logits_match(logits(model), logits(twin_of(kind, model)))


def experts_of(family, name, **settings):
    """Alone, in float32, and with sums that reach any clamp."""
    config = tiny_config("mixtral", num_local_experts=4, **settings)
    config._experts_implementation = "eager"
    experts = getattr(importlib.import_module(f"transformers.models.{family}.modeling_{family}"), name)(config)
    for parameter in experts.parameters():
        nn.init.normal_(parameter, std=0.2)
    return experts.requires_grad_(False)


def routed(device="cpu"):
    weights, ids = torch.randn(9, 4, device=device).softmax(-1).topk(2)
    return torch.randn(9, 128, device=device).bfloat16(), ids, weights


@pytest.mark.parametrize(
    ("family", "name", "settings", "calls"),
    [
        *(("mixtral", "MixtralExperts", {"hidden_act": act}, 1) for act in ("gelu", "gelu_pytorch_tanh", "relu2")),
        ("mixtral", "MixtralExperts", {"hidden_act": "mish"}, 0),
        ("gpt_oss", "GptOssExperts", {"swiglu_limit": 2.0, "swiglu_alpha": 1.702}, 1),
        ("deepseek_v4", "DeepseekV4Experts", {"swiglu_limit": 1.5}, 1),
    ],
)
def test_an_activation_and_its_gradient_are_the_modules_own(family, name, settings, calls, device):
    original = experts_of(family, name, **settings).to(device)
    ours = matmill.convert(nn.Sequential(copy.deepcopy(original)), "bf16")[0]
    x, ids, weights = routed(device)
    assert count_calls(lambda: ours(x, ids, weights), "moe") == calls
    assert relative_error(ours(x, ids, weights), original(x.float(), ids, weights)) < 0.01
    unrounded, x = matmill.convert(nn.Sequential(copy.deepcopy(original)))[0], x.float().requires_grad_()
    results = [experts(x, ids, weights.requires_grad_()) for experts in (unrounded, original)]
    for found, expected in zip(*(torch.autograd.grad(y.square().sum(), (x, weights)) for y in results), strict=True):
        assert relative_error(found, expected) < 1e-4


def nvfp4_arrays(w, expert):
    q = matmill.quantize(w, "nvfp4", scale_rule="static_6")
    return {"weight": q.codes, "weight_scale": q.scales, "weight_scale_2": q.tensor_scale / (6 * 448)}


def shuffled(w, expert):
    return torch.randperm(w.shape[1], generator=torch.Generator().manual_seed(expert))


@pytest.mark.parametrize(
    ("arrays_of", "settings"),
    [
        (nvfp4_arrays, {"quant_method": "modelopt", "quant_algo": "NVFP4"}),
        (lambda w, expert: int4_arrays(w, 32, shuffled(w, expert)), int4_settings(g32="Linear")),
        (
            lambda w, expert: int4_arrays(w, 64 if expert == 1 else 128),
            int4_settings(g64=r"re:.*experts\.1\..*", g128="Linear"),
        ),
    ],
    ids=["a tensor scale for each projection", "act-order", "group sizes"],
)
def test_experts_that_differ_in_a_checkpoint_are_one_call(arrays_of, settings, tmp_path, device):
    tiny("qwen3_moe").save_pretrained(tmp_path)
    arrays = {}
    for key, w in dict(matmill.load(tmp_path)).items():
        owner, _, rest = key.partition(".experts.")
        gain = 1.25 if "up_proj" in rest else 1
        pieces = arrays_of(gain * w, int(rest[0])) if rest else {}
        arrays |= {key.removesuffix("weight") + leaf: t for leaf, t in pieces.items()} or {owner: w}
    write_checkpoint(tmp_path, arrays, settings)
    model = from_checkpoint("qwen3_moe", tmp_path, device)
    assert count_calls(lambda: logits(model), "moe") == 2

    stored, state = matmill.load(tmp_path, device), matmill.decoded_state_dict(model)
    first = torch.cat(
        [stored[f"model.layers.0.mlp.experts.1.{leaf}_proj.weight"].dequantize() for leaf in ("gate", "up")]
    )
    assert torch.equal(state["model.layers.0.mlp.experts.gate_up_proj"][1], first)
    twin = twin_of("qwen3_moe", model)
    x, ids, weights = routed(device)
    for given in (x, x.clone().requires_grad_()):
        found, expected = (
            each.model.layers[0].mlp.experts(given.to(each.dtype), ids, weights) for each in (model, twin)
        )
        assert relative_error(found, expected) < 0.01
    model.load_state_dict(copy.deepcopy(model.state_dict()))
    assert_logits_match(logits(model), logits(twin))


@pytest.mark.parametrize("kind", ["qwen3_moe", "llama4_text"])
def test_fp8_experts_stacked_in_one_tensor_are_one_call(kind, tmp_path, device):
    arrays, expected = {}, {}
    for key, w in tiny(kind).state_dict().items():
        if ".experts." in key:
            q = matmill.quantize(w, "fp8-block")
            arrays |= {key: q.codes, f"{key}_scale_inv": q.scales}
        expected[key] = q.dequantize() if key in arrays else arrays.setdefault(key, w)
    write_checkpoint(tmp_path, arrays, {"quant_method": "fp8", "weight_block_size": [128, 128]})
    model = from_checkpoint(kind, tmp_path, device)
    assert all(torch.equal(t.cpu(), expected[key]) for key, t in matmill.decoded_state_dict(model).items())
    assert count_calls(lambda: logits(model), "moe") == 2
    assert_logits_match(logits(model), logits(twin_of(kind, model)))
