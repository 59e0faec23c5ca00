"""The operations in plain PyTorch, for CPU tensors."""
