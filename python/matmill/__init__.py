"""Fast matrix multiplications for large language models, as PyTorch operators on CPU and CUDA tensors."""

from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING

from matmill._native import abi

__version__: str = abi.library.matmill_version().decode()
__all__ = [
    "Conversion",
    "DelayedScaling",
    "Explanation",
    "QuantizedTensor",
    "ReorderedWeight",
    "Swiglu",
    "concatenate",
    "convert",
    "decoded_state_dict",
    "explain",
    "explain_moe",
    "grouped_linear",
    "intercept",
    "linear",
    "load",
    "matmul",
    "moe",
    "nn",
    "pack",
    "quantize",
    "record_problems",
    "split",
    "stack",
    "tuning",
    "tuning_hits",
    "use_tuning",
    "warm",
    "wrap",
]
_WITH_TRANSFORMERS = {"MatmillConfig": "quantizer", "from_pretrained": "loading"}  # imported when they are asked for

if TYPE_CHECKING or find_spec("torch") is not None:
    from matmill import nn
    from matmill._checkpoint import load
    from matmill._intercept import intercept
    from matmill._joining import concatenate, split, stack
    from matmill._models.conversion import convert, decoded_state_dict
    from matmill._models.report import Conversion
    from matmill._moe import moe
    from matmill._native.options import Swiglu
    from matmill._native.plans import Explanation
    from matmill._products import explain, grouped_linear, linear, matmul
    from matmill._quantize import DelayedScaling, pack, quantize, wrap
    from matmill._reordered import ReorderedWeight
    from matmill._tensor import QuantizedTensor
    from matmill._tuning import record_problems, tuning, tuning_hits, use_tuning
    from matmill._watching import explain_moe, warm
    from matmill.integrations.transformers.experts import register as _register_experts

    _register_experts()

if TYPE_CHECKING:
    from matmill.integrations.transformers.loading import from_pretrained as from_pretrained
    from matmill.integrations.transformers.quantizer import MatmillConfig as MatmillConfig
else:

    def __getattr__(name: str) -> object:
        if name in _WITH_TRANSFORMERS:
            if find_spec("transformers") and find_spec("torch"):
                return getattr(import_module(f"matmill.integrations.transformers.{_WITH_TRANSFORMERS[name]}"), name)
            raise AttributeError(f"matmill.{name} needs PyTorch and Transformers; run `pip install torch transformers`")
        hint = "; it needs PyTorch 2.9 or later, so run `pip install torch`" if name in __all__ else ""
        raise AttributeError(f"module 'matmill' has no attribute {name!r}{hint}")
