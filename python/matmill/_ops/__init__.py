"""The torch.library operators. Every choice of kernel is made inside them, so no trace freezes one.

A matrix is three arguments (its tensors, its shape and its layout). Eager calls on ordinary tensors skip the
dispatcher and go straight to the same bodies.
"""

from matmill._ops import linear, moe, quantize

__all__ = ["linear", "moe", "quantize"]
