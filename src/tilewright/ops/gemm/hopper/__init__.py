"""Kernels in Gluon for sm_90, written for Triton 3.8 and 3.9.

A tile is `P x Q`. P is the side that `wgmma` takes 64 rows at a time, and Q is its width, any
multiple of 8. P is the product's M, or its N where the operands are swapped. `matvec.py` has none.
"""
