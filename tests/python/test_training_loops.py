"""FP8 layers in real models, with Transformers, peft, DDP and FSDP2."""

import copy
import json
from datetime import timedelta
from pathlib import Path

import pytest
import torch
from torch import distributed, nn

import matmill
from reference import operator_calls, relative_error
from tiny_models import tiny, twin_of

RECIPES = ["current", "delayed", "block"]
TOKENS = torch.arange(96).view(4, 24) * 7 % 96


def gradients(model, *batches):
    model.zero_grad()
    for tokens in batches:
        (model(tokens, labels=tokens, use_cache=False).loss / len(batches)).backward()
    return torch.cat([p.grad.flatten() for p in model.parameters() if p.grad is not None])


def fp8_layers(model):
    return {name for name, module in model.named_modules() if isinstance(module, matmill.nn.Linear)}


@pytest.mark.parametrize("kind", ["llama", "qwen2", "mixtral", "deepseek_v3"])
@pytest.mark.parametrize("fp8", RECIPES)
def test_a_converted_model_keeps_its_parameters_and_their_gradients(device, kind, fp8):
    stock, model, tokens = (
        tiny(kind, device, torch.float32).train(),
        tiny(kind, device, torch.float32),
        TOKENS.to(device),
    )
    parameters = list(model.parameters())
    assert matmill.nn.convert(model.train(), fp8) is model
    assert all(new is old for new, old in zip(model.parameters(), parameters, strict=True))
    assert list(model.state_dict()) == list(stock.state_dict())
    model.load_state_dict(stock.state_dict())
    assert "model.layers.1.self_attn.o_proj" in fp8_layers(model)
    assert "lm_head" not in fp8_layers(model)
    twin, accumulated = copy.deepcopy(model), gradients(model, *tokens.chunk(2))
    assert 0.01 < relative_error(accumulated, gradients(stock, tokens)) < 0.35
    twin.gradient_checkpointing_enable()
    assert relative_error(gradients(twin, *tokens.chunk(2)), accumulated) < 1e-3


@pytest.mark.parametrize("fp8", RECIPES)
def test_a_model_compiles_whole(device, fp8):
    torch.compiler.reset()
    models = [matmill.nn.convert(tiny("llama", device, torch.float32).train(), fp8) for _ in range(2)]
    models[1].model.layers[0].mlp.compile(fullgraph=True, backend="inductor" if device == "cuda" else "aot_eager")
    for _ in range(2):
        assert relative_error(*(gradients(model, TOKENS.to(device)) for model in models)) < 0.05


@pytest.mark.parametrize(
    ("kind", "fp8"), [*(("llama", fp8) for fp8 in RECIPES), ("gpt_oss", "block"), ("llama4_text", "block")]
)
def test_a_trained_model_goes_on_to_inference(kind, fp8):
    trained, stock = matmill.nn.convert(tiny(kind).train(), fp8), tiny(kind)
    gradients(trained, TOKENS)
    with torch.no_grad():
        got, expected = (matmill.convert(model.eval(), "fp8-block")(TOKENS).logits for model in (trained, stock))
    assert torch.equal(got, expected)


def expert_block(model):
    """The last one, router included."""
    name = [name for name, _ in model.named_modules() if name.endswith(".experts")][-1]
    return model.get_submodule(name.removesuffix(".experts"))


def block_gradients(block, x, run=None, autocast=None):
    x = x.detach().requires_grad_()
    block.zero_grad()
    with torch.autocast(x.device.type, autocast, enabled=autocast is not None):
        out = (block if run is None else run)(x)
    (out[0] if isinstance(out, tuple) else out).float().view(x.shape).mul(x.detach().flip(-1)).sum().backward()
    return {"x": x.grad} | {name: p.grad for name, p in block.named_parameters() if p.grad is not None}


@pytest.mark.parametrize("kind", ["qwen3_moe", "deepseek_v3", "gpt_oss", "llama4_text", "nemotron_h"])
@pytest.mark.parametrize("fp8", [None, "block"])
def test_a_familys_experts_have_autograds_gradients(device, kind, fp8):
    stock, model = (tiny(kind, device, torch.float32).train() for _ in range(2))
    stock.set_experts_implementation("eager")
    block, x = expert_block(matmill.nn.convert(model, fp8)), torch.randn(2, 12, 128, device=device)
    if kind == "gpt_oss":  # rounding would move sums across its clamp
        block.experts.limit = expert_block(stock).experts.limit = 7.0
    runs = [op.name() for op, _ in operator_calls(lambda: block_gradients(block, x, autocast=torch.bfloat16))]
    assert f"matmill::run_{'weight_gradient' if kind == 'gpt_oss' else 'moe_backward'}" in runs
    found, expected = block_gradients(block, x), block_gradients(expert_block(stock), x)
    assert found.keys() == expected.keys()
    for name, gradient in expected.items():
        assert relative_error(found[name], gradient) < (0.12 if fp8 else 1e-4), name


@pytest.mark.parametrize("kind", ["qwen3_moe", "gpt_oss"])
def test_experts_compile_whole_and_train_under_a_loss_scaler(device, kind):
    torch.compiler.reset()
    block = expert_block(matmill.nn.convert(tiny(kind, device, torch.float32).train()))
    compiled = torch.compile(block, fullgraph=True, backend="inductor" if device == "cuda" else "aot_eager")
    x = torch.randn(2, 12, 128, device=device)
    found, expected = (block_gradients(block, x, run, torch.float16) for run in (compiled, block))
    assert max(relative_error(found[name], gradient) for name, gradient in expected.items()) < 0.05

    weight, optimizer = block.experts.down_proj, torch.optim.SGD(block.experts.parameters(), 0.1)
    for scale, overflows in ((2.0**30, True), (2.0**6, False)):
        scaler, before = torch.amp.GradScaler(device, scale), weight.detach().clone()
        optimizer.zero_grad()
        with torch.autocast(device, torch.float16):
            scaler.scale(block(x)[0].float().square().sum()).backward()
        scaler.step(optimizer)
        assert torch.equal(weight, before) == overflows


@pytest.mark.parametrize("format", [None, "int4"])
def test_adapters_on_the_experts_learn(format):
    peft = pytest.importorskip("peft")

    def adapted(model):
        torch.manual_seed(0)
        targets = {"target_modules": [], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
        return expert_block(peft.get_peft_model(model, peft.LoraConfig(**targets, init_lora_weights=False)))

    model = tiny("qwen3_moe", dtype=torch.float32)
    model = matmill.convert(model, format) if format else matmill.nn.convert(model)
    stock = twin_of("qwen3_moe", model) if format else tiny("qwen3_moe", dtype=torch.float32)
    x = torch.randn(2, 12, 128)
    found, expected = (block_gradients(adapted(each), x) for each in (model, stock))
    assert len(found) == len(expected) == 5
    assert max(map(relative_error, found.values(), expected.values())) < 0.12


def test_what_needs_its_precision_is_left_alone():
    names = {"gate": (64, 128), "router": (64, 8), "up": (64, 128), "down": (128, 64)}
    model = nn.ModuleDict({name: nn.Linear(*sizes) for name, sizes in names.items()})
    assert fp8_layers(matmill.nn.convert(model, skip="d*")) == {"gate", "up"}
    for arguments, message in (({"skip": "dwon"}, "matches no module"), ({"skip": "*"}, "no torch.nn.Linear")):
        with pytest.raises(ValueError, match=message):
            matmill.nn.convert(model, **arguments)


@pytest.mark.parametrize("converts_first", [False, True])
def test_adapters_learn_on_frozen_fp8_layers(converts_first):
    peft = pytest.importorskip("peft")

    def adapted(model):
        torch.manual_seed(0)
        return peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear", init_lora_weights=False))

    stock, model = (tiny("qwen2", dtype=torch.float32) for _ in range(2))
    model = adapted(matmill.nn.convert(model)) if converts_first else matmill.nn.convert(adapted(model))
    assert {name.rpartition(".")[2] for name in fp8_layers(model)} == {"base_layer"}
    assert 0.01 < relative_error(gradients(model, TOKENS), gradients(adapted(stock), TOKENS)) < 0.35


def mlp(fp8):
    torch.manual_seed(0)
    return matmill.nn.convert(nn.Sequential(nn.Linear(128, 256), nn.GELU(), nn.Linear(256, 128)), fp8)


@pytest.mark.parametrize("start", ["assign", "to_empty", "used"])
def test_delayed_scaling_starts_afresh_with_loaded_weights(start):
    source, x = mlp("delayed"), torch.randn(8, 128)
    with torch.device("cpu" if start == "used" else "meta"):
        model = mlp("delayed")
    if start == "used":
        model(x / 100)
    if start == "to_empty":
        model.to_empty(device="cpu")
    model.load_state_dict(source.state_dict(), assign=start == "assign")
    assert torch.equal(model(x), source(x))


def compare_two_ranks_with_one(rank, meeting):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    torch.manual_seed(0)
    distributed.init_process_group("gloo", f"file://{meeting}", timedelta(seconds=60), world_size=2, rank=rank)
    mesh = init_device_mesh("cpu", (2,))
    for fp8 in RECIPES:
        alone, replicated, sharded = mlp(fp8), nn.parallel.DistributedDataParallel(nn.Sequential(mlp(fp8))), mlp(fp8)
        for module in (sharded[0], sharded[2], sharded):
            fully_shard(module, mesh=mesh)
        for x in torch.randn(2, 256, 128) * torch.tensor([1, 10]).repeat_interleave(128)[:, None]:  # unlike ranks
            for model, rows in ((alone, x), (replicated, x.chunk(2)[rank]), (sharded, x.chunk(2)[rank])):
                model.zero_grad()
                model(rows).square().mean().backward()
            for one, copied, shard in zip(*(m.parameters() for m in (alone, replicated, sharded)), strict=True):
                # Each rank has whole groups of tokens, so with blocks it casts them just as one rank does.
                bound = 1e-5 if fp8 == "block" else 0.1
                assert max(relative_error(g, one.grad) for g in (copied.grad, shard.grad.full_tensor())) < bound
    alone, replicated, sharded = (
        expert_block(matmill.nn.convert(tiny("qwen3_moe", dtype=torch.float32))) for _ in "abc"
    )
    for module in (sharded.experts, sharded):
        fully_shard(module, mesh=mesh)
    x, wrapped = torch.randn(2, 12, 128), nn.parallel.DistributedDataParallel(replicated)
    for model, rows in ((alone, x), (wrapped, x.chunk(2)[rank]), (sharded, x.chunk(2)[rank])):
        model(rows).square().mean().backward()
    for one, copied, shard in zip(*(m.parameters() for m in (alone, replicated, sharded)), strict=True):
        assert max(relative_error(g, one.grad) for g in (copied.grad, shard.grad.full_tensor())) < 0.01
    distributed.destroy_process_group()


def test_two_ranks_give_the_gradients_of_one(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(compare_two_ranks_with_one, (tmp_path / "meeting",), nprocs=2)


def test_the_benchmark_draws_a_falling_curve_for_each_recipe(tmp_path):
    from matmill.bench.training import main

    sizes = ["--steps", "8", "--batch", "2", "--context", "16", "--layers", "1", "--heads", "1", "--device", "cpu"]
    assert main([str(Path(__file__)), *sizes, "--json", str(tmp_path / "curves.json")]) == 0
    rows = json.loads((tmp_path / "curves.json").read_text())["results"]
    assert [row["recipe"] for row in rows] == ["bf16", *RECIPES] * 2
    assert all(row["losses"]["8"] < row["losses"]["1"] for row in rows)


def test_the_benchmark_times_a_layer_only_if_it_is_right(tmp_path, monkeypatch):
    from matmill.bench.training import main

    line, moe = ["--layer", "8x3x2x32x16", "--device", "cpu", "--json", str(tmp_path / "layer.json")], matmill.moe
    assert main(line) == 0
    rows = json.loads((tmp_path / "layer.json").read_text())["results"]
    assert [row["tflops"] * row["time_us"] * 1e6 for row in rows] == pytest.approx([3 * 2 * 16 * 3 * 32 * 16] * 3)
    monkeypatch.setattr(matmill, "moe", lambda *arguments, **keywords: 1.2 * moe(*arguments, **keywords))
    assert main(line) == 1
