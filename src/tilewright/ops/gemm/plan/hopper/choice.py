"""Whether the Hopper family can run a GEMM, and its best way to."""

import numpy as np

from tilewright.ops.gemm.plan.hopper import candidates as tables
from tilewright.ops.gemm.plan.hopper.configs import writable
from tilewright.ops.gemm.plan.hopper.cost import (
    among_others_us,
    estimate,
    job_of,
    static_weights_us,
)
from tilewright.ops.gemm.plan.hopper.pipelines import (
    PTX_TYPES,
    addressable,
    pipeline_of,
    quantized_veto,
)
from tilewright.ops.gemm.plan.hopper.ranking import knows, refined
from tilewright.ops.gemm.plan.launches import Option, Pins, launch_of
from tilewright.ops.gemm.plan.problem import GemmProblem
from tilewright.planning.matrix import Matrix, Tile, round_up
from tilewright.planning.schedules import DataParallel, Schedule, StreamK
from tilewright.planning.targets import Target

MOST_IDLE = 1.06  # times as long, at most, for the workers that Stream-K leaves over
SLOTTED = 0.98  # times as long with a slot for each chunk
SLOTTED_K = 5120  # Past it, that gains under 1%, and a stage less can lose 12%.
TILES = (
    "its tiles are 64, 128, 192 or 256 by a multiple of 8 up to 256 (192 beside the last two), "
    "either way round, with a K of 64, 128 or 256 where two stages fit shared memory; "
    "up to 16 rows also take 16 by 16 to 64 by 256; a gate halves N, "
    "a side that is contiguous in memory must be a multiple of 64, "
    "and quantized operands allow only some of these, which `tw.plan` shows"
)


def veto(problem: GemmProblem, target: Target) -> str:
    """Why it cannot, or nothing."""
    if target.arch != 90:
        return f"it needs an sm_90 GPU, and this is {target.name}"
    if reason := quantized_veto(problem):
        return reason
    if not all(problem.quants) and problem.dtype not in PTX_TYPES:
        return f"it takes float16 and bfloat16, and this is {problem.dtype}"
    if not problem.k:
        return "K is 0"
    if problem.epilogue.gate and problem.n % 8:
        return f"with a gate it needs a multiple of 8 outputs, and there are {problem.n}"
    return target.hopper_veto


def with_copies(problem: GemmProblem) -> GemmProblem:
    """The GEMM after each operand that TMA cannot read is copied into aligned rows."""

    def aligned(matrix: Matrix, rows: int) -> Matrix:
        line = round_up(problem.k, 64)
        return Matrix(matrix.dtype, rows * line if matrix.batch_stride else 0, line, 1)

    a, b = problem.a, problem.b
    b_fits = addressable(b) and (b.row_major or not problem.epilogue.gate)
    return problem._replace(
        a=a if addressable(a) else aligned(a, problem.m),
        b=b if b_fits else aligned(b, problem.n * problem.epilogue.num_accs),
        static_weights=problem.static_weights and b_fits,
    )


def searches(
    problem: GemmProblem, schedule: Schedule | None, tile: Tile | None
) -> list[tuple[Schedule, tables.Table]]:
    """The schedules to try, each with its tilings."""
    layouts = tables.Layouts.of(problem)
    use = "any" if schedule is None else "whole" if isinstance(schedule, DataParallel) else "shared"
    whole, sharing = tables.WHOLE_TILE_KERNELS, tables.SHARING_KERNELS
    if not problem.dense:
        whole, sharing = tables.quantized_kernels(problem)
        if tile and not tables.candidates(whole, layouts, use, tile).tilings:
            whole = tables.reserve_kernels(problem)
        sharing = whole if tile else sharing
    elif tile is not None:
        whole = sharing = tables.ALL_KERNELS
    few_rows = problem.dense and problem.m <= tables.FLAT.rows and problem.a.row_major
    if few_rows and (schedule is None or isinstance(schedule, DataParallel)):
        whole = (*whole, (tables.FLAT, False))
    if schedule is None:
        return [
            (DataParallel(persistent=True), tables.candidates(whole, layouts, use, tile)),
            (StreamK(), tables.candidates(sharing, layouts, "shared", tile)),
        ]
    return [(schedule, tables.candidates(whole, layouts, use, tile))]


def _invariant_search(problem: GemmProblem) -> tuple[Schedule, tables.Table]:
    """Widths and clusters may vary, since they leave the order of each sum as it is."""
    kernels, layouts = (tables.invariant_kernel(problem),), tables.Layouts.of(problem)
    return DataParallel(persistent=True), tables.candidates(kernels, layouts, "whole", None)


def _reserve_search(problem: GemmProblem) -> tuple[Schedule, tables.Table]:
    kernels, layouts = tables.reserve_kernels(problem), tables.Layouts.of(problem)
    return DataParallel(persistent=True), tables.candidates(kernels, layouts, "any", None)


def _at_work(option: Option, target: Target) -> float:
    """The part of the workers that Stream-K's teams have a place for, which no model is told."""
    return launch_of(option, target).partition.workers / option.tiling.max_workers(target)


def _gains_by_slots(problem: GemmProblem) -> bool:
    """With tile after tile of fp8, an epilogue that never waits for TMA is worth a stage."""
    return pipeline_of(problem) == "fp8" and problem.k <= SLOTTED_K and writable(problem)


def options(problem: GemmProblem, target: Target, pins: Pins, every: bool = False) -> list[Option]:
    """The best tiling under each schedule that has one, or `every` one."""
    schedule, tile, *_ = pins
    open_to = [_invariant_search(problem)] if pins.invariant else searches(problem, schedule, tile)
    ranked = not (schedule or tile or pins.invariant) and knows(problem)
    slotted = ranked and _gains_by_slots(problem)

    def rated(tried: Schedule, table: tables.Table) -> list[Option]:
        job = job_of(problem, table.columns, tried, target)
        times = estimate(job)
        if tried is not schedule and isinstance(tried, StreamK):
            times.total[job.waves.sharers == 0] = np.inf  # It would compile for nothing.
        if problem.static_weights and ranked:
            us = static_weights_us(job, times)
        else:
            us = (refined(job, times) if ranked else times.total) + among_others_us(job)
        if ranked and isinstance(tried, StreamK):
            for i in np.flatnonzero(us < MOST_IDLE * us.min(initial=np.inf)):
                us[i] /= _at_work(Option(0, problem, table.tilings[i], tried), target)
        legal = np.flatnonzero(np.isfinite(us))
        kept = legal if every or not len(legal) else [us.argmin()]
        found = []
        for i in kept:
            tiling, own = table.tilings[i], float(us[i])
            found.append(Option(own, problem, tiling, tried))
            follows = slotted and job.waves.rounds[i] > 1 and not tiling.one_tile_each
            if follows and not tiling.config.slot_for_each:
                twins = tables.with_slot_for_each(tiling)
                found += [Option(own * SLOTTED, problem, twin, tried) for twin in twins]
        return found

    found = [option for search in open_to for option in rated(*search)]
    if pins.pick and not problem.dense and all(x.identity != pins.pick for x in found):
        found += [x for x in rated(*_reserve_search(problem)) if x.identity == pins.pick]
    return found
