from collections import OrderedDict

import pytest
import torch
from torch import nn

import matmill
from reference import GOLDEN, needs_golden, relative_error
from tiny_models import (
    assert_logits_match,
    from_checkpoint,
    logits,
    quantized_copy,
    safetensors,
    tiny,
    twin_of,
    write_checkpoint,
)


@pytest.mark.parametrize(
    "kind", ["llama", "gpt2", "mixtral", "gpt_oss", "llama4_text", "granitemoe", "olmo_hybrid", "bert", "t5", "llava"]
)
def test_a_plain_checkpoint_is_quantized_as_it_is_read(kind, tmp_path):
    tiny(kind).save_pretrained(tmp_path)
    model = from_checkpoint(kind, tmp_path, format="int4")
    assert torch.equal(logits(model), logits(matmill.convert(tiny(kind), "int4")))
    assert is_tied(model) == is_tied(tiny(kind))


def is_tied(model):
    return model.get_output_embeddings().weight is model.get_input_embeddings().weight


@pytest.mark.parametrize("gain", [None, 1, -2])
def test_a_head_is_tied_unless_it_has_values_of_its_own(gain, tmp_path):
    state = {key: t for key, t in tiny("t5").state_dict().items() if "embed_tokens" not in key and "lm_head" not in key}
    write_checkpoint(tmp_path, state | ({"lm_head.weight": gain * state["shared.weight"]} if gain else {}))
    model = from_checkpoint("t5", tmp_path)
    assert is_tied(model) == (gain != -2)
    assert model.encoder.embed_tokens.weight is model.decoder.embed_tokens.weight is model.shared.weight
    assert torch.equal(model.shared.weight, state["shared.weight"])
    assert torch.equal(model.lm_head.weight, (gain or 1) * state["shared.weight"])


def test_a_table_of_integers_is_read(tmp_path):
    original, model = tiny("llama"), tiny("llama")
    original.register_buffer("table", torch.arange(5)), model.register_buffer("table", torch.zeros(5).long())
    original.save_pretrained(tmp_path)
    assert torch.equal(matmill.convert(model, checkpoint=tmp_path).table, original.table)


def test_the_stop_tokens_come_with_the_weights(tmp_path):
    original = tiny("llama")
    original.generation_config.eos_token_id = [5, 7]
    original.save_pretrained(tmp_path)
    assert from_checkpoint("llama", tmp_path / "model.safetensors").generation_config.eos_token_id == [5, 7]


@pytest.mark.parametrize(
    "key", ["layers.0.mlp.act_fn.scales", "layers.0.mlp.up_proj.bias", "layers.2.mlp.up_proj.weight"]
)
def test_a_tensor_without_a_place_is_refused_by_name(key, tmp_path):
    harmless = {
        "model.layers.0.mlp.down_proj.bias": torch.zeros(128),
        "model.layers.0.mlp.down_proj.input_scale": torch.ones(1),
        "model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(32),
    }
    write_checkpoint(tmp_path, {**tiny("llama").state_dict(), **harmless, f"model.{key}": torch.rand(256)})
    with pytest.raises(ValueError, match=f"has 1 tensors .* such as model.{key}"):
        from_checkpoint("llama", tmp_path)
    model = from_checkpoint("llama", tmp_path, allow_unused=f"*.{key}")
    assert set(model.matmill_conversion.unused) == {*harmless, f"model.{key}"}


@pytest.mark.parametrize("damaged", ["model.layers.1.mlp.down_proj.weight", "model.norm.weight"])
def test_a_wrong_shape_leaves_the_model_alone(damaged, tmp_path):
    model = tiny("qwen2")
    write_checkpoint(tmp_path, {key: 2 * t for key, t in model.state_dict().items()} | {damaged: torch.ones(3, 3)})
    with pytest.raises(ValueError, match=f"{damaged} has shape"):
        matmill.convert(model, "int4", checkpoint=tmp_path)
    assert repr(model) == repr(tiny("qwen2"))
    assert torch.equal(logits(model), logits(tiny("qwen2")))


@pytest.mark.parametrize(
    ("kind", "format"),
    [("qwen2", "int4"), ("mixtral", "nvfp4"), ("qwen3_moe", "fp8-tensor"), ("deepseek_v3", "fp8-block")],
)
def test_a_quantized_checkpoint_keeps_its_values(kind, format, tmp_path, device):
    path = quantized_copy(kind, format, tmp_path)
    model = from_checkpoint(kind, path, device, skip="*.layers.0.self_attn.o_proj")
    assert not model.matmill_conversion.unused
    assert not model.matmill_conversion.not_fused

    decoded = {name: w.dequantize() if hasattr(w, "codes") else w for name, w in matmill.load(path).items()}
    safetensors.save_file(decoded, tmp_path / "in" / "model.safetensors")
    expected = type(model).from_pretrained(tmp_path / "in", dtype=torch.bfloat16).to(device)
    for name, value in matmill.decoded_state_dict(model).items():
        assert torch.equal(value, expected.state_dict()[name].to(value.dtype)), name
    assert_logits_match(logits(model), logits(twin_of(kind, model)))


def test_gpt_oss_blocks_are_read_as_they_are(tmp_path, device):
    state = dict(tiny("gpt_oss").state_dict())
    for name in [name for name in state if name.endswith("_proj")]:
        q = matmill.quantize(state.pop(name).mT, "mxfp4")
        state |= {f"{name}_blocks": q.codes.unflatten(-1, (-1, 16)), f"{name}_scales": q.scales}
    write_checkpoint(tmp_path, state, {"quant_method": "mxfp4"})
    model = from_checkpoint("gpt_oss", tmp_path, device, skip="*_attn")
    assert torch.equal(logits(model), logits(matmill.convert(tiny("gpt_oss"), "mxfp4", skip="*_attn", device=device)))


@needs_golden
@pytest.mark.parametrize("layout", ["gptq_v1_asym_actorder", "awq_gemm", "modelopt_nvfp4"])
def test_other_libraries_layouts_run_and_round_trip(layout, device):
    expected = matmill.load(GOLDEN / f"{layout}.expected.safetensors", device)["dequant"]
    layer = nn.Linear(*expected.mT.shape, bias=False, device="meta", dtype=expected.dtype)
    for name in reversed(["model", "layers", "0", "mlp", "down_proj"]):
        layer = nn.Sequential(OrderedDict({name: layer}))
    model = matmill.convert(layer, checkpoint=GOLDEN / layout, device=device)
    model.load_state_dict(model.state_dict())
    x = torch.randn(3, expected.shape[1]).to(expected)
    assert relative_error(model(x), x.double() @ expected.double().T) < 2**-7
    assert torch.equal(matmill.decoded_state_dict(model)["model.layers.0.mlp.down_proj.weight"], expected)
    model.load_state_dict({"model.layers.0.mlp.down_proj.weight": -expected})
    assert relative_error(model(x), -x.double() @ expected.double().T) < 0.15


def test_another_models_checkpoint_is_refused(tmp_path):
    tiny("llama").save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"lacks 7 of the model's tensors, such as .*q_proj.bias"):
        from_checkpoint("qwen2", tmp_path)
    tiny("qwen2").save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"k_proj.weight has shape \[128, 128\]; it must be \[64, 128\]"):
        from_checkpoint("llama", tmp_path, allow_unused="*.bias")


def test_a_buffer_that_nothing_fills_is_an_error(tmp_path):
    model = nn.Sequential(nn.Linear(8, 8))
    safetensors.save_file(model.state_dict(), tmp_path / "model.safetensors")
    model.register_buffer("table", torch.ones(3), persistent=False)
    with pytest.raises(ValueError, match="the buffer table is in no checkpoint"):
        matmill.convert(model.to("meta"), checkpoint=tmp_path)
