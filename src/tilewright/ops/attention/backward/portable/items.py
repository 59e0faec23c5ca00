"""Lists the Hopper kernel's items, by lengths that only the device knows."""

from typing import NamedTuple

import triton
import triton.language as tl

from tilewright.device.partition import divide
from tilewright.device.pdl import await_inputs
from tilewright.ops.attention.backward.plan.hopper import TILING, Item
from tilewright.ops.attention.backward.plan.tilings import Gradients, Order
from tilewright.ops.attention.backward.portable.places import (
    fill_key_padding,
    fill_query_padding,
    place_of,
)
from tilewright.ops.attention.plan.problem import Tensors
from tilewright.ops.attention.portable.arguments import Call
from tilewright.ops.attention.portable.sequences import (
    TOO_LONG,
    entry,
    first_tile,
    sequence_of,
    starts_are_sound,
)
from tilewright.runtime.triton.interpreter import bound

HELD, BLOCK = tl.constexpr(TILING.held), tl.constexpr(TILING.block)
LISTED = tl.constexpr(128)  # items of each launch, by one program


class Queue(NamedTuple):
    """One launch's work."""

    items: tl.tensor
    ticket: tl.tensor  # how many items have been drawn, after each worker's first


@triton.jit
def _owners(call: Call, starts: tl.tensor, strides: tl.tuple, tiles: tl.tensor) -> tl.tensor:
    """The packed sequences that have these tiles, or else the nearest, by bisection."""
    owners, span = tiles * 0, call.batch
    while bound(span) > 1:
        middle = owners + span // 2
        first = entry(call, starts, strides, middle, TOO_LONG)
        owners = tl.where(first_tile(first, middle, 1, HELD) <= tiles, middle, owners)
        span -= span // 2
    return owners


@triton.jit
def _list(
    at: Tensors,
    call: Call,
    queue: Queue,
    order: Order,
    heads: tl.tensor,
    sound: tl.tensor,
    OF_KEYS: tl.constexpr,
) -> None:
    """Under a causal mask, a sequence's last queries and its first keys take longest."""
    count, tickets = order.tiles * order.lanes, tl.program_id(0) * LISTED + tl.arange(0, LISTED)
    lane, rank = place_of(order, tl.minimum(tickets, count - 1))
    tile = rank if OF_KEYS else order.tiles - 1 - rank
    if at.starts is None:
        batch, head = divide(lane, heads)
        sequence, first_key = sequence_of(at, 0, call, batch), batch * 0
    else:
        if OF_KEYS:
            owners = _owners(call, at.key_starts, call.strides.key_starts, tile)
        else:
            owners = _owners(call, at.starts, call.strides.starts, tile)
        batch, head, sequence = lane * 0, lane, sequence_of(at, 0, call, owners)
        first_key = sequence.page
        tile -= first_tile(first_key if OF_KEYS else sequence.first, owners, 1, HELD)
    queries, keys = (sequence.first, sequence.queries), (first_key, sequence.stop)
    (lowest, length), (origin, others) = (keys, queries) if OF_KEYS else (queries, keys)
    before = call.scoring.right if OF_KEYS else call.scoring.left
    after = call.scoring.left if OF_KEYS else call.scoring.right
    later = tl.cdiv(length, HELD) - 1 - tile
    end = length - later * HELD
    rows = tl.where(sound & (tile >= 0) & (later >= 0), tl.minimum(end, HELD), 0)
    own_end = end + others - length
    begin = tl.maximum(own_end - rows - before, 0)
    stop = tl.maximum(tl.minimum(own_end + after, others), begin)
    streamed = (
        origin + own_end - HELD,
        origin + begin,
        origin + stop,
        tl.cdiv(stop - begin, BLOCK),
    )
    item = Item(rows, lowest + end - HELD, batch, head, *streamed)
    for i in tl.static_range(len(item)):
        tl.store(queue.items + tickets.to(tl.int64) * len(item) + i, item[i], tickets < count)
    tl.store(queue.ticket, 0, tl.program_id(0) == 0)


@triton.jit
def tilewright_attention_items(
    at: Tensors,
    grads: Gradients,
    queues: tl.tuple,
    call: Call,
    orders: tl.tuple,
    key_heads: tl.tensor,
    DEPENDENT: tl.constexpr,
) -> None:
    """`queues` and `orders` are those of dQ, and of dK and dV. It also fills their padding."""
    await_inputs(DEPENDENT)
    sound = True
    if at.starts is not None:
        sound = starts_are_sound(at, call)
        fill_query_padding(at, grads, call, sound)
        fill_key_padding(at, grads, call, sound, key_heads)
    _list(at, call, queues[0], orders[0], call.kv_heads * call.group, sound, False)
    _list(at, call, queues[1], orders[1], key_heads, sound, True)
