"""The gradients of `attention`."""
