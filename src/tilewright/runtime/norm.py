"""Launches RMSNorm."""

from collections.abc import Sequence
from typing import Any

import triton.language as tl

from tilewright.kernels.portable.norm import tilewright_norm
from tilewright.planning.product import VECTOR_BYTES, Matrix, power_of_two
from tilewright.planning.targets import Target
from tilewright.runtime.arguments import pointer_to
from tilewright.runtime.compiler import Pointer, hinted
from tilewright.runtime.program import Program

MOST_WARPS = 8


class Normalizer:
    """`matrices` are `x`, the two weights and the addend. Without a `device` it only compiles."""

    def __init__(
        self,
        shape: Sequence[int],
        terms: int,
        matrices: Sequence[Any],
        target: Target,
        device: int | None,
    ) -> None:
        tokens, heads, width = shape
        x: Matrix = matrices[0]
        vector, padded = VECTOR_BYTES // x.dtype.itemsize, power_of_two(width)
        warps = min(max(padded // (vector * target.warp_size), 1), MOST_WARPS)
        stand_ins = (*(m and pointer_to(m) for m in matrices), Pointer(x.dtype), 0.0, 0)
        kept = (hinted(x.batch_stride, vector), *map(tl.constexpr, (heads, terms, width, padded)))
        self.program = Program(
            tilewright_norm, stand_ins, kept, tokens * heads, target, device, num_warps=warps
        )

    def __call__(self, *fresh: Any) -> None:
        self.program(fresh)
