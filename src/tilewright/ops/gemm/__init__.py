"""Matrix multiplication: dense, quantized, grouped, and GEMV."""
