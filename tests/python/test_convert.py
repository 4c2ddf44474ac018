import copy
import io
import re

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounter

import matmill
from reference import relative_error
from tiny_models import assert_logits_match, build, logits, tiny, tokens, transformers, twin_of

WEIGHT_ERRORS = {"bf16": 1e-9, "fp8-tensor": 0.03, "fp8-row": 0.03, "fp8-block": 0.03, "mxfp8": 0.03}


@pytest.mark.parametrize(
    ("kind", "format"),
    [
        *(
            ("qwen2", format)
            for format in ("bf16", "fp8-tensor", "fp8-row", "fp8-block", "mxfp8", "int4", "nvfp4", "mxfp4")
        ),
        ("llama", "int4"),
        ("gpt2", "bf16"),
        ("gpt2", "nvfp4"),
        ("mixtral", "bf16"),
        ("mixtral", "int4"),
        ("qwen3_moe", "nvfp4"),
        ("qwen3_moe", "mxfp8"),
        ("deepseek_v3", "fp8-block"),
        ("gpt_oss", "bf16"),
        ("gpt_oss", "mxfp4"),
        ("gpt_oss", "fp8-block"),
        ("llama4_text", "fp8-row"),
        *((kind, "int4") for kind in ("phi3", "gemma3_text", "lfm2", "jamba", "falcon", "bert", "t5", "llava")),
    ],
)
def test_logits_match_the_decoded_weights_twin(kind, format, device):
    model = matmill.convert(tiny(kind, device), format)
    for name, reason in model.matmill_conversion.kept.items():
        assert "Linear" not in type(model.get_submodule(name)).__name__ or re.search("router|float32|directly", reason)
    assert set(model.matmill_conversion.converted.values()) == {format, "bf16"}
    twin = twin_of(kind, model)
    for name, original in tiny(kind, device).state_dict().items():
        if original.any():
            assert relative_error(twin.state_dict()[name], original) < WEIGHT_ERRORS.get(format, 0.13), name
    assert_logits_match(logits(model), logits(twin))


@pytest.mark.parametrize("kind", ["llama", "gpt2", "mixtral", "gpt_oss"])
def test_a_float32_model_is_unchanged_and_can_be_quantized(kind):
    expected = logits(tiny(kind, dtype=torch.float32))
    assert relative_error(logits(matmill.convert(tiny(kind, dtype=torch.float32))), expected) < 1e-5
    model = matmill.convert(tiny(kind, dtype=torch.float32), "int4")
    assert logits(model).dtype == torch.float32
    assert_logits_match(logits(model), logits(twin_of(kind, model)))


@pytest.mark.parametrize(("format", "limit"), [("fp8-block", 0.12), ("fp8-row", 0.12), ("mxfp8", 0.12), ("nvfp4", 0.4)])
def test_activations_are_quantized_on_request(format, limit, device):
    weight_only = matmill.convert(tiny("qwen3_moe", device), format)
    model = matmill.convert(tiny("qwen3_moe", device), format, quantize_activations=True)
    assert_logits_match(logits(model), logits(weight_only).float(), limit)
    x, ids = torch.randn(3, 128, device=device).bfloat16(), torch.tensor([[0, 3]] * 3, device=device)
    layers = [each.model.layers[0] for each in (model, weight_only)]
    assert 0.01 < relative_error(*(layer.mlp.experts(x, ids, x[:, :2]) for layer in layers)) < limit
    assert 0.01 < relative_error(*(layer.self_attn.o_proj(x) for layer in layers)) < limit


def test_options_skipping_and_the_account():
    model, original = tiny("llama"), tiny("llama").model.layers[1].self_attn.o_proj.weight
    model.model.layers[1].self_attn.k_proj.register_forward_hook(lambda *_: None)
    matmill.convert(model, "int4", group_size=32, asymmetric=True, skip=["*.layers.0", "*.down_proj"])
    expected = matmill.quantize(original, "int4", group_size=32, asymmetric=True).dequantize()
    assert torch.equal(model.model.layers[1].self_attn.o_proj.weight.dequantize(), expected)
    assert model.lm_head.weight is model.model.embed_tokens.weight
    assert type(model.model.layers[0].mlp.up_proj) is nn.Linear

    matmill.convert(model, "nvfp4", scale_rule="static_6", skip="*.layers.0")
    assert torch.equal(
        model.model.layers[1].mlp.down_proj.weight.dequantize(),
        matmill.quantize(
            tiny("llama").model.layers[1].mlp.down_proj.weight, "nvfp4", scale_rule="static_6"
        ).dequantize(),
    )
    lines = {" ".join(line.split()) for line in str(model.matmill_conversion).splitlines()}
    assert lines >= {
        "1 model.layers.*.self_attn.k_proj kept: it has hooks",
        "1 model.layers.*.mlp.up_proj int4, in gate_up_proj, with SwiGLU",
        "1 model.layers.*.mlp.down_proj nvfp4",
        "1 model.layers.*.mlp.down_proj kept: skip",
        "1 lm_head bf16",
    }
    assert matmill.convert(tiny("llama"), "int4", quantize_head=True).lm_head.weight.format == "int4"


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"format": "fp8_row"}, "did you mean 'fp8-row'"),
        ({"format": "int4", "group_size": 48}, "group_size is 48"),
        ({"format": "int4", "scale_rule": "mse"}, "rule"),
        ({"format": "bf16", "asymmetric": True}, "only to a quantized format"),
        ({"format": "int4", "quantize_activations": True}, "only to FP8 and FP4"),
        ({"format": "nvfp4", "quantize_activations": True, "batch_invariant": True}, "scale from the whole batch"),
        ({"format": "int4", "skip": "down_proj"}, "matches no module"),
        ({"format": "int4", "skip": "*"}, "no layer to convert"),
        ({"checkpoint": "no/such/folder"}, "no/such/folder"),
    ],
)
def test_bad_arguments_leave_the_model_alone(arguments, message):
    model = tiny("llama")
    with pytest.raises(ValueError, match=message):
        matmill.convert(model, **arguments)
    assert repr(model) == repr(tiny("llama"))


@pytest.mark.parametrize(
    ("kind", "format"), [("qwen2", "nvfp4"), ("qwen2", "fp8-block"), ("gpt2", "int4"), ("gpt_oss", "mxfp4")]
)
def test_state_survives_saving_copying_and_moving(kind, format, device):
    model, file = matmill.convert(tiny(kind), format, device=device), io.BytesIO()
    torch.save(model.state_dict(), file)
    for assign in (False, True):
        other = matmill.convert(build(kind), format).to(device)
        other.load_state_dict(torch.load(io.BytesIO(file.getvalue())), assign=assign)
        assert torch.equal(logits(other), logits(model))
        assert list(map(repr, filter(is_quantized, other.parameters()))) == list(
            map(repr, filter(is_quantized, model.parameters()))
        )
    duplicate, expected = copy.deepcopy(model), logits(model)
    model.load_state_dict(matmill.convert(build(kind), format).state_dict())
    assert torch.equal(logits(duplicate), expected)
    assert not torch.equal(logits(model), expected)


def is_quantized(t):
    return isinstance(t, matmill.QuantizedTensor)


def test_a_plain_conversion_exchanges_state_with_the_original(tmp_path):
    model = matmill.convert(build("qwen2"), "bf16")
    state = tiny("qwen2").state_dict()
    key = "model.layers.1.self_attn.k_proj.weight"
    held_back = {key: state.pop(key)}
    assert model.load_state_dict(state, strict=False) == ([key], [])
    with pytest.raises(RuntimeError, match=r"size mismatch for .*k_proj"):
        model.load_state_dict({key: held_back[key][:5]}, strict=False)
    model.load_state_dict(held_back, strict=False)
    model.save_pretrained(tmp_path)
    assert torch.equal(logits(transformers.AutoModelForCausalLM.from_pretrained(tmp_path)), logits(tiny("qwen2")))


def test_an_interrupted_conversion_leaves_the_model_alone(monkeypatch):
    model, remaining = tiny("qwen2"), list(range(9))

    def quantize_a_few(*arguments, **keywords):
        if not remaining.pop():
            raise KeyboardInterrupt
        return matmill.quantize(*arguments, **keywords)

    monkeypatch.setattr("matmill._models.encoder.quantize", quantize_a_few)
    with pytest.raises(KeyboardInterrupt):
        matmill.convert(model, "int4")
    assert repr(model) == repr(tiny("qwen2"))
    assert torch.equal(logits(model), logits(tiny("qwen2")))


def test_a_layer_that_needs_float32_keeps_it(tmp_path):
    original = tiny("t5", dtype=torch.float32)
    original.encoder.block[0].layer[1].DenseReluDense.wo.weight.data *= 1e5  # its results overflow float16
    original.save_pretrained(tmp_path)
    loaded = type(original).from_pretrained(tmp_path, dtype=torch.float16)
    expected = logits(loaded)
    with torch.device("meta"):
        empty = build("t5", torch.float16)
    for model in (matmill.convert(loaded, "fp16"), matmill.convert(empty, "fp16", checkpoint=tmp_path)):
        assert relative_error(logits(model), expected) < 0.005


def test_our_trainable_layer_is_converted_too():
    model = nn.Sequential(matmill.nn.Linear(128, 128, fp8="delayed"), matmill.nn.Linear(128, 64))
    assert matmill.convert(model, "fp8-row").matmill_conversion.converted == {"0": "fp8-row", "1": "fp8-row"}


def test_the_footprint_counts_stored_bytes():
    plain, model = tiny("qwen2"), matmill.convert(tiny("qwen2"), "int4")
    weights = sum(p.numel() for name, p in plain.named_parameters() if name.endswith("proj.weight"))
    assert plain.get_memory_footprint() - model.get_memory_footprint() == weights * (2 - 1 / 2 - 2 / 128)


@pytest.mark.parametrize("kind", ["qwen2", "mixtral"])
@pytest.mark.parametrize("format", [None, "bf16", "int4"])
def test_layers_follow_autocast(kind, format, device):
    model = matmill.convert(tiny(kind, device, torch.float32), format)
    twin, x = twin_of(kind, model), torch.randn(3, 128, device=device)
    for dtype in (torch.bfloat16, torch.float16):
        with torch.autocast(device, dtype):
            assert model.model.layers[0].self_attn.q_proj(x).dtype == logits(model).dtype == dtype
            assert_logits_match(logits(model), logits(twin).float(), 0.04)


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        ("qwen2", {"format": "nvfp4", "scale_rule": "static_6"}),
        ("qwen2", {"format": "fp8-tensor"}),
        ("gpt2", {"format": "int4", "group_size": 32, "asymmetric": True}),
        ("gpt_oss", {"format": "mxfp4"}),
    ],
)
def test_new_plain_weights_are_quantized_in_place(kind, options, device):
    model = matmill.convert(build(kind), device=device, **options)
    addresses = [p.codes.data_ptr() for p in filter(is_quantized, model.parameters())]
    model.load_state_dict(tiny(kind).state_dict())
    assert torch.equal(logits(model), logits(matmill.convert(tiny(kind), device=device, **options)))
    assert addresses == [p.codes.data_ptr() for p in filter(is_quantized, model.parameters())]


@pytest.mark.parametrize("kind", ["qwen2", "mixtral"])
def test_every_product_can_be_batch_invariant(kind, tmp_path, device):
    model = matmill.convert(tiny(kind, device), "int4", batch_invariant=True)
    mlp, x = model.model.layers[0].mlp, torch.randn(1, 300, 128, device=device).bfloat16()
    with torch.no_grad():
        assert torch.equal(mlp(x[:, :1]), mlp(x)[:, :1])
    calls = recorded_calls(model, tmp_path)
    assert calls
    assert all("batch-invariant" in call for call in calls)


def recorded_calls(model, folder):
    matmill.record_problems(folder / "calls.jsonl")
    logits(model)
    matmill.record_problems(None)
    return [line for line in (folder / "calls.jsonl").read_text().splitlines() if '"problem"' in line]


def test_no_layer_promises_that_its_weight_is_constant(tmp_path):
    calls = recorded_calls(matmill.convert(tiny("deepseek_v3"), "int4"), tmp_path)
    assert calls
    assert not any("constant-weights" in call for call in calls)


@pytest.mark.gpu
@pytest.mark.parametrize("format", ["bf16", "fp8-row", "int4"])
@torch.no_grad()
def test_a_call_sees_the_write_queued_just_before_it(format):
    x, plain = torch.randn(1, 1024, device="cuda").bfloat16(), torch.randn(2, 512, 1024, device="cuda").bfloat16()
    versions = [w if format == "bf16" else matmill.quantize(w, format) for w in plain]
    expected = [matmill.linear(x, w) for w in versions]
    model = matmill.convert(nn.Sequential(nn.Linear(1024, 512, False, "cuda", torch.bfloat16)), format)
    model(x)
    torch.cuda._sleep(200_000_000)  # so that all the calls wait in the queue
    results = []
    for turn in range(100):
        matmill.pack(versions[turn % 2], out=model[0].weight)
        results.append(model(x))
    assert max(relative_error(y, expected[turn % 2]) for turn, y in enumerate(results)) < 0.01


def test_an_unfrozen_quantized_weight_is_refused():
    model = matmill.convert(tiny("qwen2"), "int4").requires_grad_(True)
    with pytest.raises((RuntimeError, ValueError), match="gradient"):
        model(tokens(), labels=tokens()).loss.backward()


def test_gradients_reach_the_embeddings():
    model = matmill.convert(tiny("mixtral", dtype=torch.float32), "fp8-row")
    gradients = [
        torch.autograd.grad(each(tokens(), labels=tokens()).loss, each.model.embed_tokens.weight)[0]
        for each in (model, twin_of("mixtral", model))
    ]
    assert relative_error(*gradients) < 0.05


@pytest.mark.parametrize("kind", ["deepseek_v3", "gpt_oss"])
def test_one_graph_holds_the_whole_model(kind, device):
    torch.compiler.reset()
    model = matmill.convert(tiny(kind, device), "int4")
    how = {"backend": "aot_eager"} if device == "cpu" else {"mode": "reduce-overhead"}
    compiled, expected = torch.compile(model, fullgraph=True, **how), logits(model).float()
    for _ in range(3):  # on a GPU: warming up, capturing and replaying
        assert_logits_match(logits(compiled), expected)


def test_layers_share_one_compilation():
    torch.compiler.reset()
    model, counter = matmill.convert(tiny("qwen2"), "int4"), CompileCounter()
    expected = logits(model)
    for layer in model.model.layers:
        layer.compile(backend=counter, fullgraph=True)
    assert torch.equal(logits(model), expected)
    assert counter.frame_count == 1


@pytest.mark.gpu
@pytest.mark.parametrize("kind", ["mixtral", "gpt_oss"])
@torch.no_grad()
def test_a_cuda_graph_follows_new_inputs(kind):
    layer = matmill.convert(tiny(kind, "cuda"), "int4").model.layers[0]
    x, graph = torch.randn(1, 4, 128, device="cuda").bfloat16(), torch.cuda.CUDAGraph()
    rotation = [torch.rand(1, 4, 32 if kind == "gpt_oss" else 64, device="cuda").bfloat16() for _ in range(2)]
    layer(x, position_embeddings=rotation)
    with torch.cuda.graph(graph):
        y = layer(x, position_embeddings=rotation)
    x.normal_()
    graph.replay()
    assert relative_error(y, layer(x, position_embeddings=rotation)) < 0.01


def test_nvfp4_searches_unless_a_rule_is_named():
    layer = torch.nn.Linear(256, 64, bias=False, dtype=torch.bfloat16)
    for given, used in ((None, "search"), ("mse", "mse")):
        model = matmill.convert(torch.nn.Sequential(copy.deepcopy(layer)), "nvfp4", scale_rule=given)
        expected = matmill.quantize(layer.weight.detach(), "nvfp4", scale_rule=used)
        assert torch.equal(model[0].weight.dequantize(), expected.dequantize())
