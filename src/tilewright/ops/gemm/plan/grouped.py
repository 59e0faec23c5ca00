"""Picks the tiling of a grouped GEMM, without knowing how the rows fall among the experts.

It supposes that they fall at random, and asks the cost models about a batch of average tiles.
"""

from dataclasses import replace
from functools import lru_cache

import numpy as np

from tilewright.ops.gemm.plan.hopper import candidates as tables
from tilewright.ops.gemm.plan.hopper import choice as hopper
from tilewright.ops.gemm.plan.hopper import gemv_choice
from tilewright.ops.gemm.plan.hopper.cost import Job, estimate, job_of
from tilewright.ops.gemm.plan.hopper.gemv import Gemv
from tilewright.ops.gemm.plan.hopper.pipelines import decoded, decodes_b
from tilewright.ops.gemm.plan.hopper.tilings import Cluster, TileConfig, Tiling
from tilewright.ops.gemm.plan.launches import Option
from tilewright.ops.gemm.plan.portable import choice as portable
from tilewright.ops.gemm.plan.portable.tilings import configs_for, invariant_config
from tilewright.ops.gemm.plan.problem import GemmProblem
from tilewright.ops.gemm.plan.waves import Array
from tilewright.planning.matrix import round_up
from tilewright.planning.schedules import DataParallel
from tilewright.planning.targets import Target

PERSISTENT = DataParallel(persistent=True)
SHORT_READS = 0.3  # more memory time, over the stages, where a step reads 128 bytes of each row
TILE_US = 0.17  # of an SM, for each thin fp8 tile that a second block of weights spares
HALVED = 0.03  # of all the time, that such a block also spares
COARSE = 0.06  # more time for the thinnest quantized tiles with two blocks, which end unevenly
NARROW = 0.025  # less time for such tiles if they hold only 8 rows
TURNED = 0.1  # more time for groups in turn, where the weights are read across their rows
PAIRED = 0.02  # more time where two CTAs share weights, and so wait for each other
TRIPLED = 0.04  # more time for three groups in 16 bits
DOUBLED = 0.01  # more time for the first GEMM with two CTAs to an SM, which end unevenly
PINGPONG = 0.04  # likewise for groups in turn, whose smaller tiles gather more
WIDEST = 0.15  # likewise for the tile config that gathers up to 256 rows
EARLY_START_US = 1.0  # that the second GEMM gains if it fits beside the first


def _expected_tiles(problem: GemmProblem, height: int) -> float:
    if not (problem.grouping and problem.grouping.sorted):
        return problem.m
    mean = problem.m / problem.batch
    counts = np.arange(1, mean + 8 * mean**0.5 + 8)
    poisson = np.exp(np.cumsum(np.log(mean / counts)) - mean)
    return max(problem.batch * float(poisson @ np.ceil(counts / height)), 1)


def _average(problem: GemmProblem, height: int) -> GemmProblem:
    tiles = _expected_tiles(problem, height)
    a, out = (x._replace(batch_stride=x.row_stride * height) for x in (problem.a, problem.out))
    rows = min(round(problem.m / tiles), height)
    return problem._replace(batch=round(tiles), m=rows, a=a, out=out, grouping=None)


def _veto(problem: GemmProblem, target: Target) -> str:
    if hopper.with_copies(problem) != problem or not problem.a.row_major:
        return "it needs aligned rows along K"
    if problem.k * problem.a.dtype.itemsize % 16 or problem.a.row_stride >= 2**29:
        return "it gathers whole vectors of 16 bytes, from rows that are less than 2^29 apart"
    if decoded(problem) and not decodes_b(problem):
        return "it decodes only the weights"
    return hopper.veto(problem, target)


def _narrows(config: TileConfig) -> bool:
    """The kernel rounds an expert's rows up: to 32 for a wide tile's loads."""
    return config.widths[-1] <= 32 or config.widths[-1] % 32 == 0


def _serves(tiling: Tiling) -> bool:
    """A tile is only as wide as its rows, so a lower limit gains nothing but stages.

    The largest tiles are short of those. Two of them may also share one expert's weights.
    """
    config, cluster = tiling.config, tiling.cluster
    if config.pairs_up:
        return tiling.width in (160, 192) and cluster in (Cluster(), Cluster(mma_n=2))
    return tiling.width == config.widths[-1] and cluster.size == cluster.k


@lru_cache(maxsize=256)
def _by_height(
    kernels: tuple[tables.Kernel, ...], layouts: tables.Layouts, single: bool
) -> dict[int, tables.Table]:
    """Only with a `single` row in each is the number of tiles known, so clusters may split K."""
    found: dict[int, list[Tiling]] = {}
    if single:
        thin = [config for config, swap_ab in kernels if swap_ab and config.widths[-1] <= 64]
        kernels = tuple(dict.fromkeys((replace(f, widths=range(8, 9, 8)), True) for f in thin))
    kernels = tuple(
        (config, swap_ab) for config, swap_ab in kernels if not swap_ab or _narrows(config)
    )
    for tiling in tables.candidates(kernels, layouts, "any" if single else "whole", None).tilings:
        if _serves(tiling):
            found.setdefault(tiling.tile(layouts.num_accs).m, []).append(tiling)
    return {height: tables.tabulate(tilings) for height, tilings in found.items()}


def _as_first_us(job: Job, us: Array) -> Array:
    """What the first GEMM takes, which gathers its rows and has the second one behind it."""
    t = job.tilings
    us = us * (1 + PINGPONG * t.pingpong + DOUBLED * job.doubled * (1 - t.promotes))
    return us * (1 + WIDEST * (t.widest > 192)) - EARLY_START_US * (t.resident > 1)


def hopper_options(problem: GemmProblem, target: Target, invariant: bool) -> list[Option]:
    kernels = tables.GROUPED_KERNELS if problem.dense else tables.quantized_kernels(problem)[0]
    kernels = (tables.invariant_kernel(problem),) if invariant else kernels
    single = not (problem.grouping and problem.grouping.sorted)
    gathers = problem.grouping and problem.grouping.gathers
    if gathers:  # Three groups that never pause leave too few turns to the one that gathers.
        kernels = tuple(x for x in kernels if x[0].warpgroups < 3 or x[0].promotes)
    experts, found = _expected_tiles(problem, problem.m), []
    for height, table in _by_height(kernels, tables.Layouts.of(problem), single).items():
        average, t = _average(problem, height), table.columns
        t = t._replace(width=np.where(t.swap_ab, round_up(average.m // t.along_n + 1, 8), t.width))
        t = t._replace(jumps=np.maximum(t.jumps, t.widest == 256))  # Few tiles are just so wide.
        job = job_of(average, t, PERSISTENT, target)
        # The tiles of one expert find its weights in L2.
        once = job_of(average._replace(batch=experts, m=problem.m / experts), t, PERSISTENT, target)  # type: ignore[arg-type]
        scattering = 1 + SHORT_READS * (t.k == 64) / t.stages
        times = estimate(job._replace(memory_us=once.memory_us * scattering)).total
        halved = t.promotes * t.swap_ab * (t.blocks - 1)
        times -= halved * TILE_US * (2 * experts / average.batch - 1) * job.tiles / job.max_workers
        thin = (t.code_bits > 0) * (1 - t.promotes) * (t.widest <= 16) * (not single)
        times *= 1 + thin * (COARSE * (t.blocks - 1) - NARROW * (t.widest == 8))
        times *= 1 + PAIRED * (t.along_n > 1) - HALVED * halved
        times *= 1 + TURNED * t.pingpong * (not problem.b.row_major)
        times *= 1 + TRIPLED * (t.warpgroups > 2) * (1 - t.promotes)
        if gathers:
            times = _as_first_us(job, times)
        found += [
            Option(us, problem, tiling, PERSISTENT)
            for us, tiling in zip(times, table.tilings, strict=True)
            if np.isfinite(us)
        ]
    return found


def portable_options(problem: GemmProblem, target: Target, invariant: bool) -> list[Option]:
    found = []
    for one in [invariant_config(problem, target)] if invariant else configs_for(problem, target):
        found += portable.options(_average(problem, one.tile.m), target, DataParallel(), one)
    return [option._replace(problem=problem) for option in found]


def as_gemv(problem: GemmProblem, target: Target) -> Gemv | None:
    return None if _veto(problem, target) else gemv_choice.tiling_of(problem, target)


def options(problem: GemmProblem, target: Target, invariant: bool) -> tuple[list[Option], str]:
    """With the reason why the Hopper family cannot run it, if there is one."""
    if tiling := as_gemv(problem, target):
        us = gemv_choice.estimate_us(problem, tiling, target)
        return [Option(us, problem, tiling, DataParallel())], ""
    veto = _veto(problem, target)
    found = [] if veto else hopper_options(problem, target, invariant)
    return found or portable_options(problem, target, invariant), veto
