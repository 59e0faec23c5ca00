"""The partitioner's device side. `planning/schedules.py` explains the fields that it reads.

`SHARING` is false where no tile is shared, and then most of this compiles away.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from tilewright.planning.schedules import Grid, Partition, WorkItem


class Work(NamedTuple):
    grid: Grid
    partition: Partition


class Share(NamedTuple):
    """One worker's part: its whole tiles, then `[begin, end)` of the shared steps."""

    worker: tl.tensor
    wholes: tl.tensor
    begin: tl.tensor
    end: tl.tensor
    items: tl.tensor


@triton.jit
def divide(a: tl.tensor, b: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """`divmod` of numbers that are not negative, which takes fewer instructions."""
    quotient = (a.to(tl.uint32) // b.to(tl.uint32)).to(tl.int32)
    return quotient, a - quotient * b


@triton.jit
def share_of(work: Work, worker: tl.tensor, SHARING: tl.constexpr) -> Share:
    parts = work.partition
    wholes = divide(parts.whole_tiles - worker + parts.whole_workers - 1, parts.whole_workers)[0]
    begin, end, items = worker * 0, worker * 0, wholes
    if SHARING:
        wholes = tl.where(worker < parts.whole_workers, wholes, 0)
        items = wholes
        if worker >= parts.first_sharer:
            team, rank = divide(worker - parts.first_sharer, parts.team_size)
            each, extra = divide(parts.team_steps, parts.team_size)
            begin = team * parts.team_steps + rank * each + tl.minimum(rank, extra)
            end = begin + each + (rank < extra).to(tl.int32)
            items += divide(end - 1, work.grid.steps)[0] - divide(begin, work.grid.steps)[0] + 1
    return Share(worker, wholes, begin, end, items)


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
            turn = work.partition.whole_tiles + tile
            k_begin = tl.maximum(share.begin - tile * steps, 0)
            k_end = tl.minimum(share.end - tile * steps, steps)
    return WorkItem(turn, k_begin, k_end)


@triton.jit
def in_bands(grid: Grid, turn: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The tile row and tile column within one matrix."""
    band, within = divide(turn, grid.band * grid.tiles_n)
    top = band * grid.band
    col, row = divide(within, tl.minimum(grid.tiles_m - top, grid.band))
    return top + row, col


@triton.jit
def locate(grid: Grid, turn: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The batch, tile row and tile column of the tile whose turn it is."""
    batch, turn = divide(turn, grid.tiles_m * grid.tiles_n)
    row, col = in_bands(grid, turn)
    return batch, row, col


@triton.jit
def sharer_of(work: Work, turn: tl.tensor, step: tl.tensor) -> tl.tensor:
    """Which of the sharing workers does `step` of a shared tile."""
    parts = work.partition
    team, at = divide((turn - parts.whole_tiles) * work.grid.steps + step, parts.team_steps)
    each, extra = divide(parts.team_steps, parts.team_size)
    is_long = at < extra * (each + 1)
    rank = divide(tl.where(is_long, at, at - extra), tl.where(is_long, each + 1, each))[0]
    return team * parts.team_size + rank
