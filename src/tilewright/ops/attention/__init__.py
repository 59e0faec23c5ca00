"""The operations on a KV cache."""
