"""The engine's log-probabilities against those of Transformers with the decoded weights."""

import json
import os
import socket
import subprocess
import sys
import time
import urllib.request
from types import SimpleNamespace

import pytest
import tokenizers
import torch
import transformers
from vllm import SamplingParams

import matmill
from checkpoints import checkpoint
from matmill.integrations.vllm import experts, settings, tally, weights

PROMPT = [504, 357, 282, 42, 314, 7, 99, 200]
# Rounding to bf16 moves a log-probability by up to 0.04, rounding activations to FP8 by up to 0.3, and wrong weights
# by 2 or more.
IN_16_BITS, IN_FP8 = 0.08, 0.5


def expected(folder, format=None):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    for name, p in model.named_parameters():
        if format and "proj" in name and p.dim() > 1:
            p.data = matmill.quantize(p.data, format).dequantize()
    with torch.no_grad():
        return model(torch.tensor([PROMPT])).logits[0, -1].float().log_softmax(-1)


def distance(llm, reference):
    (output,) = llm.generate({"prompt_token_ids": PROMPT}, SamplingParams(max_tokens=2, logprobs=20), use_tqdm=False)
    return max(abs(found.logprob - reference[token].item()) for token, found in output.outputs[0].logprobs[0].items())


def limit_for(layout):
    return IN_FP8 if layout.startswith(("fp8", "deepseek", "static")) else IN_16_BITS


@pytest.fixture
def log(monkeypatch):
    lines = []
    monkeypatch.setattr(tally, "logger", SimpleNamespace(info=lambda pattern, words: lines.append(pattern % words)))
    return lines


@pytest.mark.usefixtures("without_stock_kernels")
@pytest.mark.parametrize(
    ("family", "layout", "said"),
    [
        ("gemma2", "plain", "8 run on matmill in 16 bits"),
        ("gpt_oss", "plain", "6 run on matmill in 16 bits"),
        ("gpt_oss", "blocks", "2 run on matmill in mxfp4"),
        ("llama", "fp8-block", "8 run on matmill in fp8-block"),
        ("llama", "mxfp8", "8 run on matmill in mxfp8"),
        ("llama", "int4 --asymmetric --ignore *.0.*.v_proj --layer-format *.o_proj=nvfp4", "5 run on matmill in int4"),
        ("qwen2_moe", "int4", "10 run on matmill in int4"),
        ("mixtral", "fp8-tensor", "6 run on matmill in fp8-row"),
        ("mixtral", "fp8-row", "6 run on matmill in fp8-row"),
        ("mixtral", "nvfp4", "6 run on matmill in nvfp4"),
        ("mixtral", "mxfp4", "6 run on matmill in mxfp4"),
        ("mixtral", "gptq", "6 run on matmill in int4"),
        ("mixtral", "awq", "6 run on matmill in int4"),
        ("mixtral", "deepseek", "6 run on matmill in fp8-block"),
        ("mixtral", "static", "6 run on matmill in fp8-row"),
        ("mixtral", "modelopt", "6 run on matmill in nvfp4"),
    ],
)
def test_a_checkpoint_is_served(family, layout, said, engine, log, tmp_path):
    folder, decoded = checkpoint(tmp_path, family, layout)
    assert distance(engine(folder), expected(decoded)) < limit_for(layout)
    assert [line for line in log if said in line] == log != []


@pytest.mark.usefixtures("without_stock_kernels")
@pytest.mark.parametrize("format", ["int4", "nvfp4"])
def test_a_calibrated_model_that_was_saved_is_served(format, engine, tmp_path):
    plain, _ = checkpoint(tmp_path, "llama", "plain")
    model = transformers.AutoModelForCausalLM.from_pretrained(plain)
    matmill.convert(model, format, calibration=[torch.tensor([PROMPT])])
    model.save_pretrained(tmp_path / "saved")
    with torch.no_grad():
        reference = model(torch.tensor([PROMPT])).logits[0, -1].float().log_softmax(-1)
    assert distance(engine(tmp_path / "saved"), reference) < IN_16_BITS


@pytest.mark.parametrize("format", ["int4", "fp8-row"])
def test_a_plain_checkpoint_is_quantized_as_it_loads(format, engine, log, tmp_path):
    folder, _ = checkpoint(tmp_path, "qwen2_moe", "plain")
    llm = engine(folder, additional_config={"matmill": {"format": format}})
    assert distance(llm, expected(folder, format)) < limit_for(format)
    assert f"10 run on matmill in {format}" in log[0]
    assert llm.llm_engine.vllm_config.additional_config["matmill"]["version"] == matmill.__version__


def test_an_unknown_option_is_refused(engine, tmp_path):
    with pytest.raises(ValueError, match="takes only a format"):
        engine(checkpoint(tmp_path, "llama", "plain")[0], additional_config={"matmill": {"formt": "int4"}})


def test_layers_that_we_cannot_serve_stay_with_vllm(engine, log, tmp_path, monkeypatch):
    def refusing(arrays, widths, *rest, read=weights.matrix):
        if len(widths) == 3:
            raise ValueError("three parts")
        return read(arrays, widths, *rest)

    monkeypatch.setattr(experts, "activation_of", lambda layer: None)
    monkeypatch.setattr(weights, "matrix", refusing)
    folder, _ = checkpoint(tmp_path, "mixtral", "plain")
    assert distance(engine(folder), expected(folder)) < IN_16_BITS
    assert "2 stay with vLLM (the activation silu)" in log[0]
    assert "2 stay with vLLM (three parts)" in log[0]


@pytest.mark.usefixtures("without_stock_kernels")
@pytest.mark.parametrize("layout", ["plain", "int4", "modelopt", "fp8-tensor"])
def test_new_weights_are_reloaded_in_place(layout, engine, tmp_path):
    (first, old), (second, new) = (checkpoint(tmp_path, "mixtral", layout, seed) for seed in (0, 1))
    llm = engine(first)
    llm.collective_rpc("reload_weights", kwargs={"weights_path": str(second)})
    assert distance(llm, expected(new)) < limit_for(layout) < 1 < distance(llm, expected(old))


def test_batch_invariant_mode_is_ours_too(engine, tmp_path, monkeypatch):
    asked, linear = set(), matmill.linear
    monkeypatch.setattr(settings, "envs", SimpleNamespace(VLLM_BATCH_INVARIANT=True))  # the rest of it needs a GPU
    monkeypatch.setattr(matmill, "linear", lambda *a, **k: asked.add(k["batch_invariant"]) or linear(*a, **k))
    folder, _ = checkpoint(tmp_path, "llama", "plain")
    assert distance(engine(folder), expected(folder)) < IN_16_BITS
    assert asked == {True}


def test_a_compiled_model(engine, tmp_path):
    folder, _ = checkpoint(tmp_path, "llama", "plain")
    llm = engine(folder, enforce_eager=False, additional_config={"matmill": {"format": "int4"}})
    assert distance(llm, expected(folder, "int4")) < IN_16_BITS


@pytest.mark.parametrize("by_expert", [False, True])
def test_two_ranks(by_expert, engine, tmp_path):
    folder, _ = checkpoint(tmp_path, "mixtral", "plain")
    options = {"tensor_parallel_size": 2, "enable_expert_parallel": by_expert}
    llm = engine(folder, additional_config={"matmill": {"format": "int4"}}, **options)
    try:
        assert distance(llm, expected(folder, "int4")) < IN_16_BITS
    finally:
        llm.llm_engine.engine_core.shutdown()


def test_the_entry_point_loads_nothing_of_matmill():
    script = "import sys, _matmill_vllm; assert not {'torch', 'matmill', 'vllm'} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)


def test_one_request_to_the_server(tmp_path):
    folder, decoded = checkpoint(tmp_path, "llama", "int4")
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({str(i): i for i in range(512)}, unk_token="0"))
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    flags = f"--quantization matmill --host 127.0.0.1 --port {port} --enforce-eager"
    flags += " --max-model-len 32 --max-num-batched-tokens 32 --max-num-seqs 2 --kv-cache-memory-bytes 33554432"
    command = [
        sys.executable,
        "-m",
        "vllm.entrypoints.cli.main",
        "serve",
        folder,
        *flags.split(),
        "--gpu-memory-utilization",
        "0.05",
    ]
    body = {"prompt": PROMPT, "max_tokens": 1, "temperature": 0, "logprobs": 0}
    request = urllib.request.Request(
        f"http://127.0.0.1:{port}/v1/completions",
        json.dumps(body).encode(),
        {"Content-Type": "application/json"},
    )
    environment = {name: value for name, value in os.environ.items() if name != "VLLM_ENABLE_V1_MULTIPROCESSING"}
    with subprocess.Popen(command, env=environment) as server:
        try:
            while server.poll() is None and socket.socket().connect_ex(("127.0.0.1", port)):
                time.sleep(1)
            answer = json.load(urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=300))
        finally:
            server.terminate()
    (choice,) = answer["choices"]
    assert abs(choice["logprobs"]["token_logprobs"][0] - expected(decoded)[int(choice["text"])]) < IN_16_BITS
