"""The portable family's options for a GEMM."""

from tilewright.ops.gemm.plan.launches import Option
from tilewright.ops.gemm.plan.portable.cost import estimate, job_of
from tilewright.ops.gemm.plan.portable.tilings import (
    Config,
    Tiling,
    by_warpgroups,
    configs_for,
    tiling_of,
)
from tilewright.ops.gemm.plan.problem import GemmProblem
from tilewright.planning.schedules import DataParallel, Schedule, SplitK, StreamK
from tilewright.planning.targets import Target

SCHEDULES: tuple[Schedule, ...] = (DataParallel(), StreamK(), *map(SplitK, (2, 3, 4, 6, 8)))


def _may_share(tiling: Tiling, problem: GemmProblem, target: Target) -> bool:
    """Whether the fix-up finds registers. AMD's larger programs have half as many for a thread."""
    crowded = target.backend == "hip" and tiling.warps > 4 and not problem.dense
    most = 128 if problem.dense and by_warpgroups(target) else 64
    return tiling.partial_floats <= most * tiling.threads and not crowded


def options(
    problem: GemmProblem,
    target: Target,
    schedule: Schedule | None,
    config: Config | None,
    every: bool = False,
) -> list[Option]:
    """The best tiling under each schedule, or `every` one. An illegal pinned tile has none."""
    configs = [config] if config else configs_for(problem, target)
    if every and not config:
        configs += configs_for(problem, target, plain=True)
    legal = dict.fromkeys(tiling_of(one, problem, target) for one in configs)
    found: list[Option] = []
    for tried in [schedule] if schedule else SCHEDULES:
        as_it_comes = schedule or every or tried == DataParallel()
        if tilings := [t for t in legal if t and (as_it_comes or _may_share(t, problem, target))]:
            us = estimate(job_of(problem, tilings, tried, target))
            kept = range(len(tilings)) if every else [int(us.argmin())]
            found += [Option(float(us[i]), problem, tilings[i], tried) for i in kept]
    return found
