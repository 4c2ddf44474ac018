import re

import pytest
import torch
from torch.autograd import forward_ad
from torch.nn import functional

import matmill
from reference import encode, exact, layer_arguments, normal, relative_error

ACTIVATIONS = {
    "gelu": functional.gelu,
    "gelu-tanh": lambda sums: functional.gelu(sums, approximate="tanh"),
    "swiglu": lambda sums: functional.silu(sums.chunk(2, -1)[0]) * sums.chunk(2, -1)[1],
    "silu": functional.silu,
    "reglu2": lambda sums: sums[..., :64].relu() ** 2 * sums[..., 64:],
    matmill.Swiglu(2, 1, 1): lambda sums: (
        functional.silu(2 * sums[..., :64].clamp(max=1)) / 2 * (sums[..., 64:].clamp(-1, 1) + 1)
    ),
}


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations_and_their_gradients(name, device):
    x, w, bias = (normal(*shape, device=device, dtype=torch.float32) / 2 for shape in ([2, 3, 32], [128, 32], [128]))
    activate, offsets = ACTIVATIONS[name], torch.tensor([0, 6], device=device).int()
    # An activation may be off by a millionth of its input; the two GELUs differ by a hundred times as much.
    expected = activate(exact(x) @ exact(w).T + bias)
    for _ in range(2):  # the second call takes the shortcut
        assert relative_error(matmill.linear(x, w, bias, activation=name), expected) < 3e-6
    grouped = matmill.grouped_linear(x.flatten(0, 1), w[None], offsets, bias, activation=name)
    assert relative_error(grouped, expected.flatten(0, 1)) < 3e-6
    assert relative_error(matmill.matmul(x, w.T, activation=name), activate(exact(x) @ exact(w).T)) < 3e-6

    inputs = [t.requires_grad_() for t in (x, w, bias)]
    ours = torch.autograd.grad(matmill.linear(*inputs, activation=name).sum(), inputs)
    theirs = torch.autograd.grad(activate(functional.linear(*inputs)).sum(), inputs)
    assert max(map(relative_error, ours, theirs)) < 1e-5


@pytest.mark.parametrize("transposed", [False, True])
def test_accumulating_adds_to_out_once_a_call(transposed, device):
    x, w = normal(3, 3, 128, device=device), normal(64, 128, device=device)
    out = torch.ones(3, 3, 64, device=device)
    out = out.transpose(0, 1) if transposed else out
    for _ in range(3):
        matmill.linear(x, w, out=out, accumulate=True)
    assert relative_error(out, 1 + 3 * exact(x) @ exact(w).T) < 1e-5


@pytest.mark.parametrize("rows", [[5], [2, 3]])
def test_a_quantized_result_feeds_the_next_product(rows, device):
    x, w = normal(*rows, 128, device=device), encode(normal(512, 128, device=device), "fp8-block")
    for _ in range(2):
        q = matmill.linear(x, w, format="fp8-block", activation="swiglu", out_format="fp8-group")
        sums = matmill.linear(x, w, format="fp8-block", activation="swiglu", out_dtype=torch.float32)
        assert relative_error(q, matmill.quantize(sums, "fp8-group")) < 0.005
    down = encode(normal(128, 256, device=device), "fp8-block")
    assert relative_error(matmill.linear(q, down), exact(q) @ exact(down).T) < 0.005
    assert "unfused epilogue" in matmill.explain(x.cpu(), w.cpu(), out_format="fp8-group").config


def test_the_limit_on_sms_reaches_the_library(tmp_path):
    matmill.record_problems(tmp_path / "seen")
    matmill.linear(normal(2, 16), normal(8, 16), max_sms=17)
    matmill.moe(*layer_arguments("int4", "cpu"), max_sms=19)
    matmill.record_problems(None)
    assert re.findall(r"max.sms\D+(\d+)", (tmp_path / "seen").read_text()) in (["17", "19"], ["19", "17"])


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"activation": "gelu_tanh"}, "did you mean 'gelu-tanh'"),
        ({"activation": "swiglu"}, "n is 7"),
        ({"accumulate": True}, "adds to out"),
        ({"out_format": "int4"}, "out_format is 'int4'"),
        ({"out_format": "fp8-group", "out": normal(2, 7)}, "without out"),
        ({"max_sms": 0}, "max_sms is 0"),
        ({"max_sms": 2**32 + 1}, "max_sms is"),
    ],
)
def test_bad_keywords_are_named(keywords, message):
    with pytest.raises(ValueError, match=message):
        matmill.linear(normal(2, 16), normal(7, 16), **keywords)


def test_tangents_are_refused_and_never_dropped():
    x, w, layer = normal(5, 256), normal(8, 256), layer_arguments("int4", "cpu")
    expected = matmill.linear(x, w)
    for function in (
        lambda x: matmill.linear(x, w),
        lambda x: matmill.matmul(w, x.T),
        lambda x: matmill.moe(x, *layer[1:]),
    ):
        with pytest.raises(NotImplementedError, match="forward-mode"):
            torch.func.jvp(function, (x,), (x,))
        with forward_ad.dual_level(), pytest.raises(NotImplementedError, match="forward-mode"):
            function(forward_ad.make_dual(x, x))
    with forward_ad.dual_level():
        assert torch.equal(matmill.linear(x, w), expected)
