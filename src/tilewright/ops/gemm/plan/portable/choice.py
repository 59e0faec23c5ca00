"""The portable family's options for a GEMM."""

from tilewright.ops.gemm.plan.launches import Option
from tilewright.ops.gemm.plan.portable.cost import estimate, job_of
from tilewright.ops.gemm.plan.portable.tilings import MAX_ACCS, Config, configs_for, tiling_of
from tilewright.ops.gemm.plan.problem import GemmProblem
from tilewright.planning.schedules import DataParallel, Schedule, SplitK, StreamK
from tilewright.planning.targets import Target

SCHEDULES: tuple[Schedule, ...] = (DataParallel(), StreamK(), *map(SplitK, (2, 3, 4, 6, 8)))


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
        # Sharing the largest tiles would spill registers.
        most = MAX_ACCS if schedule or every or tried == DataParallel() else MAX_ACCS // 2
        if tilings := [tiling for tiling in legal if tiling and tiling.partial_floats <= most]:
            us = estimate(job_of(problem, tilings, tried, target))
            kept = range(len(tilings)) if every else [int(us.argmin())]
            found += [Option(float(us[i]), problem, tilings[i], tried) for i in kept]
    return found
