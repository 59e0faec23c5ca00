"""The append as a launch of its own. A program takes some heads of one token."""

from typing import NamedTuple

import triton
import triton.language as tl

from tilewright.device.partition import divide
from tilewright.device.pdl import await_inputs
from tilewright.ops.attention.plan.problem import Tensors
from tilewright.ops.attention.portable.arguments import Call
from tilewright.ops.attention.portable.cache import Slots, slots_of, write
from tilewright.ops.attention.portable.heads import fetch, load_heads, offset_of, store_heads, turn
from tilewright.ops.attention.portable.sequences import (
    TOO_LONG,
    entry,
    owner_of,
    sequence_of,
    starts_are_sound,
)
from tilewright.runtime.triton.interpreter import narrow


class Place(NamedTuple):
    """Where a token goes, and the positions that rotate its key and query, or -1."""

    slot: Slots
    key: tl.tensor
    query: tl.tensor
    padding: tl.tensor


@triton.jit
def _mapped_place(at: Tensors, call: Call, token: tl.tensor) -> Place:
    slot = entry(call, at.slots, call.strides.slots, token, 2**31 - 1)
    page, row = divide(tl.maximum(slot, 0), call.cache.page_rows)
    nowhere = token * 0 - 1
    return Place(
        Slots(page, row, (slot >= 0) & (page < call.cache.pages)), nowhere, nowhere, slot < 0
    )


@triton.jit
def _next_place(
    at: Tensors, length: tl.tensor, call: Call, index: tl.tensor, row: tl.tensor
) -> Place:
    sound = row >= 0
    if at.starts is not None:
        index, sound = owner_of(at, call, row, 1, 1), starts_are_sound(at, call)
    sequence = sequence_of(at, length, call, index)
    rank = row - sequence.first
    padding = sequence.past < 0
    if at.starts is not None:
        padding |= (rank < 0) | (rank >= sequence.queries)
    live = sound & ~padding
    key = tl.where(live, sequence.past + rank, -1)
    query = tl.where(live, sequence.past + rank * call.rotary.query_step, -1)
    return Place(slots_of(at, call, sequence, key, live), key, query, sound & padding)


@triton.jit
def _in_tables(call: Call, position: tl.tensor) -> tl.tensor:
    return (position >= 0) & (position < call.rotary.positions)


@triton.jit
def tilewright_append(
    at: Tensors,
    length: tl.tensor,
    call: Call,
    parts: tl.tensor,
    KV_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """A token has `parts` programs, each with `KV_HEADS` heads of k and v, and `HEADS` of q."""
    token, part = divide(tl.program_id(0), parts)
    index, row = divide(token, call.rows)
    await_inputs(DEPENDENT)
    # The values need nothing else, so they are on their way while the place is looked up.
    kv_head = part * KV_HEADS + tl.arange(0, KV_HEADS)
    is_new = (kv_head < call.kv_heads) & (
        kv_head * 0 + row < (call.new if at.starts is None else call.rows)
    )
    kv_head = tl.minimum(kv_head, call.kv_heads - 1)
    starts = at.v + offset_of(call.strides.v, index, row, kv_head)
    v = load_heads(starts, call.strides.v[3], is_new, call.value)
    if at.slots is not None:
        place = _mapped_place(at, call, row)
    else:
        place = _next_place(at, length, call, index, row)
    key, query = place.key, place.query
    if at.positions is not None:
        given = at.positions + index.to(tl.int64) * call.strides.positions[1]
        key = entry(call, given, call.strides.positions, row, TOO_LONG)
        query = key
    starts = at.k + offset_of(call.strides.k, index, row, kv_head)
    k = fetch(at, call, starts, call.strides.k[3], is_new, key + tl.zeros_like(kv_head), call.key)
    if at.q is not None:
        head = part * HEADS + tl.arange(0, HEADS)
        is_query = (head < call.kv_heads * call.group) & (
            head * 0 + row < (call.queries if at.starts is None else call.rows)
        )
        starts = at.q + offset_of(call.strides.q, index, row, head)
        position = query + tl.zeros_like(head)
        unturned = fetch(at, call, starts, call.strides.q[3], is_query, position, call.key)
        q = turn(unturned, call.rotary, call.key)
        q = tl.where(_in_tables(call, query), q, tl.where(place.padding, 0.0, float("nan")))
        starts = at.out + offset_of(call.strides.out, index, row, head)
        store_heads(starts, 1, is_query, call.key, narrow(q, at.out.dtype.element_ty))
    real = place.slot.real
    if call.rotary.pairs > 0:
        real &= _in_tables(call, key)
    is_new = tl.where(is_new, real.to(tl.int32), 0) != 0
    slots = Slots(place.slot.page, place.slot.row, is_new)
    write(at, call, slots, kv_head, turn(k, call.rotary, call.key), v)
