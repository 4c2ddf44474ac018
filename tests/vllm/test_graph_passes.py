"""What the plug-in changes in a compiled model's graph."""

import pytest
import torch
from vllm import ir

import matmill
from matmill.integrations.vllm.fusion import fuse_swiglu
from matmill.integrations.vllm.norms import add_rms_norm, overlap_norms


def graph_after(rewrite, function, *arguments):
    def last_pass(graph):
        rewrite(graph)
        graphs.append(str(graph))
        raise StopIteration  # generating code would only take time

    graphs = []
    torch.compiler.reset()
    with pytest.raises(Exception, match="StopIteration"):
        torch.compile(function, options={"post_grad_custom_post_pass": last_pass})(*arguments)
    return graphs[0]


@pytest.mark.parametrize("reads_both", [False, True])
def test_swiglu_stays_apart_if_anything_else_reads_gate_and_up(reads_both):
    def mlp(x, w):
        y = matmill.linear(x, w)
        return torch.nn.functional.silu(y[..., :64]) * y[..., 64:], y if reads_both else None

    graph = graph_after(fuse_swiglu, mlp, torch.randn(3, 64).bfloat16(), torch.randn(128, 64).bfloat16())
    assert ("swiglu" in graph) != reads_both


@pytest.mark.parametrize(
    ("before", "after", "variance_size", "is_replaced"),
    [
        (matmill.linear, matmill.linear, None, True),
        (torch.mm, matmill.linear, None, True),
        (matmill.linear, torch.mm, None, True),
        (torch.mm, torch.mm, None, False),
        (torch.add, matmill.linear, None, False),
        (matmill.linear, torch.add, None, False),
        (matmill.linear, matmill.linear, 32, False),
    ],
)
def test_only_a_whole_norm_beside_a_product_is_replaced(before, after, variance_size, is_replaced):
    def block(x, w, gain):
        normed, added = torch.ops.vllm_ir.fused_add_rms_norm(before(x, w), x, gain, 1e-6, variance_size)
        return after(normed, w), added

    graph = graph_after(overlap_norms, block, *(torch.randn(shape).bfloat16() for shape in ((64, 64), (64, 64), 64)))
    assert ("matmill.add_rms_norm" in graph) == is_replaced
    assert ("vllm_ir" in graph) != is_replaced


@pytest.mark.gpu
@pytest.mark.usefixtures("hopper")
@pytest.mark.parametrize("columns", [1, 7, 257, 2880, 8193, 16384])
@pytest.mark.parametrize("rows", [0, 1, 133])
def test_the_norm_is_right_at_any_width(rows, columns):
    torch.manual_seed(0)
    x, residual, gain = (
        torch.randn(shape, device="cuda").bfloat16() for shape in ((rows, columns), (rows, columns), columns)
    )
    normed, added = add_rms_norm(x, residual, gain, 1e-6)
    total = x.double() + residual.double()
    expected = total * (total.square().mean(1, keepdim=True) + 1e-6).rsqrt() * gain.double()
    assert torch.equal(added, x + residual)
    two_roundings = 1.01 * torch.finfo(torch.bfloat16).eps
    torch.testing.assert_close(normed.double(), expected, rtol=two_roundings, atol=0)


@pytest.mark.gpu
@pytest.mark.usefixtures("hopper")
@pytest.mark.parametrize(
    ("columns", "dtype", "gain_dtype"),
    [
        (4096, torch.bfloat16, torch.bfloat16),
        (2880, torch.bfloat16, torch.float32),
        (100, torch.float16, torch.float16),
        (16384, torch.bfloat16, torch.bfloat16),
    ],
)
def test_the_norm_is_vllms_even_between_products_that_overlap_it(columns, dtype, gain_dtype):
    def block(norm):
        normed, added = norm(matmill.linear(x, w), residual, gain, 1e-6)
        return normed, added, matmill.linear(normed, back)

    w, gain = (
        torch.randn(columns, 8192, device="cuda").to(dtype) / 64,
        torch.randn(columns, device="cuda").to(gain_dtype),
    )
    gain = torch.cat([gain[:1], gain])[1:] if columns == 2880 else gain  # not aligned
    back = w.T.contiguous()
    for rows in (1, 16, 700):
        x, residual = (torch.randn(rows, width, device="cuda").to(dtype) for width in (8192, columns))
        expected = block(ir.ops.fused_add_rms_norm.impls["native"].impl_fn)
        graph = torch.cuda.CUDAGraph()
        block(add_rms_norm)
        with torch.cuda.graph(graph):
            normed, added, result = block(add_rms_norm)
        graph.replay()
        assert torch.equal(added, expected[1])
        torch.testing.assert_close(normed, expected[0], rtol=2 * torch.finfo(dtype).eps, atol=1e-6)
        assert torch.equal(result, matmill.linear(normed, back))
