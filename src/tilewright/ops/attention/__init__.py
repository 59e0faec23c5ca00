"""Attention, and the operations on a KV cache."""
