"""What `matmill quantize` writes, read back by Transformers and the compressed-tensors library."""

import json
import re
import subprocess

import pytest
import torch

import matmill
from _matmill_command import command_path

transformers = pytest.importorskip("transformers")
from safetensors.torch import load_file, save_file  # noqa: E402

TEXT = {
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "vocab_size": 96,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
EXPERTS = {"num_experts": 2, "num_local_experts": 2, "num_experts_per_tok": 2, "moe_intermediate_size": 256}
TOWER = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 4}
MAMBA = {"mamba_n_heads": 8, "mamba_d_state": 16, "mamba_chunk_size": 8}
BART = {"d_model": 128, "encoder_ffn_dim": 128, "decoder_ffn_dim": 128, "encoder_layers": 1, "decoder_layers": 1}
CAUSAL, PICTURES, PAIRS = "AutoModelForCausalLM", "AutoModelForImageTextToText", "AutoModelForSeq2SeqLM"
FAMILIES = {
    "llama": (CAUSAL, TEXT),
    "gemma2": (CAUSAL, TEXT),  # a tied head
    "gpt_neox": (CAUSAL, TEXT),  # a renamed head
    "biogpt": (CAUSAL, TEXT),  # a tied head of another name
    "gpt_bigcode": (CAUSAL, {"n_embd": 128, "n_layer": 1, "n_head": 4, "vocab_size": 96}),
    "mixtral": (CAUSAL, TEXT | EXPERTS),
    "qwen2_moe": (CAUSAL, TEXT | EXPERTS | {"shared_expert_intermediate_size": 192}),
    "phimoe": (CAUSAL, TEXT | EXPERTS),  # a renamed router
    "granitemoe": (CAUSAL, TEXT | EXPERTS),  # a nested router, and stacked experts
    "gpt_oss": (CAUSAL, TEXT | EXPERTS),
    "mamba": (CAUSAL, {"hidden_size": 128, "num_hidden_layers": 1, "vocab_size": 96}),
    "bamba": (CAUSAL, TEXT | MAMBA | {"attn_layer_indices": [1]}),
    "llava": (PICTURES, {"text_config": TEXT | {"model_type": "llama"}, "vision_config": TOWER}),
    "gemma3": (PICTURES, {"text_config": TEXT, "vision_config": TOWER}),
    "bart": (PAIRS, BART | {"vocab_size": 96}),
    "t5": (PAIRS, {"d_model": 128, "d_ff": 128, "d_kv": 32, "num_heads": 4, "num_layers": 1, "vocab_size": 96}),
    "gpt2": (CAUSAL, {"n_embd": 128, "n_layer": 1, "n_head": 4, "vocab_size": 96}),
    "ctrl": (CAUSAL, {"n_embd": 128, "dff": 128, "n_layer": 1, "n_head": 4, "vocab_size": 96}),
    "llama4_text": (CAUSAL, TEXT | EXPERTS | {"intermediate_size_mlp": 128}),
}
FORMATS = ["fp8-tensor", "fp8-row", "fp8-block", "mxfp8", "int4", "int4 --asymmetric --group-size 32"]
FORMATS += ["int4 --group-size 0", "mxfp4", "nvfp4", "int4 --scale-rule search", "nvfp4 --scale-rule search"]
TOKENS = torch.arange(3, 15)[None]


def save(folder, family="llama", dtype=torch.bfloat16, **changes):
    kind, settings = FAMILIES[family]
    config = transformers.AutoConfig.for_model(family, **json.loads(json.dumps(settings | changes)))
    model = getattr(transformers, kind).from_config(config, dtype=dtype)
    model.save_pretrained(folder / "in", max_shard_size="600KB")
    return getattr(transformers, kind)


def run(folder, flags, source="in", output="out"):
    words = [command_path(), "quantize", folder / source, "-o", folder / output, "--format", *flags.split()]
    return subprocess.run(words, capture_output=True, text=True, umask=0o022, check=False)


def quantized(folder, flags, source="in", output="out"):
    done = run(folder, flags, source, output)
    assert done.returncode == 0, done.stderr
    return {name: w for name, w in matmill.load(folder / output).items() if isinstance(w, matmill.QuantizedTensor)}


@torch.no_grad()
def logits(model):
    for p in model.parameters():  # out of the mapped file, since the order of a CPU's sums depends on the alignment
        p.data = p.data.clone()
    more = {"decoder_input_ids": TOKENS} if model.config.is_encoder_decoder else {}
    return model(input_ids=TOKENS, use_cache=False, **more).logits


def check_in_transformers(folder, kind):
    """Against a plain model with the weights that we decode."""
    pytest.importorskip("compressed_tensors")
    theirs, info = kind.from_pretrained(folder / "out", output_loading_info=True)
    weights = dict(matmill.load(folder / "out"))
    dropped = info.pop("unexpected_keys")  # Transformers has no place for the experts' global scales, which are 1
    assert not any(info.values())
    assert all(re.search(r"\.experts\..*global_scale", name) for name in dropped)
    for module in theirs.modules():
        module.quantization_enabled = False  # leaves activations plain

    has_bf16_experts = any(t.dim() == 3 and t.dtype == torch.bfloat16 != theirs.dtype for t in theirs.parameters())

    def decode(name, w):
        return w.dequantize(torch.bfloat16 if has_bf16_experts and ".experts." in name else theirs.dtype)

    decoded = {name: decode(name, w) if hasattr(w, "codes") else w for name, w in weights.items()}
    transformers.AutoConfig.from_pretrained(folder / "in").save_pretrained(folder / "decoded")
    save_file(decoded, folder / "decoded/model.safetensors", {"format": "pt"})
    ours = kind.from_pretrained(folder / "decoded", dtype=theirs.dtype)

    got = logits(theirs)  # also decodes its weights
    loaded = theirs.state_dict()
    assert [name for name, w in ours.state_dict().items() if not torch.equal(w, loaded[name].to(w.dtype))] == []
    assert (got - logits(ours)).norm() <= 2**-8 * has_bf16_experts * got.norm()


@pytest.mark.parametrize("flags", FORMATS)
@pytest.mark.parametrize(("family", "layers"), [("llama", 14), ("mixtral", 20)])
def test_every_format_loads_in_transformers(family, layers, flags, tmp_path):
    kind = save(tmp_path, family)
    assert len(quantized(tmp_path, flags)) == layers
    check_in_transformers(tmp_path, kind)


@pytest.mark.parametrize("flags", ["fp8-row", "int4", "nvfp4"])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32])
@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_models_of_other_types_load_in_transformers(family, dtype, flags, tmp_path):
    kind = save(tmp_path, family, dtype)
    quantized(tmp_path, flags)
    check_in_transformers(tmp_path, kind)


@pytest.mark.parametrize("flags", ["fp8-row", "int4"])
@pytest.mark.parametrize("family", [name for name in FAMILIES if name not in ("llama", "mixtral")])
def test_every_family_loads_in_transformers_or_is_refused(family, flags, tmp_path):
    kind = save(tmp_path, family)
    reasons = {"gpt2": "Conv1D", "ctrl": "positions in float32", "llama4_text": "stacked experts"}
    reason = (reasons | {"t5": "only in FP8" * (flags == "int4")}).get(family)
    if reason:
        done = run(tmp_path, flags)
        assert done.returncode == 2
        assert reason in done.stderr
        assert not (tmp_path / "out").exists()
    else:
        assert not [name for name in quantized(tmp_path, flags) if "vision" in name or "router" in name]
        check_in_transformers(tmp_path, kind)


@pytest.mark.parametrize(("family", "takes_it_whole"), [("molmo3", False), ("mistral_large4", True)])
def test_a_family_whose_layers_transformers_renames_is_refused_by_name(family, takes_it_whole, tmp_path):
    save(tmp_path, "llama")
    config = tmp_path / "in/config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"model_type": family}))
    done = run(tmp_path, "int4 --ignore *.layers.0.mlp.down_proj")
    assert (done.returncode, family in done.stderr, (tmp_path / "out").exists()) == (2, True, False)
    assert (run(tmp_path, "int4").returncode == 0) == takes_it_whole


@pytest.mark.parametrize("family", ["llava", "qwen2_moe", "bart"])
def test_layers_differ_by_pattern_with_those_fused_to_them(family, tmp_path):
    kind = save(tmp_path, family)
    of_experts = ",*.experts.*=mxfp4" * (family == "qwen2_moe")
    weights = quantized(tmp_path, f"int4 --ignore *.0.self_attn.v_proj --layer-format *.o*_proj=fp8-row{of_experts}")
    assert not [name for name in weights if name.endswith(("0.self_attn.q_proj.weight", "0.self_attn.k_proj.weight"))]
    for name, w in weights.items():
        is_output = name.endswith(("o_proj.weight", "out_proj.weight"))
        assert w.format == ("fp8-row" if is_output else "mxfp4" if "experts" in name else "int4")
    check_in_transformers(tmp_path, kind)


@pytest.mark.parametrize(("flags", "formats"), [("int4", {"int4"}), ("fp8-block", {"fp8-block", "fp8-row"})])
def test_each_layer_takes_a_group_that_fits(flags, formats, tmp_path):
    kind = save(tmp_path, hidden_size=192, intermediate_size=160)
    weights = quantized(tmp_path, flags)
    assert len(weights) == 14
    assert {w.format for w in weights.values()} == formats
    if flags == "int4":
        assert {w.shape[1]: w.scales.shape[1] for w in weights.values()} == {128: 1, 160: 5, 192: 3}
    check_in_transformers(tmp_path, kind)


def test_the_closing_line_counts_what_was_kept(tmp_path):
    save(tmp_path, hidden_size=192)
    said = run(tmp_path, "int4 --group-size 128 --quiet").stdout
    assert "4 layers in int4" in said
    assert "kept 12 (" in said
    assert "no multiple of 128: 10" in said


@pytest.mark.parametrize(("deviation", "format"), [(0.02, "nvfp4"), (0.002, "mxfp4")])
def test_experts_need_no_global_scale(deviation, format, tmp_path):
    kind = save(tmp_path, "mixtral", initializer_range=deviation)
    plain = matmill.load(tmp_path / "in")
    for name, w in quantized(tmp_path, "nvfp4").items():
        assert w.format == (format if "experts" in name else "nvfp4")
        assert (w.dequantize() - plain[name]).norm() < 0.125 * plain[name].norm()
    check_in_transformers(tmp_path, kind)


def test_experts_stay_plain_only_where_transformers_can_load_them(tmp_path):
    kind = save(tmp_path, "mixtral")
    assert "plain experts" in run(tmp_path, "int4 --ignore *.layers.0.*").stderr
    assert "only some experts" in run(tmp_path, "int4 --layer-format *.w2=fp8-row").stderr
    assert len(quantized(tmp_path, "fp8-row --ignore *.0.*.experts.1.w2")) == 14
    check_in_transformers(tmp_path, kind)


@pytest.mark.parametrize(("flags", "scale"), [("nvfp4", "weight_global_scale"), ("fp8-tensor", "weight_scale")])
def test_layers_that_engines_fuse_share_their_scale(flags, scale, tmp_path):
    groups = [("wq", "wk", "wv"), ("in_proj_qkv", "in_proj_z"), ("in_proj_b", "in_proj_a"), ("gate_proj", "up_proj")]
    (tmp_path / "in").mkdir()
    (tmp_path / "in/config.json").write_text("{}")
    tensors = {f"h.0.{leaf}.weight": torch.randn(8, 32) * 4**i for group in groups for i, leaf in enumerate(group)}
    save_file(tensors, tmp_path / "in/model.safetensors")
    quantized(tmp_path, flags)
    written = load_file(tmp_path / "out/model.safetensors")
    assert [len({written[f"h.0.{leaf}.{scale}"].item() for leaf in group}) for group in groups] == [1] * len(groups)


def test_an_fp8_model_is_quantized_further(tmp_path):
    kind = save(tmp_path)
    first = quantized(tmp_path, "fp8-block", output="fp8")
    second = quantized(tmp_path, "int4 --ignore *.o_proj", source="fp8")
    assert len(second) == 12
    for name, w in first.items():
        expected = matmill.quantize(w.dequantize(), "int4").dequantize() if name in second else w.dequantize()
        found = matmill.load(tmp_path / "out")[name]
        assert torch.equal(found.dequantize() if name in second else found, expected)
    assert "quantized already" in run(tmp_path, "fp8-row", "out", "again").stderr
    check_in_transformers(tmp_path, kind)


@pytest.mark.gpu
@pytest.mark.parametrize("flags", FORMATS)
def test_the_gpu_writes_the_same_bits(flags, tmp_path):
    save(tmp_path, "mixtral")
    for device in ("cpu", "cuda"):
        quantized(tmp_path, f"{flags} --device {device}", output=device)
    for file in (tmp_path / "cpu").iterdir():
        assert file.read_bytes() == (tmp_path / "cuda" / file.name).read_bytes()


def test_only_the_models_files_are_copied_and_no_mode_widens(tmp_path):
    save(tmp_path)
    source, output = tmp_path / "in", tmp_path / "out"
    config = json.loads((source / "config.json").read_text())
    config |= {"auto_map": {"AutoModel": "modeling_x.Model"}, "time_step_limit": [0.0, float("inf")]}
    (source / "config.json").write_text(json.dumps(config))
    wanted = {
        "modeling_x.py": "from .layers import A\nfrom . import helpers",
        "layers.py": "from .modeling_x import B",
        "helpers.py": "",
        "tokenizer_config.json": '{"auto_map": {"AutoTokenizer": ["words.Slow", null]}}',
        "words.py": "",
        "source.spm": "",
        "LICENSE.md": "",
        "additional_chat_templates/tool_use.jinja": "tools",
    }
    private = {"hf_token.txt": "", ".secrets.json": "", "train.py": "", "runs/vocab.json": "", "trainer_state.json": ""}
    for name, contents in (wanted | private).items():
        (source / name).parent.mkdir(exist_ok=True)
        (source / name).write_text(contents)
    (source / "source.spm").chmod(0o600)
    source.chmod(0o750)

    said = run(tmp_path, "int4 --quiet").stdout
    assert {name: (output / name).read_text() for name in wanted} == wanted
    assert [name for name in private if (output / name).exists() or name.split("/")[0] not in said] == []
    assert [(output / name).stat().st_mode & 0o777 for name in ("", "source.spm", "words.py")] == [0o750, 0o600, 0o640]
    written = json.loads((output / "config.json").read_text())
    assert written.pop("quantization_config")
    assert written == config
