"""Tiny checkpoints in each writer's layout, with the plain model that each stands for."""

import json
import subprocess

import torch
import transformers
from safetensors.torch import load_file, save_file

import matmill
from _matmill_command import command_path

SIZES = {
    "hidden_size": 256,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 128,
    "vocab_size": 512,
    "initializer_range": 0.06,
}
# Every expert gets every token, so that rounding cannot change a route.
EXPERTS = {"num_local_experts": 4, "num_experts": 4, "num_experts_per_tok": 4}
TWO_HEADS = {"num_attention_heads": 2}  # where an engine ignores head_dim
FAMILIES = {
    "llama": {"attention_bias": True, "vocab_size": 520},  # which vLLM pads
    "gemma2": {"attn_logit_softcapping": None},
    "mixtral": EXPERTS | TWO_HEADS,
    "qwen2_moe": EXPERTS | TWO_HEADS | {"moe_intermediate_size": 256, "shared_expert_intermediate_size": 256},
    "gpt_oss": EXPERTS,
    "phi3": TWO_HEADS | {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2},
}
AWQ_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]


def words(codes, order=range(8)):
    return (codes.long().unflatten(-1, (-1, 8))[..., list(order)] << torch.arange(0, 32, 4)).sum(-1).int()


def nibbles(q):
    return torch.stack([q.codes & 15, q.codes >> 4], -1).flatten(-2)


def gptq(w):
    q = matmill.quantize(w, "int4")
    return q, {"qweight": words(nibbles(q)).T, "qzeros": words(torch.full(q.scales.T.shape, 7)), "scales": q.scales.T}


def awq(w):
    q = matmill.quantize(w, "int4", asymmetric=True)
    zeros = words(q.zero_points.T, AWQ_ORDER)
    return q, {"qweight": words(nibbles(q).T, AWQ_ORDER), "qzeros": zeros, "scales": q.scales.T}


def fp8_blocks(w):
    q = matmill.quantize(w, "fp8-block")
    return q, {"weight": q.codes, "weight_scale_inv": q.scales}


def static_fp8(w):
    q = matmill.quantize(w, "fp8-tensor")
    return q, {"weight": q.codes, "weight_scale": q.scales.view(()), "input_scale": torch.tensor(0.1)}


def modelopt(w):
    q = matmill.quantize(w, "nvfp4", scale_rule="static_6")
    scales = {"weight_scale": q.scales, "weight_scale_2": q.tensor_scale / 2688, "input_scale": torch.tensor(0.1)}
    return q, {"weight": q.codes} | scales


KEPT = ["lm_head", *(f"model.layers.{i}.block_sparse_moe.gate" for i in range(2))]
STATIC = {"type": "float", "num_bits": 8, "strategy": "tensor", "dynamic": False}
COMPRESSED_STATIC = {
    "quant_method": "compressed-tensors",
    "format": "float-quantized",
    "config_groups": {"group_0": {"targets": ["Linear"], "weights": STATIC, "input_activations": STATIC}},
    "ignore": KEPT,
}
WRITERS = {
    "gptq": (gptq, {"quant_method": "gptq", "bits": 4, "group_size": 128, "sym": True, "desc_act": False}),
    "awq": (awq, {"quant_method": "awq", "bits": 4, "group_size": 128, "zero_point": True, "version": "gemm"}),
    "deepseek": (fp8_blocks, {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}),
    "static": (static_fp8, {"quant_method": "fp8", "activation_scheme": "static"}),
    "static-compressed": (static_fp8, COMPRESSED_STATIC),
    "static-modelopt": (static_fp8, {"quant_method": "modelopt", "quant_algo": "FP8", "ignore": KEPT}),
    "modelopt": (modelopt, {"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 16, "ignore": KEPT}),
}


def saved(folder, tensors, config):
    folder.mkdir()
    save_file({name: t.contiguous() for name, t in tensors.items()}, folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(config))
    return folder


def checkpoint(folder, family, layout, seed=0):
    """Returns its folder, and that of the plain model with the same values."""
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(family, **SIZES | FAMILIES[family])
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for name, p in model.named_parameters():
        if name.endswith("bias"):
            p.data.normal_(0, 0.2)
        elif "k_proj" in name:
            p.data *= 1.5  # so that fused layers differ in their scales
    plain, quantized = folder / f"plain{seed}", folder / f"quantized{seed}"
    model.save_pretrained(plain)
    tensors, config = load_file(plain / "model.safetensors"), json.loads((plain / "config.json").read_text())
    if layout == "plain":
        return plain, plain
    if layout == "blocks":
        saved(quantized, in_mxfp4_blocks(tensors), config | {"quantization_config": {"quant_method": "mxfp4"}})
    elif layout in WRITERS:
        write, settings = WRITERS[layout]
        saved(quantized, rewritten(tensors, write), config | {"quantization_config": settings})
    else:
        subprocess.run(
            [command_path(), "quantize", plain, "-o", quantized, "--quiet", "--format", *layout.split()], check=True
        )
        tensors = {name: w.dequantize() if hasattr(w, "codes") else w for name, w in matmill.load(quantized).items()}
    return quantized, saved(folder / f"decoded{seed}", tensors, config)


def rewritten(tensors, write):
    """Also rounds `tensors`."""
    stored = dict(tensors)
    for name, w in tensors.items():
        if w.dim() == 2 and ".layers." in name and "gate." not in name:
            q, arrays = write(stored.pop(name))
            tensors[name] = q.dequantize()
            stored |= {name.removesuffix("weight") + leaf: array for leaf, array in arrays.items()}
    return stored


def in_mxfp4_blocks(tensors):
    """Also rounds `tensors`."""
    stored = dict(tensors)
    for name in [name for name in tensors if name.endswith("_proj")]:
        q = matmill.quantize(stored.pop(name).mT.contiguous(), "mxfp4")
        tensors[name] = q.dequantize().mT
        stored |= {f"{name}_blocks": q.codes.unflatten(-1, (-1, 16)), f"{name}_scales": q.scales}
    return stored
