"""Top-k routing."""
