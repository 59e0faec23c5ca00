"""How a launch asks for its weights, so that memory stays busy from one kernel to the next.

A kernel lets the next one start shortly before its own last loads. That one prefetches into L2
while it waits, in the gap that memory would otherwise sit out. Any sooner, it would only compete.
Resting weights go straight into the ring instead, which covers a gap of several microseconds.
"""

from typing import NamedTuple

from tilewright.ops.gemm.plan.hopper.tilings import Tiling
from tilewright.ops.gemm.plan.problem import Product
from tilewright.planning.matrix import VECTOR_BYTES, Matrix, cdiv

MEMORY_BOUND_ROWS = 128
PASSING_ROWS = 512  # Past these, a weight is read again too much later.
SMALL_WEIGHTS = 2**21  # elements, which take memory less time than a launch does
WAITING_WEIGHTS = 20 * 2**20  # elements, most of which fit the rings, so that they need not hurry
MOST_SCALE_BYTES = 2**23  # that are worth a place in L2


class Pace(NamedTuple):
    lead: int  # steps that are still to be loaded when the next kernel may start
    prefetches: int  # steps; of resting weights, those on their way at a time
    stride: int  # between those. With 2, memory has work while the ring catches up from L2.
    burst: int  # steps that are loaded at a time
    passing: bool  # whether L2 gives the weights up first, and keeps code and activations


def _rows_each(product: Product) -> float:
    return product.m / (product.batch if product.grouping else 1)


def _prefetch_kib(product: Product, tiling: Tiling) -> int:
    """For each SM. Real loads queue behind prefetches, which pays only if memory is the limit."""
    rows = _rows_each(product)
    if product.resting:  # on their way at a time
        return 32 if product.n * product.epilogue.sums * product.k <= WAITING_WEIGHTS else 64
    if rows > MEMORY_BOUND_ROWS:
        return 16
    if (how := product.grouping) and how.scattered:
        return 256 if rows >= 1 else 128  # It is a guess, made while memory waits for the sort.
    if product.n * product.k < SMALL_WEIGHTS:
        return 64 if how and not tiling.frame.code_bits else 16
    if tiling.frame.code_bits:
        return 32 if rows <= 16 else 16
    return 128 if product.dense and rows <= 16 else 64


def pace_of(product: Product, tiling: Tiling) -> Pace:
    frame, rows = tiling.frame, _rows_each(product)
    row_bytes = frame.row_bytes("p" if tiling.swap else "q")
    step_bytes = row_bytes * (frame.rows if tiling.swap else tiling.width)
    kib = _prefetch_kib(product, tiling)
    # Memory is a few percent faster if it is asked for 256 bytes of a row at once.
    short = product.b.row_major and row_bytes <= 128 and rows <= MEMORY_BOUND_ROWS
    bursts = short and tiling.cluster.k == 1 and not frame.alternate
    bursts = bursts and not (product.grouping and frame.groups > 2)  # Those would lose 1%.
    # The experts' thin fp8 tiles gain from four steps even where those take nearly all the ring.
    fours = tiling.stages >= (5 if product.grouping and frame.itemsize == 1 and tiling.swap else 8)
    return Pace(
        lead=(12 if product.resting else 6) // tiling.resident,
        prefetches=max(round(1024 * kib / tiling.resident / step_bytes), 1),
        stride=2 if kib > 64 else 1,
        burst=1 if not bursts or tiling.stages < 4 else 4 if fours else 2,
        passing=rows <= (MEMORY_BOUND_ROWS if product.grouping else PASSING_ROWS),
    )


def prefetched_scales(product: Product, scales: Matrix, ctas: int) -> int:
    """Bytes of the weights' scales or zero points for each CTA, in whole vectors within them."""
    coding = product.codings[1]
    if coding is None or product.batch > 1 or product.m > MEMORY_BOUND_ROWS:
        return 0
    rows = cdiv(product.n * product.epilogue.sums, coding.block_rows)
    cols = cdiv(product.k, coding.block_k)
    span = (rows - 1) * scales.row_stride + (cols - 1) * scales.col_stride + 1
    nbytes = span * scales.dtype.itemsize - VECTOR_BYTES + 1
    worth_it = span <= rows * cols and 0 < nbytes <= MOST_SCALE_BYTES
    return worth_it * (nbytes // ctas // VECTOR_BYTES * VECTOR_BYTES)
