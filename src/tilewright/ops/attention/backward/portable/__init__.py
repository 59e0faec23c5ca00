"""The backward kernels, in plain Triton."""
