import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import mutually_broadcastable_shapes

import matmill
from reference import FORMATS, assert_product, encode, exact, layer_arguments, normal, relative_error

DTYPES = st.sampled_from([torch.float32, torch.float16, torch.bfloat16])


@st.composite
def strided(draw, shape, dtype):
    """A view with permuted, stepped, offset or broadcast axes."""
    order = draw(st.permutations(range(len(shape))))
    steps = [draw(st.sampled_from([1, 1, 1, 2, 0])) for _ in shape]
    strides, reach = [0] * len(shape), 1
    for axis in order:
        strides[axis] = reach * steps[axis]
        reach *= max(shape[axis] * steps[axis], 1) + draw(st.integers(0, 1))
    offset = draw(st.integers(0, 3))
    return normal(reach + offset, dtype=dtype).as_strided(shape, strides, offset)


@given(st.data(), st.lists(st.integers(0, 4), max_size=3), st.integers(0, 9), st.integers(0, 40), DTYPES)
def test_linear_takes_any_shape_and_strides(data, lead, n, k, dtype):
    x, w = data.draw(strided((*lead, k), dtype)), data.draw(strided((n, k), dtype))
    bias = data.draw(st.none() | strided((n,), dtype))
    out = data.draw(st.none() | st.just(torch.empty(n, *lead).movedim(0, -1)))
    for _ in range(2):  # the second call takes the shortcut
        result = matmill.linear(x, w, bias, out=out)
        assert result is out or result.dtype == dtype
        assert_product(result, x, w.T, bias)


@given(st.data(), mutually_broadcastable_shapes(signature="(m?,k),(k,n?)->(m?,n?)", min_side=0, max_dims=3), DTYPES)
def test_matmul_follows_torch(data, shapes, dtype):
    a, b = (data.draw(strided(shape, dtype)) for shape in shapes.input_shapes)
    assert_product(matmill.matmul(a, b), a, b)


@given(st.sampled_from(FORMATS), st.integers(0, 9), st.integers(0, 140), st.integers(0, 270))
def test_every_format_takes_ragged_shapes(formats, m, n, k):
    x, w = encode(normal(m, k), formats[1]), matmill.pack(encode(normal(n, k), formats[2]))
    assert_product(matmill.linear(x, w), x, w.T)


@pytest.mark.parametrize(("format", "x_encoding", "w_encoding"), FORMATS)
def test_every_format(device, format, x_encoding, w_encoding):
    plain_x, plain_w, bias = normal(16, 512, device=device), normal(256, 512, device=device), normal(256, device=device)
    x, w = encode(plain_x, x_encoding), matmill.pack(encode(plain_w, w_encoding))
    out = matmill.linear(x, w, bias)
    assert out.dtype == torch.bfloat16
    assert_product(out, x, w.T, bias)
    assert torch.equal(matmill.linear(x, w, bias), out)
    for _ in range(2):  # the second call takes the shortcut
        assert torch.equal(matmill.linear(plain_x.clone(), w, bias, format=format), out)
    assert_product(matmill.matmul(x, w.T, out_dtype=torch.float32), x, w.T)
    assert_product(matmill.linear(plain_x, plain_w, format=format, constant_weights=True), x, w.T)
    assert matmill.explain(x, w).format == format


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("m", [8, 190])
def test_an_mxfp4_scale_of_255_is_nan_and_not_infinity(device, dtype, m):
    ones = torch.full((128, 128), 0x22, dtype=torch.uint8, device=device)
    scales = torch.full((128, 8), 127, dtype=torch.uint8, device=device)
    scales[9, 3] = 255
    out = matmill.linear(
        torch.ones(m, 256, dtype=dtype, device=device), matmill.pack(matmill.wrap(ones, scales, "mxfp4"))
    )
    assert out[:, 9].isnan().all()
    assert (out == 256).sum() == m * 127


def test_a_shortcut_follows_new_values_and_alignments(device):
    memory = normal(2, 4200, device=device)
    for start in (0, 8, 1, 0):
        x, w = memory[0, start : start + 256].view(2, 128), memory[1, start : start + 4096].view(32, 128)
        assert_product(matmill.linear(x, w), x, w.T)


def test_out_may_be_an_input(device):
    x, w = normal(16, 256, device=device), normal(256, 256, device=device)
    expected, out = matmill.linear(x, w), torch.empty_like(x)
    for target in (out, out, x):  # the later calls find a shortcut
        version = target._version
        assert torch.equal(matmill.linear(x, w, out=target.zero_() if target is out else x), expected)
        assert target._version > version + (target is out)


@pytest.mark.parametrize("rows", [8, 200])
@pytest.mark.parametrize("overlaps", [False, True])
def test_batches_may_interleave_or_overlap(device, rows, overlaps):
    def batches(count):
        strides = (2 * 256, 256, 1) if overlaps else (256, 3 * 256, 1)
        return normal(3 * count * 256, device=device).as_strided((3, count, 256), strides)

    a, b = batches(rows), batches(128).mT
    assert_product(matmill.matmul(a, b, batch_invariant=True), a, b)  # which rules out cuBLASLt


def test_rows_are_batch_invariant_on_request(device):
    x, w = normal(40, 512, device=device), normal(256, 512, device=device)
    whole = matmill.linear(x, w, batch_invariant=True)
    assert torch.equal(matmill.linear(x[:1], w, batch_invariant=True), whole[:1])


@pytest.mark.parametrize(("format", "x_encoding", "w_encoding"), FORMATS)
def test_grouped_linear(device, format, x_encoding, w_encoding):
    x, bias = encode(normal(20, 256, device=device), x_encoding), normal(3, 128, device=device)
    w = matmill.pack(encode(normal(3, 128, 256, device=device), w_encoding))
    offsets = torch.tensor([0, 5, 5, 18], dtype=torch.int32, device=device)
    out = matmill.grouped_linear(x, w, offsets, bias, out=torch.full((20, 128), 7.0, device=device).bfloat16())
    every = exact(x) @ exact(w).mT + exact(bias)[:, None]
    assert relative_error(out[:18], torch.cat([every[0, :5], every[2, 5:18]])) < 0.005
    assert (out[18:] == 7).all()
    assert matmill.explain(x, w, offsets=offsets).format == format


def test_groupings_agree(device):
    x, w = normal(256, 128, device=device), normal(2, 64, 128, device=device)
    indices = {"offsets": [0, 128, 256], "starts": [0, 128], "ends": [128, 256], "masked": [128, 128]}
    for grouping, index in {**indices, "aligned": [0] * 128 + [1] * 128}.items():
        rows = x.view(2, 128, 128) if grouping == "masked" else x
        out = matmill.grouped_linear(rows, w, torch.tensor(index, device=device).int(), grouping=grouping)
        assert_product(out.view(2, 128, 64), x.view(2, 128, 128), w.mT)


@pytest.mark.parametrize(
    ("encoding", "format", "tolerance"),
    [(None, None, 0.01), ("int4", None, 0.01), ("nvfp4", None, 0.01), ("fp8-block", None, 0.01)]
    + [(name, name, 0.08) for name in ("fp8-block", "fp8-row", "fp8-tensor")],
)
def test_moe(device, encoding, format, tolerance):
    x, up, down, ids, weights = layer_arguments(encoding, device)
    gate, linear = (exact(x) @ exact(up).mT).chunk(2, -1)
    per_expert = (torch.nn.functional.silu(gate) * linear) @ exact(down).mT
    shares = ((ids == torch.arange(4, device=device).view(4, 1, 1)) * weights).sum(-1, keepdim=True)
    out = matmill.moe(x, up, down, ids, weights, format=format)
    error = relative_error(out, (per_expert * shares).sum(0))
    assert (0.01 if format else 0) < error < tolerance

    reversed_ids, reversal = torch.where(ids < 0, ids, 3 - ids), torch.tensor([3, 2, 1, 0], device=device).int()
    again = matmill.moe(x, up, down, reversed_ids, weights, expert_map=reversal, format=format, out=torch.empty_like(x))
    assert torch.equal(again, out)


X, W, STACK, OFFSETS = normal(4, 32), normal(8, 32), normal(2, 8, 32), torch.tensor([0, 1, 4]).int()
LAYER = layer_arguments(None, "cpu")


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: matmill.linear([1], W), TypeError, "x is a list"),
        (lambda: matmill.linear(X, None), TypeError, "w is a NoneType"),
        (lambda: matmill.linear(X.double(), W), TypeError, "x is torch.float64"),
        (lambda: matmill.linear(X.to_sparse(), W), TypeError, "x is sparse"),
        (lambda: matmill.linear(X.half(), W), ValueError, "x is f16 and w is bf16"),
        (lambda: matmill.linear(X[:, 1:], W), ValueError, r"x has shape \[4, 31\]"),
        (lambda: matmill.linear(X, STACK), ValueError, "w has shape"),
        (lambda: matmill.linear(X, W.to("meta")), ValueError, "w is on meta"),
        (lambda: matmill.linear(X, W, normal(7)), ValueError, "bias has shape"),
        (lambda: matmill.linear(X, W, out=normal(4, 7)), ValueError, "out has shape"),
        (lambda: matmill.linear(X, W, out=normal(1, 8).expand(4, 8)), ValueError, "out has .* overlap"),
        (lambda: matmill.linear(X.clone().requires_grad_(), W, out=normal(4, 8)), ValueError, "requires a gradient"),
        (lambda: matmill.linear(X, W, out_dtype=torch.int8), TypeError, "out_dtype is torch.int8"),
        (lambda: matmill.linear(X, W, format="FP8_block"), ValueError, "did you mean 'fp8-block'"),
        (lambda: matmill.linear(X, W, format="fp16"), ValueError, "w is torch.bfloat16; format 'fp16'"),
        (lambda: matmill.linear(X, encode(W, "int4"), format="nvfp4"), ValueError, "w is int4"),
        (lambda: matmill.linear(X, W, backend=[]), ValueError, "backend is"),
        (lambda: matmill.linear(X, W, backend="hopper"), ValueError, "hopper back end"),
        (lambda: matmill.linear(X, encode(W, "fp8-group")), ValueError, "w is fp8-group"),
        (lambda: matmill.matmul(X, encode(W.T, "int4")), ValueError, "b is int4 with scales"),
        (lambda: matmill.matmul(normal(3, 4, 8), STACK), ValueError, "do not broadcast"),
        (lambda: matmill.grouped_linear(X, STACK, OFFSETS.long()), TypeError, "offsets is torch.int64"),
        (lambda: matmill.grouped_linear(X, STACK, OFFSETS[:2]), ValueError, r"offsets has shape \[2\]"),
        (lambda: matmill.grouped_linear(X, STACK, OFFSETS, normal(3, 8)), ValueError, "bias has shape"),
        (lambda: matmill.moe(*LAYER[:3], LAYER[3][1:], LAYER[4]), ValueError, "topk_ids has shape"),
        (lambda: matmill.moe(*LAYER[:4], LAYER[4][:, 1:]), ValueError, "topk_weights has shape"),
        (lambda: matmill.moe(*LAYER[:2], LAYER[1], *LAYER[3:]), ValueError, "w_down has shape"),
        (lambda: matmill.moe(*LAYER, expert_map=OFFSETS[:0]), ValueError, "expert_map has shape"),
        (lambda: matmill.moe(*LAYER, format="nvfp4"), ValueError, "use nvfp4-a16"),
    ],
)
def test_a_bad_argument_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call()
