"""Which rows of `a` and `b` a tile multiplies, and how its sums lie.

A gate's rows and its up rows are one operand, so that a step has one product. Triton would take two
for a chain, and put all warps along one side of the tile. They alternate, a `run` of each.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from tilewright.device.epilogue import Block


class Lines(NamedTuple):
    """A tile's rows of an operand, as a column."""

    rows: tl.tensor
    live: tl.tensor


@triton.jit
def _lines(rows: tl.tensor, live: tl.tensor, SIDE: tl.constexpr, WRAPS: tl.constexpr) -> Lines:
    """If it `WRAPS`, the tile before lends the rows past the edge, and loads need only K's mask.

    A mask for each row would hold up every step. One row for them all would jam its slice of L2.
    """
    if WRAPS:
        return Lines(tl.where(live, rows, rows - SIDE), tl.full(live.shape, 1, tl.int1))
    else:
        return Lines(rows, live)


@triton.jit
def lines_of_a(block: Block, rows: tl.tensor, operands: tl.tuple) -> Lines:
    """`operands` are either pipeline's."""
    return _lines(rows, block.row + block.rows < block.row_end, rows.shape[0], operands.wraps_a)


@triton.jit
def is_up(block: Block, operands: tl.tuple) -> tl.tensor:
    """With a gate, 1 or 0 for each of `lines_of_b`."""
    N: tl.constexpr = block.cols.shape[1]
    return tl.arange(0, 2 * N)[:, None] // operands.run % 2


@triton.jit
def weight_row(col: tl.tensor, up: tl.tensor, block: Block, operands: tl.tuple) -> tl.tensor:
    """The gate row of a result's column, or its `up` row."""
    if operands.interleaved:
        return 2 * col + up
    else:
        return col + up * block.col_end


@triton.jit
def lines_of_b(block: Block, operands: tl.tuple, NUM_ACCS: tl.constexpr) -> Lines:
    N: tl.constexpr = block.cols.shape[1]
    cols = tl.arange(0, NUM_ACCS * N)[:, None]
    if NUM_ACCS == 2:
        RUN: tl.constexpr = operands.run
        cols = cols // (2 * RUN) * RUN + cols % RUN
    cols += block.col
    rows, live = _lines(cols, cols < block.col_end, N, operands.wraps_b)
    if NUM_ACCS == 2:
        rows = weight_row(rows, is_up(block, operands), block, operands)
    return Lines(rows, live)


@triton.jit
def zero_sums(a: Lines, b: Lines, DTYPE: tl.constexpr, SWAP_AB: tl.constexpr) -> tl.tensor:
    """With `SWAP_AB` the sums are transposed, so that few rows of `a` waste no tensor core."""
    M: tl.constexpr = a.rows.shape[0]
    N: tl.constexpr = b.rows.shape[0]
    return tl.zeros((N if SWAP_AB else M, M if SWAP_AB else N), DTYPE)


@triton.jit
def facing(a: tl.tensor, b: tl.tensor, SWAP_AB: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Two tensors with a row for each of `a`'s and `b`'s, as the sides of `zero_sums`."""
    if SWAP_AB:
        return b, a.T
    else:
        return a, b.T


@triton.jit
def for_epilogue(sums: tl.tensor, operands: tl.tuple, NUM_ACCS: tl.constexpr) -> tl.tuple:
    """In the block's shape. With a gate, its sums and then the up rows'."""
    if operands.swap_ab:
        sums = sums.T
    if NUM_ACCS == 1:
        return (sums,)
    else:
        M: tl.constexpr = sums.shape[0]
        N: tl.constexpr = sums.shape[1] // 2
        RUN: tl.constexpr = operands.run
        return sums.reshape(M, N // RUN, 2, RUN).permute(0, 1, 3, 2).reshape(M, N, 2).split()
