"""Quantizing a model by what its layers are given as it runs on some data."""
