import copy
import json
import subprocess
from functools import cache
from unittest.mock import patch

import pytest
import torch

import matmill
from _matmill_command import command_path
from reference import operator_calls

transformers = pytest.importorskip("transformers")
safetensors = pytest.importorskip("safetensors.torch")

_COMMON = {
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "vocab_size": 96,
    "initializer_range": 0.06,
    "bos_token_id": None,
    "eos_token_id": None,
}
_ROUTED = {"num_key_value_heads": 2, "num_experts_per_tok": 2}
_ARCHITECTURES = {
    "llama": {"num_key_value_heads": 1, "tie_word_embeddings": True},
    "qwen2": {"num_key_value_heads": 2},
    "gpt2": {},
    "mixtral": {**_ROUTED, "num_local_experts": 11},
    "qwen3_moe": {**_ROUTED, "num_experts": 4, "moe_intermediate_size": 128},
    "gpt_oss": {**_ROUTED, "num_local_experts": 4, "head_dim": 64, "swiglu_limit": 1.0},
    "deepseek_v3": {
        **_ROUTED,
        "n_routed_experts": 4,
        "moe_intermediate_size": 128,
        "first_k_dense_replace": 1,
        "n_group": 1,
        "topk_group": 1,
        "q_lora_rank": 128,
        "kv_lora_rank": 128,
    },
    "phi3": {"pad_token_id": None},
    "gemma3_text": {"num_key_value_heads": 1, "head_dim": 64},
    "lfm2": {"num_key_value_heads": 1, "layer_types": ["conv", "full_attention"], "block_auto_adjust_ff_dim": False},
    "jamba": {**_ROUTED, "num_experts": 4, "attn_layer_period": 2, "attn_layer_offset": 1, "use_mamba_kernels": False},
    "granitemoe": {**_ROUTED, "num_local_experts": 4},
    "llama4_text": {**_ROUTED, "num_local_experts": 4, "intermediate_size_mlp": 256, "head_dim": 64},
    "nemotron_h": {
        **_ROUTED,
        "layers_block_type": ["attention", "moe"],
        "n_routed_experts": 4,
        "moe_intermediate_size": 128,
        "moe_shared_expert_intermediate_size": 128,
        "head_dim": 64,
    },
    "falcon": {},
    "olmo_hybrid": {"pad_token_id": None, "layer_types": ["linear_attention", "full_attention"]},
    "bert": {"is_decoder": True, "hidden_dropout_prob": 0.0},
    "t5": {"d_ff": 256, "d_kv": 64, "num_decoder_layers": 1, "feed_forward_proj": "gated-gelu"},
    "llava": {},
}
_CLASSES = {"t5": "AutoModelForSeq2SeqLM", "llava": "AutoModelForImageTextToText"}
_IMAGE_TOKEN = 96


def tiny_config(kind, **changes):
    if kind == "llava":
        vision = transformers.CLIPVisionConfig(**_COMMON, image_size=8, patch_size=4)
        text = tiny_config("qwen2", vocab_size=_IMAGE_TOKEN + 1)
        return transformers.LlavaConfig(vision_config=vision, text_config=text, image_token_index=_IMAGE_TOKEN)
    return transformers.AutoConfig.for_model(kind, **_COMMON | _ARCHITECTURES[kind] | changes)


def model_class(kind):
    return getattr(transformers, _CLASSES.get(kind, "AutoModelForCausalLM"))


def build(kind, dtype=torch.bfloat16, **changes):
    return model_class(kind).from_config(tiny_config(kind, **changes), dtype=dtype).eval()


@cache
def _original(kind, dtype):
    torch.manual_seed(1)
    model = build(kind, dtype)
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):  # they start at zero, which would hide a lost one
            torch.nn.init.normal_(parameter, std=0.3)
    return model


def tiny(kind, device="cpu", dtype=torch.bfloat16):
    """The same weights every time."""
    return copy.deepcopy(_original(kind, dtype)).to(device)


def quantized_copy(kind, format, folder):
    tiny(kind).save_pretrained(folder / "in")
    subprocess.run([command_path(), "quantize", folder / "in", "-o", folder / "out", "--format", format], check=True)
    return folder / "out"


def int4_arrays(w, group_size, order=None):
    """In compressed-tensors' layout, with the columns `order` in the first group, and so on."""
    order = torch.arange(w.shape[1]) if order is None else order
    q, place = matmill.quantize(w[:, order], "int4", group_size=group_size), order.argsort()
    codes = torch.stack([q.codes & 15, q.codes >> 4], -1).flatten(1)[:, place]
    packed = (codes[:, ::2] | codes[:, 1::2] << 4).view(torch.int32)
    arrays = {"weight_packed": packed, "weight_scale": q.scales, "weight_shape": torch.tensor(w.shape)}
    return arrays if order.diff().eq(1).all() else arrays | {"weight_g_idx": (place // group_size).int()}


def int4_settings(**targets):
    weights = {"num_bits": 4, "type": "int", "strategy": "group", "symmetric": True}
    groups = {
        key: {"targets": [target], "weights": weights | {"group_size": int(key[1:])}} for key, target in targets.items()
    }
    return {"quant_method": "compressed-tensors", "format": "pack-quantized", "config_groups": groups}


def write_checkpoint(folder, arrays, settings=None):
    safetensors.save_file({key: t.contiguous().clone() for key, t in arrays.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps({"quantization_config": settings} if settings else {}))


def from_checkpoint(kind, path, device="cpu", **options):
    with torch.device("meta"):
        model = build(kind)
    return matmill.convert(model, checkpoint=path, device=device, **options)


def tokens(device="cpu", length=12):
    return torch.randint(96, (2, length), generator=torch.Generator().manual_seed(2)).to(device)


def inputs(model):
    ids = tokens(model.device)
    if model.config.model_type == "llava":
        ids[:, :4] = _IMAGE_TOKEN
        pixels = torch.randn(2, 3, 8, 8, generator=torch.Generator().manual_seed(3))
        return {"input_ids": ids, "pixel_values": pixels.to(model.device, model.dtype)}
    return {"input_ids": ids, **({"decoder_input_ids": ids} if model.config.is_encoder_decoder else {})}


def _fixed_choices(scores, k, dim=-1, sorted=True):
    """Stands in for a router's top-k. A token's place picks its experts, and its scores still weigh them."""
    assert dim % scores.ndim == scores.ndim - 1
    places = torch.arange(scores[..., 0].numel(), device=scores.device).view(*scores.shape[:-1], 1)
    choices = (places * (places + 1) // 2 + torch.arange(k, device=scores.device)) % scores.shape[-1]
    return scores.gather(-1, choices), choices


@torch.no_grad()
def logits(model):
    """With fixed routing. Rounding alone decides a near tie between experts, and all later tokens attend to that."""
    with patch("torch.topk", _fixed_choices), patch("torch.Tensor.topk", _fixed_choices):
        return model(**inputs(model), use_cache=False).logits


def count_calls(work, name):
    """Of one of matmill's operators."""
    return sum(op.name() == f"matmill::run_{name}" for op, _ in operator_calls(work))


def twin_of(kind, model):
    """Transformers' own model in float32, with the converted one's decoded weights."""
    twin = tiny(kind, model.device).float()
    twin.set_experts_implementation("eager")
    twin.load_state_dict(matmill.decoded_state_dict(model))
    return twin


def assert_logits_match(got, expected, limit=0.025):
    """The limit holds for three tokens in four, and twice the limit for all."""
    errors = (got.float() - expected).norm(dim=-1) / expected.norm(dim=-1)
    assert got.isfinite().all()
    assert errors.flatten().quantile(0.75) < limit
    assert errors.max() < 2 * limit
