"""The partitioner's device side. `planning/schedules.py` explains the fields that it reads.

`SHARING` is false where no tile is shared, and then most of this compiles away.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from tilewright.planning.matrix import cdiv
from tilewright.planning.schedules import Grid, Partition, WorkItem


class Reciprocal(NamedTuple):
    """Of a number that the host knows. A division takes over 100 cycles, and this a fifth."""

    factor: tl.tensor  # unsigned
    shift: tl.tensor


def reciprocal(divisor: int) -> Reciprocal:
    """Exact for all numbers below 2^31."""
    shift = (max(divisor, 1) - 1).bit_length()
    return Reciprocal(cdiv(2**31 << shift, max(divisor, 1)) - 2**32, shift)


class Reciprocals(NamedTuple):
    """Those that a worker needs before its first load."""

    whole_workers: Reciprocal
    matrix: Reciprocal  # of its tiles
    band: Reciprocal  # likewise
    height: Reciprocal  # of a band
    last_height: Reciprocal


class Work(NamedTuple):
    grid: Grid
    partition: Partition
    by: Reciprocals | None  # None where only the device knows the grid


def work_of(grid: Grid, parts: Partition, known: bool = True) -> Work:
    tiles = (grid.tiles_m * grid.tiles_n, grid.band * grid.tiles_n)
    divisors = (parts.whole_workers, *tiles, grid.band, grid.tiles_m % grid.band)
    return Work(grid, parts, Reciprocals(*map(reciprocal, divisors)) if known else None)


class Share(NamedTuple):
    """One worker's part: its whole tiles, then `[begin, end)` of its team's steps."""

    worker: tl.tensor
    wholes: tl.tensor
    team: tl.tensor
    begin: tl.tensor
    end: tl.tensor
    items: tl.tensor


@triton.jit
def divide(a: tl.tensor, b: tl.tensor, by: Reciprocal | None = None) -> tuple[tl.tensor, tl.tensor]:
    """`divmod` of numbers that are not negative, which takes fewer instructions."""
    if by is None:
        quotient = (a.to(tl.uint32) // b.to(tl.uint32)).to(tl.int32)
    else:
        high = tl.umulhi(a.to(tl.uint32) << 1, by.factor.to(tl.uint32))
        quotient = (high >> by.shift.to(tl.uint32)).to(tl.int32)
    return quotient, a - quotient * b


@triton.jit
def share_of(work: Work, worker: tl.tensor, SHARING: tl.constexpr) -> Share:
    parts = work.partition
    ahead = parts.whole_tiles - 1 - worker
    laps = divide(ahead, parts.whole_workers, None if work.by is None else work.by.whole_workers)[0]
    wholes = tl.where(ahead < 0, 0, laps + 1)
    team, begin, end, items = worker * 0, worker * 0, worker * 0, wholes
    if SHARING:
        wholes = tl.where(worker < parts.whole_workers, wholes, 0)
        items = wholes
        if worker >= parts.first_sharer:
            team, rank = divide(worker - parts.first_sharer, parts.team_size)
            each, extra = divide(parts.team_steps, parts.team_size)
            begin = rank * each + tl.minimum(rank, extra)
            end = begin + each + (rank < extra).to(tl.int32)
            items += divide(end - 1, work.grid.steps)[0] - divide(begin, work.grid.steps)[0] + 1
    return Share(worker, wholes, team, begin, end, items)


@triton.jit
def item_of(work: Work, share: Share, index: tl.tensor, SHARING: tl.constexpr) -> WorkItem:
    """A worker's `index`th work item. Here `WorkItem.tile` is the tile's turn in the grid's order.

    Shared work items run last first. Then all workers start at the same k and meet in L2, and a
    tile's tail ends after its head, so that the tail's worker seldom has to store its partial.
    """
    steps = work.grid.steps
    turn, k_begin, k_end = share.worker + index * work.partition.whole_workers, steps * 0, steps
    if SHARING:
        if index >= share.wholes:
            tile = divide(share.end - 1, steps)[0] - (index - share.wholes)
            turn = work.partition.whole_tiles + tile * work.partition.teams + share.team
            k_begin = tl.maximum(share.begin - tile * steps, 0)
            k_end = tl.minimum(share.end - tile * steps, steps)
    return WorkItem(turn, k_begin, k_end)


@triton.jit
def in_bands(
    grid: Grid, turn: tl.tensor, by: Reciprocals | None = None
) -> tuple[tl.tensor, tl.tensor]:
    """The tile row and tile column within one matrix."""
    band, within = divide(turn, grid.band * grid.tiles_n, None if by is None else by.band)
    top = band * grid.band
    height = tl.minimum(grid.tiles_m - top, grid.band)
    if by is None:
        col, row = divide(within, height)
    else:
        factor = tl.where(height < grid.band, by.last_height.factor, by.height.factor)
        shift = tl.where(height < grid.band, by.last_height.shift, by.height.shift)
        col, row = divide(within, height, Reciprocal(factor, shift))
    return top + row, col


@triton.jit
def locate(
    grid: Grid, turn: tl.tensor, by: Reciprocals | None = None
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The batch, tile row and tile column of the tile whose turn it is."""
    batch, turn = divide(turn, grid.tiles_m * grid.tiles_n, None if by is None else by.matrix)
    row, col = in_bands(grid, turn, by)
    return batch, row, col


@triton.jit
def sharer_of(work: Work, turn: tl.tensor, step: tl.tensor) -> tl.tensor:
    """Which of the sharing workers does `step` of a shared tile."""
    parts = work.partition
    tile, team = divide(turn - parts.whole_tiles, parts.teams)
    at = tile * work.grid.steps + step
    each, extra = divide(parts.team_steps, parts.team_size)
    is_long = at < extra * (each + 1)
    rank = divide(tl.where(is_long, at, at - extra), tl.where(is_long, each + 1, each))[0]
    return team * parts.team_size + rank
