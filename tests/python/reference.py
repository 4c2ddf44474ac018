import os
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import matmill
from specified import decode

GOLDEN = Path(os.environ.get("MATMILL_SHARED_DIR") or Path(__file__).parents[3] / "shared") / "golden" / "checkpoints"
LAYOUTS = sorted(path.parent.name for path in GOLDEN.glob("*/model.safetensors"))
needs_golden = pytest.mark.skipif(not LAYOUTS, reason=f"{GOLDEN} is missing; set MATMILL_SHARED_DIR")

ENCODINGS = ["fp8-tensor", "fp8-row", "fp8-group", "fp8-block", "int4", "nvfp4", "mxfp4", "mxfp8"]
# A problem format, and the encodings of its x and w.
FORMATS = [
    ("bf16", None, None),
    ("fp8-tensor", "fp8-tensor", "fp8-tensor"),
    ("fp8-row", "fp8-row", "fp8-row"),
    ("fp8-block", "fp8-group", "fp8-block"),
    ("nvfp4", "nvfp4", "nvfp4"),
    ("mxfp4", "mxfp4", "mxfp4"),
    ("int4", None, "int4"),
    ("fp8-a16", None, "fp8-row"),
    ("nvfp4-a16", None, "nvfp4"),
    ("mxfp4-a16", None, "mxfp4"),
    ("mxfp8", "mxfp8", "mxfp8"),
    ("mxfp8-a16", None, "mxfp8"),
    ("int4-a8", "fp8-row", "int4"),
    ("mxfp4-a8", "fp8-row", "mxfp4"),
]


def normal(*shape, device="cpu", dtype=torch.bfloat16):
    return torch.randn(shape).to(device, dtype)


def encode(t, encoding):
    return t if encoding is None else matmill.quantize(t, encoding)


def exact(t):
    return (decode(t).to(t.device) if isinstance(t, matmill.QuantizedTensor) else t).detach().double()


def assert_product(out, a, b, bias=None):
    """Every element of `out` is a @ b + bias, up to its own rounding and that of the sum or of decoded weights."""
    quantized = any(isinstance(t, matmill.QuantizedTensor) for t in (a, b))
    a, b = exact(a), exact(b)
    expected = a @ b + (0 if bias is None else exact(bias))
    magnitude = ((a * a) @ (b * b)).sqrt() + (0 if bias is None else exact(bias).abs())
    summing = (32 + a.shape[-1] / 4) * 2**-23
    bound = (torch.finfo(out.dtype).eps + summing) * expected.abs() + (summing + quantized * 2**-6) * magnitude + 1e-7
    assert out.shape == expected.shape
    wrong = ~((out.double() - expected).abs() <= bound)
    assert not wrong.any(), f"at {wrong.nonzero()[0].tolist()}: {out[wrong][0]} is not {expected[wrong][0]}"


def relative_error(out, expected):
    return float((exact(out) - exact(expected)).norm() / exact(expected).norm())


def operator_calls(function):
    calls = []

    class Record(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op.namespace == "matmill":
                calls.append((op, args))
            return op(*args, **(kwargs or {}))

    with Record():
        function()
    return calls


def layer_arguments(encoding, device, tokens=5):
    up, down = normal(4, 256, 256, device=device) / 16, normal(4, 256, 128, device=device) / 11
    ids = torch.randint(-1, 4, (tokens, 2)).to(device)
    weights = torch.rand(tokens, 2).to(device)
    packed = [matmill.pack(encode(w, encoding)) for w in (up, down)]
    return normal(tokens, 256, device=device), *packed, ids, weights
