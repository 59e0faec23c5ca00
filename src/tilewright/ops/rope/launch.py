"""Launches the rotary embedding."""

from collections.abc import Sequence
from typing import Any

import triton.language as tl

from tilewright.ops.rope.portable import Heads, Tables, tilewright_rope
from tilewright.planning.matrix import VECTOR_BYTES, cdiv, power_of_two
from tilewright.planning.targets import Target
from tilewright.runtime.triton.compiler import Pointer, hinted
from tilewright.runtime.triton.program import Program

PAIRS = 1024  # of channels, that a program takes


def rotator(layouts: Sequence[Any], target: Target, gpu: int | None) -> Program:
    """`layouts` are those of `q`, `k`, the tables, the positions and the two weights."""
    q, k, cos, sin, positions = layouts[:5]
    (tokens, _, size), vector = q.shape, VECTOR_BYTES // q.dtype.itemsize
    padded = power_of_two(size // 2)
    parts = cdiv(q.shape[1] + k.shape[1], PAIRS // padded)
    pointers = [t and Pointer(t.dtype, t.offset_bytes % VECTOR_BYTES == 0) for t in layouts]
    pointers[4] = positions and Pointer(positions.dtype, aligned=False)
    heads = (Heads(x.shape[1], *(hinted(one, vector) for one in x.strides[:2])) for x in (q, k))
    strides = (hinted(cos.strides[0], vector), hinted(sin.strides[0], vector))
    apart = tl.constexpr(cos.shape[1] - size // 2)
    tables = Tables(positions.strides[0] if positions else 0, cos.shape[0], *strides, apart)
    kept = (*heads, tables, parts, *map(tl.constexpr, (PAIRS // padded, size // 2, padded)))
    stand_ins = (*pointers, Pointer(q.dtype), Pointer(q.dtype), 0.0)
    return Program(tilewright_rope, stand_ins, kept, tokens * parts, target, gpu, num_warps=4)
