"""Launches the merging kernel."""

from typing import Any

import triton.language as tl

from tilewright.core.layouts import Layout
from tilewright.device.arguments import FLOATS
from tilewright.ops.merge.plan import WARPS, Merging
from tilewright.ops.merge.portable import tilewright_merge
from tilewright.planning.matrix import VECTOR_BYTES
from tilewright.planning.targets import Target
from tilewright.runtime.triton.compiler import Pointer, hinted
from tilewright.runtime.triton.program import Program


def _strides(layout: Layout, rank: int) -> tuple[int, ...]:
    return layout.expanded((1, *layout.shape)[-rank:]).strides


def _out_strides(out: Layout) -> tuple[Any, ...]:
    *outer, last = _strides(out, 4)
    vector = VECTOR_BYTES // out.dtype.itemsize
    return (*(hinted(stride, vector) for stride in outer), tl.constexpr(1) if last == 1 else last)


def merger(
    outs: list[Layout], lses: list[Layout], merging: Merging, target: Target, gpu: int | None
) -> Program:
    stand_ins = (
        tuple(Pointer(out.dtype, out.offset_bytes % VECTOR_BYTES == 0) for out in outs),
        tuple(Pointer(lse.dtype, aligned=False) for lse in lses),
        Pointer(merging.dtype),
        FLOATS,
    )
    strides = tuple(map(_out_strides, outs)), tuple(_strides(lse, 3) for lse in lses)
    sizes = (merging.rows, merging.queries, merging.heads)
    kept = (*strides, *sizes, *map(tl.constexpr, (merging.size, *merging.tile)))
    return Program(tilewright_merge, stand_ins, kept, merging.grid, target, gpu, num_warps=WARPS)
