"""Models as the real SGLang builds and loads them, layer by layer against Transformers with the decoded weights.

Its attention and its scheduler need compiled kernels, which it has for no ordinary CPU. See scripts/test-sglang.
"""

import logging

import pytest
import torch
import transformers
from sglang.srt.configs.device_config import DeviceConfig
from sglang.srt.configs.load_config import LoadConfig
from sglang.srt.configs.model_config import ModelConfig
from sglang.srt.distributed import init_distributed_environment, initialize_model_parallel
from sglang.srt.layers.moe.fused_moe_triton import FusedMoE
from sglang.srt.layers.moe.topk import StandardTopKOutput
from sglang.srt.layers.quantization import marlin_utils
from sglang.srt.model_loader.loader import DefaultModelLoader
from sglang.srt.plugins import load_plugins
from sglang.srt.runtime_context import SpawnRanks, publish
from sglang.srt.server_args import ServerArgs

from checkpoints import checkpoint
from matmill.integrations.sglang.config import PlainConfig

CPU = torch.device("cpu")


@pytest.fixture(scope="module", autouse=True)
def _one_rank(tmp_path_factory):
    load_plugins()
    arguments = ServerArgs(model_path="dummy", quantization="matmill", max_prefill_tokens=8, chunked_prefill_size=8)
    publish(arguments, role="test", ranks=SpawnRanks(world_rank=0))
    store = (tmp_path_factory.mktemp("ranks") / "store").as_uri()
    init_distributed_environment(world_size=1, rank=0, local_rank=0, distributed_init_method=store, backend="gloo")
    initialize_model_parallel(backend="gloo")


@pytest.fixture(autouse=True)
def _as_on_hopper(monkeypatch, caplog):
    """The stock methods ask which GPU they are for."""
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: (9, 0))
    monkeypatch.setattr(marlin_utils, "_is_cuda", True)
    monkeypatch.setattr(marlin_utils, "get_device_capability", lambda: (9, 0))
    caplog.set_level(logging.INFO, "sglang.matmill")


def loaded(folder):
    config = ModelConfig(str(folder), trust_remote_code=False, dtype="bfloat16", quantization="matmill")
    return DefaultModelLoader(LoadConfig()).load_model(model_config=config, device_config=DeviceConfig("cpu"))


def update(model, folder):
    loader, config = DefaultModelLoader(LoadConfig()), ModelConfig(str(folder), trust_remote_code=False)
    loader.restore_weights_before_loading(model, CPU)
    loader.load_weights(model=model, model_config=config, device_config=DeviceConfig("cpu"))


def error(found, expected):
    return float((found.float() - expected).norm() / expected.norm())


@torch.no_grad()
def worst_error(model, decoded):
    ours = model.model.layers[1]
    theirs = transformers.AutoModelForCausalLM.from_pretrained(decoded, dtype=torch.float32).model.layers[1]
    x = torch.randn(5, 256).bfloat16()
    qkv = torch.cat([getattr(theirs.self_attn, f"{name}_proj")(x.float()) for name in "qkv"], -1)
    errors = [error(ours.self_attn.qkv_proj(x)[0], qkv)]
    if hasattr(theirs.mlp, "experts"):
        routes = torch.rand(5, 4).topk(2)
        found = ours.mlp.experts(x, StandardTopKOutput(routes.values, routes.indices.int(), None))
        return max(*errors, error(found, theirs.mlp.experts(x.float(), routes.indices, routes.values)))
    return max(*errors, error(ours.mlp.down_proj(x)[0], theirs.mlp.down_proj(x.float())))


def limit_for(layout):
    """Rounding to bf16 costs under 1%, and to FP8 3% in each of up to three factors."""
    return 0.07 if layout.startswith(("fp8", "deepseek", "static")) else 0.01


@pytest.mark.parametrize(
    ("family", "layout", "said"),
    [
        ("llama", "plain", "8 run on matmill in 16 bits"),
        ("llama", "int4", "8 run on matmill in int4"),
        ("llama", "fp8-row", "8 run on matmill in fp8-row"),
        ("llama", "awq", "8 run on matmill in int4"),
        ("llama", "gptq", "8 run on matmill in int4"),
        ("qwen2_moe", "plain", "10 run on matmill in 16 bits"),
        ("qwen2_moe", "deepseek", "10 run on matmill in fp8-block"),
        ("qwen2_moe", "static", "10 run on matmill in fp8-row"),
    ],
)
def test_a_checkpoint_is_served(family, layout, said, tmp_path, caplog):
    folder, decoded = checkpoint(tmp_path, family, layout)
    assert worst_error(loaded(folder), decoded) < limit_for(layout)
    assert f"Layers: {said}" in caplog.text


@pytest.mark.parametrize("layout", ["plain", "deepseek"])
def test_weights_are_updated_in_place(layout, tmp_path):
    (first, _), (second, new) = (checkpoint(tmp_path, "qwen2_moe", layout, seed) for seed in (0, 1))
    model = loaded(first)
    update(model, second)
    assert worst_error(model, new) < limit_for(layout)


def test_packed_weights_refuse_an_update(tmp_path):
    folder, _ = checkpoint(tmp_path, "llama", "int4")
    model = loaded(folder)
    with pytest.raises(RuntimeError, match="cannot be updated"):
        update(model, folder)
    with pytest.raises(RuntimeError, match="cannot be updated"):
        model.load_weights([("model.layers.0.mlp.up_proj.weight_packed", torch.zeros(256, 32, dtype=torch.int32))])


@pytest.mark.parametrize(("family", "layout"), [("llama", "modelopt"), ("mixtral", "plain")])
def test_a_model_that_would_suffer_is_refused(family, layout, tmp_path):
    folder, _ = checkpoint(tmp_path, family, layout)
    with pytest.raises(ValueError, match="drop the flag"):
        loaded(folder)


def experts(**fields):
    layer = FusedMoE(4, 64, 32, 0, top_k=2, params_dtype=torch.bfloat16, quant_config=PlainConfig(), **fields)
    return layer, hasattr(layer.quant_method, "stock")


@pytest.mark.parametrize("fields", [{"activation": "situ"}, {"swiglu_limit": 10.0}, {"with_bias": True}])
def test_experts_that_we_lack_stay_with_sglang(fields):
    assert not experts(**fields)[1]


def test_the_routed_scaling_factor_applies():
    x, routes, results = torch.randn(3, 64).bfloat16(), torch.rand(3, 4).topk(2), []
    for factor in (None, 2.0):
        layer, is_ours = experts(routed_scaling_factor=factor)
        assert is_ours
        for w in (layer.w13_weight, layer.w2_weight):
            w.data.normal_(generator=torch.Generator().manual_seed(0))
        layer.quant_method.process_weights_after_loading(layer)
        results.append(layer(x, StandardTopKOutput(routes.values, routes.indices.int(), None)))
    assert torch.equal(results[1], 2 * results[0])
    assert results[0].any()
