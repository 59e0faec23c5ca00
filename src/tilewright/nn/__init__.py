"""Modules that run on tilewright's kernels."""

from tilewright.nn.linear import Linear
from tilewright.nn.moe import MoE

__all__ = ["Linear", "MoE"]
