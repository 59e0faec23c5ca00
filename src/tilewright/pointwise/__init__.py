"""Pointwise Python functions, turned into data that kernels and PyTorch can both evaluate."""
