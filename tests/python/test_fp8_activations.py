"""4-bit weights with FP8 activations: in the layer, in converted models, and in compressed-tensors' checkpoints."""

import json

import pytest
import torch
from torch.nn import functional

import matmill
from reference import exact, layer_arguments, operator_calls, relative_error
from tiny_models import assert_logits_match, from_checkpoint, logits, model_class, tiny


def products_in(format, model):
    """How many of a forward pass's calls have that format."""
    return sum(f"{format}," in str([a for a in args if isinstance(a, str)]) for _, args in calls_of(model))


def calls_of(model):
    return operator_calls(lambda: logits(model))


@pytest.mark.parametrize("encoding", ["int4", "mxfp4"])
def test_a_layer_quantizes_both_inputs(device, encoding):
    def in_fp8(row):
        return exact(matmill.quantize(row.bfloat16()[None], "fp8-row"))[0]

    x, up, down, ids, weights = arguments = layer_arguments(encoding, device)
    expected, ups, downs = torch.zeros_like(exact(x)), exact(up), exact(down)
    for token, choice in (ids >= 0).nonzero().tolist():
        gate, other = (ups[ids[token, choice]] @ in_fp8(x[token])).chunk(2)
        expected[token] += downs[ids[token, choice]] @ in_fp8(functional.silu(gate) * other) * weights[token, choice]
    assert relative_error(matmill.moe(*arguments, format=f"{encoding}-a8"), expected) < 0.015
    assert relative_error(matmill.moe(*arguments), expected) > 0.03


@pytest.mark.parametrize(("kind", "encoding"), [("qwen3_moe", "int4"), ("gpt_oss", "mxfp4"), ("gpt2", "int4")])
def test_a_model_gets_them_only_on_request(kind, encoding, device):
    format, weight_only = f"{encoding}-a8", matmill.convert(tiny(kind, device), encoding)
    model = matmill.convert(tiny(kind, device), format)
    assert products_in(format, weight_only) == 0
    assert products_in(format, model) == len(calls_of(model)) - 1  # all but the head
    assert_logits_match(logits(model), logits(weight_only).float(), 0.2)
    assert torch.equal(logits(matmill.convert(tiny(kind, device), encoding, fp8_activations=True)), logits(model))
    with pytest.raises(ValueError, match="leave out fp8_activations"):
        matmill.convert(tiny(kind), format, fp8_activations=False)


@pytest.mark.parametrize("format", ["int4-a8", "mxfp4-a8"])
def test_they_are_set_while_loading_and_survive_saving(format, tmp_path):
    pytest.importorskip("compressed_tensors")
    tiny("qwen2").save_pretrained(tmp_path / "plain")
    model = model_class("qwen2").from_pretrained(tmp_path / "plain", quantization_config=matmill.MatmillConfig(format))
    assert torch.equal(logits(model), logits(matmill.convert(tiny("qwen2"), format)))
    model.save_pretrained(tmp_path / "saved")
    assert torch.equal(logits(matmill.from_pretrained(tmp_path / "saved")), logits(model))
    assert_logits_match(logits(model_class("qwen2").from_pretrained(tmp_path / "saved")), logits(model).float(), 0.1)


def test_a_checkpoint_written_by_compressed_tensors(tmp_path):
    library = pytest.importorskip("compressed_tensors")
    original, expected = tiny("qwen2"), {}
    config = library.QuantizationConfig(config_groups={"W4AFP8": ["Linear"]}, ignore=["lm_head"])
    library.quantization.apply_quantization_config(original, config)
    for name, layer in original.named_modules():
        if hasattr(layer, "weight_scale"):
            groups = layer.weight.detach().unflatten(1, (-1, 128))
            scales = groups.abs().amax(2, keepdim=True) / 7.5
            layer.weight_scale.data = scales[..., 0]
            expected[f"{name}.weight"] = ((groups / scales).round().clamp(-8, 7).double() * scales).flatten(1)
    compressor = library.ModelCompressor.from_pretrained_model(original)
    compressor.compress_model(original)
    original.save_pretrained(tmp_path)
    compressor.update_config(tmp_path)

    weights = matmill.load(tmp_path)
    assert len(expected) == 14
    assert all(torch.equal(exact(weights[name]), value) for name, value in expected.items())
    model, theirs = matmill.from_pretrained(tmp_path), model_class("qwen2").from_pretrained(tmp_path)
    assert products_in("int4-a8", model) == len(calls_of(model)) - 1
    assert_logits_match(logits(model), logits(theirs).float(), 0.1)
    assert torch.equal(logits(matmill.convert(model_class("qwen2").from_pretrained(tmp_path))), logits(model))
    assert products_in("int4-a8", from_checkpoint("qwen2", tmp_path, fp8_activations=False)) == 0

    settings = json.loads((tmp_path / "config.json").read_text())
    for group in settings["quantization_config"]["config_groups"].values():
        group["input_activations"]["type"] = "int"
    (tmp_path / "config.json").write_text(json.dumps(settings))
    assert products_in("int4-a8", from_checkpoint("qwen2", tmp_path)) == 0


def test_eight_bit_codes_beside_four_bit_ones_are_refused():
    groups = {"a": {"weights": {"num_bits": 4}}, "b": {"weights": {"num_bits": 8}}}
    arrays = {"weight": torch.full((8, 128), 8, dtype=torch.int8), "weight_scale": torch.ones(8, 1)}
    config = {"quant_method": "compressed-tensors", "config_groups": groups}
    with pytest.raises(ValueError, match="outside -8 to 7"):
        matmill.load(arrays, quantization_config=config)["weight"]
