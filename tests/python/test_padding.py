"""Rows that belong to no expert, and rows that must not depend on their batch."""

import pytest
import torch

import matmill
from reference import encode, exact, layer_arguments, normal

# With 256 rows, and two experts: the index, and the rows that it leaves out.
GROUPINGS = {
    "offsets": ([3, 9, 200], [*range(3), *range(200, 256)]),
    "starts": ([3, 9], [*range(3)]),
    "ends": ([9, 200], [*range(200, 256)]),
    "aligned": ([0] * 9 + [-1] * 119 + [1] * 128, [*range(9, 128)]),
    "masked": ([9, 128], [*range(9, 128)]),
}


@pytest.mark.parametrize("grouping", GROUPINGS)
@pytest.mark.parametrize("keywords", [{}, {"format": "fp8-tensor"}, {"format": "nvfp4"}, {"out_format": "fp8-group"}])
def test_padding_gives_zeros_and_changes_no_other_row(device, grouping, keywords):
    index, padding = GROUPINGS[grouping]
    x, w, index = normal(256, 128, device=device), normal(2, 64, 128, device=device), torch.tensor(index).int()
    rows, results = x.view(2, 128, 128) if grouping == "masked" else x, []
    for filler in (0, 1e9, torch.nan):
        x[padding] = filler
        torch.full((16, 256, 64), torch.nan, device=device).bfloat16()  # leaves memory to be handed out again
        out = matmill.grouped_linear(rows, w, index.to(device), grouping=grouping, **keywords)
        results.append(exact(out).view(256, 64))
    assert (results[0] == 0).all(1).nonzero().flatten().tolist() == padding
    assert all(torch.equal(result, results[0]) for result in results)


def test_padding_gets_a_gradient_of_zero(device):
    x, w = normal(8, 64, device=device).requires_grad_(), normal(2, 64, 64, device=device)
    matmill.grouped_linear(x, w, torch.tensor([0, 2, 5], device=device).int(), activation="swiglu").sum().backward()
    assert (x.grad == 0).all(1).tolist() == [False] * 5 + [True] * 3


@pytest.mark.parametrize("format", ["fp8-tensor", "nvfp4"])
def test_a_scale_from_the_whole_batch_is_not_batch_invariant(format):
    x, w = normal(8, 128), encode(normal(64, 128), format)
    keywords = {"format": format, "batch_invariant": True}
    calls = [
        lambda: matmill.linear(x, w, **keywords),
        lambda: matmill.linear(x, normal(64, 128), **keywords),
        lambda: matmill.matmul(x, w.T, **keywords),
        lambda: matmill.grouped_linear(x, normal(1, 64, 128), torch.tensor([0, 8]).int(), **keywords),
        lambda: matmill.moe(*layer_arguments("fp8-tensor", "cpu"), format="fp8-tensor", batch_invariant=True),
    ]
    for call in calls:
        with pytest.raises(ValueError, match="batch_invariant cannot hold"):
            call()
    amax = torch.tensor(6.0)
    whole = matmill.linear(x, w, x_amax=amax, **keywords)
    assert torch.equal(matmill.linear(x[:2], w, x_amax=amax, **keywords), whole[:2])
    assert torch.equal(matmill.linear(matmill.quantize(x, format, amax=amax), w), whole)
