import copy
import io
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch._dynamo.testing import CompileCounter

import matmill
from reference import operator_calls, relative_error
from tiny_models import assert_logits_match, build, logits, tiny, tokens, transformers, twin_of

WEIGHT_ERRORS = {"bf16": 1e-9, "fp8-tensor": 0.03, "fp8-row": 0.03, "fp8-block": 0.03}


@pytest.mark.parametrize(
    ("kind", "format"),
    [
        *(("qwen2", format) for format in ("bf16", "fp8-tensor", "fp8-row", "fp8-block", "int4", "nvfp4", "mxfp4")),
        ("llama", "int4"),
        ("gpt2", "bf16"),
        ("gpt2", "nvfp4"),
        ("mixtral", "bf16"),
        ("mixtral", "int4"),
        ("qwen3_moe", "nvfp4"),
        ("deepseek_v3", "fp8-block"),
        ("gpt_oss", "bf16"),
        ("gpt_oss", "mxfp4"),
    ],
)
def test_logits_match_the_decoded_weights_twin(kind, format, device):
    model = matmill.convert(tiny(kind, device), format)
    assert set(model.matmill_conversion.kept.values()) <= {"an embedding", "a router"}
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


@pytest.mark.parametrize(("format", "limit"), [("fp8-block", 0.12), ("fp8-row", 0.12), ("nvfp4", 0.4)])
def test_activations_are_quantized_on_request(format, limit, device):
    weight_only = matmill.convert(tiny("qwen3_moe", device), format)
    model = matmill.convert(tiny("qwen3_moe", device), format, quantize_activations=True)
    assert_logits_match(logits(model), logits(weight_only).float(), limit)
    x, ids = torch.randn(3, 128, device=device).bfloat16(), torch.tensor([[0, 3]] * 3, device=device)
    layers = [each.model.layers[0] for each in (model, weight_only)]
    assert 0.01 < relative_error(*(layer.mlp.experts(x, ids, x[:, :2]) for layer in layers)) < limit
    assert 0.01 < relative_error(*(layer.self_attn.o_proj(x) for layer in layers)) < limit


def test_fusing_saves_products_and_changes_no_value():
    fused, apart = (matmill.convert(tiny("qwen2"), "nvfp4", fuse=fuse) for fuse in (True, False))
    assert torch.equal(logits(fused), logits(apart))
    products = [
        sum(op is torch.ops.matmill.run_linear.default for op, _ in operator_calls(lambda model=model: logits(model)))
        for model in (fused, apart)
    ]
    assert products == [2 * 4 + 1, 2 * 7 + 1]
    with ThreadPoolExecutor(2) as threads:
        inputs = [tokens(length=length) for length in range(2, 10)]
        for ids, got in zip(inputs, threads.map(fused, inputs), strict=True):
            assert torch.equal(got.logits, apart(ids).logits)


class Projections(nn.Module):
    def __init__(self):
        super().__init__()
        self.q_proj, self.k_proj, self.v_proj = (nn.Linear(32, 16) for _ in range(3))

    def forward(self, x, y):
        return self.q_proj(x) + 2 * self.k_proj(x) + 3 * self.v_proj(x)


class CrossAttention(Projections):
    def forward(self, x, y):
        return self.q_proj(x) + 2 * self.k_proj(y) + 3 * self.v_proj(y)


class ChangesItsInput(Projections):
    def forward(self, x, y):
        q = self.q_proj(x)
        x.add_(y)
        return q + 2 * self.k_proj(x) + 3 * self.v_proj(x)


class ReadsAWeight(Projections):
    def forward(self, x, y):
        return self.q_proj(x) + 2 * self.k_proj(x) + x @ self.v_proj.weight.T


@pytest.mark.parametrize(
    ("kind", "line"),
    [
        (Projections, "v_proj  fp32, in qkv_proj"),
        (CrossAttention, "not fused: they may get different inputs"),
        (ChangesItsInput, "not fused: they may get different inputs"),
        (ReadsAWeight, "v_proj  kept: the model reads its weight directly"),
    ],
)
def test_only_safe_changes_are_made(kind, line):
    original, (x, y) = kind(), torch.randn(2, 3, 32)
    model = matmill.convert(copy.deepcopy(original))
    assert line in str(model.matmill_conversion)
    torch.testing.assert_close(model(x.clone(), y), original(x.clone(), y))
    torch.testing.assert_close(pickle.loads(pickle.dumps(model))(x.clone(), y), original(x.clone(), y))
    model.q_proj(x)
    torch.testing.assert_close(model.k_proj(x.add_(1)), original.k_proj(x))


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
        "1 model.layers.*.mlp.up_proj int4, in gate_up_proj",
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
    with pytest.raises(RuntimeError, match=r"cannot fuse .*\[128, 5, 128\] rows"):
        model.load_state_dict({key: held_back[key][:5]}, strict=False)
    model.load_state_dict(held_back, strict=False)
    model.save_pretrained(tmp_path)
    assert torch.equal(logits(transformers.AutoModelForCausalLM.from_pretrained(tmp_path)), logits(tiny("qwen2")))


def test_save_pretrained_says_what_to_do_with_quantized_weights(tmp_path):
    with pytest.raises(TypeError, match="matmill quantize"):
        matmill.convert(tiny("llama"), "int4").save_pretrained(tmp_path)


def test_gradients_reach_the_embeddings():
    model = matmill.convert(tiny("mixtral", dtype=torch.float32), "fp8-row")
    gradients = [
        torch.autograd.grad(each(tokens(), labels=tokens()).loss, each.model.embed_tokens.weight)[0]
        for each in (model, twin_of("mixtral", model))
    ]
    assert relative_error(*gradients) < 0.05


@pytest.mark.parametrize("kind", ["mixtral", "gpt_oss"])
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
