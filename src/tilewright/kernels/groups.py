"""Where the tiles of a grouped product lie. `planning.product.Grouping` explains the two ways.

The table of sorted rows has four integers in each line. The first line starts with the number of
tile rows, and each later one has a tile row's expert, its first row and its end.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from tilewright.kernels.partition import Work, divide
from tilewright.planning.schedules import Grid, Partition

LINE = tl.constexpr(4)


class Groups(NamedTuple):
    table: tl.tensor  # or the ids
    tokens: tl.tensor | None  # for each sorted row, the row of `a` that it gathers
    experts: tl.tensor | None  # given with the ids
    repeats: tl.tensor  # with the ids, how many rows in a run have the same row of `a`


class Span(NamedTuple):
    """The rows of one tile."""

    expert: tl.tensor
    first: tl.tensor
    end: tl.tensor
    source: tl.tensor  # the first row of `a`, unless `tokens` says


@triton.jit
def counted(work: Work, groups: Groups) -> Work:
    """With the tiles that the routing has really made."""
    if groups.experts is None:
        tiles_m, grid, workers = tl.load(groups.table), work.grid, work.partition.workers
        grid = Grid(grid.batch, tiles_m, grid.tiles_n, grid.steps, grid.band)
        return Work(grid, Partition(workers, tiles_m * grid.tiles_n, workers, workers, 1, 0))
    else:
        return work


@triton.jit
def span_of(groups: Groups, row: tl.tensor) -> Span:
    if groups.experts is None:
        line = groups.table + (row + 1) * LINE
        first = tl.load(line + 1)
        return Span(tl.load(line), first, tl.load(line + 2), first)
    else:
        # Expert 0 stands in for an id out of range. Nothing reads that row's result.
        expert = tl.load(groups.table + row)
        expert = tl.where((expert >= 0) & (expert < groups.experts), expert, 0).to(tl.int32)
        return Span(expert, row, row + 1, divide(row, groups.repeats)[0])


@triton.jit
def sources(tokens: tl.tensor, span: Span, rows: tl.tensor) -> tl.tensor:
    """The rows of `a` for these rows of the result. A row past the end gets that of the last."""
    rows = tl.minimum(rows, span.end - 1)
    if tokens is None:
        return rows - span.first + span.source
    else:
        return tl.load(tokens + rows)
