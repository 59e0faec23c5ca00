"""dQ. A program takes a tile of queries through its keys, as in the forward pass."""

from typing import NamedTuple

import triton
import triton.language as tl

from tilewright.device.partition import divide
from tilewright.device.pdl import await_inputs
from tilewright.device.softmax import LOG2_E
from tilewright.ops.attention.backward.plan.tilings import Gradients, Order
from tilewright.ops.attention.backward.portable.places import (
    fill_query_padding,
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
from tilewright.ops.attention.portable.heads import load_heads, offset_of
from tilewright.ops.attention.portable.queries import Tile, rows_of
from tilewright.ops.attention.portable.sequences import (
    first_tile,
    owner_of,
    sequence_of,
    starts_are_sound,
)
from tilewright.ops.attention.portable.softmax import seen_by, tokens_of
from tilewright.runtime.triton.interpreter import bound, widen


class Held(NamedTuple):
    """What a tile's rows bring to each step."""

    q: tl.tuple
    dout: tl.tensor
    shifts: tl.tensor
    deltas: tl.tensor


@triton.jit
def _band_of(call: Call, tile: Tile, token: tl.tensor) -> Band:
    begin, stop = seen_by(call, tile, token)
    return Band(tile.sequence.end - tile.sequence.queries + token, begin, stop)


@triton.jit
def _hold(at: Tensors, grads: Gradients, call: Call, tile: Tile, ROWS: tl.constexpr) -> Held:
    """It also stores the rows' numbers, for the kernel of dK and dV."""
    rows, number = rows_of(call, tile, ROWS), tile.sequence.number
    token = tile.sequence.first + rows.token
    starts = at.q + offset_of(call.strides.q, number, token, rows.head)
    q = load_parts(starts, call.strides.q[3], rows.live, call.key_parts)
    offsets = offset_of(call.strides.out, number, token, rows.head)
    dout = load_heads(grads.out + offsets, 1, rows.live, call.value)
    out = load_heads(at.out + offsets, 1, rows.live, call.value)
    places = offset_of(call.strides.lse, number, token, rows.head)
    shifts = tl.load(at.lse + places, rows.live, 0.0) * LOG2_E
    deltas = tl.sum(widen(out) * widen(dout), 1)
    if grads.lse is not None:
        deltas -= tl.load(grads.lse + places, rows.live, 0.0)
    # The gradient of an LSE of minus infinity is often NaN, which would survive a weight of 0.
    deltas = tl.where(shifts == float("-inf"), 0.0, deltas)
    tl.store(grads.shifts + places, shifts, rows.live)
    tl.store(grads.deltas + places, deltas, rows.live)
    return Held(q, dout, shifts[:, None], deltas[:, None])


@triton.jit
def _sum_blocks(
    at: Tensors,
    call: Call,
    tile: Tile,
    held: Held,
    blocks: Blocks,
    dq: tl.tuple,
    KEYS: tl.constexpr,
    EDGE: tl.constexpr,
) -> tl.tuple:
    sequence, rows = tile.sequence, rows_of(call, tile, held.dout.shape[0])
    band = _band_of(call, tile, rows.token)
    slopes = None if at.slopes is None else slopes_of(at, call, sequence.number, rows.head)[:, None]
    for step in range(bound(blocks.edges if EDGE else blocks.clears)):
        first = block_at(blocks, step, EDGE) * KEYS
        key, live = first + tl.arange(0, KEYS), tl.full([KEYS], 1, tl.int1)
        if EDGE:
            live = (key >= sequence.begin) & (key < sequence.stop)
        start = at.k_cache + offset_of(call.strides.k_cache, sequence.page, first, tile.kv_head)
        starts = rows_from(start, call.strides.k_cache[1], KEYS)
        k = load_parts(starts, call.strides.k_cache[3], live, call.key_parts)
        start = at.v_cache + offset_of(call.strides.v_cache, sequence.page, first, tile.kv_head)
        starts = rows_from(start, call.strides.v_cache[1], KEYS)
        v = load_heads(starts, call.strides.v_cache[3], live, call.value)
        scores, dprobs = dots_of(call, held.q, k), dots_of(call, (held.dout,), (v,))
        sloped = probabilities(call, scores, held.shifts, slopes, band, first, EDGE)[1]
        dq = weighed_into(call, dq, sloped * (dprobs - held.deltas), k)
    return dq


@triton.jit
def _run_tile(
    at: Tensors,
    grads: Gradients,
    call: Call,
    strides: Gradients,
    tile: Tile,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
) -> None:
    held = _hold(at, grads, call, tile, ROWS)
    top, bottom = tokens_of(call, tile, ROWS)
    blocks = blocks_of(_band_of(call, tile, top), _band_of(call, tile, bottom), KEYS)
    dq = _sum_blocks(at, call, tile, held, blocks, zeros_of(call.key_parts, ROWS), KEYS, False)
    dq = _sum_blocks(at, call, tile, held, blocks, dq, KEYS, True)
    sequence, rows = tile.sequence, rows_of(call, tile, ROWS)
    starts = grads.q + offset_of(strides.q, sequence.number, sequence.first + rows.token, rows.head)
    store_parts(starts, rows.live, call.key_parts, dq, call.scoring.scale)


@triton.jit
def tilewright_attention_dq(
    at: Tensors,
    grads: Gradients,
    call: Call,
    strides: Gradients,
    order: Order,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """A sequence's last tile goes first, since under a causal mask it has the most keys."""
    lane, rank = place_of(order, tl.program_id(0))
    number = order.tiles - 1 - rank
    await_inputs(DEPENDENT)
    if at.starts is None:
        index, kv_head = divide(lane, call.kv_heads)
        tile = Tile(sequence_of(at, 0, call, index), kv_head, number * ROWS)
        _run_tile(at, grads, call, strides, tile, ROWS, KEYS)
    else:
        sound = starts_are_sound(at, call)
        fill_query_padding(at, grads, call, sound)
        sequence = sequence_of(at, 0, call, owner_of(at, call, number, call.group, ROWS))
        first_row = (number - first_tile(sequence.first, sequence.number, call.group, ROWS)) * ROWS
        if sound & (first_row >= 0) & (first_row < sequence.queries * call.group):
            _run_tile(at, grads, call, strides, Tile(sequence, lane, first_row), ROWS, KEYS)
