"""Quantizing, and laying out weights."""
