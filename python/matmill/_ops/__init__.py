"""The torch.library operators. Every choice of kernel is made inside them, so no trace freezes one.

Eager calls on ordinary tensors skip the dispatcher and go straight to the same bodies.
"""

from matmill._ops import cast, linear, moe, quantize

__all__ = ["cast", "linear", "moe", "quantize"]
