"""`--model` through Transformers: its products, and tuning that serves the converted model."""

import json
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
import torch

import matmill
from _matmill_command import command_path
from tiny_models import tiny, tiny_config, transformers

from matmill._describe import describe  # isort: skip

PUBLISHED = Path(os.environ.get("MATMILL_SHARED_DIR", Path(__file__).parents[3] / "shared")) / "models"
SMALL = {
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "vocab_size": 96,
}
SMALL |= {"num_key_value_heads": 2, "head_dim": 32, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}


@pytest.fixture
def command(tmp_path):
    """Runs the command with this process's answer for the model, which spares importing Transformers again."""

    def run(verb, model, *flags, tp=1):
        (tmp_path / "answer").write_text(json.dumps(describe(str(model), tp, 1)))
        python = tmp_path / "python"
        python.write_text(f'#!/bin/sh\ncat "{tmp_path}/answer" > "$6"\n')
        python.chmod(0o700)
        words = [command_path(), verb, "--model", model, "--tp", str(tp), "--device", "cpu", *flags]
        subprocess.run(words, env={**os.environ, "MATMILL_PYTHON": str(python)}, check=True)

    return run


def shapes(products):
    counts = Counter()
    for p in products:
        counts[p["n"], p["k"], max(p.get(key, 1) for key in ("groups", "experts", "batches"))] += p["count"]
    return counts


def listed(model, folder, python, *flags):
    words = [command_path(), "bench", "--model", model, "--list", "--json", folder / "list.json", *flags]
    subprocess.run(words, env={**os.environ, "MATMILL_PYTHON": python}, check=True, cwd=folder)
    return json.loads((folder / "list.json").read_text())


@pytest.mark.skipif(not PUBLISHED.exists(), reason="the published configs are missing; set MATMILL_SHARED_DIR")
def test_published_configs_give_their_products():
    for name, expected in json.loads((PUBLISHED / "expected.json").read_text())["models"].items():
        found = describe(str(PUBLISHED / name), 1, 1)
        assert shapes(found["weights"]) == shapes(expected["products"]), name
        assert found["not_derived"] == []


@pytest.mark.parametrize(
    "kind", ["falcon_h1", "gpt2", "granitemoe", "jamba", "jetmoe", "lfm2", "mamba", "olmo2", "qwen3_next"]
)
def test_every_matrix_of_a_family_is_counted(kind, tmp_path):
    config = transformers.AutoConfig.for_model(kind)
    config.save_pretrained(tmp_path)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    found = describe(str(tmp_path), 1, 1)
    counted = sum(n * k * groups * count for (n, k, groups), count in shapes(found["weights"]).items())
    assert counted + found["embedding_elements"] == pytest.approx(model.num_parameters(), rel=0.01)
    assert found["not_derived"] == []


@pytest.mark.parametrize(
    "kind", ["llama", "mixtral", "qwen2_moe", "qwen3_moe", "gpt_oss", "gemma2", "phi", "phi3", "starcoder2", "nemotron"]
)
def test_the_keys_alone_give_the_same_products(kind, tmp_path):
    transformers.AutoConfig.for_model(kind, **SMALL).save_pretrained(tmp_path)
    for tp in (1, 4):
        from_keys = listed(tmp_path, tmp_path, "", "--tp", str(tp))
        assert shapes(from_keys["products"]) == shapes(describe(str(tmp_path), tp, 1)["weights"])
        assert from_keys["model"]["not_derived"] == []


def test_layers_of_their_own_shape_are_counted_and_per_layer_embeddings_named(tmp_path):
    layers = {
        "layer_types": ["sliding_attention"] * 3 + ["full_attention"],
        "per_layer_config": {"3": {"head_dim": 64}},
    }
    (tmp_path / "config.json").write_text(json.dumps(SMALL | layers | {"model_type": "gemma4_text"}))
    found = describe(str(tmp_path), 1, 1)
    assert [(p["count"], p["n"]) for p in found["weights"] if p["name"] == "qkv"] == [(3, 256), (1, 512)]
    assert [part.partition(":")[0] for part in found["not_derived"]] == ["the memory of per-layer embeddings"]


def test_experts_without_weights_are_picked_but_not_counted(command, tmp_path):
    sizes = {"n_routed_experts": 4, "zero_expert_num": 60, "moe_topk": 8, "expert_ffn_hidden_size": 64, "num_layers": 1}
    sizes |= {"hidden_size": 128, "ffn_hidden_size": 128, "vocab_size": 96, "num_attention_heads": 2}
    transformers.AutoConfig.for_model("longcat_flash", q_lora_rank=64, **sizes).save_pretrained(tmp_path)
    found = describe(str(tmp_path), 1, 1)
    assert [(p["experts"], p["n"], p["k"]) for p in found["weights"] if p["experts"]] == [(4, 128, 128), (4, 128, 64)]
    (layer,) = (call for call in found["calls"] if call["experts"])
    assert (layer["activation"], layer["top_k"], layer["empty_experts"], found["not_derived"]) == ("swiglu", 8, 60, [])
    command("check", tmp_path, "--format", "int4", "--tokens", "16")


def test_the_command_asks_python_and_runs_no_code_of_the_models(tmp_path):
    transformers.AutoConfig.for_model("mamba", hidden_size=64, num_hidden_layers=3).save_pretrained(tmp_path)
    (tmp_path / "transformers.py").write_text("raise SystemExit(1)")
    products = listed(".", tmp_path, sys.executable)["products"]
    assert {"name": "mixer.in", "count": 3, "n": 256, "k": 64, "groups": 1} in products


@pytest.mark.parametrize(
    ("kind", "format", "options"),
    [
        ("llama", "bf16", {}),
        ("llama", "fp8-block", {"quantize_activations": True}),
        ("llama", "fp8-tensor", {}),
        ("qwen2", "fp8-tensor", {"quantize_activations": True}),
        ("qwen2", "nvfp4", {}),
        ("gpt2", "int4", {}),
        ("qwen3_moe", "int4", {}),
        ("mixtral", "fp8-row", {"quantize_activations": True}),
        ("gpt_oss", "mxfp4", {}),
        ("deepseek_v3", "fp8-block", {}),
    ],
)
def test_tuning_a_model_serves_every_call_of_its_conversion(kind, format, options, command, tmp_path):
    tiny_config(kind).save_pretrained(tmp_path / kind)
    brief = ["--window-ms", "0", "--rest-ms", "0", "--windows", "5", "--quiet"]
    command("tune", tmp_path / kind, "--format", format, "--tokens", "4", "-o", tmp_path / "tuning.jsonl", *brief)
    model = matmill.convert(tiny(kind), format, **options)
    matmill.use_tuning(tmp_path / "tuning.jsonl")
    matmill.record_problems(tmp_path / "calls.jsonl")
    with torch.no_grad():
        for tokens in (1, 2, 3):
            model(torch.arange(tokens)[None])
    calls, hits = matmill.tuning_hits()
    matmill.use_tuning(None)
    matmill.record_problems(None)
    assert calls == hits > 0, (tmp_path / "calls.jsonl").read_text()
