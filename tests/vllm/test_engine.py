"""The engine's log-probabilities against those of Transformers with the decoded weights."""

import dataclasses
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
from vllm.model_executor.layers.fused_moe.activation import MoEActivation

import matmill
from _matmill_command import command_path
from checkpoints import checkpoint
from matmill.integrations.serving import weights
from matmill.integrations.vllm import config, experts, settings
from matmill.integrations.vllm.method import tally
from matmill.integrations.vllm.routing import OverlappingRouter

PROMPT = [504, 357, 282, 42, 314, 7, 99, 200]
# Rounding to bf16 moves a log-probability by up to 0.04, rounding activations to FP8 by up to 0.3, and wrong weights
# by 2 or more.
IN_16_BITS, IN_FP8 = 0.08, 0.5


def last_logprobs(model):
    with torch.no_grad():
        return model(torch.tensor([PROMPT])).logits[0, -1].float().log_softmax(-1)


def expected(folder, format=None):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    for name, p in model.named_parameters():
        if format and "proj" in name and p.dim() > 1:
            p.data = matmill.quantize(p.data, format).dequantize()
    return last_logprobs(model)


def distance(llm, reference):
    (output,) = llm.generate({"prompt_token_ids": PROMPT}, SamplingParams(max_tokens=2, logprobs=20), use_tqdm=False)
    return max(abs(found.logprob - reference[token].item()) for token, found in output.outputs[0].logprobs[0].items())


def limit_for(layout):
    return IN_FP8 if layout.startswith(("fp8", "deepseek", "static", "int4-a8")) else IN_16_BITS


@pytest.fixture
def log(monkeypatch):
    lines = []
    monkeypatch.setattr(
        tally,
        "logger",
        SimpleNamespace(info=lambda pattern, words: lines.append(pattern % words), warning_once=lines.append),
    )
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
        ("mixtral", "static-modelopt", "6 run on matmill in fp8-row"),
        ("phi3", "static", "8 run on matmill in fp8-row"),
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
    assert distance(engine(tmp_path / "saved"), last_logprobs(model)) < IN_16_BITS


@pytest.mark.usefixtures("without_stock_kernels")
@pytest.mark.parametrize("weights", ["int4", "mxfp4"])
@pytest.mark.parametrize(
    ("saved", "asked", "run"), [("", None, ""), ("", True, "-a8"), ("-a8", None, "-a8"), ("-a8", False, "")]
)
def test_fp8_activations_follow_the_user_or_else_the_checkpoint(weights, saved, asked, run, engine, log, tmp_path):
    plain, _ = checkpoint(tmp_path, "mixtral", "plain")
    model = transformers.AutoModelForCausalLM.from_pretrained(plain)
    matmill.convert(model, weights + saved)
    model.save_pretrained(tmp_path / "saved")
    llm = engine(tmp_path / "saved", additional_config={"matmill": {"fp8_activations": asked}})
    assert distance(llm, expected(plain, weights)) < (IN_FP8 if run else IN_16_BITS)
    assert f"6 run on matmill in {weights}{run};" in log[0] + ";"
    format = "mxfp4-a16" if weights + run == "mxfp4" else weights + run
    tune(tmp_path / "saved", tmp_path / "tuning.jsonl", *([] if asked is None else ["--format", format]))
    ((calls, hits),) = hits_of(llm, tmp_path / "tuning.jsonl")
    recording = (tmp_path / "calls.jsonl").read_text()
    assert calls == hits > 0, recording
    assert {json.loads(line)["problem"].split()[0] for line in recording.splitlines()} == {"bf16", format}


@pytest.mark.parametrize(
    ("family", "format", "count"), [("qwen2_moe", "int4", 10), ("llama", "fp8-row", 8), ("mixtral", "int4-a8", 6)]
)
def test_a_plain_checkpoint_is_quantized_as_it_loads(family, format, count, engine, log, tmp_path, monkeypatch):
    def counting(w, format, quantize=matmill.quantize):
        held = (p for layer in tally._places if "proj" in getattr(layer, "prefix", "") for p in layer.parameters())
        plain_matrices.append(sum(p.dim() > 1 and p.dtype == torch.bfloat16 and not p.is_meta for p in held))
        return quantize(w, format)

    folder, _ = checkpoint(tmp_path, family, "plain")
    reference, plain_matrices = expected(folder, format.removesuffix("-a8")), []
    monkeypatch.setattr(matmill, "quantize", counting)
    llm = engine(folder, additional_config={"matmill": {"format": format}})
    assert distance(llm, reference) < limit_for(format)
    assert f"{count} run on matmill in {format}" in log[0]
    assert (len(plain_matrices) >= count, max(plain_matrices)) == (True, 1)
    assert llm.llm_engine.vllm_config.additional_config["matmill"]["version"] == matmill.__version__


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"formt": "int4"}, "takes only a format"),
        ({"fp8_activations": "no"}, "true or false"),
        ({"fp8_activations": True}, "name int4-a8"),
    ],
)
def test_a_wrong_option_is_refused(options, said, engine, tmp_path):
    with pytest.raises(ValueError, match=said):
        engine(checkpoint(tmp_path, "llama", "plain")[0], additional_config={"matmill": options})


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


def experts_layer(activation, **fields):
    moe = dataclasses.make_dataclass("Config", [(name, object, None) for name in ("moe_parallel_config", *fields)])
    parallel = SimpleNamespace(use_all2all_kernels=False, enable_eplb=False)
    swiglu = dict.fromkeys(("swiglu_alpha", "swiglu_limit", "swiglu_beta"))
    return SimpleNamespace(activation=activation, moe_config=moe(parallel, **fields), **swiglu)


def test_unknown_activations_and_fields_keep_experts_with_vllm():
    def refusal(activation, **fields):
        method = type("UnquantizedFusedMoEMethod", (), {})()
        return experts.refusal(method, experts_layer(activation, **fields), SimpleNamespace(has_adapters=False))

    refused = {each.value: why for each in MoEActivation if (why := refusal(each))}
    assert refused == {name: f"the activation {name}" for name in refused}
    assert refused.keys() == {"relu2", "situ", "swiglustep"} & {each.value for each in MoEActivation}
    assert refusal(MoEActivation.SILU, gain=None) is None
    assert refusal(MoEActivation.SILU, gain=2.0) == "the field gain"


def test_changed_hooks_are_named(engine, tmp_path, monkeypatch):
    monkeypatch.setattr(settings, "envs", SimpleNamespace())
    with pytest.raises(RuntimeError, match=r"supports vLLM 0\.26 to .*VLLM_BATCH_INVARIANT"):
        engine(checkpoint(tmp_path, "llama", "plain")[0])


def test_another_gpu_gets_only_the_layers_that_we_quantize(engine, log, tmp_path, monkeypatch):
    other = SimpleNamespace(is_cpu=lambda: False, is_device_capability=lambda _: False)
    monkeypatch.setattr(config, "current_platform", other)
    engine(checkpoint(tmp_path, "llama", "plain")[0], additional_config={"matmill": {"format": "int4"}})
    assert log[-1] == "Layers: 8 run on matmill in int4; 1 stay with vLLM (this GPU)"


@pytest.mark.usefixtures("without_stock_kernels")
@pytest.mark.parametrize("layout", ["plain", "int4", "modelopt", "static", "static-compressed"])
def test_new_weights_are_reloaded_in_place(layout, engine, tmp_path):
    (first, old), (second, new) = (checkpoint(tmp_path, "mixtral", layout, seed) for seed in (0, 1))
    llm = engine(first)
    llm.collective_rpc("reload_weights", kwargs={"weights_path": str(second)})
    assert distance(llm, expected(new)) < limit_for(layout) < 1 < distance(llm, expected(old))


def test_new_plain_weights_are_quantized_again(engine, tmp_path):
    first, second = (checkpoint(tmp_path, "mixtral", "plain", seed)[0] for seed in (0, 1))
    llm = engine(first, additional_config={"matmill": {"format": "int4"}})
    (addresses,) = llm.apply_model(lambda model: [p.untyped_storage().data_ptr() for p in model.parameters()])
    llm.collective_rpc("reload_weights", kwargs={"weights_path": str(second)})
    assert distance(llm, expected(second, "int4")) < IN_16_BITS
    assert sorted(addresses) == llm.apply_model(lambda model: sorted(p.data_ptr() for p in model.parameters()))[0]


@pytest.mark.gpu
@pytest.mark.parametrize("family", ["mixtral", "qwen2_moe", "gpt_oss"])
def test_hopper_routes_with_our_kernel_and_can_return_its_choices(family, engine, tmp_path):
    folder, _ = checkpoint(tmp_path, family, "plain")
    llm = engine(folder, enable_return_routed_experts=True)
    assert distance(llm, expected(folder)) < IN_16_BITS
    (routers,) = llm.apply_model(lambda model: [getattr(module, "router", None) for module in model.modules()])
    is_hopper = torch.cuda.get_device_capability() == (9, 0)
    assert sum(isinstance(router, OverlappingRouter) for router in routers) == 2 * is_hopper
    (output,) = llm.generate({"prompt_token_ids": PROMPT}, SamplingParams(max_tokens=1), use_tqdm=False)
    assert torch.tensor(output.outputs[0].routed_experts).sort().values.tolist() == [[[0, 1, 2, 3]] * 2] * len(PROMPT)


@pytest.mark.gpu
def test_graphs_outlast_sleep_and_a_reload(engine, tmp_path):
    def decoded():
        sampling = SamplingParams(temperature=0, max_tokens=4, logprobs=0)
        (output,) = llm.generate({"prompt_token_ids": PROMPT}, sampling, use_tqdm=False)
        return [{token: found.logprob for token, found in step.items()} for step in output.outputs[0].logprobs]

    first, second = (checkpoint(tmp_path, "qwen2_moe", "plain", seed)[0] for seed in (0, 1))
    llm = engine(first, enforce_eager=False, enable_sleep_mode=True, additional_config={"matmill": {"format": "int4"}})
    before = decoded()
    llm.sleep(level=1)
    llm.wake_up()
    assert decoded() == before
    for folder in (second, first):
        llm.sleep(level=2)
        llm.wake_up()
        llm.collective_rpc("reload_weights", kwargs={"weights_path": str(folder)})
        assert distance(llm, expected(folder, "int4")) < IN_16_BITS
    assert decoded() == before


def tune(folder, path, *flags):
    brief = ["--tokens", "8", "--window-ms", "0", "--rest-ms", "0", "--windows", "5", "--quiet"]
    subprocess.run([command_path(), "tune", "--model", folder, "-o", path, *brief, *flags], check=True)


def hits_of(llm, path):
    """Of each rank, on a prompt and a step. Calls that missed would be among those in the recording."""

    def start(worker):
        matmill.use_tuning(path)
        matmill.record_problems(path.with_name("calls.jsonl"))

    def end(worker):
        calls, hits = matmill.tuning_hits()
        matmill.use_tuning(None)
        matmill.record_problems(None)
        return calls, hits

    llm.collective_rpc(start)
    llm.generate({"prompt_token_ids": PROMPT}, SamplingParams(max_tokens=2), use_tqdm=False)
    return llm.collective_rpc(end)


@pytest.mark.usefixtures("without_stock_kernels")
@pytest.mark.parametrize(
    ("family", "layout"),
    [("llama", "awq"), ("qwen2_moe", "fp8-tensor"), ("mixtral", "static"), ("mixtral", "nvfp4"), ("gpt_oss", "blocks")],
)
def test_tuning_a_model_serves_every_call(family, layout, engine, tmp_path):
    folder, _ = checkpoint(tmp_path, family, layout)
    tune(folder, tmp_path / "tuning.jsonl")
    ((calls, hits),) = hits_of(engine(folder), tmp_path / "tuning.jsonl")
    assert calls == hits > 0, (tmp_path / "calls.jsonl").read_text()


def test_batch_invariant_mode_is_ours_too(engine, tmp_path, monkeypatch):
    asked, linear = set(), matmill.linear
    monkeypatch.setattr(settings, "envs", SimpleNamespace(VLLM_BATCH_INVARIANT=True))  # the rest of it needs a GPU
    monkeypatch.setattr(matmill, "linear", lambda *a, **k: asked.add(k["batch_invariant"]) or linear(*a, **k))
    folder, _ = checkpoint(tmp_path, "llama", "plain")
    assert distance(engine(folder), expected(folder)) < IN_16_BITS
    assert asked == {True}


def test_a_compiled_model_has_swiglu_within_its_products(engine, tmp_path):
    folder, _ = checkpoint(tmp_path, "llama", "plain")
    ungraphed = {"enforce_eager": False, "compilation_config": {"cudagraph_mode": "NONE"}}
    llm = engine(folder, additional_config={"matmill": {"format": "int4"}}, **ungraphed)
    assert distance(llm, expected(folder, "int4")) < IN_16_BITS
    tune(folder, tmp_path / "tuning.jsonl", "--format", "int4")
    assert hits_of(llm, tmp_path / "tuning.jsonl") == [(18, 18)]
    gate_and_up = [line for line in (tmp_path / "calls.jsonl").read_text().splitlines() if "n=512 k=256" in line]
    assert [line for line in gate_and_up if "activation=swiglu" in line] == gate_and_up != []


@pytest.mark.parametrize("by_expert", [False, True])
def test_two_ranks(by_expert, engine, tmp_path):
    folder, _ = checkpoint(tmp_path, "mixtral", "plain")
    options = {"tensor_parallel_size": 2, "enable_expert_parallel": by_expert}
    llm = engine(folder, additional_config={"matmill": {"format": "int4"}}, **options)
    try:
        assert distance(llm, expected(folder, "int4")) < IN_16_BITS
        tune(folder, tmp_path / "tuning.jsonl", "--format", "int4", "--tp", "2", "--ep", "2" if by_expert else "1")
        assert hits_of(llm, tmp_path / "tuning.jsonl") == [(14, 14)] * 2
        second, _ = checkpoint(tmp_path, "mixtral", "plain", seed=1)
        llm.collective_rpc("reload_weights", kwargs={"weights_path": str(second)})
        assert distance(llm, expected(second, "int4")) < IN_16_BITS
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
