"""Turns a planned GEMM into its kernel's arguments."""
