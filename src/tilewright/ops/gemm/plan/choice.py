"""Picks the family, the tiling and the schedule that the caller has left open."""

from collections.abc import Callable
from functools import lru_cache

from tilewright.ops.gemm.plan import grouped
from tilewright.ops.gemm.plan.hopper import choice as hopper
from tilewright.ops.gemm.plan.launches import Launch, Option, Pins, launch_of, plan_of
from tilewright.ops.gemm.plan.portable import choice as portable
from tilewright.ops.gemm.plan.portable.tilings import TILES, Config, invariant_config
from tilewright.ops.gemm.plan.problem import GemmProblem
from tilewright.planning.matrix import MAX_COUNT, round_up
from tilewright.planning.plan import Plan
from tilewright.planning.schedules import DataParallel, StreamK
from tilewright.planning.targets import Target

PIPELINES = ("portable", "hopper")
COPY_START_US = 2.5
FEW_ROWS = 512


def _copies(before: GemmProblem, after: GemmProblem) -> dict[str, int]:
    """The elements of each operand that is copied first."""
    rows = {"a": before.m, "b": before.n * before.epilogue.num_accs}
    return {
        name: (before.batch if old.batch_stride else 1) * rows[name] * before.k
        for name, old, new in (("a", before.a, after.a), ("b", before.b, after.b))
        if old != new
    }


def _hopper_options(problem: GemmProblem, target: Target, pins: Pins, every: bool) -> list[Option]:
    copied = hopper.with_copies(problem)
    # Read and written, at about half the bandwidth, since its loads are not aligned.
    us = sum(
        COPY_START_US + 8 * size / target.bytes_per_us for size in _copies(problem, copied).values()
    )
    # An empty GEMM launches nothing, and is planned like the smallest real one.
    real = copied._replace(batch=copied.batch or 1, m=copied.m or 1, n=copied.n or 1)
    found = hopper.options(real, target, pins, every)
    return [option._replace(us=option.us + us, problem=copied) for option in found]


def options(
    problem: GemmProblem, target: Target, pins: Pins, every: bool = False
) -> tuple[list[Option], str]:
    """The best under each schedule, or `every` one. With why the Hopper family has none."""
    veto = hopper.veto(problem, target)
    if pins.invariant and problem.m == 1 and (quant := problem.quants[0]):
        # One row of codes is aligned where several would not be, and must go the way that they do.
        packed = problem.a._replace(row_stride=problem.k * quant.format.bits // 8)
        veto = veto or hopper.veto(problem._replace(a=packed), target)
    if veto and pins.pipeline == "hopper":
        raise ValueError(f"pipeline='hopper' cannot run: {veto}; use 'portable' or None")
    found: list[Option] = []
    rules = []
    if not veto and pins.pipeline != "portable":
        found += _hopper_options(problem, target, pins, every)
        rules.append(f"for 'hopper', {hopper.TILES}")
    if pins.invariant:
        config = invariant_config(problem, target)
        found = found or portable.options(problem, target, DataParallel(), config)
    elif pins.pipeline != "hopper" and not (found and found[0].problem == problem):
        pinned = Config(pins.tile) if pins.tile else None
        found += portable.options(problem, target, pins.schedule, pinned, every)
        rules.append(f"for 'portable', {TILES}")
    if not found:
        raise ValueError(
            f"tile {tuple(pins.tile or ())} cannot run on {target.name}: {'; '.join(rules)}"
        )
    return found, veto


def _ranked(
    problem: GemmProblem, target: Target, pins: Pins, every: bool
) -> tuple[list[Option], str]:
    """The options, best first."""
    if problem.grouping:
        found, veto = grouped.options(problem, target, pins.invariant)
    else:
        found, veto = options(problem, target, pins, every)
    return sorted(found, key=lambda x: (not (pins.pick and x.identity == pins.pick), x.us)), veto


@lru_cache(maxsize=4096)
def _best(problem: GemmProblem, target: Target, pins: Pins) -> tuple[Option, str]:
    (best, *_), veto = _ranked(problem, target, pins, every=bool(pins.pick))
    return best, veto


def _best_nearby(problem: GemmProblem, target: Target, pins: Pins) -> tuple[Option, str]:
    """What is best with up to 3% more rows. A search takes milliseconds, and now serves many."""
    how = problem.grouping
    if problem.m > FEW_ROWS and not pins.pick and (how is None or how.sorted):
        m = round_up(problem.m, 1 << problem.m.bit_length() - 6)
        nearby = problem._replace(m=m, grouping=how and how._replace(a_rows=m))
        best, veto = _best(nearby, target, pins)
        if best.problem == nearby:
            return best._replace(problem=problem), veto
    return _best(problem, target, pins)


def choose(
    problem: GemmProblem,
    target: Target,
    pins: Pins,
    at_hand: Callable[[Launch], bool] | None = None,
) -> tuple[Launch, Plan]:
    """A server, which cannot wait, says which launches are `at_hand`. It gets one, if any is."""

    def launched(option: Option) -> Launch:
        # A caller's Stream-K numbers its tiles as ck_tile does.
        return launch_of(option, target, row_major=isinstance(pins.schedule, StreamK))

    best, veto = (_best_nearby if at_hand else _best.__wrapped__)(problem, target, pins)
    if at_hand and not at_hand(launched(best)):
        others, _ = _ranked(problem, target, pins, every=True)
        best = next((option for option in others if at_hand(launched(option))), best)
    launch = launched(best)
    grid, parts = launch.grid, launch.partition
    shared_steps = (grid.tiles - parts.whole_tiles) * grid.steps
    if (
        max(*problem[:4], problem.n * problem.epilogue.num_accs, grid.tiles, shared_steps)
        > MAX_COUNT
    ):
        sizes = "x".join(map(str, problem[:4]))
        raise ValueError(
            f"the product is {sizes}: its sizes, tiles and steps must be at most {MAX_COUNT}"
        )
    notes = [f"the Hopper family is not used: {veto}"] if veto and target.arch == 90 else []
    notes += [f"{name} is copied first, for TMA" for name in _copies(problem, best.problem)]
    if pins.pick:
        notes.append("tuned" if best.identity == pins.pick else "its tuned plan is not open to it")
    return launch, plan_of(launch, best.schedule, "; ".join(notes))
