"""Whole models on our kernels."""
