import pytest
import torch

import matmill
from matmill import concatenate, split, stack
from reference import ENCODINGS, exact, normal, relative_error


def quantized(format, rows=128, gain=1, **options):
    return matmill.quantize(normal(rows, 200) * gain, format, **options)


@pytest.mark.parametrize("format", ENCODINGS)
def test_joined_rows_keep_their_values_and_split_again(format):
    weights = [quantized(format, rows, gain) for rows, gain in ((256, 1), (128, 3), (5, 2))]
    joined = matmill.pack(concatenate(weights))
    assert torch.equal(exact(joined), torch.cat([exact(w) for w in weights]))
    assert all(torch.equal(exact(a), exact(b)) for a, b in zip(split(joined, [256, 128, 5]), weights, strict=True))


def test_experts_in_related_layouts_share_a_stack():
    for experts in (
        [quantized("int4"), quantized("int4", asymmetric=True)],
        [quantized("int4", group_size=0), quantized("int4"), quantized("int4", group_size=32)],
        [quantized("fp8-tensor"), quantized("fp8-row")],
        [quantized("nvfp4"), quantized("nvfp4", scale_rule="static_6")],
    ):
        assert relative_error(stack(experts), torch.stack([exact(w) for w in experts])) < 2**-22


def test_act_order_is_kept_where_it_is_shared():
    order = torch.randperm(200).int()
    weights = [matmill.ReorderedWeight(quantized("int4"), order.clone()) for _ in range(2)]
    assert torch.equal(split(concatenate(weights), [128, 128])[1].dequantize(), weights[1].dequantize())
    with pytest.raises(ValueError, match="different orders"):
        concatenate([weights[0], matmill.ReorderedWeight(weights[1].weight, order.flip(0))])
    experts = [weights[0], quantized("int4")]
    assert torch.equal(stack(experts).dequantize(), torch.stack([w.dequantize() for w in experts]))


@pytest.mark.parametrize("format", ["fp8-tensor", "int4", "nvfp4"])
def test_stacks_are_joined_by_their_rows(format):
    gate, up = (matmill.quantize(normal(3, 64, 128) * gain, format) for gain in (1, 5))
    assert torch.equal(exact(concatenate([gate, up])), torch.cat([exact(gate), exact(up)], 1))
    assert torch.equal(exact(split(concatenate([gate, up]), [64, 64])[1]), exact(up))


def test_what_would_change_values_is_refused():
    for weights, message in (
        ([quantized("int4"), matmill.quantize(normal(128, 128), "int4")], "all but their rows must agree"),
        ([quantized("fp8-block", 64), quantized("fp8-block")], "multiples of 128"),
        ([quantized("int4"), quantized("mxfp4")], "formats differ"),
        ([quantized("int4"), normal(128, 200)], "formats differ"),
    ):
        with pytest.raises(ValueError, match=message):
            concatenate(weights)
