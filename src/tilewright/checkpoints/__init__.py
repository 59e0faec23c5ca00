"""Checkpoints on disk: `load` and `save`."""
