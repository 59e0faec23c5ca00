"""Partial sums on their way to another worker, through the workspace.

They lie there in the order of the tensor cores' registers. Where each warp has whole rows of them,
Triton then needs no trip through shared memory for them.
"""

import triton
import triton.language as tl


@triton.jit
def _flattened(sums: tl.tensor) -> tl.tensor:
    fragments = sums.reshape(sums.shape[0] // 16, 2, 8, sums.shape[1] // 8, 4, 2)
    return fragments.permute(3, 0, 2, 4, 1, 5).reshape(sums.numel)


@triton.jit
def _load_like(sums: tl.tensor, at: tl.tensor) -> tl.tensor:
    """Another SM wrote them, so the load must bypass L1."""
    flat = tl.load(at + tl.arange(0, sums.numel), cache_modifier=".cg").to(sums.dtype, bitcast=True)
    fragments = flat.reshape(sums.shape[1] // 8, sums.shape[0] // 16, 8, 4, 2, 2)
    return fragments.permute(1, 4, 2, 0, 3, 5).reshape(sums.shape)


@triton.jit
def save(acc: tl.tuple, slot: tl.tensor, context: None) -> None:
    flat = _flattened(acc[0]).to(tl.float32, bitcast=True)
    tl.store(slot + tl.arange(0, flat.numel), flat)


@triton.jit
def add_saved(acc: tl.tuple, slot: tl.tensor, context: None) -> tuple[tl.tensor]:
    return (acc[0] + _load_like(acc[0], slot),)
