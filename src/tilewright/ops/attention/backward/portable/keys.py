"""dK and dV. A program takes a tile of keys through the queries that see it.

Scores are transposed, with a key in each row, so that the probabilities and their gradients are the
left operands of the sums, and stay in registers.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from tilewright.device.partition import divide
from tilewright.device.pdl import await_inputs
from tilewright.ops.attention.backward.plan.tilings import Gradients, Order
from tilewright.ops.attention.backward.portable.places import (
    fill_key_padding,
    load_parts,
    place_of,
    rows_from,
    slopes_of,
    store_parts,
    zeros_of,
)
from tilewright.ops.attention.backward.portable.scores import (
    Band,
    Blocks,
    block_at,
    blocks_of,
    dots_of,
    probabilities,
    weighed_into,
)
from tilewright.ops.attention.plan.problem import Tensors
from tilewright.ops.attention.portable.arguments import Call
from tilewright.ops.attention.portable.heads import offset_of
from tilewright.ops.attention.portable.sequences import (
    SCAN,
    TOO_LONG,
    Sequence,
    entry,
    first_tile,
    sequence_of,
    starts_are_sound,
)
from tilewright.runtime.triton.interpreter import bound


class Tile(NamedTuple):
    sequence: Sequence
    head: tl.tensor  # of dK and dV. Each sums over `MEMBERS` query heads of one KV head.
    first_key: tl.tensor


class Pair(NamedTuple):
    """Keys and values, or their gradients, each in parts."""

    k: tl.tuple
    v: tl.tuple


@triton.jit
def _band_of(call: Call, sequence: Sequence, key: tl.tensor) -> Band:
    """The queries that see a key."""
    own = key - (sequence.end - sequence.queries)
    stop = tl.minimum(own + call.scoring.left + 1, sequence.queries)
    return Band(own, tl.maximum(own - call.scoring.right, 0), stop)


@triton.jit
def _sum_blocks(
    at: Tensors,
    grads: Gradients,
    call: Call,
    tile: Tile,
    held: Pair,
    blocks: Blocks,
    sums: Pair,
    ROWS: tl.constexpr,
    MEMBERS: tl.constexpr,
    EDGE: tl.constexpr,
) -> Pair:
    """A step takes one block of queries of one head."""
    sequence, dk, dv = tile.sequence, sums.k, sums.v
    band = _band_of(call, sequence, tile.first_key + tl.arange(0, held.k[0].shape[0]))
    out_strides = call.strides.out  # Inside the loop, Triton 3.6 would lose their constants.
    for step in range(bound((blocks.edges if EDGE else blocks.clears) * MEMBERS)):
        index, member = divide(tl.full([], step, tl.int32), tl.full([], MEMBERS, tl.int32))
        first = block_at(blocks, index, EDGE) * ROWS
        head, token = tile.head * MEMBERS + member, sequence.first + first
        live = tl.full([ROWS], 1, tl.int1)
        if EDGE:
            live = tl.arange(0, ROWS) < sequence.queries - first
        start = at.q + offset_of(call.strides.q, sequence.number, token, head)
        starts = rows_from(start, call.strides.q[1], ROWS)
        q = load_parts(starts, call.strides.q[3], live, call.key_parts)
        start = grads.out + offset_of(out_strides, sequence.number, token, head)
        dout = load_parts(rows_from(start, out_strides[1], ROWS), 1, live, (call.value,))
        place = offset_of(call.strides.lse, sequence.number, token, head)
        shifts = tl.load(grads.shifts + place + tl.arange(0, ROWS), live, 0.0)[None, :]
        slope = None if at.slopes is None else slopes_of(at, call, sequence.number, head)
        scores = dots_of(call, held.k, q)
        if grads.k is not None:
            dprobs = dots_of(call, held.v, dout)
        probs, sloped = probabilities(call, scores, shifts, slope, band, first, EDGE)
        if grads.v is not None:
            dv = weighed_into(call, dv, probs, dout)
        if grads.k is not None:
            deltas = tl.load(grads.deltas + place + tl.arange(0, ROWS), live, 0.0)[None, :]
            dk = weighed_into(call, dk, sloped * (dprobs - deltas), q)
    return Pair(dk, dv)


@triton.jit
def _run_tile(
    at: Tensors,
    grads: Gradients,
    call: Call,
    strides: Gradients,
    tile: Tile,
    KEYS: tl.constexpr,
    ROWS: tl.constexpr,
    MEMBERS: tl.constexpr,
) -> None:
    sequence, key = tile.sequence, tile.first_key + tl.arange(0, KEYS)
    kv_head, live = tile.head * MEMBERS // call.group, key < sequence.stop
    seen = live & (key >= sequence.begin)
    k = at.k_cache + offset_of(call.strides.k_cache, sequence.page, key, kv_head)
    v = at.v_cache + offset_of(call.strides.v_cache, sequence.page, key, kv_head)
    held = Pair(
        load_parts(k, call.strides.k_cache[3], seen, call.key_parts),
        load_parts(v, call.strides.v_cache[3], seen, (call.value,)),
    )
    last_key = tl.minimum(tile.first_key + KEYS, sequence.stop) - 1
    top, bottom = _band_of(call, sequence, tile.first_key), _band_of(call, sequence, last_key)
    blocks = blocks_of(top, bottom, ROWS)
    sums = Pair(zeros_of(call.key_parts, KEYS), zeros_of((call.value,), KEYS))
    sums = _sum_blocks(at, grads, call, tile, held, blocks, sums, ROWS, MEMBERS, True)
    sums = _sum_blocks(at, grads, call, tile, held, blocks, sums, ROWS, MEMBERS, False)
    if grads.k is not None:
        starts = grads.k + offset_of(strides.k, sequence.page, key, tile.head)
        store_parts(starts, live, call.key_parts, sums.k, call.scoring.scale)
    if grads.v is not None:
        starts = grads.v + offset_of(strides.v, sequence.page, key, tile.head)
        store_parts(starts, live, (call.value,), sums.v, 1.0)


@triton.jit
def _owner_of(at: Tensors, call: Call, tile: tl.tensor, KEYS: tl.constexpr) -> tl.tensor:
    """The packed sequence that has this tile of keys, or else the nearest."""
    owner = tile * 0
    for chunk in range(1, bound(call.batch), SCAN):
        index = tl.minimum(chunk + tl.arange(0, SCAN), call.batch)
        first = entry(call, at.key_starts, call.strides.key_starts, index, TOO_LONG)
        begun = (index < call.batch) & (first_tile(first, index, 1, KEYS) <= tile)
        owner += tl.sum(begun.to(tl.int32))
    return owner


@triton.jit
def tilewright_attention_dkv(
    at: Tensors,
    grads: Gradients,
    call: Call,
    strides: Gradients,
    order: Order,
    KEYS: tl.constexpr,
    ROWS: tl.constexpr,
    MEMBERS: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """A sequence's first tile goes first, since under a causal mask it has the most queries.

    One of `grads.k` and `grads.v` may be None, and is then left to another launch.
    """
    lane, number = place_of(order, tl.program_id(0))
    heads = call.kv_heads * (call.group // MEMBERS)
    await_inputs(DEPENDENT)
    if at.starts is None:
        index, head = divide(lane, heads)
        tile = Tile(sequence_of(at, 0, call, index), head, number * KEYS)
        _run_tile(at, grads, call, strides, tile, KEYS, ROWS, MEMBERS)
    else:
        sound = starts_are_sound(at, call)
        fill_key_padding(at, grads, call, sound, heads)
        sequence = sequence_of(at, 0, call, _owner_of(at, call, number, KEYS))
        first_key = (number - first_tile(sequence.page, sequence.number, 1, KEYS)) * KEYS
        if sound & (first_key >= 0) & (first_key < sequence.stop):
            tile = Tile(sequence, lane, first_key)
            _run_tile(at, grads, call, strides, tile, KEYS, ROWS, MEMBERS)
