"""Picks the tiling of a GEMM with a `RaggedK`, as that of a batch with an average K."""

from dataclasses import replace

import numpy as np

from tilewright.ops.gemm.plan.hopper import candidates as tables
from tilewright.ops.gemm.plan.hopper.choice import veto, with_copies
from tilewright.ops.gemm.plan.hopper.cost import estimate, job_of
from tilewright.ops.gemm.plan.launches import Option
from tilewright.ops.gemm.plan.problem import GemmProblem
from tilewright.planning.schedules import DataParallel
from tilewright.planning.targets import Target

# Groups in turn would each need the other's number of steps, and their smaller tiles are slower.
KERNELS = tuple(
    (replace(config, widths=range(64, config.widths.stop, 64)), False)
    for config in (tables.WIDE, tables.TRIPLE)
)


def options(problem: GemmProblem, target: Target) -> list[Option]:
    """There are none unless both operands are contiguous across K, in whole vectors."""
    batch, m, n, k, a, b = problem[:6]
    across = all(x.row_stride == 1 and 1 < x.col_stride < 2**30 for x in (a, b))
    if veto(problem, target) or with_copies(problem) != problem or not across or m % 8 or n % 8:
        return []
    each = k // batch + 32  # Half of the first step is padding.
    a, b = (x._replace(batch_stride=x.col_stride * 64) for x in (a, b))
    average = problem._replace(k=each, a=a, b=b)
    table = tables.candidates(KERNELS, tables.Layouts.of(problem), "whole", None)
    schedule = DataParallel(persistent=True)
    times = estimate(job_of(average, table.columns, schedule, target)).total
    if problem.ragged and problem.ragged.gathers:
        # Only TMA can share its loads, and CTAs that shared those would wait for each other's rows.
        times[table.columns.along_m * table.columns.along_n > 1] = np.inf
    found = zip(times.tolist(), table.tilings, strict=True)
    return [Option(us, problem, tiling, schedule) for us, tiling in found if us < np.inf]
