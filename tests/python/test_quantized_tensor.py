import copy
import io
import pickle

import pytest
import torch

import matmill
from reference import ENCODINGS, assert_product, exact, normal, relative_error


class Holder(torch.nn.Module):
    def __init__(self, weight):
        super().__init__()
        self.register_buffer("buffer", weight)
        self.parameter = torch.nn.Parameter(weight.clone(), requires_grad=False)


def saved_and_loaded(value, zipped=True):
    file = io.BytesIO()
    torch.save(value, file, _use_new_zipfile_serialization=zipped)
    file.seek(0)
    return torch.load(file, weights_only=zipped)  # which later versions of PyTorch refuse for their oldest format


def same(a, b):
    return torch.equal(a.dequantize(torch.float32).cpu(), b.dequantize(torch.float32).cpu())


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_a_tensor_moves_packs_and_saves(device, encoding):
    t = normal(2, 70, 131)
    q = matmill.quantize(t.to(device), encoding)
    assert (q.shape, q.format, q.dtype, q.device.type) == (t.shape, encoding, t.dtype, device)
    assert 0.01 < relative_error(q.cpu(), t) < (0.03 if "fp8" in encoding else 0.13)
    assert same(q, matmill.quantize(t, encoding).to(device))
    packed = matmill.pack(q)
    assert packed.packed == (not encoding.startswith("fp8"))
    assert torch.equal(packed.unpack().codes.view(torch.uint8), q.codes.view(torch.uint8))
    for variant in (packed, packed.cpu(), copy.deepcopy(packed), saved_and_loaded(packed), q.mT.mT):
        assert same(variant, q)
    assert torch.equal(saved_and_loaded(packed.mT).dequantize(), q.dequantize().mT)
    with torch.inference_mode():
        assert same(q.to("cpu").detach().mT, q.mT)


@pytest.mark.parametrize("encoding", ["fp8-block", "nvfp4", "int4"])
def test_state_dict_refills_a_module_in_place(device, encoding):
    source, target = (Holder(matmill.pack(matmill.quantize(normal(64, 256), encoding))) for _ in range(2))
    target.to(device).half()
    address = target.parameter.codes.data_ptr()
    target.load_state_dict(saved_and_loaded(source.state_dict()))
    assert same(target.buffer, source.buffer)
    assert same(target.parameter, source.buffer)
    assert (target.parameter.codes.data_ptr(), target.parameter.device.type) == (address, device)
    assert isinstance(saved_and_loaded(source.parameter), torch.nn.Parameter)
    x = normal(2, 256, device=device)
    assert_product(matmill.linear(x, target.parameter), x, target.buffer.T)


def test_a_module_can_share_its_memory():
    module = Holder(matmill.quantize(normal(8, 64), "int4")).share_memory()
    assert module.buffer.is_shared()
    assert module.parameter.scales.is_shared()


def test_a_parameters_data_can_be_replaced():
    parameter, new = Holder(matmill.quantize(normal(8, 64), "int4")).parameter, matmill.quantize(normal(4, 64), "nvfp4")
    parameter.data = matmill.pack(new)
    assert same(parameter, new)
    alias = parameter.data
    alias += 0.001
    assert type(parameter) is torch.nn.Parameter
    assert torch.equal(parameter, new.dequantize() + 0.001)


@pytest.mark.parametrize("format", ENCODINGS)
def test_copying_plain_values_quantizes_them(format):
    target, values = matmill.pack(matmill.quantize(normal(2, 70, 128), format)), normal(2, 70, 128)
    assert same(target.copy_(values), matmill.quantize(values, format))


def test_pack_refills_and_refuses_another_layout():
    packed, new = matmill.pack(matmill.quantize(normal(8, 64), "nvfp4")), normal(8, 64)
    assert matmill.pack(matmill.quantize(new, "nvfp4"), out=packed) is packed
    assert same(packed, matmill.quantize(new, "nvfp4"))
    other = matmill.quantize(new, "nvfp4", scale_rule="static_6")  # it has another divisor
    torch.testing.assert_close(
        matmill.pack(other, out=packed).dequantize(torch.float32), other.dequantize(torch.float32)
    )
    with pytest.raises(ValueError, match="format='mxfp4'"):
        matmill.pack(matmill.quantize(new, "mxfp4"), out=packed)
    assert matmill.pack(new.T).is_contiguous()


def test_wrap_shares_memory(device):
    codes = normal(4, 384, device=device).to(torch.float8_e4m3fn)[:, :256]
    column_major = torch.rand(2, 4).to(device).T
    cases = [("fp8-tensor", column_major[0, 0]), ("fp8-row", column_major[:, 1]), ("fp8-group", column_major)]
    for format, scales in cases:
        q = matmill.wrap(codes, scales, format)
        assert (q.codes.data_ptr(), q.scales.data_ptr()) == (codes.data_ptr(), scales.data_ptr())
        spread = q.scales.repeat_interleave(256 // q.scales.shape[1], 1)
        assert torch.equal(q.dequantize(torch.float32), codes.float() * spread)


def test_wrap_takes_four_bit_parts():
    t = normal(4, 63)
    q = matmill.quantize(t, "int4", group_size=32, asymmetric=True)
    assert same(matmill.wrap(q.codes, q.scales, "int4", zero_points=q.zero_points, group_size=32, columns=63), q)
    q = matmill.quantize(t, "nvfp4")
    assert same(
        matmill.wrap(q.codes, q.scales, "nvfp4", tensor_scale=q.tensor_scale, tensor_divisor=1536, columns=63), q
    )


def test_options_reach_the_quantizer():
    t = normal(256, 256, dtype=torch.float32)

    def error(format, **options):
        return relative_error(matmill.quantize(t, format, **options), t)

    assert error("nvfp4") < error("nvfp4", scale_rule="static_6") < error("nvfp4", square_blocks=True)
    assert error("fp8-row") < error("fp8-row", fp8_dtype=torch.float8_e5m2)
    assert error("mxfp4", rounding="stochastic", seed=1) != error("mxfp4", rounding="stochastic", seed=2)
    assert error("fp8-tensor", amax=torch.tensor(1.0)) > 0.3
    assert same(matmill.quantize(t, "int4", transpose=True), matmill.quantize(t.T, "int4"))


@pytest.mark.parametrize("encoding", ["nvfp4", "mxfp4"])
def test_a_rotated_weight_remembers_its_rotation(device, encoding):
    x, t = normal(8, 128, device=device), normal(64, 128, device=device)
    q, rotated_x = (matmill.quantize(each, encoding, hadamard=True) for each in (t, x))
    parts = {"tensor_scale": q.tensor_scale, "tensor_divisor": 1536} if encoding == "nvfp4" else {}
    wrapped = matmill.wrap(q.codes, q.scales, encoding, hadamard=True, **parts)
    for w in (q, wrapped, matmill.pack(q), saved_and_loaded(matmill.pack(q)), copy.deepcopy(q), q.mT.mT):
        assert relative_error(w, t) < 0.13
        assert relative_error(matmill.linear(x, w), exact(x) @ exact(w).T) < 0.01
        assert torch.equal(matmill.linear(x, w, format=encoding), matmill.linear(rotated_x, w))
    assert torch.equal(matmill.linear(rotated_x, t, format=encoding), matmill.linear(rotated_x, q))
    matmill.linear(x.requires_grad_(), q).sum().backward()
    assert relative_error(x.grad, exact(q).sum(0).expand(8, -1)) < 0.01
    straight = matmill.quantize(t, encoding)
    for refused in (lambda: matmill.linear(straight, q), lambda: straight.copy_(q)):
        with pytest.raises(ValueError, match=r"hadamard|rotated"):
            refused()


@pytest.mark.parametrize("encoding", ["int4", "nvfp4"])
def test_a_packed_weight_stays_packed_through_copies(device, encoding):
    w = torch.nn.Parameter(matmill.pack(matmill.quantize(normal(70, 256, device=device), encoding)), False)
    for copied in (copy.copy(w), copy.deepcopy(w), pickle.loads(pickle.dumps(w)), saved_and_loaded(w)):
        assert (copied.packed, isinstance(copied, torch.nn.Parameter), same(copied, w)) == (True, True, True)
    assert all(each.packed for each in (w.clone(), w.cpu(), w.half(), saved_and_loaded(w.T)))
    assert not saved_and_loaded(w.unpack()).packed
    assert same(saved_and_loaded(w, zipped=False), w)


@pytest.mark.parametrize(("caller", "stays_quantized"), [("peft.tuners.lora.layer", False), ("trainer", True)])
def test_a_copy_by_peft_is_a_merge_and_any_other_is_a_refill(caller, stays_quantized, device):
    w = torch.nn.Parameter(matmill.pack(matmill.quantize(normal(64, 128, device=device), "int4")), False)
    values = w.dequantize() + 0.01 * normal(64, 128, device=device)
    exec("w.data.copy_(values)", {"__name__": caller, "w": w, "values": values})
    assert isinstance(w, matmill.QuantizedTensor) == stays_quantized
    assert same(w, matmill.quantize(values, "int4")) if stays_quantized else torch.equal(w, values)


def test_nvfp4_takes_a_tensor_scale_for_each_row(device):
    q, x = matmill.quantize(normal(64, 128, device=device), "nvfp4"), normal(4, 128, device=device)
    factors = 2.0 ** torch.arange(64, device=device).remainder(3)
    w = matmill.wrap(q.codes, q.scales, "nvfp4", tensor_scale=q.tensor_scale * factors, tensor_divisor=1536)
    assert torch.equal(exact(saved_and_loaded(matmill.pack(w))), exact(q) * factors[:, None])
    assert_product(matmill.linear(x, matmill.pack(w)), x, w.T)


def test_delayed_scaling_uses_the_last_steps_scale(device):
    state = matmill.DelayedScaling(history=2).to(device, torch.bfloat16)
    scales = [
        matmill.quantize(torch.full((2, 2), amax, device=device), "fp8-tensor", delayed=state).scales.item()
        for amax in (112.0, 7.0, 7.0, 7.0)
    ]
    assert scales == [1 / 4, 1 / 4, 1 / 4, 1 / 64]


T, FP8 = normal(4, 32), normal(4, 32).to(torch.float8_e4m3fn)


def with_short_scales():
    q = matmill.quantize(T, "fp8-row")
    matmill.linear(T, q)
    q.scales = q.scales[:1]
    return q


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: matmill.quantize(T[0], "int4"), ValueError, "t has shape"),
        (lambda: matmill.quantize(T, "nvfp8"), ValueError, "did you mean 'nvfp4'"),
        (lambda: matmill.quantize(T, "int4", group_size=48), ValueError, "group_size is 48"),
        (lambda: matmill.quantize(T, "nvfp4", asymmetric=True), ValueError, "only to int4"),
        (lambda: matmill.quantize(T, "mxfp4", scale_rule="mse"), ValueError, "mse"),
        (lambda: matmill.quantize(T, "nvfp4", amax=torch.ones(2)), ValueError, "amax has 2 elements"),
        (lambda: matmill.quantize(T, "int4", delayed=matmill.DelayedScaling()), ValueError, "delayed applies"),
        (lambda: matmill.quantize(matmill.quantize(T, "int4"), "int4"), TypeError, "already int4"),
        (lambda: matmill.wrap(T, torch.ones(1), "fp8-tensor"), TypeError, "codes is torch.bfloat16"),
        (lambda: matmill.wrap(FP8, torch.ones(3), "fp8-row"), ValueError, r"scales has shape \[3\]"),
        (lambda: matmill.quantize(T, "int4").relu(), TypeError, "dequantize"),
        (lambda: matmill.linear(T, with_short_scales()), ValueError, "w.scales has shape"),
    ],
)
def test_a_bad_argument_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()


@pytest.mark.parametrize("format", ["bf16", "fp8-row", "fp8-block"])
def test_pack_moves_rows_to_aligned_addresses(device, format):
    plain, x = normal(3, 24, 203, device=device), normal(3, 5, 203, device=device)
    w = plain if format == "bf16" else matmill.quantize(plain, format)
    packed = matmill.pack(w)
    values = packed if format == "bf16" else packed.codes
    assert values.shape == plain.shape
    assert values.stride() == (24 * 208, 208, 1)
    assert torch.equal(matmill.matmul(x, packed.mT), matmill.matmul(x, w.mT))
