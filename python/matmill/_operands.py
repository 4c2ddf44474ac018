"""What the products and the layer do alike with their arguments: checks, autocast and the result's type."""

import torch
from torch import Tensor

from matmill._arguments import FLOATS, check_devices, check_dtype, check_shape, check_tensor
from matmill._native.options import PLAIN_FORMATS, Options
from matmill._ops.dispatch import records_gradient
from matmill._tensor import QuantizedTensor, refuse_gradient


def check_operands(**operands: Tensor) -> None:
    """Each may be plain or quantized."""
    for name, operand in operands.items():
        check_tensor(name, operand)
        refuse_gradient(name, operand)
    check_devices(next(iter(operands.values())).device, **operands)


def check_plain(device: torch.device, dtypes: tuple[torch.dtype, ...] = FLOATS, **tensors: Tensor | None) -> None:
    for name, tensor in tensors.items():
        if tensor is not None:
            check_tensor(name, tensor, dtypes)
        if isinstance(tensor, QuantizedTensor):
            raise TypeError(f"{name} is {tensor.format}; it must be plain")
    check_devices(device, **tensors)


def dense(name: str, array: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    """For the small arrays that the library takes without strides."""
    if array is None:
        return None
    check_tensor(name, array, (dtype,))
    return array.contiguous()


def autocast_dtype(device: torch.device, format: str = "") -> torch.dtype | None:
    """None outside autocast. Inside, a format such as "tf32" outranks it."""
    if device.type not in ("cpu", "cuda") or not torch.is_autocast_enabled(device.type):
        return None
    return PLAIN_FORMATS.get(format, torch.get_autocast_dtype(device.type))


def autocast(options: Options, x: Tensor, *weights: Tensor) -> tuple[Options, list[Tensor]]:
    dtype = autocast_dtype(x.device, options.format)
    if dtype is None:
        return options, [x, *weights]
    if any(w.dtype != dtype and not isinstance(w, QuantizedTensor) for w in weights):
        options = options._replace(constant_weights=False)  # the cast that writes them is still queued
    return options, [t if isinstance(t, QuantizedTensor) else t.to(dtype) for t in (x, *weights)]


def result_dtype(x: Tensor, out_dtype: torch.dtype | None, out: Tensor | None = None) -> torch.dtype:
    if out_dtype is not None:
        check_dtype("out_dtype", out_dtype, FLOATS)
    check_plain(x.device, FLOATS if out_dtype is None else (out_dtype,), out=out)
    if out is not None:
        return out.dtype
    if isinstance(x, QuantizedTensor):
        return out_dtype or autocast_dtype(x.device) or torch.bfloat16
    return out_dtype or x.dtype


def check_out(out: Tensor, shape: list[int], *inputs: Tensor | None) -> None:
    check_shape("out", out, shape)
    if records_gradient(out, *inputs):
        raise ValueError("out is given, but an argument requires a gradient; leave it out, or use torch.no_grad()")
