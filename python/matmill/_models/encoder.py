"""What plain weights become."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass
from itertools import zip_longest
from typing import Any, cast

import torch
from torch import Tensor

from matmill._arguments import check_choice
from matmill._checkpoint import Weight
from matmill._joining import is_quantized
from matmill._native.formats import W4A8
from matmill._quantize import quantize

PLAIN = {"bf16": torch.bfloat16, "fp16": torch.float16}
FORMATS = (*PLAIN, "fp8-tensor", "fp8-row", "fp8-block", "mxfp8", "int4", "nvfp4", "mxfp4", *W4A8.values())
ONE_SCALE = ("fp8-tensor", "nvfp4")  # these have a scale for the whole matrix
_SEARCHED = ("int4", "nvfp4", "mxfp4")


@dataclass(frozen=True)
class Encoder:
    """Without a format, weights stay as they are. Quantized ones always do."""

    format: str | None = None
    scale_rule: str | None = None
    group_size: int = 128
    asymmetric: bool = False

    def __post_init__(self) -> None:
        if self.format is not None:
            check_choice("format", self.format, FORMATS)
            object.__setattr__(self, "format", self.format.removesuffix("-a8"))  # their weights are the same
        if self.quantizes:
            self._encode(torch.zeros(1, 128, device="cpu"))  # bad options fail before any work is done
        elif (self.scale_rule, self.group_size, self.asymmetric) != (None, 128, False):
            raise ValueError("scale_rule, group_size and asymmetric apply only to a quantized format")

    @property
    def quantizes(self) -> bool:
        return self.format is not None and self.format not in PLAIN

    def check_calibration(self) -> None:
        if self.format not in _SEARCHED or self.scale_rule not in (None, "search"):
            raise ValueError(f"calibration guides the scale_rule 'search' of {', '.join(_SEARCHED)}, and no other")

    def encode(self, weights: Sequence[Weight], importances: Sequence[Tensor | None] = ()) -> list[Weight]:
        """They get the same tensor scale, which servers need in order to fuse them."""
        plain = [cast(Tensor, w).detach() for w in weights if not is_quantized(w)]
        amax = None
        if len(plain) > 1 and self.format in ONE_SCALE:
            amax = torch.stack([w.abs().amax() for w in plain]).amax().float()
        pairs = zip_longest(weights, importances)
        return [w if is_quantized(w) else self._encode(cast(Tensor, w), amax, importance) for w, importance in pairs]

    def _encode(self, w: Tensor, amax: Tensor | None = None, importance: Tensor | None = None) -> Tensor:
        if self.format is None:
            return w
        if self.format in PLAIN:
            return w.to(PLAIN[self.format])
        options: dict[str, Any] = asdict(self)
        if self.format == "nvfp4" and self.scale_rule is None:
            options["scale_rule"] = "search"
        if importance is not None:
            options |= {"scale_rule": "search", "importance": importance.to(w.device)}
        return quantize(w.contiguous(), amax=amax, **options)
