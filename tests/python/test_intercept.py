import copy
import json

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

import matmill


@pytest.fixture
def calls(tmp_path):
    """Gives the problems that matmill has run since it was last called, once for each call."""
    path = tmp_path / "calls.jsonl"

    def take():
        matmill.record_problems(None)
        lines = list(map(json.loads, path.read_text().splitlines()))
        path.unlink()
        matmill.record_problems(path)
        return [line["problem"] for line in lines for _ in range(line["calls"])]

    matmill.record_problems(path)
    yield take
    matmill.record_problems(None)


def normal(*shape, device, dtype=torch.bfloat16):
    return torch.randn(shape, device=device, dtype=dtype, requires_grad=True)


def distance(got, want):
    return ((got.double() - want.double()).norm() / want.double().norm()).item()


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (F.linear, [(2, 5, 64), (48, 64), (48,)]),
        (F.linear, [(5, 64), (48, 64)]),
        (torch.matmul, [(2, 3, 5, 64), (2, 3, 64, 7)]),
        (torch.bmm, [(2, 5, 64), (2, 64, 7)]),
        (lambda a, b: a.T @ b, [(64, 5), (64, 7)]),
    ],
)
def test_a_product_and_its_gradients_run_on_matmill(function, shapes, device, calls):
    operands = [normal(*shape, device=device) for shape in shapes]
    exact = [t.detach().double().requires_grad_() for t in operands]
    with matmill.intercept():
        y = function(*operands)
        y.sum().backward()
    assert len(calls()) == 3
    function(*operands)
    assert calls() == []
    function(*exact).sum().backward()
    assert distance(y, function(*exact)) < 0.004
    for ours, theirs in zip(operands, exact, strict=True):
        assert distance(ours.grad, theirs.grad) < 0.004


def test_the_forms_that_inductor_calls_write_into_out(device, calls):
    a, b, bias = (normal(*shape, device=device).detach() for shape in ((5, 64), (64, 7), (7,)))
    out = a.new_empty(3, 5, 7)
    with matmill.intercept():
        torch.mm(a, b, out=out[0])
        torch.addmm(bias, a, b, alpha=1, beta=1, out=out[1])
        torch.bmm(a[None], b[None], out=out[2:])
    assert len(calls()) == 3
    exact = a.double() @ b.double()
    assert distance(out, torch.stack([exact, exact + bias, exact])) < 0.004


def test_what_matmill_does_not_take_stays_pytorchs(device, calls):
    a, wide = (normal(8, 8, device=device, dtype=dtype).detach() for dtype in (torch.bfloat16, torch.float32))

    def others():
        return wide @ wide, torch.addmm(a, a, a), torch.addmm(a[0], a, a, alpha=2), torch.mm(a, a, out=a.new_empty(0))

    want = others()
    with matmill.intercept(), matmill.intercept():
        assert all(map(torch.equal, others(), want))
        with pytest.raises(RuntimeError, match="cannot be multiplied"):
            a @ a[:3]
        assert calls() == []
        with torch.autocast(device):
            wide @ wide
        assert len(calls()) == 1


def test_a_graph_that_was_compiled_earlier_follows_the_block(device, calls):
    layer, x = torch.nn.Linear(64, 48, device=device, dtype=torch.bfloat16), normal(5, 64, device=device)
    torch.compiler.reset()
    compiled = torch.compile(
        lambda x: layer(x).relu(), backend="aot_eager" if device == "cpu" else "inductor", fullgraph=True
    )
    formats = []
    for fp8 in (None, "current", "block", None):
        with matmill.intercept(fp8):
            compiled(x).sum().backward()
            calls()  # while it compiles, Inductor times products of its own
            compiled(x).sum().backward()
        formats.append([problem.split()[0] for problem in calls()])
    assert formats == [[format] * 3 for format in ("bf16", "fp8-tensor", "fp8-block", "bf16")]
    compiled(x).sum().backward()
    assert calls() == []


@pytest.mark.parametrize("fp8", ["current", "block"])
def test_fp8_is_that_of_the_training_layer_also_under_checkpointing(fp8, device):
    stock = torch.nn.Sequential(torch.nn.Linear(128, 128), torch.nn.GELU(), torch.nn.Linear(128, 16)).to(device)
    ours, x = matmill.nn.convert(copy.deepcopy(stock), fp8), torch.randn(32, 128, device=device)
    ours(x).square().sum().backward()
    with matmill.intercept(fp8):
        checkpoint(stock, x, use_reentrant=False).square().sum().backward()
    assert torch.equal(stock[0].weight.grad, ours[0].weight.grad)


def test_a_recipe_with_state_is_refused_and_an_error_ends_the_block(calls):
    with pytest.raises(ValueError, match=r"nn\.convert"), matmill.intercept("delayed"):
        pass
    with pytest.raises(KeyError), matmill.intercept("block"):
        raise KeyError
    F.linear(*(torch.ones(16, 16, dtype=torch.bfloat16),) * 2)
    assert calls() == []
