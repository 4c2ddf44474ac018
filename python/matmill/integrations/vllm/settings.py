"""What the user and the engine ask of us."""

import inspect
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from vllm import envs
from vllm.compilation.passes.inductor_pass import InductorPass
from vllm.config import get_current_vllm_config
from vllm.platforms import current_platform

import matmill
from _matmill_vllm import HOOKS_CHANGED
from matmill._native.formats import W4A8
from matmill.integrations.vllm import fusion, norms

_FORMATS = ("fp8-row", "fp8-block", "mxfp8", "int4", "nvfp4", "mxfp4", *W4A8.values())


@dataclass(frozen=True)
class Settings:
    checkpoint: dict[str, Any] | None  # its quantization_config
    format: str | None  # for a plain checkpoint's layers
    fp8_activations: bool | None  # for int4 and MXFP4 weights; None follows the checkpoint
    batch_invariant: bool
    most_tokens: int
    has_adapters: bool
    offloads: bool
    fuses_swiglu: bool
    has_dummy_weights: bool
    can_overlap: bool  # kernels on this card
    modules: dict[str, Any]  # which the engine's operators find by name; it fills as the model is built


class GraphPasses(InductorPass):  # type: ignore[misc]
    def __init__(self, overlaps_norms: bool) -> None:
        self.overlaps_norms = overlaps_norms

    def __call__(self, graph: torch.fx.Graph) -> None:
        fusion.fuse_swiglu(graph)
        if self.overlaps_norms:
            norms.overlap_norms(graph)

    def uuid(self) -> str:
        return InductorPass.hash_source(inspect.getsource(fusion), inspect.getsource(norms), str(self.overlaps_norms))


@contextmanager
def known_hooks() -> Iterator[None]:
    """Around code that reads vLLM's objects."""
    try:
        yield
    except AttributeError as error:
        raise RuntimeError(HOOKS_CHANGED % error) from error


def _checked(options: object, checkpoint: dict[str, Any] | None) -> tuple[str | None, bool | None]:
    """The format, and fp8_activations."""
    if not isinstance(options, dict) or options.keys() - {"format", "fp8_activations", "version"}:
        raise ValueError(
            f'additional_config["matmill"] is {options!r}; it takes only a format and fp8_activations, '
            'as in {"format": "int4"}'
        )
    format, fp8_activations = options.get("format"), options.get("fp8_activations")
    if format is not None and format not in _FORMATS:
        raise ValueError(f"matmill's format is {format!r}; it must be one of {', '.join(_FORMATS)}")
    if format is not None and checkpoint is not None:
        raise ValueError(f"matmill's format {format} is for a plain checkpoint, and this one is quantized")
    if not isinstance(fp8_activations, bool | None):
        raise ValueError(f"matmill's fp8_activations is {fp8_activations!r}; it must be true or false")
    if fp8_activations is not None and checkpoint is None:
        raise ValueError(
            "matmill's fp8_activations is for a 4-bit checkpoint; for a plain one, name int4-a8 or mxfp4-a8"
        )
    return format, format in W4A8.values() or fp8_activations


def configure_engine(checkpoint: dict[str, Any] | None) -> Settings:
    """While a worker builds its model, which is before it compiles or loads anything."""
    engine = get_current_vllm_config()
    options = engine.additional_config.setdefault("matmill", {})
    format, fp8_activations = _checked(options, checkpoint)
    options["version"] = matmill.__version__  # additional_config is part of the compile cache's key
    if format or checkpoint:  # the other mode writes a checkpoint's layout over the weights, and packed ones lack it
        os.environ.setdefault("VLLM_RELOAD_MODE", "layerwise")
    passes = engine.compilation_config.inductor_compile_config
    is_inductors = engine.kernel_config.ir_op_priority.fused_add_rms_norm[:1] == ["native"]
    can_overlap = current_platform.is_cuda() and current_platform.is_device_capability(90)
    ours = GraphPasses(overlaps_norms=is_inductors and can_overlap)
    fuses = not engine.model_config.enforce_eager and isinstance(
        passes.setdefault("post_grad_custom_post_pass", ours), GraphPasses
    )
    offload = engine.offload_config
    return Settings(
        checkpoint,
        format,
        fp8_activations,
        batch_invariant=bool(envs.VLLM_BATCH_INVARIANT),
        most_tokens=engine.scheduler_config.max_num_batched_tokens,
        has_adapters=engine.lora_config is not None,
        offloads=offload.uva.cpu_offload_gb > 0 or offload.prefetch.offload_group_size > 0,
        fuses_swiglu=fuses,
        has_dummy_weights=engine.load_config.load_format == "dummy",
        can_overlap=can_overlap,
        modules=engine.compilation_config.static_forward_context,
    )
