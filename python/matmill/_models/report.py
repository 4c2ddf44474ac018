"""The account that convert() gives."""

import re
from collections import Counter
from dataclasses import dataclass, field


@dataclass
class Conversion:
    """What convert() did, by the layers' original names. Printing it gives a line for each kind of layer.

    Attributes:
        converted: The format of each layer that runs on matmill.
        fused: For each layer that shares a product, the name of that product.
        not_fused: Why layers that often share one do not.
        activated: The layers whose product also applies their MLP's SwiGLU.
        kept: Why each other module that holds a matrix was left as it was.
        unused: The checkpoint's tensors that were left out, such as static activation scales.
    """

    converted: dict[str, str] = field(default_factory=dict)
    fused: dict[str, str] = field(default_factory=dict)
    not_fused: dict[str, str] = field(default_factory=dict)
    kept: dict[str, str] = field(default_factory=dict)
    unused: list[str] = field(default_factory=list)
    activated: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        outcomes = {name: format + self._fusion_of(name) for name, format in self.converted.items()}
        outcomes |= {name: f"{outcomes[name]}, with SwiGLU" for name in self.activated}
        outcomes |= {name: f"kept: {reason}" for name, reason in self.kept.items()}
        outcomes |= dict.fromkeys(self.unused, "in the checkpoint, but not used")
        counts = Counter((re.sub(r"\b\d+\b", "*", name), outcome) for name, outcome in outcomes.items())
        width = max((len(name) for name, _ in counts), default=0)
        return "\n".join(f"{count:5}  {name:{width}}  {outcome}" for (name, outcome), count in counts.items())

    def _fusion_of(self, name: str) -> str:
        if name in self.fused:
            return f", in {self.fused[name].rpartition('.')[2]}"
        return f", not fused: {self.not_fused[name]}" if name in self.not_fused else ""
