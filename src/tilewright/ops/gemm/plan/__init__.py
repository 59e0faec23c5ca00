"""A GEMM's legal tilings, and the cost models that pick among them. No Triton."""
