"""Launches RMSNorm."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
import triton.language as tl

from tilewright.device.arguments import pointer_to
from tilewright.formats.numbers import FORMATS, Format
from tilewright.formats.quantized import Block
from tilewright.ops.norm.portable import tilewright_norm
from tilewright.planning.matrix import VECTOR_BYTES, Matrix, power_of_two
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


class Normalizer:
    """`matrices` are `x`, the two weights, the addend and the total.

    With a `block` the result is in fp8. Without a `device` it only compiles.
    """

    def __init__(
        self,
        shape: Sequence[int],
        terms: int,
        matrices: Sequence[Any],
        target: Target,
        device: int | None,
        block: Block | None = None,
    ) -> None:
        tokens, heads, width = shape
        x: Matrix = matrices[0]
        vector, padded = VECTOR_BYTES // x.dtype.itemsize, power_of_two(width)
        warps = min(max(padded // (vector * target.warp_size), 1), MOST_WARPS)
        results: tuple[Pointer, Pointer | None] = (Pointer(x.dtype), None)
        rounding = None
        if block:
            results = (Pointer(torch.uint8), Pointer(torch.float32, aligned=False))
            cols = padded if block[1] == -1 else min(block[1], padded)
            rounding = Rounding(FORMATS["fp8"], cols, block[0] == -1, target.arch == 90)
        stand_ins = (*(m and pointer_to(m) for m in matrices), *results, 0.0, 0)
        constants = map(tl.constexpr, (heads, terms, width, padded))
        kept = (hinted(x.batch_stride, vector), *constants, rounding and tl.constexpr(rounding))
        self.program = Program(
            tilewright_norm, stand_ins, kept, tokens * heads, target, device, num_warps=warps
        )

    def __call__(self, *fresh: Any) -> None:
        self.program(fresh)
