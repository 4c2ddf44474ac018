import copy

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch.utils._pytree import tree_leaves, tree_map_only

import matmill
import matmill._models.wholes  # which defines an operator too
from reference import encode, layer_arguments, normal, operator_calls, relative_error


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()


def test_opcheck_passes_for_every_operator(device):
    x, w, layer = normal(4, 128, device=device), normal(64, 128, device=device), layer_arguments("int4", device)

    def use_each():
        packed = matmill.pack(matmill.quantize(w, "int4"))
        packed.unpack().dequantize()
        for fp8 in ("block", "delayed"):
            matmill.nn.Linear(128, 64, device=device, fp8=fp8)(x)
        rows, offsets = x.clone().requires_grad_(), torch.tensor([0, 1, 1, 3, 4], device=device).int()
        matmill.grouped_linear(rows, layer[2], offsets, w[0].repeat(2).requires_grad_()).sum().backward()
        matmill.moe(layer[0].clone().requires_grad_(), *layer[1:3], layer[3].abs(), layer[4]).sum().backward()
        matmill.linear(x, packed, out=x.new_zeros(4, 64))
        matmill.linear(x, w, w[:, 0])
        matmill.linear(x, packed, activation="swiglu", out_format="fp8-group")
        matmill.moe(*layer, out=matmill.moe(*layer))
        matmill.quantize(x, "fp8-tensor", delayed=matmill.DelayedScaling(device=device))

    calls = operator_calls(use_each)
    calls = [(op, tree_map_only(torch.Tensor, torch.Tensor.detach, arguments)) for op, arguments in calls]
    for name in ("linear", "moe"):  # tracers record these in place of run_linear and run_moe
        tensors, text = [arguments for op, arguments in calls if op.name() == f"matmill::run_{name}"][-1]
        leaves = [t.clone().requires_grad_(name == "linear") for t in tensors]
        calls.append((getattr(torch.ops.matmill, name).default, (leaves, text)))
    (canonical,) = [arguments for op, arguments in calls if op.name() == "matmill::pack"]
    calls.append((torch.ops.matmill.pack_out.default, (*canonical, torch.ops.matmill.pack(*canonical))))
    halves = [w[:32].clone(), w[32:].clone()]
    calls.append(
        (torch.ops.matmill.joined_linear.default, (x, halves, [], [32, 32], "", False, False, False, "swiglu"))
    )
    defined = {name for name in torch._C._dispatch_get_all_op_names() if name.startswith("matmill::")}
    assert {op.name() for op, _ in calls} == defined
    for op, arguments in calls:
        if not any(getattr(each, "dtype", None) == torch.float8_e4m3fn for each in tree_leaves(arguments)):
            torch.library.opcheck(op, arguments)  # which cannot compare FP8 inputs


@torch._dynamo.config.patch(error_on_recompile=True)
def test_one_graph_serves_every_m(device):
    plain, stack = normal(128, 256, device=device), normal(2, 128, 256, device=device)
    int4, block = matmill.pack(encode(plain, "int4")), encode(plain, "fp8-block")
    _, up, down, _, _ = layer_arguments("fp8-block", device)

    clamped, rotated = matmill.Swiglu(1.702, 0.5, 1), matmill.quantize(plain, "mxfp4", hadamard=True)

    def forward(x, int4, offsets, ids, weights, sms):
        out = torch.empty_like(x[:, :128])
        return (
            matmill.linear(x[None], plain, plain[:, 0]),
            matmill.linear(x, int4, out=out),
            matmill.linear(x, block, format="fp8-block"),
            matmill.linear(matmill.quantize(x, "fp8-group"), block),
            matmill.quantize(x, "nvfp4").dequantize(),
            matmill.linear(x, int4, activation="gelu", out=torch.ones_like(out), accumulate=True, max_sms=sms),
            matmill.linear(x, plain, activation="swiglu", out_format="fp8-group").dequantize(),
            matmill.matmul(x, int4.T),
            matmill.matmul(x, stack.mT),
            matmill.grouped_linear(x, stack, offsets),
            matmill.moe(x, up, down, ids, weights, format="fp8-block"),
            matmill.moe(x, up, down, ids, weights, activation=clamped),
            matmill.linear(x, rotated, format="mxfp4"),
        )

    compiled = torch.compile(forward, fullgraph=True, dynamic=True)
    for m in (5, 16, 33, 300):
        x, _, _, ids, weights = layer_arguments(None, device, m)
        arguments = (x, int4, torch.tensor([0, 2, m], device=device).int(), ids, weights, 100)
        for index, (got, expected) in enumerate(zip(compiled(*arguments), forward(*arguments), strict=True)):
            assert torch.equal(got, expected), (m, index)


def test_quantizing_and_packing_compile():
    def prepare(t):
        return matmill.pack(matmill.quantize(t, "int4", group_size=32))

    t = normal(8, 64)
    compiled = torch.compile(prepare, backend="aot_eager", fullgraph=True, dynamic=True)
    assert torch.equal(compiled(t).dequantize(), prepare(t).dequantize())


@pytest.mark.parametrize("fp8", [None, "current", "delayed", "block"])
def test_training_compiles(device, fp8):
    eager = matmill.nn.Linear(64, 32, device=device, dtype=torch.bfloat16, fp8=fp8)
    traced = copy.deepcopy(eager)
    counter = CompileCounterWithBackend("aot_eager")
    compiled = torch.compile(traced, backend=counter, fullgraph=True, dynamic=True)
    for m in (5, 16, 23):
        x = normal(m, 64, device=device)
        for model in (eager, compiled):
            model(x.clone().requires_grad_()).square().sum().backward()
        assert relative_error(traced.weight.grad, eager.weight.grad) < 1e-6
        torch.testing.assert_close(traced.state_dict(), eager.state_dict(), rtol=0, atol=0)
    assert counter.frame_count == 1


def test_a_module_with_a_quantized_weight_compiles_and_exports():
    layer = matmill.nn.Linear(128, 64, dtype=torch.bfloat16)
    layer.weight = torch.nn.Parameter(matmill.pack(encode(layer.weight, "nvfp4")), requires_grad=False)
    x = normal(3, 128)
    assert torch.equal(torch.compile(layer, backend="aot_eager", fullgraph=True)(x), layer(x))
    assert torch.equal(torch.export.export(layer, (x,)).module()(x), layer(x))


def test_meta_tensors_give_shapes():
    w = matmill.quantize(normal(8, 32, device="meta"), "mxfp4")
    assert matmill.linear(normal(2, 3, 32, device="meta"), w).shape == (2, 3, 8)
