"""Checkpoints without files for vLLM: their configs, and random weights that can be drawn again from their names."""

import zlib
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

_QWEN3 = {
    "dtype": "bfloat16",
    "head_dim": 128,
    "max_position_embeddings": 40960,
    "num_attention_heads": 32,
    "rope_theta": 1e6,
    "tie_word_embeddings": False,
    "vocab_size": 151936,
}
MODELS: dict[str, dict[str, Any]] = {
    "Qwen3-8B": _QWEN3
    | {"architectures": ["Qwen3ForCausalLM"], "model_type": "qwen3", "num_hidden_layers": 36}
    | {"hidden_size": 4096, "intermediate_size": 12288, "num_key_value_heads": 8},
    "Qwen3-30B-A3B": _QWEN3
    | {"architectures": ["Qwen3MoeForCausalLM"], "model_type": "qwen3_moe", "num_hidden_layers": 48}
    | {"hidden_size": 2048, "intermediate_size": 6144, "num_key_value_heads": 4}
    | {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768, "norm_topk_prob": True},
}
FORMATS = ("bf16", "fp8-block", "fp8-row", "int4")
_FP8_DEVIATION, _INT4_DEVIATION = 64.0, 4.32  # of the codes
_EMBEDDING_DEVIATION = 4.0  # so that tokens stay unlike each other through the layers, and spread over the experts


def quantization_config(format: str, layers: int) -> dict[str, Any] | None:
    """As the format's usual checkpoints have it."""
    plain = [
        "lm_head",
        *(f"model.layers.{i}.{block}.gate" for i in range(layers) for block in ("mlp", "block_sparse_moe")),
    ]
    if format == "bf16":
        return None
    if format == "fp8-block":
        blocks = {"weight_block_size": [128, 128], "modules_to_not_convert": plain}
        return {"quant_method": "fp8", "activation_scheme": "dynamic"} | blocks
    fp8 = {"type": "float", "num_bits": 8, "symmetric": True}
    layout, weights, inputs = {
        "fp8-row": ("float", fp8 | {"strategy": "channel"}, fp8 | {"strategy": "token", "dynamic": True}),
        "int4": ("pack", {"type": "int", "num_bits": 4, "strategy": "group", "group_size": 128}, None),
    }[format]
    groups = {"group_0": {"targets": ["Linear"], "weights": weights, "input_activations": inputs}}
    return {
        "quant_method": "compressed-tensors",
        "format": f"{layout}-quantized",
        "config_groups": groups,
        "ignore": plain,
    }


class RandomMatrix(NamedTuple):
    """A matrix or a stack, whose values have a deviation of about `deviation`."""

    name: str
    codes: Tensor  # on the meta device, as are the scales
    scales: Tensor | None
    deviation: float

    def draw(self, device: torch.device) -> tuple[Tensor, Tensor | None]:
        generator = torch.Generator(device).manual_seed(zlib.crc32(self.name.encode()))
        codes = torch.empty_like(self.codes, device=device)
        if self.scales is None:
            return codes.normal_(0, self.deviation, generator=generator), None
        if codes.dtype == torch.int32:
            pairs, unit = codes.view(torch.uint8), _INT4_DEVIATION
            pairs.random_(1, 16, generator=generator).mul_(16)
            pairs += torch.empty_like(pairs).random_(1, 16, generator=generator)
        else:
            values, unit = torch.empty_like(codes, dtype=torch.bfloat16), _FP8_DEVIATION
            codes.copy_(values.normal_(0, unit, generator=generator).clamp_(-448, 448))
        scales = torch.empty_like(self.scales, device=device).uniform_(0.5, 1.5, generator=generator)
        return codes, scales * (self.deviation / unit)


def decode(codes: Tensor, scales: Tensor | None) -> Tensor:
    """One matrix, in float32 and by PyTorch alone."""
    if scales is None:
        return codes.float()
    if codes.dtype == torch.int32:
        pairs = codes.view(torch.uint8)
        codes = torch.stack([pairs & 15, pairs >> 4], -1).flatten(-2).float() - 8
    for axis, size in enumerate(codes.shape):
        if scales.shape[axis] not in (1, size):
            scales = scales.repeat_interleave(128, axis).narrow(axis, 0, size)
    return codes.float() * scales.float()


def fill(model: nn.Module) -> dict[str, RandomMatrix]:
    """vLLM's own dummy weights leave integers unset, and make all of a router's scores tie.

    Returns:
        The matrices, by the name of their `weight`.
    """
    parameters, matrices = {name: p.data for name, p in model.named_parameters()}, {}
    for name, p in parameters.items():
        weight = name.removesuffix("_packed")
        if weight.endswith("weight") and p.dim() > 1:
            scales = parameters.get(f"{weight}_scale", parameters.get(f"{weight}_scale_inv"))
            columns = p.shape[-1] * (8 if p.dtype == torch.int32 else 1)
            deviation = _EMBEDDING_DEVIATION if "embed" in name else columns**-0.5
            matrices[weight] = RandomMatrix(
                name, p.to("meta"), None if scales is None else scales.to("meta"), deviation
            )
            for target, values in zip((p, scales), matrices[weight].draw(p.device), strict=True):
                if target is not None and values is not None:
                    target.copy_(values)
        elif name.endswith(("weight", "bias")):
            p.fill_(name.endswith("weight"))
    return matrices
