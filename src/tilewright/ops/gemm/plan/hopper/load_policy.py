"""How a launch asks for its weights, so that memory stays busy from one kernel to the next.

A kernel lets the next one start shortly before its own last loads. That one prefetches into L2
while it waits, in the gap that memory would otherwise sit out. Any sooner, it would only compete.
Static weights go straight into the ring instead, which covers a gap of several microseconds.
"""

from typing import NamedTuple

from tilewright.ops.gemm.plan.hopper.tilings import Tiling
from tilewright.ops.gemm.plan.problem import GemmProblem
from tilewright.planning.matrix import VECTOR_BYTES, Matrix, cdiv

MEMORY_BOUND_ROWS = 128
EVICTED_ROWS = 512  # Past these, a weight is read again too much later.
SMALL_WEIGHTS = 2**21  # elements, which take memory less time than a launch does
LARGE_WEIGHTS = 2**24  # elements, of which the longest prefetch is no more than about half
WAITING_WEIGHTS = 20 * 2**20  # elements, most of which fit the rings, so that they need not hurry
MOST_SCALE_BYTES = 2**23  # that are worth a place in L2


class LoadPolicy(NamedTuple):
    lead: int  # steps that are still to be loaded when the next kernel may start
    prefetches: int  # steps; of static weights, those on their way at a time
    stride: int  # between those. With 2, memory has work while the ring catches up from L2.
    burst: int  # steps that are loaded at a time
    evict_first: bool  # whether L2 gives the weights up first, and keeps code and activations


def _rows_each(problem: GemmProblem) -> float:
    return problem.m / (problem.batch if problem.grouping else 1)


def _prefetch_kib(problem: GemmProblem, tiling: Tiling) -> int:
    """For each SM. Real loads queue behind prefetches, which pays only if memory is the limit."""
    rows, weights = _rows_each(problem), problem.n * problem.epilogue.num_accs * problem.k
    if problem.static_weights:  # on their way at a time
        return 32 if weights <= WAITING_WEIGHTS else 64
    if rows > MEMORY_BOUND_ROWS:
        return 16
    if (how := problem.grouping) and how.scattered:
        return 256 if rows >= 1 else 128  # It is a guess, made while memory waits for the sort.
    if problem.n * problem.k < SMALL_WEIGHTS:
        return 64 if how and not tiling.config.code_bits else 16
    if tiling.config.code_bits:
        return 32 if rows <= 16 else 16
    return 128 if problem.dense and rows <= 16 and problem.batch * weights >= LARGE_WEIGHTS else 64


def load_policy(problem: GemmProblem, tiling: Tiling) -> LoadPolicy:
    config, rows = tiling.config, _rows_each(problem)
    row_bytes = config.row_bytes("m" if tiling.swap_ab else "n")
    step_bytes = row_bytes * (config.rows if tiling.swap_ab else tiling.width)
    kib = _prefetch_kib(problem, tiling)
    # Memory is a few percent faster if it is asked for 256 bytes of a row at once.
    short = problem.b.row_major and row_bytes <= 128 and rows <= MEMORY_BOUND_ROWS
    bursts = short and tiling.cluster.k == 1 and not config.pingpong
    bursts = bursts and not (problem.grouping and config.warpgroups > 2)  # Those would lose 1%.
    # The experts' thin fp8 tiles gain from four steps even where those take nearly all the ring.
    fours = tiling.stages >= (5 if problem.grouping and config.promotes and tiling.swap_ab else 8)
    return LoadPolicy(
        lead=(12 if problem.static_weights else 6) // tiling.resident,
        prefetches=max(round(1024 * kib / tiling.resident / step_bytes), 1),
        stride=2 if kib > 64 else 1,
        burst=1 if not bursts or tiling.stages < 4 else 4 if fours else 2,
        evict_first=not problem.ragged
        and rows <= (MEMORY_BOUND_ROWS if problem.grouping else EVICTED_ROWS),
    )


def prefetched_scales(problem: GemmProblem, scales: Matrix, ctas: int) -> int:
    """Bytes of the weights' scales or zero points for each CTA, in whole vectors within them."""
    quant = problem.quants[1]
    if quant is None or problem.batch > 1 or problem.m > MEMORY_BOUND_ROWS:
        return 0
    rows = cdiv(problem.n * problem.epilogue.num_accs, quant.block_rows)
    cols = cdiv(problem.k, quant.block_k)
    span = (rows - 1) * scales.row_stride + (cols - 1) * scales.col_stride + 1
    nbytes = span * scales.dtype.itemsize - VECTOR_BYTES + 1
    worth_it = span <= rows * cols and 0 < nbytes <= MOST_SCALE_BYTES
    return worth_it * (nbytes // ctas // VECTOR_BYTES * VECTOR_BYTES)
