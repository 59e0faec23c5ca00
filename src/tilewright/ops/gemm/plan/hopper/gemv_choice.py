"""The cost model for matvecs, which picks their tiling or leaves a product to tiles."""

from typing import cast

from tilewright.ops.gemm.plan.hopper.gemv import Matvec, suits, tilings
from tilewright.ops.gemm.plan.problem import Grouping, Product
from tilewright.planning.matrix import cdiv
from tilewright.planning.targets import Target

# Fitted to an H100's times for every tiling of layers drawn at random, but for the last two.
START_US, STEP_US = 0.3, 0.72  # of a program that only waits for its loads
UNHIDDEN = 0.88  # of its instructions' time, which comes on top
STEP_INSTRUCTIONS, LOAD_INSTRUCTIONS = 90, {8: 35, 16: 68}  # the latter by a vector's elements
INSTRUCTIONS_PER_US = 128 * 1750  # of an SM's threads
STREAMING, SHORT_READS = 0.834, 0.27  # of `memory_us`; the latter over the vectors in a step
NORM = 3.3  # by which a wave's three limits add up
IN_STEP = 0.52  # how far a wave's programs end together, so that a last one starts apart
END = 0.075  # of a wave, that the end takes
LARGE_US = 0.2  # more, where a thread makes over four loads at a time
SNUG = 0.97  # of the time, where four loads take whole rows of the first product
SPARE_US = 3.8  # beyond `memory_us`, which tiles and their launches would also take


def memory_us(product: Product, target: Target) -> float:
    weights = product.m * product.n * product.epilogue.sums * product.k
    return weights * product.b.dtype.itemsize / target.bytes_per_us


def estimate_us(product: Product, tiling: Matvec, target: Target) -> float:
    """A wave of programs is held up by memory, by its instructions, or by its steps' latency."""
    how = cast(Grouping, product.grouping)
    programs = product.m // how.summed * cdiv(product.n, tiling.rows)
    steps, loads = cdiv(product.k, tiling.k), tiling.rows * product.epilogue.sums
    instructions = steps * (STEP_INSTRUCTIONS + loads * LOAD_INSTRUCTIONS[tiling.vector])
    issuing = tiling.threads * instructions / INSTRUCTIONS_PER_US
    reading = memory_us(product, target) / programs * (STREAMING + SHORT_READS / tiling.vectors)
    alone = START_US + steps * STEP_US + UNHIDDEN * issuing

    def wave(count: int) -> float:
        limits = (count * reading, cdiv(count, target.sms) * issuing, alone)
        return sum(us**NORM for us in limits) ** (1 / NORM)

    seats = min(tiling.max_workers(target), programs)
    whole, rest = divmod(programs, seats)
    last = IN_STEP * wave(rest) + (1 - IN_STEP) * rest / seats * wave(seats) if rest else 0
    snug = loads == 4 and tiling.k == product.k and not how.settled
    total = (whole + END) * wave(seats) + last + LARGE_US * (loads > 4)
    return total * (SNUG if snug else 1)


def tiling_of(product: Product, target: Target) -> Matvec | None:
    """For a product that the Hopper family can run. None where it takes tiles."""
    if not suits(product):
        return None
    best = min(tilings(product), key=lambda tiling: estimate_us(product, tiling, target))
    limit = memory_us(product, target) + SPARE_US
    return best if estimate_us(product, best, target) <= limit else None
