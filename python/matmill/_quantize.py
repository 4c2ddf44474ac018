"""Making quantized tensors."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from matmill._arguments import FLOATS, FP8, check_choice, check_dims, check_dtype, check_tensor
from matmill._native import abi
from matmill._native.formats import ENCODING_NAMES, ENCODINGS, FOUR_BIT
from matmill._native.layout import TYPE_NAMES, Layout, check_parts
from matmill._native.options import Recipe, int4_layout, target_layout
from matmill._ops import quantize as operators
from matmill._ops.cast import LOG_SHAPE, is_in_backward, repeatable, write_log
from matmill._ops.dispatch import records_gradient
from matmill._tensor import QuantizedTensor, operand_of, packed

_QUANTIZED = ENCODING_NAMES[1:]
_MATRICES = "[rows, columns] or [experts, rows, columns]"


class DelayedScaling(torch.nn.Module):
    """The state with which quantize() casts a matrix to fp8-tensor in one pass, by the scale of earlier steps.

    The first step is measured. A matrix that holds Inf or NaN decodes to NaN, and leaves no trace in the scale.

    Args:
        history: How many steps' largest magnitudes are kept.
        margin: The scale leaves room for values 2**margin times as large.
        most_recent: Go by the last step alone instead of the history's largest.
        persistent: Whether the state is part of a state_dict.
    """

    scale: Tensor
    amax_history: Tensor
    _log: Tensor  # lets a layer repeat its recent casts
    _is_for_forward = False  # whether quantize() has used it outside a backward pass

    def __init__(
        self,
        history: int = 1024,
        margin: int = 0,
        most_recent: bool = False,
        device: Any = None,
        persistent: bool = True,
    ) -> None:
        super().__init__()
        if history < 1:
            raise ValueError(f"history is {history}; it must be at least 1")
        self.margin, self.most_recent = margin, most_recent
        self.register_buffer("scale", torch.ones(1, dtype=torch.float32, device=device), persistent)
        self.register_buffer("amax_history", torch.zeros(history, dtype=torch.float32, device=device), persistent)
        self._start_log()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._start_log()

    def reset_parameters(self) -> None:
        self.scale.fill_(1)
        self.amax_history.zero_()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> "DelayedScaling":
        """The state stays float32 when its model is cast, and starts afresh when it first gets memory."""

        def move(state: Tensor) -> Tensor:
            changed = fn(state)
            return changed if changed.dtype == state.dtype else state.to(changed.device)

        was_meta = self.scale.is_meta
        super()._apply(move, recurse)
        if was_meta:
            self.reset_parameters()
        return self

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        """A checkpoint without this state, such as torch.nn.Linear's, starts it afresh."""
        if "scale" in self._non_persistent_buffers_set:
            self.reset_parameters()
        else:
            state_dict.setdefault(prefix + "scale", torch.ones_like(self.scale))
            state_dict.setdefault(prefix + "amax_history", torch.zeros_like(self.amax_history))
        super()._load_from_state_dict(state_dict, prefix, *rest)
        self._start_log()

    def _start_log(self) -> None:
        self.register_buffer("_log", self.scale.new_zeros(LOG_SHAPE), persistent=False)

    def _follow(self, other: "DelayedScaling") -> None:
        """Takes another state's latest cast for a step of its own."""
        write_log(self._log, other._log[0])
        operators.quantize_delayed(other.amax_history[None, :1], Layout("fp8-tensor", "e4m3").text(), *self._state())

    def _state_for(self, t: Tensor) -> tuple[Tensor, Tensor, int, bool]:
        """A state that only backward passes use is for gradients, whose casts are never repeats."""
        if torch.compiler.is_compiling() or self.scale.numel() > 1 or t.device != self.scale.device:
            return self._state()
        self._is_for_forward |= not is_in_backward()
        if not self._is_for_forward:
            return self._state()
        return *repeatable(self.scale, self.amax_history, self._log, t), self.margin, self.most_recent

    def _state(self) -> tuple[Tensor, Tensor, int, bool]:
        return self.scale, self.amax_history, self.margin, self.most_recent


def _keep_scales_on_their_ranks(parent: torch.nn.Module, name: str, model: torch.nn.Module) -> None:
    """DDP would replace them by the first rank's at every step, and reads no mark on a buffer or an inner module."""
    if isinstance(parent, torch.nn.parallel.DistributedDataParallel) and name == "module":
        for path, scaling in model.named_modules():
            if isinstance(scaling, DelayedScaling):
                parent.parameters_to_ignore.update(key for key, _ in scaling.named_buffers(path))


torch.nn.modules.module.register_module_module_registration_hook(_keep_scales_on_their_ranks)


def quantize(
    t: Tensor,
    format: str,
    *,
    scale_rule: str | None = None,
    fp8_dtype: torch.dtype = torch.float8_e4m3fn,
    group_size: int = 128,
    asymmetric: bool = False,
    rounding: str = "nearest",
    seed: int = 0,
    transpose: bool = False,
    hadamard: bool = False,
    square_blocks: bool = False,
    amax: Tensor | None = None,
    delayed: DelayedScaling | None = None,
    importance: Tensor | None = None,
) -> QuantizedTensor:
    """Quantizes a matrix, or a stack of experts, along its rows. The CPU and every GPU give the same bits.

    Args:
        format: fp8-tensor, fp8-row, fp8-group (1x128), fp8-block (128x128), int4, nvfp4, mxfp4 or mxfp8.
        scale_rule: For nvfp4, Four Over Six by mse (the default), mae or abs_max, or static_6 or static_4. For mxfp4
            and mxfp8, static_6 (the default), static_4 or ocp_floor. For FP8 rows and blocks, ue8m0 or deepgemm_2025.
            For nvfp4, mxfp4 and int4 also search: of several scales, each block takes the one with the least error.
        fp8_dtype: torch.float8_e4m3fn or torch.float8_e5m2.
        group_size: For int4: 32, 64, 128, or 0 for a whole row.
        asymmetric: For int4: use zero points.
        rounding: For nvfp4 and mxfp4: nearest or stochastic; for nvfp4, also stochastic_unbiased.
        seed: Of stochastic rounding. The same seed gives the same bits, so change it at each step of training.
        transpose: Quantize `t.mT`.
        hadamard: For nvfp4 and mxfp4: first rotate each run of 16 values. Products and dequantize() allow for it.
        square_blocks: For nvfp4 and mxfp4: 16x16 (32x32) values share a scale.
        amax: For nvfp4 and fp8-tensor: a float32 for each matrix, used instead of its largest magnitude.
        delayed: For fp8-tensor: cast with this state's scale, and update the state.
        importance: For the search: how much a squared error counts in each column, such as the mean square of the
            layer's inputs. float32 [k], or [experts, k] for a stack; finite and not negative.
    """
    check_tensor("t", t)
    if isinstance(t, QuantizedTensor):
        raise TypeError(f"t is already {t.format}; dequantize() it first")
    check_dims("t", t, (2, 3), _MATRICES)
    check_choice("format", format, _QUANTIZED)
    recipe = Recipe("auto" if scale_rule is None else scale_rule, rounding, bool(hadamard), bool(square_blocks))
    check_choice("scale_rule", recipe.scale_rule, abi.SCALE_RULES)
    check_choice("rounding", rounding, abi.ROUNDINGS)
    layout = target_layout(format, t.dtype, recipe, fp8_dtype, group_size, asymmetric)
    source = t.detach().mT if transpose else t.detach()
    amax, importance = _optional_floats("amax", amax), _optional_floats("importance", importance)
    if delayed is None:
        parts = operators.quantize(source, layout.text(), recipe.text(), seed, amax, importance)
    elif format != "fp8-tensor" or amax is not None or importance is not None or recipe.text() != Recipe().text():
        raise ValueError("delayed applies only to fp8-tensor, without amax, importance, a scale_rule or other rounding")
    else:
        parts = list(operators.quantize_delayed(source, layout.text(), *delayed._state_for(source)))
    return QuantizedTensor(parts, source.shape, layout.text(), t.dtype, drops_gradient=records_gradient(t))


def _optional_floats(name: str, values: Tensor | None) -> Tensor | None:
    if values is None:
        return None
    check_tensor(name, values, (torch.float32,))
    return values.detach()


def wrap(
    codes: Tensor,
    scales: Tensor,
    format: str,
    *,
    zero_points: Tensor | None = None,
    group_size: int = 128,
    tensor_scale: Tensor | None = None,
    tensor_divisor: float = 1.0,
    columns: int | None = None,
    hadamard: bool = False,
    dtype: torch.dtype = torch.bfloat16,
) -> QuantizedTensor:
    """Makes a quantized tensor of existing codes and scales, at their own strides and without a copy.

    Args:
        codes: FP8 values, or uint8 with column 2i in the low nibble of byte i.
        scales: Multipliers, one for each block: float16 or bfloat16 for int4, float8_e4m3fn for nvfp4, uint8 or
            float8_e8m0fnu for mxfp4 and mxfp8, and otherwise float32. Dimensions of size 1 may be left out.
        format: As for quantize().
        zero_points: For asymmetric int4: uint8, shaped like the scales.
        group_size: For int4.
        tensor_scale: For nvfp4: a float32 for each matrix, or for each row. Values are multiplied by
            tensor_scale / tensor_divisor.
        columns: For 4-bit rows of odd length.
        hadamard: For nvfp4 and mxfp4: the codes come from quantize(hadamard=True).
        dtype: What dequantize() gives by default.
    """
    check_choice("format", format, _QUANTIZED)
    check_dtype("dtype", dtype, FLOATS)
    check_tensor("codes", codes, (torch.uint8, torch.float4_e2m1fn_x2) if format in FOUR_BIT else FP8)
    check_dims("codes", codes, (2, 3), _MATRICES)
    check_tensor("scales", scales, (*FLOATS, torch.float8_e4m3fn, torch.float8_e8m0fnu, torch.uint8))
    if (tensor_scale is not None) != (format == "nvfp4"):
        raise ValueError(f"tensor_scale goes with nvfp4 and no other format; this is {format}")
    if zero_points is not None and format != "int4":
        raise ValueError(f"zero_points go only with int4; this is {format}")
    if format == "int4":
        check_dtype("scales", scales.dtype, FLOATS[1:])
        layout = int4_layout(scales.dtype, group_size, zero_points is not None)
    elif format in FOUR_BIT:
        per_row = isinstance(tensor_scale, Tensor) and tensor_scale.numel() != math.prod(codes.shape[:-2])
        layout = Layout(format, divisor=str(float(tensor_divisor)), rotated=bool(hadamard), scale_per_row=per_row)
    else:
        layout = Layout(format, TYPE_NAMES[codes.dtype])

    if columns is None:
        columns = codes.shape[-1] * (2 if format in FOUR_BIT else 1)
    if hadamard and (not layout.rotated or columns % 16):
        raise ValueError(f"hadamard needs nvfp4 or mxfp4 with a multiple of 16 columns, not {format} with {columns}")
    shape = [*codes.shape[:-1], columns]
    expected = layout.parts(shape)
    given = [part for part in (codes, scales, zero_points, tensor_scale) if part is not None]
    parts = [_conform(given[index], part.shape) for index, part in enumerate(expected)]
    check_parts("", parts, expected)
    return QuantizedTensor(parts, shape, layout.text(), dtype)


def _conform(part: Tensor, shape: list[int]) -> Tensor:
    if not isinstance(part, Tensor):
        return part
    part = part.detach()
    if part.dtype in (torch.float4_e2m1fn_x2, torch.float8_e8m0fnu):
        part = part.view(torch.uint8)
    same_but_for_ones = [size for size in part.shape if size != 1] == [size for size in shape if size != 1]
    return part.view(shape) if same_but_for_ones and list(part.shape) != shape else part


def in_aligned_rows(values: Tensor) -> Tensor:
    """The kernels would copy any other weight on every call."""
    padding = -values.shape[-1] % (16 // values.element_size()) if values.dim() >= 2 else 0
    if padding == 0:
        return values.contiguous()
    *stack, columns = values.shape
    return values.new_zeros(*stack, columns + padding)[..., :columns].copy_(values)


def pack(w: Tensor, *, out: Tensor | None = None) -> Tensor:
    """A weight in the layout in which it multiplies fastest.

    A 4-bit or mxfp8 weight is rearranged, and the result replaces it. Any other weight only has its rows made
    contiguous, and moved apart if they would not start on multiples of 16 bytes.

    Args:
        out: An earlier result for a weight of the same shape and format, to refill in place.
    """
    check_tensor("w", w)
    if out is not None:
        check_tensor("out", out)
        if out.shape != w.shape:
            raise ValueError(f"out has shape {list(out.shape)}; it must be w's, {list(w.shape)}")
        return out.copy_(w)
    if not isinstance(w, QuantizedTensor):
        return in_aligned_rows(w)
    if w.packed:
        return w
    stored = operand_of("w", w)
    if not ENCODINGS[w.format].packs:
        codes, *scales = stored.parts
        parts = [in_aligned_rows(codes), *(part.contiguous() for part in scales)]
        return QuantizedTensor(parts, w.shape, stored.layout, w.dtype)
    return packed(w)
