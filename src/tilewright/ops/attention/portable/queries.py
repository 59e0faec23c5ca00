"""A tile of queries, and its results. Its rows are a KV head's query heads, token after token."""

from typing import NamedTuple

import triton
import triton.language as tl

from tilewright.device.softmax import LOG2_E, inverse
from tilewright.ops.attention.plan.problem import Tensors
from tilewright.ops.attention.portable.arguments import Call
from tilewright.ops.attention.portable.cache import scale_of
from tilewright.ops.attention.portable.heads import fetch, offset_of, store_heads, turn
from tilewright.ops.attention.portable.sequences import Sequence, start_of, starts_are_sound
from tilewright.runtime.triton.interpreter import bound, narrow, widen


class Tile(NamedTuple):
    sequence: Sequence
    kv_head: tl.tensor
    first_row: tl.tensor


class Rows(NamedTuple):
    token: tl.tensor  # within the sequence
    head: tl.tensor
    live: tl.tensor


class Softmax(NamedTuple):
    """For each row, with logits in base 2: `2 ** (logit - row_max)` summed, alone and times V."""

    row_max: tl.tensor
    row_sum: tl.tensor
    acc: tl.tensor


@triton.jit
def rows_of(call: Call, tile: Tile, ROWS: tl.constexpr) -> Rows:
    row = (tile.first_row + tl.arange(0, ROWS)).to(tl.uint32)
    token, member = (row // call.group).to(tl.int32), (row % call.group).to(tl.int32)
    return Rows(token, tile.kv_head * call.group + member, token < tile.sequence.queries)


@triton.jit
def fetch_queries(at: Tensors, call: Call, tile: Tile, ROWS: tl.constexpr) -> tl.tuple:
    """An `Unturned` for each part of a head."""
    sequence, rows = tile.sequence, rows_of(call, tile, ROWS)
    starts = at.q + offset_of(
        call.strides.q, sequence.number, sequence.first + rows.token, rows.head
    )
    position = sequence.past + rows.token * call.rotary.query_step
    return [
        fetch(at, call, starts, call.strides.q[3], rows.live, position, part)
        for part in call.key_parts
    ]


@triton.jit
def turn_queries(at: Tensors, call: Call, unturned: tl.tuple) -> tl.tuple:
    parts: tl.tuple = ()
    for i in tl.static_range(len(unturned)):
        parts += (narrow(turn(unturned[i], call.rotary, call.key_parts[i]), at.q.dtype.element_ty),)
    return parts


@triton.jit
def _store(
    at: Tensors, call: Call, index: tl.tensor, rows: Rows, out: tl.tensor, lse: tl.tensor
) -> None:
    starts = at.out + offset_of(call.strides.out, index, rows.token, rows.head)
    store_heads(starts, 1, rows.live, call.value, narrow(out, at.out.dtype.element_ty))
    if at.lse is not None:
        tl.store(at.lse + offset_of(call.strides.lse, index, rows.token, rows.head), lse, rows.live)


@triton.jit
def _sinks_of(at: Tensors, call: Call, rows: Rows) -> tl.tensor:
    return widen(tl.load(at.sinks + rows.head.to(tl.int64) * call.strides.sinks[0], rows.live, 0))


@triton.jit
def finish(at: Tensors, call: Call, tile: Tile, state: Softmax) -> None:
    """Stores the results of a tile, given its sums over all keys."""
    rows = rows_of(call, tile, state.row_max.shape[0])
    row_max, row_sum = state.row_max, state.row_sum
    factor = scale_of(at.v_scale, call.strides.v_scale, call.cache.v_scale, tile.kv_head)
    if at.sinks is not None:
        sink = _sinks_of(at, call, rows) * LOG2_E
        row_max = tl.maximum(state.row_max, sink)
        rescale = tl.exp2(state.row_max - row_max)
        row_sum, factor = row_sum * rescale + tl.exp2(sink - row_max), factor * rescale
    out = state.acc * (factor * inverse(row_sum))[:, None]
    placed = Rows(tile.sequence.first + rows.token, rows.head, rows.live)
    _store(at, call, tile.sequence.number, placed, out, (row_max + tl.log2(row_sum)) / LOG2_E)


@triton.jit
def settle_packing(at: Tensors, call: Call) -> tl.tensor:
    """Whether `at.starts` can be trusted. If not, all results are NaN.

    If so, tokens outside every sequence are padding. All programs share the writing of either.
    """
    ROWS: tl.constexpr = 16
    sound, heads = starts_are_sound(at, call), call.kv_heads * call.group
    first = tl.where(sound, start_of(at, call, call.batch * 0), 0)
    owned = tl.where(sound, start_of(at, call, call.batch) - first, 0)
    spare, filler = (call.rows - owned) * heads, tl.where(sound, 0.0, float("nan"))
    for chunk in range(
        bound(tl.program_id(0)), bound(tl.cdiv(spare, ROWS)), bound(tl.num_programs(0))
    ):
        row = chunk * ROWS + tl.arange(0, ROWS)
        token = row // heads
        rows = Rows(tl.where(token < first, token, token + owned), row % heads, row < spare)
        lse = tl.full([ROWS], float("-inf"), tl.float32)
        if at.sinks is not None:
            lse = _sinks_of(at, call, rows)
        out = tl.zeros([ROWS, call.value.width], tl.float32)
        _store(at, call, first * 0, rows, out + filler, lse + filler)
    return sound
