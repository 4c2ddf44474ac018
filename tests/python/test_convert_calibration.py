import copy

import pytest
import torch
from torch import nn

import matmill
from reference import relative_error
from tiny_models import logits, model_class, tiny, tokens


@pytest.mark.parametrize(("format", "share"), [("int4", 0.95), ("nvfp4", 0.95), ("mxfp4", 1)])
@torch.no_grad()
def test_calibration_lowers_the_error_on_similar_inputs(format, share, device):
    original = nn.Sequential(nn.Linear(256, 64, bias=False, device=device, dtype=torch.bfloat16))
    seen, unseen = (torch.randn(2, 200, 256) * (1.5 * torch.randn(256)).exp()).to(device, torch.bfloat16)
    blind = matmill.convert(copy.deepcopy(original), format, scale_rule="search")
    guided = matmill.convert(copy.deepcopy(original), format, calibration=iter(seen.cpu().split(50)))
    assert relative_error(guided(unseen), original(unseen)) < share * relative_error(blind(unseen), original(unseen))


@pytest.mark.parametrize("kind", ["mixtral", "gpt_oss"])
def test_each_expert_is_measured_on_its_own_tokens(kind):
    model, calls = tiny(kind, dtype=torch.float32), []
    original = model.model.layers[0].mlp.experts
    with original.register_forward_pre_hook(lambda _, given: calls.append(given)):
        model(tokens(length=1))
    x, ids, _ = calls[0]
    experts = matmill.convert(model, "int4", calibration=[tokens(length=1)]).model.layers[0].mlp.experts
    for expert in range(experts.num_experts):
        rows = x[(ids == expert).any(-1)] if expert in ids else x
        w = original.gate_up_proj[expert]
        sums = rows @ w + original.gate_up_proj_bias[expert] if kind == "gpt_oss" else rows @ w.T
        for name, inputs in (("gate_up_proj", rows), ("down_proj", original._apply_gate(sums))):
            squares = inputs.square().sum(0)
            assert relative_error(experts.importance[name][expert], squares / squares.mean()) < 0.02
    assert kind == "gpt_oss" or len(ids.unique()) < experts.num_experts


def test_padding_does_not_count():
    ids = tokens()[:1]
    padded = {"input_ids": ids, "attention_mask": (torch.arange(12) < 5)[None].long()}
    found, expected = (
        matmill.convert(tiny("qwen2", dtype=torch.float32), "int4", calibration=[batch]).model.layers[1].mlp.down_proj
        for batch in (padded, ids[:, :5])
    )
    assert relative_error(found.importance["weight"], expected.importance["weight"]) < 1e-4


@pytest.mark.parametrize(("kind", "format"), [("qwen2", "nvfp4"), ("mixtral", "int4"), ("llama4_text", "mxfp4")])
def test_loading_reloading_and_saving_keep_the_calibration(kind, format, tmp_path):
    expected = logits(matmill.convert(tiny(kind), format, calibration=[tokens()]))
    assert not torch.equal(expected, logits(matmill.convert(tiny(kind), format, scale_rule="search")))
    tiny(kind).save_pretrained(tmp_path / "plain")
    config = matmill.MatmillConfig(format, calibration=(batch for batch in [tokens()]))
    model = model_class(kind).from_pretrained(tmp_path / "plain", quantization_config=config)
    assert torch.equal(logits(model), expected)
    model.load_state_dict(tiny(kind).state_dict())
    assert torch.equal(logits(model), expected)
    model.save_pretrained(tmp_path / "saved")
    assert relative_error(logits(matmill.from_pretrained(tmp_path / "saved")), expected) < 0.005


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"format": "fp8-row"}, ValueError, "calibration guides"),
        ({"format": "nvfp4", "scale_rule": "mse"}, ValueError, "calibration guides"),
        ({"calibration": []}, ValueError, "at least one batch"),
        ({"calibration": tokens()}, TypeError, "list of batches"),
        ({"calibration": ["some text"]}, TypeError, "tokenizer"),
        ({"calibration": [tokens(), tokens() + 1000]}, IndexError, "out of range"),
    ],
)
def test_bad_calibration_leaves_the_model_alone(options, error, message):
    model = tiny("qwen2").train()
    with pytest.raises(error, match=message):
        matmill.convert(model, **{"format": "int4", "calibration": [tokens()]} | options)
    assert all(module.training and not module._forward_pre_hooks for module in model.modules())
    assert repr(model) == repr(tiny("qwen2"))
