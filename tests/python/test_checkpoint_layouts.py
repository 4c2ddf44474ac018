"""Each writer's spellings, built here from their descriptions and loaded from memory."""

import pytest
import torch

import matmill

N, K = 256, 384
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True}
BLOCKS = {"quant_method": "fp8", "weight_block_size": [128, 128]}


def compressed(*schemes, **more):
    groups = {f"group_{i}": {"weights": scheme} for i, scheme in enumerate(schemes)}
    return {"quant_method": "compressed-tensors", "config_groups": groups} | more


def weight(config, **arrays):
    return matmill.load(arrays, quantization_config=config)["weight"]


def decoded(config, **arrays):
    return weight(config, **arrays).dequantize(torch.float32)


def spread(scales):
    return scales.float().repeat_interleave(N // len(scales), 0).repeat_interleave(K // scales.shape[1], 1)


def words(codes, bits=4, order=None):
    """Packs the last axis into int32."""
    each = codes.long().unflatten(-1, (-1, 32 // bits))[..., order or slice(None)]
    return (each << torch.arange(0, 32, bits)).sum(-1).int()


def pairs(codes):
    return (codes[..., ::2] | codes[..., 1::2] << 4).byte()


def fp8():
    return (50 * torch.randn(N, K)).to(torch.float8_e4m3fn)


def gptq(group=128, stored_zero=7, bits=4):
    codes, scales = torch.randint(16, (N, K)), torch.rand(N, K // group).half()
    zeros = torch.full((K // group, N), stored_zero) if stored_zero else torch.randint(15, (K // group, N))
    arrays = {"qweight": words(codes, bits).T, "qzeros": words(zeros, bits), "scales": scales.T}
    return arrays, (codes - (8 if stored_zero else spread(zeros.T + 1))) * spread(scales)


@pytest.mark.parametrize("name", ["weight_scale", "weight_scale_inv", "scale", "qscale_weight"])
@pytest.mark.parametrize(
    ("config", "grid", "shape", "dtype", "format"),
    [
        (None, (1, 1), (), torch.float32, "fp8-tensor"),
        (BLOCKS, (1, 1), (1,), torch.bfloat16, "fp8-tensor"),
        (None, (N, 1), (N,), torch.float16, "fp8-row"),
        (BLOCKS, (N, 1), (1, N), torch.float32, "fp8-row"),
        (BLOCKS, (2, 3), (2, 3), torch.float8_e8m0fnu, "fp8-block"),
        (BLOCKS, (2, 3), (2, 3), torch.uint8, "fp8-block"),
        ({"quant_algo": "FP8_PB_WO"}, (2, 3), (2, 1, 3, 1), torch.float32, "fp8-block"),
        ({"quantization": {"quant_algo": "MXFP8"}}, (N, 12), (N, 12), torch.uint8, "mxfp8"),
        ({"quant_method": "mxfp8", "weight_block_size": [1, 32]}, (N, 12), (N, 12), torch.float8_e8m0fnu, "mxfp8"),
    ],
)
def test_fp8_scales_of_every_name_shape_and_type(name, config, grid, shape, dtype, format):
    codes, powers = fp8(), torch.randint(-9, 0, grid)
    scales = (powers + 127).byte() if dtype == torch.uint8 else (2.0**powers).to(dtype)
    w = weight(config, weight=codes, input_scale=torch.ones(1), **{name: scales.view(shape)})
    assert w.format == format
    assert torch.equal(w.dequantize(torch.float32), codes.float() * spread(2.0**powers))


@pytest.mark.parametrize("dtype", [torch.int8, torch.uint8, torch.float4_e2m1fn_x2])
def test_mxfp4_under_a_plain_weights_name(dtype):
    codes, scales = torch.randint(16, (N, K)), 2.0 ** torch.randint(-9, 0, (N, K // 32))
    found = decoded(BLOCKS, weight=pairs(codes).view(dtype), scale=scales.to(torch.float8_e8m0fnu))
    assert torch.equal(found, E2M1[codes] * spread(scales))


def test_nvfp4_moves_a_scales_sign_into_its_codes_and_refuses_nan():
    codes, scales = torch.randint(16, (N, K)), torch.randn(N, K // 16).to(torch.float8_e4m3fn)
    arrays = {"weight_packed": pairs(codes), "weight_scale": scales, "weight_global_scale": torch.full((3,), 4.0)}
    w = weight(None, **arrays)
    assert not w.scales.float().signbit().any()
    assert torch.equal(w.dequantize(torch.float32), E2M1[codes] * spread(scales) / 4)
    scales.view(torch.uint8)[5, 1] = 0xFF
    with pytest.raises(ValueError, match="weight_scale holds NaN in row 5"):
        weight(None, **arrays)


@pytest.mark.parametrize(
    ("codes_name", "bias_name"), [("gate_up_proj_", "gate_up_proj_bias"), ("mlp1_weight.", "mlp1_bias")]
)
def test_gpt_oss_gate_and_up_become_halves(codes_name, bias_name):
    codes, powers, bias = torch.randint(16, (2, 6, 64)), torch.randint(-9, 0, (2, 6, 2)), torch.randn(2, 6).bfloat16()
    arrays = {f"{codes_name}blocks": pairs(codes).view(2, 6, 2, 16), f"{codes_name}scales": (powers + 127).byte()}
    weights, order = matmill.load(arrays | {bias_name: bias}), [0, 2, 4, 1, 3, 5]
    values = E2M1[codes] * 2.0 ** powers.repeat_interleave(32, 2)
    assert torch.equal(weights[codes_name[:-1]].dequantize(torch.float32), values[:, order])
    assert torch.equal(weights[bias_name], bias[:, order])


@pytest.mark.parametrize("version", ["gptq", "gptq_v2"])
@pytest.mark.parametrize("stored_zero", [7, 8])
def test_symmetric_gptq_counts_from_eight_whatever_its_label(version, stored_zero):
    arrays, values = gptq(stored_zero=stored_zero)
    assert torch.equal(decoded(GPTQ | {"checkpoint_format": version}, **arrays), values)


def test_gptq_layers_follow_their_overrides():
    config = GPTQ | {"dynamic": {"+:.*mlp.*": {"group_size": 32, "sym": False}, "+:.*attn.*": {"bits": 8}, "-:.*x": {}}}
    for arrays, values in (gptq(), gptq(32, stored_zero=None)):
        assert torch.equal(decoded(config, **arrays), values)
    with pytest.raises(ValueError, match="it has 8 bits"):
        weight(config, **gptq(bits=8)[0])
    arrays, values = gptq()
    assert torch.equal(decoded(GPTQ | {"bits": 8, "dynamic": {".*": {"bits": 4}}}, **arrays), values)


def test_awq_from_an_engines_shard(device):
    codes, zeros, scales = torch.randint(16, (N, K)), torch.randint(16, (N, 3)), torch.rand(N, 3).half()
    order = [0, 2, 4, 6, 1, 3, 5, 7]
    arrays = {"qweight": words(codes.T, order=order), "qzeros": words(zeros.T, order=order), "scales": scales.T}
    shard = {name: t.to(device)[:, : t.shape[1] // 2] for name, t in arrays.items()}
    w = matmill.load(shard, device, quantization_config={"quant_method": "awq", "bits": 4, "group_size": 128})["weight"]
    assert torch.equal(w.dequantize(torch.float32).cpu(), ((codes - spread(zeros)) * spread(scales))[: N // 2])


def test_compressed_layers_follow_the_group_that_fits_them():
    config = compressed(
        {"num_bits": 4, "group_size": 64, "symmetric": False},
        {"num_bits": 4, "strategy": "channel"},
        {"num_bits": 8, "group_size": 64},
        {"num_bits": 8, "type": "float", "block_structure": [128, 128]},
    )
    codes, zeros, scales = torch.randint(16, (N, K)), torch.randint(16, (N, 6)), torch.rand(N, 6).half()
    arrays = {"weight_packed": words(codes), "weight_shape": torch.tensor([N, K]), "weight_scale": scales}
    for stored in (words(zeros.T).T, (zeros - 8).to(torch.int8)):
        assert torch.equal(
            decoded(config, **arrays, weight_zero_point=stored), (codes - spread(zeros)) * spread(scales)
        )
    assert torch.equal(decoded(config, **arrays | {"weight_scale": scales[:, 0]}), (codes - 8) * spread(scales[:, :1]))
    assert weight(config, weight=fp8(), weight_scale=torch.ones(1, 1)).format == "fp8-tensor"
    with pytest.raises(ValueError, match="weight_zero_point is missing"):
        weight(config, **arrays)
    with pytest.raises(ValueError, match="it has 8 bits"):
        weight(config, **arrays | {"weight_packed": words(codes, 8)})


def refusals():
    one, grid, bytes = torch.ones(()), torch.ones(2, 3), torch.ones(N, K // 2, dtype=torch.uint8)
    nvfp4 = {"weight": bytes, "weight_scale": fp8()[:, : K // 16], "weight_scale_2": one}
    yield None, nvfp4 | {"pre_quant_scale": torch.ones(K)}, "pre_quant_scale"
    yield None, nvfp4 | {"input_quantizer._pre_quant_scale": torch.ones(K)}, "pre_quant_scale"
    yield None, nvfp4 | {"svdquant_lora_a": torch.ones(4, K)}, "svdquant_lora_a"
    yield None, nvfp4 | {"weight_scale_2": torch.tensor([1.0, 2.0])}, "weight_scale_2 differ"
    yield None, nvfp4 | {"weight_g_idx": torch.zeros(K).int()}, "weight_g_idx"
    mixed = {"quant_algo": "MIXED_PRECISION", "quantized_layers": {"l": {"quant_algo": "W4A8_AWQ"}}}
    yield mixed, nvfp4 | {"weight_scale": grid}, "W4A8_AWQ"
    yield None, {"weight": fp8().view(torch.int8), "weight_scale": torch.ones(N, 1)}, "INT8"
    yield BLOCKS, {"weight": fp8().bfloat16(), "weight_scale_inv": grid}, "plain BF16 beside a weight_scale_inv"
    yield BLOCKS, {"weight": fp8(), "weight_scale_inv": grid * torch.inf}, "must be finite"
    yield BLOCKS, {"weight": fp8(), "weight_scale_inv": grid, "weight_scale": one}, "it has a tensor"
    yield BLOCKS | {"weight_block_size": [160, 128]}, {"weight": fp8(), "weight_scale_inv": grid}, "160, 128"
    yield GPTQ, gptq(stored_zero=None)[0], "zero points other than 8"
    yield GPTQ, gptq()[0] | {"g_idx": torch.zeros(K).int()}, "names only 1 of the 3 groups"
    yield GPTQ | {"rotation": "hadamard"}, {}, "rotation"
    yield GPTQ | {"adapter": {"rank": 8}}, {}, "adapter"
    yield compressed(transform_config={"config_groups": {"u": {}}}), {}, "transform_config"
    yield compressed(sparsity_config={"format": "sparse-24-bitmask"}), {}, "sparse-24-bitmask"


def test_what_shapes_a_weight_and_cannot_be_applied_is_refused_by_name():
    for config, arrays, words in refusals():
        with pytest.raises(ValueError, match=words):
            matmill.load({f"l.{name}": t for name, t in arrays.items()}, quantization_config=config)["l.weight"]


def test_packing_makes_wrapped_nvfp4_scales_unsigned_and_keeps_a_nan(device):
    codes, scales = torch.randint(16, (N, K)), torch.randn(N, K // 16).to(torch.float8_e4m3fn)
    w = matmill.wrap(pairs(codes), scales, "nvfp4", tensor_scale=torch.ones(())).to(device)
    packed, x = matmill.pack(w), torch.eye(K, dtype=torch.bfloat16, device=device)
    assert not packed.unpack().scales.float().signbit().any()
    assert torch.equal(matmill.linear(x, packed, out_dtype=torch.float32).T.cpu(), E2M1[codes] * spread(scales))
    w.scales.view(torch.uint8)[5, 1] = 0x7F
    assert matmill.linear(x, matmill.pack(w))[:, 5].isnan().all()
