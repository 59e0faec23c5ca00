"""The cost model for GEMVs, which picks their tiling or leaves a GEMM to tiles."""

from typing import cast

from tilewright.ops.gemm.plan.hopper.gemv import Gemv, has_nibbles, suits, tilings
from tilewright.ops.gemm.plan.problem import GemmProblem, Grouping
from tilewright.planning.matrix import cdiv
from tilewright.planning.targets import Target

# Fitted to an H100's times for every tiling of layers drawn at random, but for the last three.
START_US, STEP_US = 0.3, 0.72  # of a program that only waits for its loads
UNHIDDEN = 0.88  # of its instructions' time, which comes on top
STEP_INSTRUCTIONS, LOAD_INSTRUCTIONS = (
    90,
    {8: 35, 16: 68, 32: 68},
)  # the latter by a vector's elements
INSTRUCTIONS_PER_US = 128 * 1750  # of an SM's threads
STREAMING, SHORT_READS = 0.834, 0.27  # of `memory_us`; the latter over the vectors in a step
NORM = 3.3  # by which a wave's three limits add up
IN_STEP = 0.52  # how far a wave's programs end together, so that a last one starts apart
END = 0.075  # of a wave, that the end takes
LARGE_US = 0.2  # more, where a thread makes over four loads at a time
SNUG = 0.97  # of the time, where four loads take whole rows of the first GEMM
WARPS = 0.06  # more time, where several warps share a row of nibbles
SPARE_US = 3.8  # beyond `memory_us`, which tiles and their launches would also take


def memory_us(problem: GemmProblem, target: Target) -> float:
    weights = problem.m * problem.n * problem.epilogue.num_accs * problem.k
    return weights * problem.b.dtype.itemsize / (1 + has_nibbles(problem)) / target.bytes_per_us


def estimate_us(problem: GemmProblem, tiling: Gemv, target: Target) -> float:
    """A wave of programs is held up by memory, by its instructions, or by its steps' latency."""
    how = cast(Grouping, problem.grouping)
    programs = problem.m // how.summed * cdiv(problem.n, tiling.rows)
    steps, loads = cdiv(problem.k, tiling.k), tiling.rows * problem.epilogue.num_accs
    instructions = steps * (STEP_INSTRUCTIONS + loads * LOAD_INSTRUCTIONS[tiling.vector])
    issuing = tiling.threads * instructions / INSTRUCTIONS_PER_US
    reading = memory_us(problem, target) / programs * (STREAMING + SHORT_READS / tiling.vectors)
    alone = START_US + steps * STEP_US + UNHIDDEN * issuing

    def wave(count: int) -> float:
        limits = (count * reading, cdiv(count, target.sms) * issuing, alone)
        return sum(us**NORM for us in limits) ** (1 / NORM)

    max_workers = min(tiling.max_workers(target), programs)
    whole, rest = divmod(programs, max_workers)
    last = (
        IN_STEP * wave(rest) + (1 - IN_STEP) * rest / max_workers * wave(max_workers) if rest else 0
    )
    snug = loads == 4 and tiling.k == problem.k and not how.settled
    total = (whole + END) * wave(max_workers) + last + LARGE_US * (loads > 4)
    shared = has_nibbles(problem) and tiling.vectors > 32
    return total * (SNUG if snug else 1) * (1 + WARPS * shared)


def tiling_of(problem: GemmProblem, target: Target) -> Gemv | None:
    """For a GEMM that the Hopper family can run. None where it takes tiles."""
    if not suits(problem):
        return None
    best = min(tilings(problem), key=lambda tiling: estimate_us(problem, tiling, target))
    limit = memory_us(problem, target) + SPARE_US
    return best if estimate_us(problem, best, target) <= limit else None
