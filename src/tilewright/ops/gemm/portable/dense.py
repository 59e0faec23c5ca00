"""The portable pipeline for unquantized operands with any strides."""

from typing import NamedTuple

import triton
import triton.language as tl

from tilewright.device.arguments import Strides
from tilewright.device.epilogue import Block
from tilewright.device.pdl import await_then_let
from tilewright.ops.gemm.portable.sides import facing, lines_of_a, lines_of_b, zero_sums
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
    run: tl.constexpr


@triton.jit
def multiply(
    pointers: tl.tuple,
    operands: Operands,
    block: Block,
    a_rows: tl.tensor,
    item: WorkItem,
    TILE_K: tl.constexpr,
    NUM_ACCS: tl.constexpr,
    early: tl.tensor,
    WAITS: tl.constexpr,
) -> tl.tensor:
    """The work item's sums, laid out as `zero_sums`."""
    a, b = operands.a, operands.b
    batch, ks = block.batch.to(tl.int64), tl.arange(0, TILE_K)[None, :]
    of_a, of_b = lines_of_a(block, a_rows, operands), lines_of_b(block, operands, NUM_ACCS)
    a_at = pointers[0] + batch * a.batch + of_a.rows.to(tl.int64) * a.row + ks.to(tl.int64) * a.col
    b_at = pointers[1] + batch * b.batch + of_b.rows.to(tl.int64) * b.row + ks.to(tl.int64) * b.col
    sums = zero_sums(of_a, of_b, tl.float32, operands.swap_ab)
    await_then_let(early, WAITS)
    # The pointers stay, since a load holds on to its address and would keep their update waiting.
    for step in range(bound(item.k_begin), bound(item.k_end)):
        k = tl.cast(step * TILE_K, tl.int32)
        in_k = ks < operands.k - k
        a_tile = tl.load(a_at + k.to(tl.int64) * a.col, of_a.live & in_k, 0.0)
        b_tile = tl.load(b_at + k.to(tl.int64) * b.col, of_b.live & in_k, 0.0)
        left, right = facing(a_tile, b_tile, operands.swap_ab)
        sums = dot(left, right, sums, operands.precision)
    return sums
