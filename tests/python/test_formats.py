"""The encodings and their scale rules, against their specifications."""

import pytest
import torch

import matmill
from matmill._native import formats
from reference import ENCODINGS, FORMATS, normal
from specified import E2M1, decode, e8m0

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
VARIANTS = [
    *[(name, {}) for name in ENCODINGS],
    *[(name, {"fp8_dtype": E5M2}) for name in ("fp8-row", "mxfp8")],
    *[("int4", {"group_size": size, "asymmetric": size != 64}) for size in (32, 64, 0)],
]
SEARCHED = [("nvfp4", {}), ("mxfp4", {}), ("int4", {}), ("int4", {"group_size": 32, "asymmetric": True})]


def assert_same(got, expected):
    torch.testing.assert_close(got.cpu(), expected, rtol=0, atol=0, equal_nan=True)


def block_errors(q, t, width, importance=1):
    return ((decode(q) - t.cpu()).double().square() * importance).unflatten(-1, (-1, width)).sum(-1)


def test_the_tests_know_every_encoding_and_format_of_the_library():
    assert ["plain", *ENCODINGS] == list(formats.ENCODINGS)
    quantized = {name: (row.x, row.weights[0]) for name, row in formats.FORMATS.items() if row.weights[0] != "plain"}
    assert {name: (x or "plain", w) for name, x, w in FORMATS if w} == quantized


@pytest.mark.parametrize(("encoding", "options"), VARIANTS)
@pytest.mark.parametrize("cols", [288, 261])
def test_any_codes_and_scales_decode_as_specified(device, encoding, options, cols):
    q = matmill.quantize(normal(2, 131, cols, device=device), encoding, **options)
    for part in (q.codes, q.scales):
        if part.element_size() == 1:
            part.view(torch.uint8).random_(0, 256)
    if encoding == "nvfp4":  # pack() makes a whole batch NaN for one such scale
        q.scales.view(torch.uint8).masked_fill_(q.scales.isnan(), 0)
    expected = decode(q)
    for stored in (q, matmill.pack(q)):
        assert_same(stored.dequantize(torch.float32), expected)
        assert_same(stored.dequantize(torch.bfloat16), expected.bfloat16())


@pytest.mark.parametrize("dtype", [E4M3, E5M2])
@pytest.mark.parametrize("rule", [None, "static_4", "ocp_floor"])
def test_mxfp8_follows_its_scale_rules(device, dtype, rule):
    t = (torch.randn(64, 9, 32) * torch.exp2(torch.randint(-60, 60, (64, 9, 1)))).bfloat16()
    t[0, 0], t[0, 1] = 448, 450
    largest = torch.tensor(torch.finfo(dtype).max, dtype=torch.float64)
    amax, top = t.double().abs().amax(-1, keepdim=True).log2(), largest.log2()
    exponents = {None: (amax - top - 1e-9).ceil(), "static_4": amax.ceil() - top.floor()}
    exponent = exponents.get(rule, amax.floor() - top.floor())
    q = matmill.quantize(t.flatten(1).to(device), "mxfp8", scale_rule=rule, fp8_dtype=dtype)
    assert_same(q.scales, (exponent[..., 0] + 127).to(torch.uint8))
    codes = (t.double() / torch.exp2(exponent)).clamp(-largest, largest).float().to(dtype)
    assert_same(q.codes.view(torch.uint8), codes.flatten(1).view(torch.uint8))


def test_an_mxfp8_block_of_zeros_or_with_an_infinity_keeps_to_itself(device):
    t = torch.ones(1, 96, device=device)
    t[0, :32], t[0, 40] = 0, torch.inf
    expected = torch.tensor([0, torch.nan, 1]).repeat_interleave(32)
    assert_same(decode(matmill.quantize(t, "mxfp8"))[0], expected)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_nan_code_or_scale_of_an_mxfp8_weight_reaches_only_its_column(device, dtype):
    q = matmill.quantize(normal(128, 256, device=device), "mxfp8")
    q.codes.view(torch.uint8)[3, 77], q.scales[70, 5] = 0x7F, 255
    out = matmill.linear(normal(4, 256, device=device, dtype=dtype), matmill.pack(q))
    assert out.isnan().all(0).nonzero().flatten().tolist() == [3, 70]
    assert out.isnan().sum() == 8


def test_the_nvfp4_search_finds_the_best_of_all_scales(device):
    t = normal(256, 1024, device=device)
    q = matmill.quantize(t, "nvfp4", scale_rule="search")
    found = block_errors(q, t, 16)
    assert found.sum() < 0.885 * block_errors(matmill.quantize(t, "nvfp4"), t, 16).sum()

    blocks = t[:4].cpu().float().view(-1, 1, 16, 1)
    scales = torch.arange(1, 127, dtype=torch.uint8).view(E4M3).float() * q.tensor_scale.cpu() / 1536
    best = (blocks - scales.view(-1, 1, 1) * E2M1).square().amin(-1).sum(-1).amin(-1)
    assert found[:4].sum() < 1.005 * best.sum()


@pytest.mark.parametrize(("encoding", "options"), SEARCHED)
def test_a_search_makes_no_block_worse_and_heeds_importance(device, encoding, options):
    t = normal(2, 48, 256, device=device) * torch.rand(256, device=device).mul(2).exp().bfloat16()
    importance = torch.randn(2, 256).mul(2).exp()
    width = {"nvfp4": 16, "mxfp4": 32}.get(encoding, options.get("group_size", 128))
    plain = matmill.quantize(t, encoding, **options)
    search = {"scale_rule": "search", **options}
    searched = matmill.quantize(t, encoding, **search)
    weighted = matmill.quantize(t, encoding, importance=importance.to(device), **search)
    for better, worse, weights in ((searched, plain, 1), (weighted, searched, importance[:, None])):
        errors, rivals = block_errors(better, t, width, weights), block_errors(worse, t, width, weights)
        assert (errors <= rivals * 1.0001).all()
        assert errors.sum() < 0.97 * rivals.sum()
    alone = matmill.quantize(t[1], encoding, importance=importance[1].to(device), **search)
    assert_same(decode(alone), decode(weighted)[1])


def test_columns_without_importance_keep_the_scale_that_does_not_clip():
    t, nothing = normal(8, 128), torch.zeros(128)
    for encoding in ("int4", "mxfp4"):
        searched = matmill.quantize(t, encoding, scale_rule="search", importance=nothing)
        assert_same(decode(searched), decode(matmill.quantize(t, encoding)))


def test_the_mxfp4_search_clips_an_outlier_that_does_not_count():
    t, importance = torch.full((1, 32), 0.25), torch.ones(32)
    t[0, 0], importance[0] = 6, 0
    q = matmill.quantize(t, "mxfp4", scale_rule="search", importance=importance)
    assert e8m0(q.scales).item() == 0.5
    assert decode(q)[0].tolist() == [3] + [0.25] * 31


@pytest.mark.parametrize(
    ("encoding", "options", "message"),
    [
        ("int4", {"importance": torch.ones(64), "scale_rule": None}, "only the search rule"),
        ("int4", {"importance": torch.ones(63)}, r"importance has shape \[63\]"),
        ("int4", {"importance": torch.ones(4, 64)}, r"importance has shape \[4, 64\]"),
        ("int4", {"importance": -torch.ones(64)}, "not negative"),
        ("mxfp4", {"importance": torch.full((64,), torch.nan)}, "finite"),
        ("nvfp4", {"importance": torch.ones(64), "hadamard": True}, "mixes the columns"),
        ("nvfp4", {"rounding": "stochastic"}, "rounding to nearest"),
        ("mxfp8", {}, "does not apply to mxfp8"),
    ],
)
def test_a_search_that_makes_no_sense_is_refused(encoding, options, message):
    with pytest.raises(ValueError, match=message):
        matmill.quantize(normal(4, 64), encoding, **{"scale_rule": "search", **options})
