"""Defining operators, and deciding whether a call must pass through PyTorch's dispatcher."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch._C import (
    DispatchKey,
    _are_functorch_transforms_active,
    _dispatch_tls_is_dispatch_key_included,
    _is_torch_function_mode_enabled,
    _is_tracing,
    _len_torch_dispatch_stack,
)
from torch.autograd import forward_ad, profiler
from torch.utils.flop_counter import register_flop_formula

from matmill._native import plans

ORDINARY_TYPES = (Tensor, torch.nn.Parameter)
_library = torch.library.Library("matmill", "DEF")


def is_traced_above_autograd() -> bool:
    """Whether a graph is being recorded that may be differentiated later, by torch.export for one."""
    return _is_tracing() or (
        _is_torch_function_mode_enabled() and _dispatch_tls_is_dispatch_key_included(DispatchKey.PreDispatch)
    )


def is_watched(by_profiler: bool = True) -> bool:
    """Whether a mode, a transform, a tracer or the profiler must see each operator."""
    return bool(
        _len_torch_dispatch_stack()
        or (profiler._is_profiler_enabled and by_profiler)
        or _are_functorch_transforms_active()
        or is_traced_above_autograd()
    )


def needs_dispatcher(*tensors: Tensor | None) -> bool:
    if torch.compiler.is_compiling() or is_watched():
        return True
    return any(type(t) not in ORDINARY_TYPES or t.is_meta or t.is_neg() for t in tensors if t is not None)


def records_gradient(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)


def refuse_transforms(*tensors: Tensor | None) -> None:
    """PyTorch would drop tangents without a word."""
    if _are_functorch_transforms_active() or (
        forward_ad._current_level >= 0
        and any(t is not None and forward_ad.unpack_dual(t).tangent is not None for t in tensors)
    ):
        raise NotImplementedError(
            "matmill's products have no forward-mode derivative and do not run under torch.func's grad, vmap or jvp; "
            "use backward() or torch.autograd.grad(), and leading dimensions for a batch"
        )


def refuse_second_derivatives(name: str) -> None:
    """In a backward pass that autograd cannot record."""
    if torch.is_grad_enabled() and not torch.compiler.is_compiling():
        raise RuntimeError(f"{name} has no second derivatives; leave out create_graph")


def define(name: str, schema: str, body: Callable[..., Any], fake: Callable[..., Any]) -> Callable[..., Any]:
    """Gives a function that calls the operator, or just its body if no one would see the difference."""
    _library.define(name + schema, tags=(torch.Tag.pt2_compliant_tag,))
    _library.impl(name, body, "CompositeExplicitAutograd")
    torch.library.register_fake(f"matmill::{name}", fake, lib=_library)
    operator = getattr(torch.ops.matmill, name).default

    def call(*arguments: Any) -> Any:
        flat = [each for group in arguments for each in (group if isinstance(group, list) else [group])]
        return (operator if needs_dispatcher(*[t for t in flat if isinstance(t, Tensor)]) else body)(*arguments)

    return call


def define_new(name: str, kind: Any) -> Callable[..., Tensor]:
    """The operator that runs a kind of call into a new result. It knows nothing of gradients."""

    def fake(tensors: list[Tensor], text: str) -> Tensor:
        return plans.unflatten(kind, tensors, text).new_result().parts[0]

    new = define(f"run_{name}", "(Tensor[] tensors, str text) -> Tensor", partial(plans.compute, kind), fake)
    count_flops(kind, f"run_{name}")
    return new


def define_planned(name: str, kind: Any) -> tuple[Callable[..., Tensor], Callable[..., None]]:
    """That operator, and the one that runs the call into `out`."""
    schema = "(Tensor[] tensors, str text, Tensor(a!) out) -> ()"
    into = define(f"run_{name}_out", schema, partial(plans.compute_into, kind), lambda *_: None)
    count_flops(kind, f"run_{name}_out")
    return define_new(name, kind), into


def define_differentiable(name: str, kind: Any, function: Callable[[Any], Tensor]) -> Callable[[Any], Tensor]:
    """Gives `function`, which tracers record as one operator. Compiling replaces that by the operators it calls, so a
    compiled graph enters Python once for each call, and never for autograd's sake."""
    _library.define(f"{name}(Tensor[] tensors, str text) -> Tensor", tags=(torch.Tag.pt2_compliant_tag,))
    _library.impl(name, lambda *flat: function(plans.unflatten(kind, *flat)), "CompositeImplicitAutograd")
    operator = getattr(torch.ops.matmill, name).default

    def call(arguments: Any) -> Tensor:
        if torch.compiler.is_compiling() or is_traced_above_autograd():
            return operator(*plans.flatten(arguments))
        return function(arguments)

    return call


def count_flops(kind: Any, name: str, count: Callable[..., int] = lambda call, *_: call.flops()) -> None:
    """`count` takes the call, and the operator's further arguments."""

    def flops(tensors: list[Tensor], text: str, *more: Any, **_: Any) -> int:
        return count(plans.unflatten(kind, tensors, text), *more)

    register_flop_formula(getattr(torch.ops.matmill, name), get_raw=True)(flops)
