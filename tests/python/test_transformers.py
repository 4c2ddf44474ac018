import gc
import json
import subprocess
import sys

import pytest
import torch

import matmill
from reference import relative_error
from tiny_models import (
    assert_logits_match,
    build,
    count_calls,
    int4_arrays,
    int4_settings,
    logits,
    model_class,
    quantized_copy,
    tiny,
    tiny_config,
    tokens,
    twin_of,
    write_checkpoint,
)


def loaded_as(kind, folder, *arguments, device_map=None, **options):
    tiny(kind).save_pretrained(folder)
    config = matmill.MatmillConfig(*arguments, **options)
    return model_class(kind).from_pretrained(folder, quantization_config=config, device_map=device_map)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("qwen2", {"format": "nvfp4", "skip": "*.layers.0.mlp"}),
        ("llama", {"format": "int4", "quantize_head": True, "group_size": 32}),
        ("gpt2", {"format": "int4"}),
        ("mixtral", {"format": "fp8-block", "quantize_activations": True}),
        ("gpt_oss", {"format": "mxfp4"}),
        ("llama4_text", {"format": "fp8-row"}),
        ("t5", {"format": "int4"}),
        ("llava", {"format": "int4"}),
    ],
)
def test_quantizing_while_loading_equals_converting_afterwards(kind, options, tmp_path, device):
    pytest.importorskip("accelerate")
    model = loaded_as(kind, tmp_path, device_map=device, **options)
    expected = matmill.convert(model_class(kind).from_pretrained(tmp_path).to(device), **options)
    assert sorted(str(model.matmill_conversion).splitlines()) == sorted(str(expected.matmill_conversion).splitlines())
    assert torch.equal(logits(model), logits(expected))
    assert model.get_memory_footprint() == expected.get_memory_footprint()


def test_the_16_bit_model_is_never_whole(tmp_path, monkeypatch):
    def plain_matrices():
        gc.collect()
        return sum(type(t) is torch.nn.Parameter and not t.is_meta and t.shape == (256, 128) for t in gc.get_objects())

    def quantize_and_count(w, *arguments, **keywords):
        counts.extend([plain_matrices()] if w.shape == (256, 128) else [])
        return matmill.quantize(w, *arguments, **keywords)

    tiny("qwen2").save_pretrained(tmp_path)
    before, counts = plain_matrices(), []
    monkeypatch.setattr("matmill._models.encoder.quantize", quantize_and_count)
    model_class("qwen2").from_pretrained(tmp_path, quantization_config=matmill.MatmillConfig("int4"))
    assert counts == [before + 2] * 4  # one layer's gate and up


def test_bad_options_and_shapes_are_refused(tmp_path):
    with pytest.raises(ValueError, match="group_size is 48"):
        matmill.MatmillConfig("int4", group_size=48)
    write_checkpoint(tmp_path, tiny("qwen2").state_dict() | {"model.norm.weight": torch.ones(1)})
    tiny("qwen2").config.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"model.norm.weight has shape \[1\]"):
        model_class("qwen2").from_pretrained(tmp_path, quantization_config=matmill.MatmillConfig())
    with pytest.raises(ValueError, match="offloads"):
        loaded_as("qwen2", tmp_path, device_map={"model": "cpu", "lm_head": "disk"})


SAVED = [
    *(("qwen2", {"format": format}) for format in ("fp8-tensor", "fp8-row", "fp8-block", "mxfp8", "nvfp4", "mxfp4")),
    ("llama", {"format": "int4", "group_size": 64, "asymmetric": True, "skip": "*.layers.0.mlp"}),
    ("mixtral", {"format": "int4"}),
    ("deepseek_v3", {"format": "mxfp4"}),
    ("qwen3_moe", {"format": "fp8-row"}),
    ("qwen3_moe", {"format": "fp8-block"}),
    *(("llama4_text", {"format": format}) for format in ("int4", "nvfp4", "fp8-block")),
    ("llava", {"format": "int4", "skip": "*.vision_tower"}),
]


@pytest.mark.parametrize(("kind", "options"), SAVED)
@pytest.mark.filterwarnings("error:compressed-tensors has no layout")
def test_a_saved_model_is_read_back(kind, options, tmp_path):
    model = loaded_as(kind, tmp_path / "plain", **options)
    model.save_pretrained(tmp_path / "saved")
    assert isinstance(model.config.quantization_config, matmill.MatmillConfig)
    assert_read_by_transformers(kind, tmp_path / "saved", model)
    read = matmill.from_pretrained(tmp_path / "saved", skip=options.get("skip", ()))
    # Files hold the reciprocal of NVFP4's tensor scale, whose last bit can tip a rounding to bfloat16.
    assert_logits_match(logits(torch.nn.Module.float(read)), logits(torch.nn.Module.float(model)), 1e-3)


def assert_read_by_transformers(kind, folder, model):
    pytest.importorskip("compressed_tensors")
    theirs, info = model_class(kind).from_pretrained(folder, output_loading_info=True)
    assert not any(info.values())
    assert_logits_match(logits(theirs), logits(model).float(), 0.03)


def test_mixed_formats_and_ragged_groups_are_saved(tmp_path, caplog):
    model = matmill.convert(build("qwen2", intermediate_size=192), "int4", skip="*_attn")
    matmill.convert(model, "fp8-row").save_pretrained(tmp_path)
    assert len(json.loads((tmp_path / "config.json").read_text())["quantization_config"]["config_groups"]) == 3
    assert_logits_match(logits(matmill.from_pretrained(tmp_path)), logits(model).float(), 1e-3)
    assert_read_by_transformers("qwen2", tmp_path, model)
    assert "Could not match" not in caplog.text


@pytest.mark.parametrize(
    ("kind", "options"), [("gpt2", {}), ("t5", {}), ("gpt_oss", {}), ("llama", {"quantize_head": True})]
)
def test_what_the_layout_cannot_hold_is_saved_decoded(kind, options, tmp_path):
    model = matmill.convert(tiny(kind), "int4", **options)
    with pytest.warns(UserWarning, match="saved decoded"):
        model.save_pretrained(tmp_path)
    assert_read_by_transformers(kind, tmp_path, model)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("mixtral", {"format": "nvfp4"}),
        ("mixtral", {"format": "int4", "asymmetric": True}),
        *((kind, {"format": "int4", "skip": "*.experts"}) for kind in ("mixtral", "llama4_text")),
    ],
)
def test_experts_that_transformers_would_misread_are_not_saved(kind, options, tmp_path):
    with pytest.raises(ValueError, match="Transformers would"):
        matmill.convert(tiny(kind), **options).save_pretrained(tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(("kind", "format"), [("qwen2", "int4"), ("llama", "nvfp4"), ("qwen2", "fp8-row")])
def test_a_model_that_transformers_loaded_quantized_is_converted(kind, format, tmp_path):
    pytest.importorskip("compressed_tensors")
    folder = quantized_copy(kind, format, tmp_path)
    model = matmill.convert(model_class(kind).from_pretrained(folder))
    assert list(model.matmill_conversion.converted.values()).count(format) == 14
    assert torch.equal(logits(model), logits(matmill.from_pretrained(folder)))


def test_transformers_own_fp8_layers_are_converted(tmp_path, monkeypatch):
    original = matmill.convert(tiny("qwen3_moe"), "fp8-block")
    original.save_pretrained(tmp_path)
    quantizer = "transformers.quantizers.quantizer_finegrained_fp8.FineGrainedFP8HfQuantizer"
    monkeypatch.setattr(f"{quantizer}.validate_environment", lambda *_, **__: None)  # or it decodes without a GPU
    model = matmill.convert(model_class("qwen3_moe").from_pretrained(tmp_path))
    assert model.matmill_conversion.converted == original.matmill_conversion.converted
    assert torch.equal(logits(model), logits(original))


def test_a_checkpoint_in_act_order_is_fused_and_takes_an_adapter(tmp_path, device):
    peft, arrays, order = pytest.importorskip("peft"), {}, torch.randperm(128)
    for key, w in tiny("qwen2").state_dict().items():
        pieces = int4_arrays(w, 32, order) if key.endswith("proj.weight") and w.shape[1] == 128 else {}
        arrays |= {key.removesuffix("weight") + leaf: t for leaf, t in pieces.items()} or {key: w}
    write_checkpoint(tmp_path, arrays)
    tiny_config("qwen2", quantization_config=int4_settings(g32="Linear")).save_pretrained(tmp_path)
    model = matmill.from_pretrained(tmp_path, device_map=device)
    expected = logits(twin_of("qwen2", model))
    assert_logits_match(logits(model), expected)
    assert count_calls(lambda: logits(model), "linear") == 2 * 4 + 1
    adapted = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"]))
    with pytest.raises(TypeError, match="act-order"):
        adapted.merge_and_unload()
    assert_logits_match(logits(adapted), expected)


@pytest.mark.parametrize("kind", ["mixtral", "gpt_oss", "nemotron_h"])
def test_a_plain_models_experts_can_run_on_matmill(kind, tmp_path, device):
    tiny(kind).save_pretrained(tmp_path)
    model = model_class(kind).from_pretrained(tmp_path, experts_implementation="matmill").to(device)
    assert count_calls(lambda: logits(model), "linear" if kind == "gpt_oss" else "moe") > 0
    twin = twin_of(kind, model)
    assert_logits_match(logits(model), logits(twin))
    found, expected = (
        torch.autograd.grad(each(tokens(device), labels=tokens(device), use_cache=False).loss, last_experts(each))[0]
        for each in (model.float(), twin)
    )
    assert relative_error(found, expected) < 1e-3


def last_experts(model):
    return [p for name, p in model.named_parameters() if name.endswith("experts.down_proj")][-1]


def test_importing_matmill_leaves_transformers_for_later():
    program = (
        "import sys, matmill; assert 'transformers' not in sys.modules\n"
        "from transformers.integrations.moe import ALL_EXPERTS_FUNCTIONS as known; assert 'matmill' in known"
    )
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize("kind", ["qwen2", "mixtral"])
def test_generate_runs_compiled_with_a_static_cache(kind, tmp_path, device):
    torch.compiler.reset()
    model = loaded_as(kind, tmp_path, "int4").to(device)
    twin = twin_of(kind, model)
    for router in (m for m in (*model.modules(), *twin.modules()) if hasattr(m, "top_k")):
        router.top_k = model.config.num_local_experts  # since rounding alone decides a near tie
    how = {"max_new_tokens": 5, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    if device == "cpu":  # on a GPU, generate() compiles by itself
        model.forward = torch.compile(model.forward, backend="aot_eager", fullgraph=True, dynamic=True)
    result = model.generate(tokens(device), cache_implementation="static", **how)
    expected = twin(result.sequences).logits[:, -6:-1]
    assert_logits_match(torch.stack(result.logits, 1), expected)


def test_a_model_with_a_device_maps_hooks_is_converted():
    accelerate = pytest.importorskip("accelerate")
    model = accelerate.dispatch_model(tiny("mixtral"), {"model": "cpu", "lm_head": "cpu"}, force_hooks=True)
    matmill.convert(model, "int4")
    assert model.lm_head._hf_hook.execution_device == "cpu"
    assert torch.equal(logits(model), logits(matmill.convert(tiny("mixtral"), "int4")))
