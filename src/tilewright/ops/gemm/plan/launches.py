"""One way to run a GEMM: as the planner's option, as a launch, and as a `Plan`."""

from collections.abc import Sequence
from math import sqrt
from typing import NamedTuple, Protocol, overload

from tilewright.ops.gemm.plan.problem import GemmProblem
from tilewright.planning.matrix import Tile, cdiv
from tilewright.planning.plan import Plan
from tilewright.planning.schedules import (
    DataParallel,
    Grid,
    Partition,
    Schedule,
    SplitK,
    WorkItem,
    partition,
)
from tilewright.planning.targets import Target


class AnyTiling(Protocol):
    """What a plan needs to know of either family's tiling."""

    @property
    def family(self) -> str: ...
    @property
    def label(self) -> str: ...
    @property
    def threads(self) -> int: ...
    @property
    def smem_bytes(self) -> int: ...
    @property
    def parts(self) -> int:
        """Teams of warps in a worker, each of which hands over its part of a tile by itself."""

    @property
    def partial_floats(self) -> int:
        """In one part's partial sum."""

    @property
    def one_tile_each(self) -> bool:
        """Whether a worker cannot go on to a second tile."""

    def tile(self, num_accs: int) -> Tile: ...
    def max_workers(self, target: Target) -> int: ...


class Pins(NamedTuple):
    """What the caller has decided."""

    schedule: Schedule | None = None
    tile: Tile | None = None
    pipeline: str | None = None
    invariant: bool = False  # whether a row's bits must not depend on the other rows
    pick: str | None = None  # an `Option.identity`, which is taken if it is open to this GEMM


class Option(NamedTuple):
    """One way to run a GEMM, and how long it should take."""

    us: float
    problem: GemmProblem  # with the layouts that its operands have after any copies
    tiling: AnyTiling
    schedule: Schedule

    @property
    def identity(self) -> str:
        """What tells it from the GEMM's other options. Tuning files hold it."""
        tiling = self.tiling
        words = (tiling.family, tiling.tile(self.problem.epilogue.num_accs), tiling.label)
        return "_".join(map(str, (*words, f"smem{tiling.smem_bytes}", _named(self.schedule))))


def _named(schedule: Schedule) -> str:
    splits = schedule.splits if isinstance(schedule, SplitK) else ""
    return f"{type(schedule).__name__.lower()}{splits}"


class Launch(NamedTuple):
    """All that the runtime needs."""

    problem: GemmProblem
    tiling: AnyTiling
    grid: Grid
    partition: Partition
    target: Target
    us: float  # as estimated

    @property
    def counters(self) -> int:
        return self.partition.sharers * self.tiling.parts

    @property
    def workspace_bytes(self) -> int:
        return 2 * self.counters * self.tiling.partial_floats * 4  # two slots each, of float32


class WorkList(Sequence[list[WorkItem]]):
    """Each worker's work items, worked out when asked for: a grid can have millions of workers."""

    def __init__(self, launch: Launch) -> None:
        self._launch = launch

    def __len__(self) -> int:
        return self._launch.partition.workers

    @overload
    def __getitem__(self, worker: int) -> list[WorkItem]: ...
    @overload
    def __getitem__(self, worker: slice) -> list[list[WorkItem]]: ...
    def __getitem__(self, worker: int | slice) -> list[WorkItem] | list[list[WorkItem]]:
        chosen = range(len(self))[worker]
        if isinstance(chosen, range):
            return [self[one] for one in chosen]
        return self._launch.partition.items(self._launch.grid, chosen)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Sequence) and list(self) == list(other)


def launch_of(option: Option, target: Target, *, row_major: bool = False) -> Launch:
    us, problem, tiling, schedule = option
    num_accs = problem.epilogue.num_accs
    tile, max_workers = tiling.tile(num_accs), tiling.max_workers(target)
    tiles_m, tiles_n = cdiv(problem.m, tile.m), cdiv(problem.n, tile.n)
    # A square wave reads the fewest rows of the operands. The bands are then evened out.
    square = max(round(sqrt(max_workers * tile.n * num_accs / tile.m)), 1)
    band = 1 if row_major or not tiles_m else cdiv(tiles_m, cdiv(tiles_m, square))
    grid = Grid(problem.batch, tiles_m, tiles_n, cdiv(problem.k, tile.k), band)
    if how := problem.grouping:  # These are the most tile rows that any routing makes.
        most = min(problem.m // tile.m + problem.batch, problem.m)
        grid = grid._replace(batch=1, tiles_m=most if how.sorted else problem.m // how.summed)
        grid = grid._replace(band=square)
    parts = partition(DataParallel() if tiling.one_tile_each else schedule, grid, max_workers)
    return Launch(problem, tiling, grid, parts, target, us)


def plan_of(launch: Launch, schedule: Schedule, note: str) -> Plan:
    problem, tiling, _, parts, target, _ = launch
    tile = tiling.tile(problem.epilogue.num_accs)
    way = f"splitk{parts.team_size}" if isinstance(schedule, SplitK) else "streamk"
    kinds = (quant.format.name if quant else str(problem.dtype) for quant in problem.quants)
    dtype = "_".join(dict.fromkeys(kinds)).replace("torch.", "")
    words = (tiling.family, dtype, tile, way if parts.sharers else "dataparallel", tiling.label)
    return Plan(
        name="_".join(map(str, words)),
        pipeline=tiling.family,
        schedule=schedule,
        tile=tile,
        grid=parts.workers,
        threads=tiling.threads,
        max_workers=tiling.max_workers(target),
        smem_bytes=tiling.smem_bytes,
        workspace_bytes=launch.workspace_bytes,
        note=note,
        work=WorkList(launch),
    )
