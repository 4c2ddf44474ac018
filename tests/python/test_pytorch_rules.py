"""The operators keep PyTorch's rules: memory, gradients, autocast, tracers and tools."""

import io

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.flop_counter import FlopCounterMode

import matmill
from reference import encode, exact, layer_arguments, normal, relative_error


def freed(t, offset=1):
    """A view whose storage is gone, as sharding leaves it."""
    view = t.new_empty(offset + t.numel())[offset:].view(t.shape)
    view.untyped_storage().resize_(0)
    return view


@pytest.mark.parametrize("offset", [0, 4096])
def test_freed_storage_is_refused_in_every_place(device, offset):
    x, w, bias = normal(4, 128, device=device), normal(64, 128, device=device), normal(64, device=device)
    offsets, scales = torch.tensor([0, 4], device=device).int(), torch.ones(64, 1, device=device)
    calls = [
        (matmill.linear, x, w, bias),
        (matmill.matmul, x, w.T.contiguous()),
        (lambda out: matmill.linear(x, w, out=out), x.new_empty(4, 64)),
        (lambda offsets: matmill.grouped_linear(x, w[None], offsets), offsets),
        (lambda t, amax: matmill.quantize(t, "fp8-tensor", amax=amax), x, scales[0]),
        (lambda *parts: matmill.wrap(*parts, "fp8-row").dequantize(), w.to(torch.float8_e4m3fn), scales),
        (lambda *parts: matmill.linear(x, matmill.wrap(*parts, "fp8-row")), w.to(torch.float8_e4m3fn), scales),
        (matmill.moe, *layer_arguments(None, device)),
    ]
    for function, *arguments in calls:
        function(*arguments)  # so that the next ones find a plan
        for index, argument in enumerate(arguments):
            with pytest.raises((ValueError, RuntimeError), match="storage"):
                function(*arguments[:index], freed(argument, offset), *arguments[index + 1 :])


def test_out_may_overlap_any_input(device):
    x, up, down, ids, weights = layer_arguments(None, device)
    expected = matmill.moe(x, up, down, ids, weights)
    matmill.moe(x, up, down, ids, weights, out=torch.empty_like(x))
    assert torch.equal(matmill.moe(x, up, down, ids, weights, out=x), expected)
    memory, w = normal(9, 64, device=device), normal(64, 64, device=device)
    expected = matmill.linear(memory[:8], w, memory[8])
    assert torch.equal(matmill.linear(memory[:8], w, memory[8], out=memory[1:]), expected)


@pytest.mark.parametrize("encoding", ["int4", "nvfp4", "fp8-row"])
@pytest.mark.parametrize(
    "write",
    [
        lambda w, new: matmill.pack(new, out=w),
        lambda w, new: w.copy_(matmill.pack(new)),
        lambda w, new: w.detach().copy_(new),
        lambda w, new: w.mT.copy_(new.mT),
    ],
)
def test_autograd_notices_a_refilled_weight(encoding, write):
    w = matmill.pack(encode(normal(64, 128), encoding))
    y = matmill.linear(normal(4, 128).requires_grad_(), w)
    write(w, encode(normal(64, 128), encoding))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_a_refill_is_traced_and_compiled():
    w, new = matmill.pack(encode(normal(64, 128), "int4")), normal(64, 128)
    make_fx(lambda t: matmill.pack(encode(t, "int4"), out=w).codes)(normal(64, 128))(new)
    assert torch.equal(exact(w), exact(encode(new, "int4")))
    torch.compile(lambda q, out: matmill.pack(q, out=out), fullgraph=True, backend="aot_eager")(encode(-new, "int4"), w)
    assert torch.equal(exact(w), exact(encode(-new, "int4")))


def test_a_gradient_that_cannot_be_given_is_refused():
    x, w, layer = normal(4, 128), normal(128, 128), layer_arguments("int4", "cpu")
    learning, frozen = x.clone().requires_grad_(), encode(w, "fp8-block")
    calls = [
        lambda: matmill.linear(learning, w, out_format="fp8-group"),
        lambda: matmill.linear(x, w, w[0].clone().requires_grad_(), out_format="fp8-group"),
        lambda: matmill.linear(x, encode(w, "int4").requires_grad_()),
        lambda: matmill.matmul(x, encode(w, "int4").requires_grad_().T),
        lambda: matmill.moe(layer[0], layer[1].clone().requires_grad_(), *layer[2:]),
        lambda: encode(w, "int4").requires_grad_().dequantize(),
        lambda: matmill.linear(encode(learning, "fp8-group"), frozen),
    ]
    for call in calls:
        with torch.no_grad():
            call()
        with pytest.raises(ValueError, match="gradient"):
            call()
    assert not matmill.linear(encode(learning, "fp8-group").detach(), frozen).requires_grad
    assert matmill.linear(learning, encode(torch.nn.Parameter(w), "int4")).requires_grad


@pytest.mark.parametrize("transform", [torch.func.grad, torch.func.vmap])
@pytest.mark.parametrize("fp8", [None, "current"])
def test_function_transforms_are_refused_by_name(transform, fp8):
    layer = matmill.nn.Linear(16, 16, fp8=fp8)
    with pytest.raises(NotImplementedError, match="grad, vmap"):
        transform(lambda x: layer(x).sum())(torch.randn(4, 16))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_product_follows_autocast(device, dtype):
    x, up, down, ids, weights = (t.float() if t.is_floating_point() else t for t in layer_arguments(None, device))
    int4, fp8, offsets = encode(up[0], "int4"), encode(up[0], "fp8-row"), torch.tensor([0, 1, 2, 3, 5]).int().to(device)
    calls = [
        lambda x, up, down: matmill.linear(x, up[0]),
        lambda x, up, down: matmill.linear(x, int4),
        lambda x, up, down: matmill.matmul(x, down),
        lambda x, up, down: matmill.grouped_linear(x, up, offsets),
        lambda x, up, down: matmill.moe(x, up, down, ids, weights),
    ]
    exactly = matmill.linear(x, up[0])
    for call in calls * 2:
        expected = call(x.to(dtype), up.to(dtype), down.to(dtype))
        with torch.autocast(device, dtype):
            assert torch.equal(call(x, up, down), expected)
    with torch.autocast(device, dtype):
        assert matmill.linear(encode(x, "fp8-row"), fp8).dtype == dtype
        assert torch.equal(matmill.linear(x, up[0], format="fp32"), exactly)


def test_tracers_record_the_product_and_its_gradient():
    layer, x = matmill.nn.Linear(16, 8).requires_grad_(False), torch.randn(4, 16)
    layer(x)
    for traced in (make_fx(layer, pre_dispatch=True)(x), torch.export.export(layer, (x,)).module()):
        other = torch.randn(4, 16, requires_grad=True)
        assert torch.equal(traced(other), layer(other))
        assert relative_error(torch.autograd.grad(traced(other).sum(), other)[0], layer.weight.sum(0)) < 1e-6


def test_an_exported_program_with_a_packed_weight_is_saved_and_loaded():
    layer, x, file = matmill.nn.Linear(128, 64, dtype=torch.bfloat16), normal(3, 128), io.BytesIO()
    layer.weight = torch.nn.Parameter(matmill.pack(encode(layer.weight, "int4")), requires_grad=False)
    torch.export.save(torch.export.export(layer, (x,)), file)
    file.seek(0)
    assert torch.equal(torch.export.load(file).module()(x), layer(x))


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_the_profiler_and_the_flop_counter_see_eager_calls(mode):
    x, w, layer = normal(4, 128), matmill.pack(encode(normal(64, 128), "int4")), layer_arguments("int4", "cpu")

    def calls():
        matmill.linear(x, w, activation="swiglu")
        matmill.moe(*layer)

    with mode():
        calls()
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            calls()
        with FlopCounterMode(display=False) as counter:
            calls()
    assert {"matmill::run_linear", "matmill::run_moe"} <= {event.key for event in profile.key_averages()}
    assert counter.get_total_flops() == 2 * 4 * 64 * 128 + 2 * 5 * 2 * 3 * 256 * 128
