"""The C ABI of include/matmill/matmill.h."""

import ctypes
from collections.abc import Callable
from ctypes import POINTER, Structure, c_char_p, c_float, c_int32, c_int64, c_size_t, c_uint32, c_uint64, c_void_p
from typing import NamedTuple

from _matmill_command import library_path

# The names of each enumeration's values, in order.
TYPES = ("f32", "f16", "bf16", "e4m3", "e5m2", "e2m1", "u4", "e8m0", "u8", "i32", "i64")
BACKENDS = ("auto", "hopper", "cublaslt", "generic", "cpu", "mma")
GROUPINGS = ("none", "offsets", "starts", "ends", "aligned", "masked")
ACTIVATIONS = ("none", "gelu", "gelu-tanh", "swiglu", "silu", "relu2", "geglu", "geglu-tanh", "reglu2")
SCALE_RULES = ("auto", "static_6", "static_4", "mse", "mae", "abs_max", "ocp_floor", "ue8m0", "deepgemm_2025", "search")
ROUNDINGS = ("nearest", "stochastic", "stochastic_unbiased")
CPU = -1


def _fields(kind: type, names: str) -> list[tuple[str, type]]:
    return [(name, kind) for name in names.split()]


class View(Structure):
    _fields_ = (
        ("data", c_void_p),
        *_fields(c_int32, "type reserved"),
        *_fields(c_int64, "batch_stride row_stride col_stride"),
    )


class Tensor(Structure):
    _fields_ = (
        *_fields(c_int32, "encoding group_size"),
        *_fields(c_int64, "batches rows cols"),
        *_fields(View, "values scales zero_points tensor_scale"),
        ("tensor_divisor", c_float),
        *_fields(c_int32, "asymmetric packed tensor_scale_per_row"),
        ("reserved", c_int32 * 12),
    )


class Storage(Structure):
    _fields_ = (*_fields(c_int32, "encoding type fp8_type group_size asymmetric"), ("reserved", c_int32 * 7))


class EncodingTraits(Structure):
    _fields_ = (
        ("name", c_char_p),
        *_fields(c_uint32, "value_types scale_types"),
        *_fields(c_int32, "block_rows block_cols grouped zero_points tensor_scale packs"),
        ("reserved", c_int32 * 6),
    )


class FormatTraits(Structure):
    _fields_ = (
        ("name", c_char_p),
        *_fields(c_int32, "x w"),
        *_fields(c_uint32, "plain_types other_weights"),
        ("reserved", c_int32 * 10),
    )


class Options(Structure):
    _fields_ = (
        *_fields(c_int32, "backend allow_tf32 fast_accumulation constant_weights batch_invariant max_sms"),
        ("reserved", c_int32 * 10),
    )


class SwigluParameters(Structure):
    _fields_ = _fields(c_float, "slope limit up_offset")


class Problem(Structure):
    _fields_ = (
        *_fields(c_int32, "device grouping"),
        ("group_index", c_void_p),
        *_fields(Tensor, "x w out"),
        ("bias", View),
        ("options", Options),
        *_fields(c_int32, "activation accumulate"),
        ("swiglu", SwigluParameters),
        ("quantize_x", c_int32),
        ("x_amax", c_void_p),
        *_fields(c_int32, "zero_unowned_rows groups_divide_k"),
        ("reserved", c_int32 * 22),
    )


class MoeProblem(Structure):
    _fields_ = (
        *_fields(c_int32, "device top_k"),
        *_fields(Tensor, "x w_gate_up w_down out"),
        *_fields(View, "topk_ids topk_weights"),
        ("expert_map", c_void_p),
        *_fields(c_int32, "global_experts weight_only"),
        ("options", Options),
        ("activation", c_int32),
        ("swiglu", SwigluParameters),
        *_fields(View, "gate_up_bias down_bias"),
        *_fields(c_void_p, "activation_amax gate_up_order down_order"),
        ("weights_on_input", c_int32),
        *_fields(ctypes.c_int16, "fp8_activations reserved"),
    )


GRADIENTS = ("x", "topk_weights", "w_gate_up", "w_down", "gate_up_bias", "down_bias")


class MoePassProblem(Structure):
    _fields_ = (
        ("layer", MoeProblem),
        *_fields(View, " ".join(["kept", *GRADIENTS])),
        ("is_backward", c_int32),
        ("reserved", c_int32 * 31),
    )


class Context(Structure):
    _fields_ = (*_fields(c_void_p, "stream workspace"), ("workspace_bytes", c_size_t), ("reserved", c_int64))


class Call(Structure):
    _fields_ = (
        *_fields(c_void_p * 4, "x w"),
        *_fields(c_void_p, "out bias group_index"),
        ("context", Context),
        *_fields(c_void_p, "out_scales x_amax"),
        ("reserved", c_int64 * 2),
    )


class MoeCall(Structure):
    _fields_ = (
        *_fields(c_void_p * 4, "w_gate_up w_down"),
        *_fields(c_void_p, "x out topk_ids topk_weights expert_map gate_up_bias down_bias"),
        *_fields(c_void_p, "activation_amax gate_up_order down_order"),
        ("context", Context),
        ("reserved", c_int64 * 4),
    )


class Explanation(Structure):
    _fields_ = (
        ("backend", c_int32),
        ("reserved", c_int32 * 5),
        *_fields(c_char_p, "backend_name format config reason"),
    )


class DelayedScaling(Structure):
    _fields_ = (
        *_fields(c_void_p, "scale amax_history"),
        *_fields(c_int32, "history_length margin most_recent"),
        ("reserved", c_int32 * 3),
    )


class QuantizeOptions(Structure):
    _fields_ = (
        *_fields(c_int32, "scale_rule rounding"),
        ("seed", c_uint64),
        ("amax", c_void_p),
        ("delayed", DelayedScaling),
        *_fields(c_int32, "transpose hadamard square_blocks importance_per_batch"),
        ("importance", c_void_p),
        ("least_amax", c_float),
        ("reserved", c_int32 * 9),
    )


class NamedArray(Structure):
    _fields_ = (
        *_fields(c_char_p, "name dtype"),
        ("dimensions", c_int64),
        ("shape", c_int64 * 8),
        ("data", c_void_p),
        ("reserved", c_int64 * 4),
    )


class LoadedWeight(Structure):
    _fields_ = (
        ("tensor", Tensor),
        ("dimensions", c_int64),
        ("shape", c_int64 * 8),
        *_fields(c_void_p, "column_order storage owner"),
        ("reserved", c_int64 * 8),
    )


class Entry(NamedTuple):
    """The functions for one kind of problem."""

    call: type[Structure]
    launch: Callable[[bytes, bytes], int]  # takes the problem and the call; argtypes would only add time
    workspace_bytes: str
    explain: Callable[[Structure, Explanation], int]
    warm: Callable[[Structure], int]


def _load() -> ctypes.CDLL:
    try:
        loaded = ctypes.CDLL(str(library_path()))
    except OSError as error:
        raise ImportError(f"{error}; install matmill with pip, or set MATMILL_LIBRARY to a libmatmill.so") from error
    tensor, context, size, recipe = POINTER(Tensor), POINTER(Context), POINTER(c_size_t), POINTER(QuantizeOptions)
    conversion = (c_int32, tensor, tensor, context)
    signatures = {
        "storage_bytes": (tensor, size),
        "workspace_bytes": (POINTER(Problem), size),
        "explain": (POINTER(Problem), POINTER(Explanation)),
        "moe_workspace_bytes": (POINTER(MoeProblem), size),
        "moe_explain": (POINTER(MoeProblem), POINTER(Explanation)),
        "warm": (POINTER(Problem),),
        "moe_warm": (POINTER(MoeProblem),),
        "moe_pass_workspace_bytes": (POINTER(MoePassProblem), size),
        "moe_pass": (POINTER(MoePassProblem), context),
        "describe_quantized": (POINTER(Storage), tensor, recipe, tensor),
        "quantize_workspace_bytes": (c_int32, tensor, tensor, recipe, size),
        "quantize": (c_int32, tensor, tensor, recipe, context),
        "quantize_both_ways": (c_int32, tensor, tensor, tensor, recipe, context),
        "dequantize": conversion,
        "pack": conversion,
        "unpack": conversion,
        "checkpoint_open_arrays": (POINTER(NamedArray), c_size_t, c_char_p, POINTER(c_void_p)),
        "use_tuning": (c_char_p,),
        "record_problems": (c_char_p,),
    }
    for name, arguments in signatures.items():
        getattr(loaded, f"matmill_{name}").argtypes = arguments
    loaded.matmill_last_error.restype = loaded.matmill_version.restype = c_char_p
    return loaded


library = _load()
PRODUCT = Entry(
    Call, library.matmill_matmul_at, "matmill_workspace_bytes", library.matmill_explain, library.matmill_warm
)
LAYER = Entry(
    MoeCall,
    library.matmill_moe_at,
    "matmill_moe_workspace_bytes",
    library.matmill_moe_explain,
    library.matmill_moe_warm,
)

_EXCEPTIONS = {1: ValueError, 2: ValueError, 4: MemoryError}


def check(status: int) -> None:
    if status:
        raise _EXCEPTIONS.get(status, RuntimeError)(library.matmill_last_error().decode(errors="replace"))


def size_from(query: str, *arguments: object) -> int:
    """Calls one of the functions that end in a size_t*."""
    size = c_size_t()
    check(getattr(library, query)(*arguments, size))
    return size.value
