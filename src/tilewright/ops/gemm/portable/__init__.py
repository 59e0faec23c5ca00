"""Kernels in plain Triton, for NVIDIA from sm_80, AMD from gfx942, and the interpreter."""
