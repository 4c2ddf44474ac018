"""One product for the projections that share an input, and SwiGLU within it.

The projections stay ordinary layers. Their owner decides at each call whether they can run together.
"""

from collections.abc import Callable, Sequence
from threading import get_ident
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as torch_module

from matmill._models.extension import extend
from matmill._models.layers import ConvertedLinear, autocast_dtype, product
from matmill._models.tracing import SwigluMlp, is_silu
from matmill._models.wholes import Whole, join, joined_product

_is_compiling = torch.compiler.is_compiling


def has_hooks(module: nn.Module) -> bool:
    return bool(
        module._forward_hooks or module._forward_pre_hooks or module._backward_hooks or module._backward_pre_hooks
    )


def _runs_bare(module: nn.Module) -> bool:
    """Whether calling it runs its class's forward(), and nothing else."""
    return not has_hooks(module) and "forward" not in module.__dict__


def _bare_layers(owner: nn.Module, names: Sequence[str]) -> list[ConvertedLinear] | None:
    if torch_module._global_forward_hooks or torch_module._global_forward_pre_hooks:
        return None
    layers = []
    for name in names:
        layer = owner._modules.get(name)
        if type(layer) is not ConvertedLinear or not _runs_bare(layer):
            return None
        layers.append(layer)
    return layers


def _needs_gradient(x: Tensor, layers: Sequence[ConvertedLinear]) -> bool:
    if not torch.is_grad_enabled():
        return False
    return x.requires_grad or any(p.requires_grad for layer in layers for p in layer.parameters())


class SharedProduct:
    """Serves one call of an owner. The first layer to be called computes for all, and each takes its columns once."""

    def __init__(self, layers: list[ConvertedLinear], contiguous: bool) -> None:
        self.layers, self._contiguous = layers, contiguous
        self._thread = 0 if _is_compiling() else get_ident()
        self._x: Tensor | None = None
        self._stamp: tuple[object, ...] = ()
        self._columns: list[Tensor | None] | None = None

    def result_of(self, layer: ConvertedLinear, x: Tensor) -> Tensor | None:
        """None if the layer must compute for itself."""
        is_eager = not _is_compiling()
        if (is_eager and self._thread != get_ident()) or _needs_gradient(x, self.layers):
            return None
        stamp = (x._version if is_eager and not x.is_inference() else 0, autocast_dtype(x))
        if self._columns is None:
            self._x, self._stamp, self._columns = x, stamp, self._compute(x)
        if x is self._x and stamp == self._stamp:
            for index, columns in enumerate(self._columns):
                if columns is not None and self.layers[index] is layer:
                    self._columns[index] = None
                    return columns.contiguous() if self._contiguous else columns
        return None

    def _compute(self, x: Tensor) -> list[Tensor | None]:
        result = joined_product(x, self.layers)
        if result is None:
            return []
        return list(result.unsafe_split_with_sizes([layer.held("weight").shape[0] for layer in self.layers], -1))


class _Owner:
    """Added to the class of a module whose projections are fused."""

    _fused_groups: tuple[tuple[str, ...], ...]
    _swiglu: SwigluMlp | None
    _wholes: list[Whole]

    def forward(self: Any, *arguments: Any, **keywords: Any) -> Any:
        swiglu = self._swiglu
        if swiglu is not None and len(arguments) == 1 and not keywords:
            hidden = _activated(self, swiglu, arguments[0])
            if hidden is not None:
                return self._modules[swiglu.down](hidden)
        sharing = []
        if not (_is_compiling() and torch.is_grad_enabled()):  # a checkpointed region may not change attributes
            for names in self._fused_groups:
                layers = _bare_layers(self, names)
                if layers is not None:
                    # Attention reshapes its projections, while an MLP only multiplies them.
                    _share(layers, SharedProduct(layers, contiguous=len(layers) > 2))
                    sharing += layers
        try:
            return super().forward(*arguments, **keywords)  # type: ignore[misc]
        finally:
            _share(sharing, None)

    def _apply(self: Any, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        self._wholes = []
        super()._apply(fn, recurse)  # type: ignore[misc]
        _join_again(self)
        return self

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_wholes": []}  # type: ignore[misc]

    def __setstate__(self: Any, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[misc]
        _join_again(self)


def _share(layers: list[ConvertedLinear], shared: SharedProduct | None) -> None:
    for layer in layers:
        if _is_compiling():
            layer._shared = shared
        else:
            layer.__dict__["_shared"] = shared  # Module's own assignment takes twenty times as long


def _activated(owner: nn.Module, swiglu: SwigluMlp, x: object) -> Tensor | None:
    """silu(gate(x)) * up(x) as one product, unless something must see its steps."""
    layers = _bare_layers(owner, swiglu.inputs)
    if layers is None or not isinstance(x, Tensor) or _needs_gradient(x, layers):
        return None
    if swiglu.activation is not None:
        activation: Any = owner._modules.get(swiglu.activation)
        if not is_silu(activation) or not _runs_bare(activation):
            return None
    if len(layers) == 1:
        return product(x, layers[0].held("weight"), layers[0].held("bias"), layers[0].settings, "swiglu")
    return joined_product(x, layers, "swiglu")


def fuse_group(owner: nn.Module, names: tuple[str, ...]) -> None:
    """Raises ValueError if the weights of these children cannot be joined."""
    whole = join([owner.get_submodule(name) for name in names])  # type: ignore[misc]
    extended = _as_owner(owner)
    extended._fused_groups += (names,)
    extended._wholes = [*extended._wholes, whole]


def fuse_swiglu(owner: nn.Module, swiglu: SwigluMlp) -> None:
    _as_owner(owner)._swiglu = swiglu


def _as_owner(module: Any) -> _Owner:
    if not isinstance(module, _Owner):
        extend(module, _Owner)
        module._fused_groups, module._swiglu, module._wholes = (), None, []
        module.register_load_state_dict_post_hook(_join_again)
    return module


def _join_again(owner: Any, *_: object) -> None:
    """Moving, copying and assigning give each layer memory of its own. Layers within adapters are joined too."""
    wholes = []
    for names in owner._fused_groups:
        members = [owner._modules[name] for name in names if hasattr(owner._modules.get(name), "_modules")]
        layers = [layer for member in members for layer in member.modules() if type(layer) is ConvertedLinear]
        try:
            wholes += [join(layers)] if len(layers) == len(names) else []
        except ValueError:
            continue  # they run apart
    owner._wholes = wholes
