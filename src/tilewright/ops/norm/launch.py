"""Launches RMSNorm."""

from collections.abc import Sequence
from typing import Any

import torch
import triton.language as tl

from tilewright.formats.numbers import Format, kernel_dtype
from tilewright.ops.norm.portable import tilewright_norm
from tilewright.planning.matrix import VECTOR_BYTES, power_of_two
from tilewright.planning.rounding import Rounding
from tilewright.planning.targets import Target
from tilewright.runtime.triton.compiler import Pointer, hinted
from tilewright.runtime.triton.program import Program

MOST_WARPS = 8


def normalizer(
    layouts: Sequence[Any], format: Format | None, block: int, target: Target, gpu: int | None
) -> Program:
    """`layouts` are those of `x`, the two weights, the addend, the total and a static scale."""
    x, addend = layouts[0], layouts[3]
    tokens, heads, width = x.shape
    vector, padded = VECTOR_BYTES // x.dtype.itemsize, power_of_two(width)
    warps = min(max(padded // (vector * target.warp_size), 1), MOST_WARPS)
    results: tuple[Pointer, Pointer | None] = (Pointer(x.dtype), None)
    rounding = None
    if format:
        results = (Pointer(kernel_dtype(format.storage)), Pointer(torch.float32, aligned=False))
        cols = padded if block == -1 else min(block, padded)
        rounding = tl.constexpr(Rounding.of(format, cols, bool(layouts[5]), target))
    pointers = [t and Pointer(t.dtype, t.offset_bytes % VECTOR_BYTES == 0) for t in layouts[:5]]
    pointers.append(layouts[5] and Pointer(torch.float32, aligned=False))
    terms = addend.shape[1] // max(heads, 1) if addend else 1
    constants = map(tl.constexpr, (heads, terms, width, padded))
    stand_ins, grid = (*pointers, *results, 0.0, 0), tokens * heads
    kept = (hinted(x.strides[0], vector), *constants, rounding)
    return Program(tilewright_norm, stand_ins, kept, grid, target, gpu, num_warps=warps)
