"""The real vLLM, for the CPU or CUDA; see scripts/test-vllm. Engines share this process, since its import is slow."""

import gc
import os
import sys
from unittest.mock import MagicMock

import pytest
import torch
from vllm import LLM, ModelRegistry
from vllm.distributed import cleanup_dist_env_and_memory
from vllm.model_executor.layers.quantization import get_quantization_config
from vllm.platforms import current_platform

OPTIONS = {
    "quantization": "matmill",
    "dtype": "bfloat16",
    "enforce_eager": True,
    "skip_tokenizer_init": True,
    "enable_prefix_caching": False,
    "max_model_len": 32,
    "max_num_seqs": 2,
    "max_num_batched_tokens": 32,
    "kv_cache_memory_bytes": 32 << 20,
    "gpu_memory_utilization": 0.05,
}


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and current_platform.is_cpu():
        required = os.environ.get("MATMILL_REQUIRE_GPU", "0") not in ("", "0")
        (pytest.fail if required else pytest.skip)("this vLLM does not run on a GPU")


@pytest.fixture(scope="session", autouse=True)
def _known_models():
    """Otherwise vLLM inspects each in a subprocess."""
    for family in ("Llama", "Gemma2", "Mixtral", "Phi3", "Qwen2Moe", "GptOss"):
        name = f"{family}ForCausalLM"
        ModelRegistry.register_model(name, ModelRegistry.models[name].load_model_cls())


@pytest.fixture
def hopper():
    if torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("kernels cannot overlap on this card")


@pytest.fixture
def without_stock_kernels(monkeypatch):
    """A stock method picks a kernel that we never call, and a CPU has none for most formats."""
    if not current_platform.is_cpu():
        return
    config = get_quantization_config("compressed-tensors")  # imports them all
    monkeypatch.setattr(config, "_is_fp8_w4a8_sm90", staticmethod(config._is_fp8_w4a8))
    for name in ("w8a8_fp8", "wna16", "w4a8_fp8", "w4a4_nvfp4", "w4a4_mxfp4"):
        __import__(
            f"vllm.model_executor.layers.quantization.compressed_tensors.compressed_tensors_moe.compressed_tensors_moe_{name}"
        )
    kernel = MagicMock(__name__="NoKernel")
    for name, module in list(sys.modules.items()):
        for function in list(vars(module)) if name.startswith("vllm.model_executor.layers.quantization") else ():
            if function.startswith("select_") and function.endswith("_moe_backend"):
                monkeypatch.setattr(module, function, lambda *_, **__: (kernel, kernel))
            elif function.startswith(("init_", "choose_")) and function.endswith("_linear_kernel"):
                monkeypatch.setattr(module, function, lambda *_, **__: kernel)
            elif function.startswith(("check_moe_marlin_supports", "verify_marlin_support")):
                monkeypatch.setattr(module, function, lambda *_, **__: True)


@pytest.fixture
def engine():
    yield lambda folder, **options: LLM(str(folder), **OPTIONS | options)
    gc.collect()
    cleanup_dist_env_and_memory()
