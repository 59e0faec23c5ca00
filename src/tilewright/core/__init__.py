"""The host's path, which every operation shares."""
