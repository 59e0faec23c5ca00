"""Joins attention over disjoint sets of keys."""
