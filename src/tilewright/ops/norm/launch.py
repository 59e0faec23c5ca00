"""Launches RMSNorm."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import triton.language as tl

from tilewright.formats.numbers import FORMATS, Format
from tilewright.formats.quantized import Block
from tilewright.ops.norm.portable import tilewright_norm
from tilewright.planning.matrix import VECTOR_BYTES, power_of_two
from tilewright.planning.targets import Target
from tilewright.runtime.triton.compiler import Pointer, hinted
from tilewright.runtime.triton.program import Program

MOST_WARPS = 8


@dataclass(frozen=True)
class Rounding:
    """How the result is quantized."""

    format: Format
    block: int  # columns that share a scale, padded to a power of two
    static: bool
    converts: bool  # whether the card rounds to the format itself


def normalizer(
    layouts: Sequence[Any], block: Block | None, target: Target, gpu: int | None
) -> Program:
    """`layouts` are those of `x`, the two weights, the addend and the total."""
    x, addend = layouts[0], layouts[3]
    tokens, heads, width = x.shape
    vector, padded = VECTOR_BYTES // x.dtype.itemsize, power_of_two(width)
    warps = min(max(padded // (vector * target.warp_size), 1), MOST_WARPS)
    results: tuple[Pointer, Pointer | None] = (Pointer(x.dtype), None)
    rounding = None
    if block:
        results = (Pointer(torch.uint8), Pointer(torch.float32, aligned=False))
        cols = padded if block[1] == -1 else min(block[1], padded)
        rounding = tl.constexpr(Rounding(FORMATS["fp8"], cols, block[0] == -1, target.arch == 90))
    pointers = (t and Pointer(t.dtype, t.offset_bytes % VECTOR_BYTES == 0) for t in layouts)
    terms = addend.shape[1] // max(heads, 1) if addend else 1
    constants = map(tl.constexpr, (heads, terms, width, padded))
    stand_ins, grid = (*pointers, *results, 0.0, 0), tokens * heads
    kept = (hinted(x.strides[0], vector), *constants, rounding)
    return Program(tilewright_norm, stand_ins, kept, grid, target, gpu, num_warps=warps)
