"""Rotary embedding apart from any cache, which the vLLM plugin runs before attention."""
