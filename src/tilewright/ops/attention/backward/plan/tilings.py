"""The portable kernels' tiles, and the order in which either family runs its own."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from tilewright.ops.attention.plan.problem import Problem, width_of
from tilewright.planning.matrix import cdiv
from tilewright.planning.targets import Target

SUMS_WIDTH = 320  # the most channels of dK and dV together that a program's registers hold
SECTION_WAVES = 4


class Gradients(NamedTuple):
    """Something for each tensor that only the backward pass has. All are contiguous."""

    q: Any = None
    k: Any = None
    v: Any = None
    out: Any = None
    lse: Any = None
    deltas: Any = None  # each row's dot of `out` with its gradient, less the gradient of its LSE
    shifts: Any = None  # its LSE in base 2


class Tiling(NamedTuple):
    """A program sums the gradients of `held` queries or keys, over blocks of the others."""

    held: int
    block: int
    warps: int
    stages: int
    per_sm: int = 1  # programs
    registers: int = 0  # the most for a thread, if the compiler is to be held to that


class Order(NamedTuple):
    """A lane is one head of one sequence, or of all packed ones.

    The lanes of a section run together, longest tiles first. So its tiles share what they read in
    L2, and the launch ends on short ones.
    """

    tiles: Any  # of a lane
    lanes: Any
    section: Any  # lanes


# For 16 bits on sm_90, by the widest head that each serves: the tilings of dQ, and of dK and dV.
SM90_TILINGS = {
    64: (Tiling(128, 64, 8, 3, 2, 128), Tiling(64, 64, 4, 3, 2)),
    128: (Tiling(64, 64, 4, 2, 2), Tiling(64, 64, 4, 2, 2)),
    192: (Tiling(128, 64, 8, 3), Tiling(128, 32, 8, 3)),
    256: (Tiling(128, 32, 8, 3), Tiling(128, 32, 8, 3)),
}


def key_parts(problem: Problem) -> tuple[int, ...]:
    """Their sizes. Tiles are powers of two wide, so a head of 192 takes two, as 128 and 64."""
    size, front = problem.key_size, width_of(problem.key_size) // 2
    return (front, size - front) if size > 64 and width_of(size - front) < front else (size,)


def _widths(problem: Problem) -> tuple[int, int]:
    return sum(map(width_of, key_parts(problem))), width_of(problem.value_size)


def sums_apart(problem: Problem) -> bool:
    """Whether dK and dV take a launch each."""
    return sum(_widths(problem)) > SUMS_WIDTH


def tilings_of(problem: Problem, target: Target) -> tuple[Tiling, Tiling]:
    """Those of dQ, and of dK and dV."""
    width = max(_widths(problem))
    if problem.dtype.itemsize == 4:
        tiling = Tiling(32, 32, 4, 2) if width <= 64 else Tiling(16, 16, 4, 2)
    elif target.arch == 90:
        found = next(pair for widest, pair in SM90_TILINGS.items() if width <= widest)
        if problem.options.softcap or problem.views.slopes:  # Their logits take more registers.
            return found[0]._replace(registers=0), found[1]._replace(block=32, registers=0)
        return found
    elif width <= 128:
        tiling = Tiling(64, 64 if width <= 64 else 32, 4, 3, 2)
    else:
        tiling = Tiling(32, 32, 4, 2)
    if target.backend == "hip":  # Its loads go through registers.
        tiling = tiling._replace(stages=1)
    return tiling, tiling


def shrinking(tiling: Tiling) -> Iterator[Tiling]:
    """It, and then ever smaller ones, for a card whose shared memory does not hold it."""
    yield tiling
    if tiling.stages > 2 or (tiling.stages == 2 and tiling.held == tiling.block == 16):
        yield from shrinking(tiling._replace(stages=tiling.stages - 1))
    elif tiling.block > 16:
        yield from shrinking(tiling._replace(block=tiling.block // 2))
    elif tiling.held > 16:
        yield from shrinking(tiling._replace(held=tiling.held // 2, warps=4))


def order_of(problem: Problem, rows: int, heads: int, tiling: Tiling, target: Target) -> Order:
    """`rows` are those of a lane. Each packed sequence has one tile to spare."""
    tiles, lanes = cdiv(rows, tiling.held), problem.batch * heads
    if problem.packed:
        tiles, lanes = rows // tiling.held + problem.batch, heads
    sections = max(tiles * lanes // (SECTION_WAVES * target.sms * tiling.per_sm), 1)
    return Order(tiles, lanes, cdiv(lanes, sections))


def query_order(problem: Problem, tiling: Tiling, target: Target) -> Order:
    rows = (problem.rows if problem.packed else problem.queries) * problem.group
    return order_of(problem, rows, problem.kv_heads, tiling, target)


def key_order(problem: Problem, splits: int, tiling: Tiling, target: Target) -> Order:
    rows = problem.pages if problem.packed else problem.new
    return order_of(problem, rows, problem.kv_heads * splits, tiling, target)


def splits_of(problem: Problem, tiling: Tiling, target: Target) -> int:
    """How many programs share a KV head's query heads, so that few keys still fill the card.

    Under a causal mask the longest tile is twice the mean, so it takes two waves to hide it.
    """
    tiles, lanes, _ = key_order(problem, 1, tiling, target)
    wanted = target.sms * tiling.per_sm * (1.75 if problem.options.reach[1] == 0 else 0.75)
    even = (count for count in range(1, problem.group) if problem.group % count == 0)
    return next((count for count in even if count * tiles * lanes >= wanted), problem.group)
