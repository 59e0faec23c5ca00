"""Moves rows between tokens and their pairs of a token and an expert."""

import triton
import triton.language as tl

from tilewright.device.arguments import Strides
from tilewright.device.pairs import Factors, Pairs, multiplied
from tilewright.device.pdl import await_inputs
from tilewright.runtime.triton.interpreter import bound, narrow, widen


@triton.jit
def tilewright_spread(
    x: tl.tensor,
    out: tl.tensor,
    factors: Factors,
    strides: Strides,
    width: tl.tensor,
    COLS: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """A row for each pair."""
    await_inputs(DEPENDENT)
    pair = tl.program_id(0)
    x += (pair // factors.pairs.top_k).to(tl.int64) * strides.row
    for first in range(0, bound(width), COLS):
        cols = first + tl.arange(0, COLS)
        values = widen(tl.load(x + cols.to(tl.int64) * strides.col, cols < width))
        values = narrow(multiplied(values, factors, pair, cols, cols < width), out.dtype.element_ty)
        tl.store(out + pair.to(tl.int64) * width + cols, values, cols < width)


@triton.jit
def row_of(
    places: tl.tensor, pairs: Pairs, at: tl.tensor, real: tl.tensor, SORTED: tl.constexpr
) -> tl.tensor:
    """A pair's row, or -1. Where the pairs are not sorted, `places` are their ids."""
    found = tl.load(places + at, real, -1)
    if not SORTED:
        found = tl.where((found >= 0) & (found < pairs.experts), at, -1)
    return found.to(tl.int64)


@triton.jit
def discard(lines: tl.tensor, really: tl.tensor) -> None:
    """L2 drops these lines of 128 bytes, and does not write them to memory."""
    TEXT: tl.constexpr = "{ .reg .pred p; setp.ne.b32 p, $2, 0; @p discard.global.L2 [$1], 128; }"
    tl.inline_asm_elementwise(TEXT, "=r,l,r", [lines, really.to(tl.int32)], tl.int32, False, 1)


@triton.jit
def tilewright_combine(
    y: tl.tensor,
    places: tl.tensor,
    out: tl.tensor,
    strides: Strides,
    width: tl.tensor,
    pairs: Pairs,
    SLOTS: tl.constexpr,
    COLS: tl.constexpr,
    SORTED: tl.constexpr,
    DISCARDS: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """Each token adds up its own rows, so no atomics are needed and the order is fixed.

    The product before this kernel has waited for `places`, so only its own results need a wait.
    `DISCARDS` is for a `y` in whole lines of L2, which nothing reads again.
    """
    across = tl.cdiv(width, COLS)
    token, cols = tl.program_id(0) // across, tl.program_id(0) % across * COLS + tl.arange(0, COLS)
    total = tl.zeros([COLS], tl.float32)
    for first in range(0, bound(pairs.top_k), SLOTS):
        rows: tl.tuple = ()
        for slot in tl.static_range(SLOTS):
            pair, real = token * pairs.top_k + first + slot, first + slot < pairs.top_k
            rows += (row_of(places, pairs, pair, real, SORTED),)
        await_inputs(DEPENDENT, "before")
        for slot in tl.static_range(SLOTS):
            row, end = y + rows[slot] * width, tl.where(rows[slot] >= 0, width, 0)
            # Rows from memory should not displace those that L2 still has from the product.
            total += widen(tl.load(row + cols, cols < end, 0.0, eviction_policy="evict_first"))
    at = out + token.to(tl.int64) * strides.row + cols.to(tl.int64) * strides.col
    tl.store(at, narrow(total, out.dtype.element_ty), cols < width)
    if DISCARDS:
        tl.debug_barrier()  # Every thread has its values.
        LINE: tl.constexpr = 1024 // y.dtype.element_ty.primitive_bitwidth
        starts = tl.program_id(0) % across * COLS + tl.arange(0, COLS // LINE)[None, :] * LINE
        for first in range(0, pairs.top_k, 8):
            slots = first + tl.arange(0, 8)[:, None]
            done = row_of(places, pairs, token * pairs.top_k + slots, slots < pairs.top_k, SORTED)
            discard(y + done * width + starts, (done >= 0) & (starts < width))
