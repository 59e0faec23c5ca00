"""Kernels in Gluon for sm_90.

A tile is MMA-M by MMA-N, the two sides of `wgmma`: it takes MMA-M 64 rows at a time, and MMA-N, the
tile's width, is any multiple of 8. MMA-M is the problem's M, or with `swap_ab` its N. Each also
names the operand whose rows lie along it. Here and in `plan/hopper`, the `m` and `n` in names such
as `m_bits` are these sides. A group is a warpgroup, and a step is one K tile.
"""
