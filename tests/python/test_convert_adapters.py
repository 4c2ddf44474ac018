import pytest
import torch
from torch import nn

import matmill
from reference import relative_error
from tiny_models import assert_logits_match, inputs, logits, tiny, twin_of

peft = pytest.importorskip("peft")


def with_lora(model, targets="all-linear", **options):
    """The same adapter every time, and not a zero one."""
    torch.manual_seed(4)
    adapted = peft.get_peft_model(model, peft.LoraConfig(r=4, lora_alpha=1, target_modules=targets, **options))
    for name, parameter in adapted.named_parameters():
        if "lora_B" in name:
            nn.init.normal_(parameter, std=0.3)
    return adapted


def gradients(model):
    model(**inputs(model), use_cache=False).logits.float().logsumexp(-1).mean().backward()
    return {name: p.grad for name, p in model.named_parameters() if p.requires_grad}


@pytest.mark.parametrize("kind", ["qwen2", "gpt2", "mixtral", "t5", "llava", "lfm2"])
def test_an_existing_adapter_loads_and_all_of_it_learns(kind, tmp_path, device):
    model = matmill.convert(tiny(kind, device, torch.float32), "int4")
    twin = with_lora(twin_of(kind, model))
    twin.save_pretrained(tmp_path)
    model = peft.PeftModel.from_pretrained(model, tmp_path, is_trainable=True).eval()
    assert_logits_match(logits(model), logits(twin.eval()))
    found, expected = gradients(model), gradients(twin)
    assert found.keys() == expected.keys()
    for name, gradient in expected.items():
        if gradient is not None and gradient.any():
            assert relative_error(found[name], gradient) < 0.2, name


@pytest.mark.parametrize(
    ("kind", "format", "options"),
    [
        ("qwen2", "bf16", {}),
        ("qwen2", "int4", {}),
        ("qwen2", "fp8-row", {"use_dora": True}),
        ("gpt2", "nvfp4", {}),
        ("mixtral", "int4", {}),
    ],
)
@pytest.mark.parametrize("safe_merge", [False, True])
def test_merging_keeps_what_the_adapter_learned(kind, format, options, safe_merge, device):
    base = logits(matmill.convert(tiny(kind, device), format))
    model = with_lora(matmill.convert(tiny(kind, device), format), **options).eval()
    expected = logits(model).float()
    assert relative_error(base, expected) > 0.1
    assert_logits_match(logits(model.merge_and_unload(safe_merge=safe_merge)), expected, 0.035)


def test_converting_leaves_what_is_trained_alone():
    model = with_lora(tiny("qwen2"), modules_to_save=["lm_head"])
    trained = {name: p for name, p in model.named_parameters() if p.requires_grad}
    matmill.convert(model, "int4")
    assert model.model.model.layers[0].mlp.up_proj.base_layer.weight.format == "int4"
    assert all(model.get_parameter(name) is p for name, p in trained.items())
    assert all(gradient.any() for gradient in gradients(model).values())

    by_hand = nn.Sequential(nn.Linear(128, 128).requires_grad_(False), nn.Linear(128, 4))
    assert list(matmill.convert(by_hand, "int4").matmill_conversion.kept) == ["1"]


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing_changes_no_gradient(reentrant):
    direct, recomputed = (with_lora(matmill.convert(tiny("llama"), "int4"), ["o_proj"]).train() for _ in range(2))
    recomputed.gradient_checkpointing_enable({"use_reentrant": reentrant})
    recomputed.enable_input_require_grads()
    expected = gradients(direct)
    for name, gradient in gradients(recomputed).items():
        assert relative_error(gradient, expected[name]) < 0.05, name


def test_reordered_experts_refuse_an_adapter():
    with pytest.raises(ValueError, match="take no adapter"):
        with_lora(matmill.convert(tiny("gpt_oss"), "bf16"), [], target_parameters=["experts.gate_up_proj"])
