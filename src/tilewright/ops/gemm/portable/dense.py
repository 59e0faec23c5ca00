"""The portable pipeline for unquantized operands with any strides."""

from typing import NamedTuple

import triton
import triton.language as tl

from tilewright.device.arguments import Strides
from tilewright.device.epilogue import Block
from tilewright.planning.schedules import WorkItem
from tilewright.runtime.triton.interpreter import bound, dot


class Operands(NamedTuple):
    """The layouts of `a [batch, m, k]` and `b [batch, n, k]`."""

    k: tl.tensor
    a: Strides
    b: Strides
    precision: tl.constexpr
    interleaved: tl.constexpr
    swap_ab: tl.constexpr
    wraps_a: tl.constexpr
    wraps_b: tl.constexpr


@triton.jit
def zero_sums(block: Block, DTYPE: tl.constexpr, SWAP_AB: tl.constexpr) -> tl.tensor:
    """With `SWAP_AB` the sums are transposed, so that few rows of `a` waste no tensor core."""
    M: tl.constexpr = block.rows.shape[0]
    N: tl.constexpr = block.cols.shape[1]
    return tl.zeros((N if SWAP_AB else M, M if SWAP_AB else N), DTYPE)


@triton.jit
def facing(a: tl.tensor, b: tl.tensor, SWAP_AB: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Two tensors with a row for each of `a`'s and `b`'s, as the sides of `zero_sums`."""
    if SWAP_AB:
        return b, a.T
    else:
        return a, b.T


@triton.jit
def gate_rows(cols: tl.tensor, n: tl.tensor, INTERLEAVED: tl.constexpr) -> tl.tuple:
    """The rows of `b` for these results, and with a gate, how far on the up rows are."""
    if INTERLEAVED:
        return 2 * cols, 1
    else:
        return cols, n


@triton.jit
def unmasked(rows: tl.tensor, live: tl.tensor, WRAPS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """If it `WRAPS`, the tile before lends the rows past the edge, and loads need only K's mask.

    A mask for each row would hold up every step. One row for them all would jam its slice of L2.
    """
    if WRAPS:
        return tl.where(live, rows, rows - rows.shape[0]), tl.full(live.shape, 1, tl.int1)
    else:
        return rows, live


@triton.jit
def multiply(
    pointers: tl.tuple,
    operands: Operands,
    block: Block,
    a_rows: tl.tensor,
    item: WorkItem,
    TILE_K: tl.constexpr,
    NUM_ACCS: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """The work item's sums over the block: one, or with a gate those of `b`'s two halves."""
    SWAP_AB: tl.constexpr = operands.swap_ab
    a, b = operands.a, operands.b
    batch, ks = block.batch.to(tl.int64), tl.arange(0, TILE_K)[None, :]
    cols = block.col + tl.arange(0, block.cols.shape[1])[:, None]
    a_rows, in_rows = unmasked(a_rows, block.row + block.rows < block.row_end, operands.wraps_a)
    cols, in_cols = unmasked(cols, cols < block.col_end, operands.wraps_b)
    b_rows, to_up = gate_rows(cols, block.col_end, operands.interleaved)
    a_at = pointers[0] + batch * a.batch + a_rows.to(tl.int64) * a.row + ks.to(tl.int64) * a.col
    b_at = pointers[1] + batch * b.batch + b_rows.to(tl.int64) * b.row + ks.to(tl.int64) * b.col
    first = zero_sums(block, tl.float32, SWAP_AB)
    second = first
    # The pointers stay, since a load holds on to its address and would keep their update waiting.
    for step in range(bound(item.k_begin), bound(item.k_end)):
        k = tl.cast(step * TILE_K, tl.int32)
        in_k, of_b = ks < operands.k - k, k.to(tl.int64) * b.col
        a_tile = tl.load(a_at + k.to(tl.int64) * a.col, in_rows & in_k, 0.0)
        left, right = facing(a_tile, tl.load(b_at + of_b, in_cols & in_k, 0.0), SWAP_AB)
        first = dot(left, right, first, operands.precision)
        if NUM_ACCS == 2:
            up = tl.load(b_at + (of_b + tl.cast(to_up, tl.int64) * b.row), in_cols & in_k, 0.0)
            left, right = facing(a_tile, up, SWAP_AB)
            second = dot(left, right, second, operands.precision)
    return ((first.T, second.T) if SWAP_AB else (first, second))[:NUM_ACCS]
