"""Appending to a KV cache, and the attention that reads it."""
