import pytest
import torch

import matmill
from reference import exact, normal, relative_error


def gradients(function, *inputs):
    leaves = [t.detach().requires_grad_() for t in inputs]
    out = function(*leaves)
    return torch.autograd.grad(out, leaves, torch.arange(out.numel(), device=out.device).cos().view(out.shape))


def assert_same_gradients(ours, theirs, *inputs, tolerance=1e-5):
    for got, expected in zip(gradients(ours, *inputs), gradients(theirs, *inputs), strict=True):
        assert (got.shape, got.dtype) == (expected.shape, expected.dtype)
        assert relative_error(got, expected) < tolerance


def test_linear_has_gradients(device):
    inputs = [normal(*shape, device=device, dtype=torch.float32) for shape in ((2, 3, 32), (16, 32), (16,))]
    assert_same_gradients(matmill.linear, torch.nn.functional.linear, *inputs)


@pytest.mark.parametrize(
    ("a", "b"),
    [((8,), (8,)), ((4, 8), (3, 8, 5)), ((1, 4, 8), (3, 8, 5)), ((2, 1, 4, 8), (3, 8, 5)), ((8,), (2, 8, 5))],
)
def test_matmul_has_gradients(device, a, b):
    inputs = [normal(*shape, device=device, dtype=torch.float32) for shape in (a, b)]
    assert_same_gradients(matmill.matmul, torch.matmul, *inputs)


def test_gradients_have_gradients():
    def penalty(product):
        return lambda a, b: torch.autograd.grad(product(a, b).square().sum(), a, create_graph=True)[0]

    inputs = normal(4, 8, dtype=torch.float32), normal(8, 3, dtype=torch.float32)
    assert_same_gradients(penalty(matmill.matmul), penalty(torch.matmul), *inputs)


@pytest.mark.parametrize(("encoding", "format"), [("int4", None), ("nvfp4", "nvfp4"), ("fp8-block", "fp8-block")])
def test_the_gradient_flows_past_a_quantized_weight(device, encoding, format):
    w = matmill.pack(matmill.quantize(normal(64, 256, device=device), encoding))
    x = normal(8, 256, device=device)
    assert_same_gradients(
        lambda x: matmill.linear(x, w, format=format), lambda x: x @ w.dequantize().T, x, tolerance=0.01
    )


@pytest.mark.parametrize("fp8", [None, "current", "delayed", "block"])
def test_the_module_replaces_torchs(device, fp8):
    theirs, ours = torch.nn.Linear(64, 32, device=device), matmill.nn.Linear(64, 32, device=device, fp8=fp8)
    ours.load_state_dict(theirs.state_dict())
    x = normal(3, 7, 64, device=device, dtype=torch.float32)
    for _ in range(2):
        with torch.autocast(device, torch.bfloat16):
            assert_same_gradients(ours, theirs, x, tolerance=0.08 if fp8 else 0.01)
            outputs = ours(x), theirs(x)
    assert outputs[0].dtype == torch.bfloat16
    grad = torch.rand_like(outputs[0]) * 2 - 1  # within the range that delayed scaling has seen
    for out in outputs:
        out.backward(grad)
    for mine, reference in zip(ours.parameters(), theirs.parameters(), strict=True):
        assert relative_error(mine.grad, reference.grad) < (0.08 if fp8 else 0.01)


def test_evaluating_leaves_delayed_scaling_alone():
    layer = matmill.nn.Linear(16, 16, fp8="delayed").eval()
    layer(torch.randn(2, 16))
    assert not exact(layer.input_scaling.amax_history).any()


def final_loss(device, fp8):
    """Trains a classifier on labels drawn from a random teacher, and gives its loss on fresh data."""
    torch.manual_seed(1)
    teacher = torch.nn.Sequential(torch.nn.Linear(32, 32), torch.nn.Tanh(), torch.nn.Linear(32, 16))
    inputs = torch.randn(300 * 128 + 4096, 32)
    labels = torch.distributions.Categorical(logits=12 * teacher(inputs).detach()).sample().to(device)
    inputs = inputs.to(device)
    first, second, third = (matmill.nn.Linear(*sizes, fp8=fp8) for sizes in ((32, 128), (128, 128), (128, 16)))
    model = torch.nn.Sequential(first, torch.nn.GELU(), second, torch.nn.GELU(), third).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), 5e-3)
    schedule = torch.optim.lr_scheduler.LinearLR(optimizer, 1, 0, 300)

    def loss(rows):
        with torch.autocast(device, torch.bfloat16):
            return torch.nn.functional.cross_entropy(model(inputs[rows]).float(), labels[rows])

    for step in range(300):
        optimizer.zero_grad()
        loss(slice(step * 128, (step + 1) * 128)).backward()
        optimizer.step()
        schedule.step()
    model.eval()
    return loss(slice(-4096, None)).item()


def test_fp8_trains_to_within_two_percent_of_bf16(device):
    losses = {fp8: final_loss(device, fp8) for fp8 in (None, "current", "delayed", "block")}
    print(losses)
    assert losses[None] < 1.4  # guessing gives 2.77
    for fp8 in ("current", "delayed", "block"):
        assert losses[fp8] == pytest.approx(losses[None], rel=0.02)
