"""Where the tiles of a grouped product lie. The GEMM's `Grouping` explains the two ways.

The first line of the table of sorted rows starts with the number of tile rows. Each later one has a
tile row's expert, its first row and its end, and then the expert's top tile row and their number.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from tilewright.device.partition import Work, divide, in_bands
from tilewright.planning.schedules import Grid, Partition
from tilewright.runtime.triton.interpreter import bound

LINE = tl.constexpr(8)  # integers, which fill a sector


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
def list_tiles(table: tl.tensor, height: tl.tensor, starts: tl.tensor, counts: tl.tensor) -> None:
    """An expert's rows are spread evenly over its tiles. The programs take turns to write them."""
    tiles = tl.cdiv(counts, height)
    each = tl.cdiv(counts, tl.maximum(tiles, 1) * 8) * 8
    tops = tl.cumsum(tiles, 0) - tiles
    if tl.program_id(0) == 0:
        tl.store(table, tl.sum(tiles))
    for tile in range(bound(tl.program_id(0)), bound(tl.max(tiles)), bound(tl.num_programs(0))):
        line, real = table + (tops + tile + 1) * LINE, tile < tiles
        tl.store(line, tl.arange(0, counts.shape[0]), real)
        tl.store(line + 1, starts + tile * each, real)
        tl.store(line + 2, starts + tl.minimum((tile + 1) * each, counts), real)
        tl.store(line + 3, tops, real)
        tl.store(line + 4, tiles, real)


@triton.jit
def bounds_of(ends: tl.tensor, group: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return tl.load(ends + group - 1, group > 0, 0), tl.load(ends + group)


@triton.jit
def counted(work: Work, groups: Groups) -> tuple[Grid, Partition]:
    """With the tiles that the routing has really made."""
    if groups.experts is None:
        tiles_m, grid, workers = tl.load(groups.table), work.grid, work.partition.workers
        grid = Grid(grid.batch, tiles_m, grid.tiles_n, grid.steps, grid.band)
        return grid, Partition(workers, tiles_m * grid.tiles_n, workers, workers, 1, 1, 0)
    else:
        return work.grid, work.partition


@triton.jit
def tile_of(groups: Groups, grid: Grid, turn: tl.tensor) -> tuple[Span, tl.tensor]:
    """The rows and the tile column. No band spans two experts, so their tiles meet in L2."""
    if groups.experts is None:
        row, col = divide(turn, grid.tiles_n)
        line = groups.table + (row + 1) * LINE
        top, tiles_m = tl.load(line + 3), tl.load(line + 4)
        if tiles_m > 1:
            own = Grid(1, tiles_m, grid.tiles_n, grid.steps, grid.band)
            below, col = in_bands(own, turn - top * grid.tiles_n)
            line = groups.table + (top + below + 1) * LINE
        first = tl.load(line + 1)
        return Span(tl.load(line), first, tl.load(line + 2), first), col
    else:
        row, col = in_bands(grid, turn)
        # Expert 0 stands in for an id out of range. Nothing reads that row's result.
        expert = tl.load(groups.table + row)
        expert = tl.where((expert >= 0) & (expert < groups.experts), expert, 0).to(tl.int32)
        return Span(expert, row, row + 1, divide(row, groups.repeats)[0]), col


@triton.jit
def part_of(span: Span, part: tl.tensor, bits: tl.tensor) -> Span:
    """One of `2**bits` even parts of sorted rows, in eights. The later ones may be empty."""
    each = ((span.end - span.first - 1 >> bits + 3) + 1) * 8
    first = tl.minimum(span.first + part * each, span.end)
    return Span(span.expert, first, tl.minimum(first + each, span.end), first)


@triton.jit
def sources(tokens: tl.tensor, span: Span, rows: tl.tensor) -> tl.tensor:
    """The rows of `a` for these rows of the result. A row past the end gets that of the last."""
    rows = tl.minimum(rows, span.end - 1)
    if tokens is None:
        return rows - span.first + span.source
    else:
        return tl.load(tokens + rows)
