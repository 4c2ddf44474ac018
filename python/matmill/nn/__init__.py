"""Layers that can train in FP8."""

from matmill.nn._conversion import convert
from matmill.nn.linear import Linear

__all__ = ["Linear", "convert"]
