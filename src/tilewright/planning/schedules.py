"""The partitioner's host side: which worker does which K steps of which tile.

`device/partition.py` does the same arithmetic on the device.
"""

from dataclasses import dataclass
from math import gcd
from typing import NamedTuple

from tilewright.planning.matrix import cdiv


def _check_count(argument: str, count: object) -> None:
    if not isinstance(count, int) or isinstance(count, bool):
        raise TypeError(f"{argument} must be a positive int, got {count!r}")
    if count < 1:
        raise ValueError(f"{argument} must be a positive int, got {count}")


@dataclass(frozen=True)
class DataParallel:
    """Each tile is summed by one worker. Persistent workers stay, and take tile after tile."""

    persistent: bool = False


@dataclass(frozen=True)
class SplitK:
    """Each tile is summed by `splits` workers, or by one for each K step if there are fewer."""

    splits: int

    def __post_init__(self) -> None:
        _check_count("splits", self.splits)


@dataclass(frozen=True)
class StreamK:
    """Whole waves run data-parallel. The ragged wave and the one before are shared evenly along K.

    `workers` defaults to as many as the device holds at once. Without `persistent`, each whole
    tile has a worker of its own, and the sharing workers follow them.
    """

    workers: int | None = None
    persistent: bool = True

    def __post_init__(self) -> None:
        if self.workers is not None:
            _check_count("workers", self.workers)


Schedule = DataParallel | SplitK | StreamK


class WorkItem(NamedTuple):
    """The steps `[k_begin, k_end)` of one tile."""

    tile: int
    k_begin: int
    k_end: int


class Grid(NamedTuple):
    """The tiles, and the order in which they are handed out.

    That order runs through the batch, through bands of `band` tile rows, and within a band column
    by column, so that a wave's operands stay in L2. With bands of one it is row-major.
    """

    batch: int
    tiles_m: int
    tiles_n: int
    steps: int
    band: int

    @property
    def tiles(self) -> int:
        return self.batch * self.tiles_m * self.tiles_n

    def row_major(self, turn: int) -> int:
        """The row-major number of the tile that is handed out at `turn`."""
        batch, turn = divmod(turn, self.tiles_m * self.tiles_n)
        band, within = divmod(turn, self.band * self.tiles_n)
        top = band * self.band
        col, row = divmod(within, min(self.tiles_m - top, self.band))
        return (batch * self.tiles_m + top + row) * self.tiles_n + col


class Partition(NamedTuple):
    """Every schedule, in one form.

    The first `whole_tiles` go round the first `whole_workers`. The others go round the `teams`,
    which the workers from `first_sharer` on make up. A team lays its tiles' steps end to end, and
    splits those `team_steps` evenly. Split-K has a team for each tile.
    """

    workers: int
    whole_tiles: int
    whole_workers: int
    first_sharer: int
    teams: int = 1
    team_size: int = 1
    team_steps: int = 0

    @property
    def sharers(self) -> int:
        return self.workers - self.first_sharer

    def items(self, grid: Grid, worker: int) -> list[WorkItem]:
        whole = range(worker, self.whole_tiles, self.whole_workers)
        found = [(turn, 0, grid.steps) for turn in whole if worker < self.whole_workers]
        if worker >= self.first_sharer:
            team, rank = divmod(worker - self.first_sharer, self.team_size)
            each, extra = divmod(self.team_steps, self.team_size)
            begin = rank * each + min(rank, extra)
            end = begin + each + (rank < extra)
            for tile in range(begin // grid.steps, cdiv(end, grid.steps)):
                start = tile * grid.steps
                steps = max(begin - start, 0), min(end - start, grid.steps)
                found.append((self.whole_tiles + tile * self.teams + team, *steps))
        return [WorkItem(grid.row_major(turn), begin, end) for turn, begin, end in found]


def whole_tiles(grid: Grid, workers: int) -> Partition:
    workers = min(workers, grid.tiles)
    return Partition(workers, grid.tiles, max(workers, 1), workers)


def _teams(grid: Grid, workers: int) -> int:
    """With one for each row of a band, the tiles that read the same weights keep in step.

    That is worth the workers that are left over, unless they would lose a tenth of a wave.
    """
    most, waves = gcd(grid.band, grid.tiles), max(grid.tiles / workers, 2)
    dividing = (teams for teams in range(most, 0, -1) if most % teams == 0)
    return next(teams for teams in dividing if workers % teams * waves <= workers / 10)


def partition(schedule: Schedule, grid: Grid, max_workers: int) -> Partition:
    tiles, steps = grid.tiles, grid.steps
    if isinstance(schedule, DataParallel):
        return whole_tiles(grid, max_workers if schedule.persistent else tiles)
    if isinstance(schedule, SplitK):
        splits = min(schedule.splits, steps)
        if splits <= 1:
            return whole_tiles(grid, tiles)
        return Partition(tiles * splits, 0, 1, 0, tiles, splits, steps)
    workers = schedule.workers or max_workers
    teams = _teams(grid, workers)
    workers -= workers % teams
    ragged = tiles % workers
    shared = min(tiles, workers + ragged) if ragged else 0
    if shared * steps < workers:
        return whole_tiles(grid, workers if schedule.persistent else tiles)
    whole, sharing = tiles - shared, (teams, workers // teams, shared // teams * steps)
    if schedule.persistent:
        return Partition(workers, whole, workers, 0, *sharing)
    return Partition(whole + workers, whole, max(whole, 1), whole, *sharing)
