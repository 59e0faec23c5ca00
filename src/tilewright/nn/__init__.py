"""Modules that run on tilewright's kernels."""

from tilewright.nn.linear import Linear

__all__ = ["Linear"]
