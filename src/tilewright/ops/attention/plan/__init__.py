"""Plans calls on a KV cache."""
