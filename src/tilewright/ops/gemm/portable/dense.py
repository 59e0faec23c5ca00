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


@triton.jit
def gate_rows(cols: tl.tensor, n: tl.tensor, INTERLEAVED: tl.constexpr) -> tl.tuple:
    """The rows of `b` for these results, and with a gate, how far on the up rows are."""
    if INTERLEAVED:
        return 2 * cols, 1
    else:
        return cols, n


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
    a, b = operands.a, operands.b
    batch, ks = block.batch.to(tl.int64), tl.arange(0, TILE_K)
    first_ks = (item.k_begin * TILE_K + ks).to(tl.int64)
    rows, cols = block.row + block.rows, block.col + block.cols
    b_rows, to_up = gate_rows(cols, block.col_end, operands.interleaved)
    a_at = pointers[0] + batch * a.batch + a_rows.to(tl.int64) * a.row + first_ks[None, :] * a.col
    b_at = pointers[1] + batch * b.batch + b_rows.to(tl.int64) * b.row + first_ks[:, None] * b.col
    in_rows, in_cols = rows < block.row_end, cols < block.col_end
    first = tl.zeros([block.rows.shape[0], block.cols.shape[1]], tl.float32)
    second = first
    for step in range(bound(item.k_begin), bound(item.k_end)):
        in_k = ks < operands.k - step * TILE_K
        a_tile = tl.load(a_at, in_rows & in_k[None, :], 0.0)
        in_b = in_k[:, None] & in_cols
        first = dot(a_tile, tl.load(b_at, in_b, 0.0), first, operands.precision)
        if NUM_ACCS == 2:
            up = tl.load(b_at + tl.cast(to_up, tl.int64) * b.row, in_b, 0.0)
            second = dot(a_tile, up, second, operands.precision)
        a_at += tl.cast(a.col, tl.int64) * TILE_K
        b_at += tl.cast(b.col, tl.int64) * TILE_K
    return (first, second)[:NUM_ACCS]
