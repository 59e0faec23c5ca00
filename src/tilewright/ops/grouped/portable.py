"""The kernels beside the grouped GEMM: its list of tiles, and the sums over each group's rows.

One program adds up all the rows for its part of a gradient, so the order is fixed.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from tilewright.device.arguments import Strides
from tilewright.device.groups import bounds_of, list_tiles
from tilewright.device.partition import divide, locate
from tilewright.device.pdl import await_inputs
from tilewright.planning.schedules import Grid
from tilewright.runtime.triton.interpreter import bound, dot, narrow, widen


@triton.jit
def larger(a: tl.tensor, b: tl.tensor) -> tl.tensor:
    return tl.maximum(a, b)


@triton.jit
def tilewright_list_groups(
    offsets: tl.tensor,
    table: tl.tensor,
    out: tl.tensor,
    count: tl.tensor,
    stride: tl.tensor,
    height: tl.tensor,
    rows: tl.tensor,
    width: tl.tensor,
    GROUPS: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """It also clears the rows of `out` past the last group, unless that is None.

    Whatever the offsets, the groups lie within the rows, and none overlaps another.
    """
    await_inputs(DEPENDENT)
    groups = tl.arange(0, GROUPS)
    given = tl.load(offsets + groups.to(tl.int64) * stride, groups < count, 0)
    ends = tl.associative_scan(tl.minimum(tl.maximum(given, 0), rows).to(tl.int32), 0, larger)
    starts = tl.where(groups > 0, tl.gather(ends, tl.maximum(groups - 1, 0), 0), 0)
    list_tiles(table, height, starts, ends - starts)
    if out is not None:
        RUN: tl.constexpr = 2048
        first = tl.max(ends).to(tl.int64) * width + tl.program_id(0) * RUN
        end = tl.cast(rows, tl.int64) * width
        for start in range(bound(first), bound(end), bound(tl.num_programs(0) * RUN)):
            at = start + tl.arange(0, RUN).to(tl.int64)
            tl.store(out + at, tl.zeros([RUN], out.dtype.element_ty), at < end)


class Side(NamedTuple):
    """The layout of a matrix whose rows are summed over."""

    width: tl.tensor
    strides: Strides


@triton.jit
def load_rows(
    source: tl.tuple, side: Side, rows: tl.tensor, end: tl.tensor, cols: tl.tensor
) -> tl.tensor:
    """`source` is the matrix, and for each sorted row the one that it gathers, or None."""
    live = rows < end
    if source[1] is not None:
        rows = tl.load(source[1] + rows, live, 0)
    at = rows.to(tl.int64)[:, None] * side.strides.row + cols.to(tl.int64) * side.strides.col
    return tl.load(source[0] + at, live[:, None] & (cols < side.width), 0.0)


@triton.jit
def tilewright_weight_gradient(
    left: tl.tuple,
    right: tl.tuple,
    ends: tl.tensor,
    out: tl.tensor,
    of_left: Side,
    of_right: Side,
    grid: Grid,
    TILE_M: tl.constexpr,
    TILE_N: tl.constexpr,
    TILE_K: tl.constexpr,
    PRECISION: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """`out[g] = left[rows].T @ right[rows]`, for the rows of each group."""
    await_inputs(DEPENDENT)
    group, row, col = locate(grid, tl.program_id(0))
    ms, ns = row * TILE_M + tl.arange(0, TILE_M), col * TILE_N + tl.arange(0, TILE_N)
    first, end = bounds_of(ends, group)
    total = tl.zeros([TILE_M, TILE_N], tl.float32)
    for start in range(bound(first), bound(end), TILE_K):
        rows = start + tl.arange(0, TILE_K)
        a = load_rows(left, of_left, rows, end, ms[None, :])
        total = dot(a.T, load_rows(right, of_right, rows, end, ns[None, :]), total, PRECISION)
    lines = group.to(tl.int64) * of_left.width + ms[:, None]
    inside = (ms[:, None] < of_left.width) & (ns[None, :] < of_right.width)
    values = narrow(total, out.dtype.element_ty)
    tl.store(out + lines * of_right.width + ns[None, :], values, inside)


@triton.jit
def tilewright_bias_gradient(
    source: tl.tuple,
    factors: tl.tensor,
    ends: tl.tensor,
    out: tl.tensor,
    side: Side,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """The sum of each group's rows, each times its factor unless those are None."""
    await_inputs(DEPENDENT)
    group, col = divide(tl.program_id(0), tl.cdiv(side.width, COLS))
    cols = col * COLS + tl.arange(0, COLS)
    first, end = bounds_of(ends, group)
    total = tl.zeros([ROWS, COLS], tl.float32)
    for start in range(bound(first), bound(end), ROWS):
        rows = start + tl.arange(0, ROWS)
        values = widen(load_rows(source, side, rows, end, cols[None, :]))
        if factors is not None:
            values *= tl.load(factors + rows, rows < end, 0.0)[:, None]
        total += values
    at = out + group.to(tl.int64) * side.width + cols
    tl.store(at, narrow(tl.sum(total, 0), out.dtype.element_ty), cols < side.width)
