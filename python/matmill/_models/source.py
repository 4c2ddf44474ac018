"""Where a conversion gets each tensor: from the model itself, or from a checkpoint."""

from collections import Counter
from typing import Any, cast

import torch
from torch import Tensor, nn

from matmill._checkpoint import Weight
from matmill._joining import is_quantized
from matmill._models.checkpoint import ModelCheckpoint
from matmill._models.experts import is_experts, is_transposed, weight_names
from matmill._models.extension import is_transformers_model
from matmill._models.layers import Converted
from matmill._models.plan import qualified
from matmill._models.selection import is_conv1d, wants_float32
from matmill._reordered import ReorderedWeight


class Source:
    """A tied weight comes as the Parameter that its modules share, and any other as a bare tensor.

    What the checkpoint lacks comes from the model. Without a device, each tensor stays where it is.
    """

    def __init__(self, model: nn.Module, checkpoint: ModelCheckpoint | None = None, device: torch.device | None = None):
        self._model, self._checkpoint, self._device = model, checkpoint, device
        parameters = [
            (qualified(prefix, leaf), p)
            for prefix, module in model.named_modules()
            for leaf, p in module.named_parameters(recurse=False)
        ]
        origins = {name: self._stored_as(name) or id(p) for name, p in parameters}
        counts = Counter(origins.values())
        self._tied_names = {name for name, origin in origins.items() if counts[origin] > 1}
        self._tied: dict[str, Tensor] = {}

    def matrix(self, name: str) -> Weight:
        """As [..., n, k]."""
        w = self._fetch(name)
        return cast(Tensor, w).detach().mT if self._is_transposed(name) and not is_quantized(w) else w

    def tensor(self, name: str) -> Tensor:
        """Plain, and as the model holds it."""
        value: Any = self._fetch(name)
        if not is_quantized(value):
            return value
        decoded = value.dequantize(self._dtype(name))
        return decoded.mT.contiguous() if self._is_transposed(name) else decoded

    def finish(self) -> None:
        """Fills and moves all that was not converted."""
        for prefix, module in self._model.named_modules():
            for leaf, old in (
                [] if isinstance(module, Converted) else [*module._parameters.items(), *module._buffers.items()]
            ):
                if self._stored_as(qualified(prefix, leaf)):
                    new = self.tensor(qualified(prefix, leaf))
                    is_bare = isinstance(old, nn.Parameter) and not isinstance(new, nn.Parameter)
                    setattr(module, leaf, nn.Parameter(new, old.requires_grad) if is_bare else new)  # type: ignore[union-attr]
        if self._device is not None:
            self._model.to(self._device)

    def _stored_as(self, name: str) -> str | None:
        return None if self._checkpoint is None else self._checkpoint.stored_as(name)

    def _holder(self, name: str) -> tuple[nn.Module, str]:
        owner, _, leaf = name.rpartition(".")
        return self._model.get_submodule(owner), leaf

    def _is_transposed(self, name: str) -> bool:
        module, leaf = self._holder(name)
        if is_experts(module):
            return is_transposed(module) and leaf in weight_names(module)
        return is_conv1d(module) and leaf == "weight"

    def _dtype(self, name: str) -> torch.dtype:
        dtype = getattr(*self._holder(name)).dtype
        return torch.float32 if dtype.is_floating_point and wants_float32(self._model, name, dtype) else dtype

    def _fetch(self, name: str) -> Weight:
        current, stored_as = getattr(*self._holder(name)), self._stored_as(name)
        if stored_as is None:
            if name not in self._tied_names:
                return current.detach().to(self._device)
            if self._device is not None:
                current.data = current.data.to(self._device)
            return current
        if stored_as in self._tied:
            return self._tied[stored_as]
        assert self._checkpoint is not None
        value = self._checkpoint.read(stored_as, self._is_transposed(name))
        if isinstance(value, ReorderedWeight):
            return value if self._device is None else value.to(self._device)
        value = value.to(self._device, self._dtype(name))
        if name in self._tied_names and not is_quantized(value):
            value = self._tied[stored_as] = nn.Parameter(value, current.requires_grad)
        return value


def rebuild_buffers(module: nn.Module, device: torch.device, owner: Any = None, prefix: str = "") -> None:
    """Computes the meta buffers that no checkpoint holds, such as rotary frequencies, as Transformers does."""
    owner = module if is_transformers_model(module) else owner
    unset = {}
    for name, buffer in module.named_buffers(recurse=False):
        if buffer.is_meta and name in module._non_persistent_buffers_set:
            mark = torch.nan if buffer.is_floating_point() else 0 if buffer.dtype == torch.bool else -113
            unset[name] = torch.full_like(buffer, mark, device=device)
            setattr(module, name, unset[name].clone())
    if unset and owner is not None:
        owner._init_weights(module)
    for name, marked in unset.items():
        if marked.numel() and torch.allclose(getattr(module, name).to(marked), marked, equal_nan=True):
            raise ValueError(f"the buffer {prefix}{name} is in no checkpoint; give it values before convert()")
    for name, child in module.named_children():
        rebuild_buffers(child, device, owner, f"{prefix}{name}.")
