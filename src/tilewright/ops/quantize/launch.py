"""Launches the quantizing kernel."""

from typing import Any

import torch
import triton.language as tl

from tilewright.core.layouts import Layout
from tilewright.device.arguments import pointer_to, strides_of
from tilewright.formats.numbers import FORMATS, kernel_dtype
from tilewright.formats.quantized import Parts
from tilewright.formats.ranges import Search
from tilewright.ops.quantize.portable import Plane, tilewright_quantize
from tilewright.planning.matrix import Matrix, cdiv, power_of_two
from tilewright.planning.targets import Target
from tilewright.runtime.triton.compiler import Pointer, folded, hinted
from tilewright.runtime.triton.program import Program

ELEMENTS = 2048  # that a program holds at a time
WHOLE_ROW = 16384  # or a row up to this long, since each further part waits for memory twice


class Quantizer:
    """`like` are the result's parts. `copies` says whether the source must be reshaped first."""

    def __init__(
        self,
        source: Layout,
        like: Parts,
        static: torch.dtype | None,
        search: Search | None,
        factors: Any,
        target: Target,
        gpu: int | None,
    ) -> None:
        t = torch.empty_strided(source.shape, source.strides, dtype=source.dtype, device="meta")
        seen, block = t.reshape(-1, *t.shape[-2:]), like.sides
        self.copies = seen.untyped_storage() is not t.untyped_storage()
        by_matrix = factors or (like.format.has_global_scale and len(seen) > 1)
        if block[0] == 1 and t.shape[-1] % block[1] == 0 and seen.is_contiguous() and not by_matrix:
            seen = seen.view(1, -1, block[1])  # Then a program's blocks lie side by side.
        (batch, rows, cols), (step, row, col) = seen.shape, seen.stride()
        offset = 0 if self.copies else source.offset_bytes
        matrix = Matrix(t.dtype, step * (batch > 1), row, col, offset)
        rowwise, width = block[0] == 1, max(power_of_two(cols if static else block[1]), 16)
        whole = rowwise and col == 1 and width <= WHOLE_ROW and not (static or factors)
        part_cols = width if whole else min(width, ELEMENTS)
        part_rows = max(ELEMENTS // part_cols, 1)
        patch = (part_rows if static or rowwise else block[0], part_cols if static else block[1])
        planes = (Plane(down, hinted(across, 16)) for down, across in ((rows, cols), block, patch))
        converts = target.arch == 90 and like.format.name == "fp8"
        formats = (like.format, FORMATS["fp8"] if like.format.has_global_scale else None)
        how = (part_rows, part_cols, rowwise, *formats, search, converts)
        constants = [None if x is None else tl.constexpr(x) for x in how]
        scale = static or like.scale.dtype
        dtypes = (like.data.dtype, scale, None if like.extra is None else like.extra.dtype, static)
        others = [x and Pointer(kernel_dtype(x), aligned=i == 0) for i, x in enumerate(dtypes)]
        stand_ins = (pointer_to(matrix), *others, factors)
        down, across = cdiv(rows, patch[0]), cdiv(cols, patch[1])
        parts = Plane(*map(folded, (cdiv(patch[0], part_rows), cdiv(patch[1], part_cols))))
        kept = (strides_of(matrix), *planes, Plane(down, folded(across)), parts, *constants)
        grid = batch * down * across
        # With SMs to spare, only a thread's own time counts.
        warps = 16 if grid <= target.sms else max(part_cols // 1024, 4)
        self.program = Program(
            tilewright_quantize, stand_ins, kept, grid, target, gpu, num_warps=warps
        )
