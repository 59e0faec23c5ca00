"""A decoding worker's stretch of all sequences' blocks, and its work on a piece of one."""

from typing import NamedTuple

import triton
import triton.language as tl

from tilewright.device.partition import divide
from tilewright.device.pdl import await_inputs
from tilewright.ops.attention.plan.problem import Tensors
from tilewright.ops.attention.portable.arguments import Call, Split
from tilewright.ops.attention.portable.cache import lists_bad_page, slots_of, write
from tilewright.ops.attention.portable.heads import fetch, load_heads, offset_of, turn
from tilewright.ops.attention.portable.merge import Team, arrive, merge
from tilewright.ops.attention.portable.queries import (
    Tile,
    fetch_queries,
    finish,
    settle_packing,
    turn_queries,
)
from tilewright.ops.attention.portable.sequences import Sequence, sequence_of
from tilewright.ops.attention.portable.softmax import attend
from tilewright.runtime.triton.interpreter import bound

LEAD = tl.constexpr(3)  # blocks that a worker has left when the next kernel may start
IN_A_WARP = tl.constexpr(32)  # pages that are checked at a time, which then takes no barrier
# In the time of a block:
MERGING = tl.constexpr(2)
SECOND_PIECE = tl.constexpr(3)


class Stretch(NamedTuple):
    """A worker's steps, among the blocks of all sequences."""

    quota: tl.tensor  # of each worker
    step: tl.tensor
    stop: tl.tensor
    sequence: tl.tensor  # in which the first lies
    start: tl.tensor  # the step at which that one starts


@triton.jit
def lane_of(call: Call, split: Split) -> tl.tuple:
    """This program's worker and lane, and the lane's tile and KV head.

    The heads of a token lie side by side, so programs side by side take the same blocks.
    """
    worker, lane = divide(tl.program_id(0), split.lanes, split.by.lanes)
    number, kv_head = divide(lane, call.kv_heads, split.by.kv_heads)
    return worker, lane, number, kv_head


@triton.jit
def blocks_of(at: Tensors, split: Split, sequence: Sequence) -> tuple[tl.tensor, tl.tensor]:
    """The first and how many. An empty sequence has one too, so that someone writes its result."""
    begin = sequence.begin
    # A new key is written even if it is outside every window, and segments are cut as if it were.
    if at.k is not None or split.segments is not None:
        begin = tl.minimum(begin, tl.maximum(sequence.past, 0))
    first = begin // split.keys
    count = tl.maximum(tl.cdiv(sequence.stop, split.keys) - first, 1)
    if split.most_queries is not None:
        count = tl.where(sequence.queries <= split.most_queries, count, 0)
    return first, count


@triton.jit
def _block_counts(
    at: Tensors, length: tl.tensor, call: Call, split: Split, chunk: tl.tensor
) -> tl.tensor:
    index = chunk + tl.arange(0, split.scan)
    sequences = sequence_of(at, length, call, tl.minimum(index, call.batch - 1))
    return tl.where(index < call.batch, blocks_of(at, split, sequences)[1], 0)


@triton.jit
def _quota(at: Tensors, length: tl.tensor, call: Call, split: Split) -> tl.tuple:
    """The blocks of one worker, of all, and at least those of the longest sequence."""
    counts = _block_counts(at, length, call, split, 0)
    if split.scans_again:
        for chunk in range(split.scan, bound(call.batch), split.scan):
            counts += _block_counts(at, length, call, split, chunk)
    total = tl.sum(counts)
    # A round of merging takes about as long as a block. At this quota there are as many of each.
    balanced = tl.sqrt(total.to(tl.float32) / (call.batch * split.merged)).to(tl.int32)
    even = divide(total + split.workers - 1, split.workers, split.by.workers)[0]
    return tl.maximum(even, tl.maximum(balanced, split.least_blocks)), total, tl.max(counts)


@triton.jit
def _find(
    at: Tensors, length: tl.tensor, call: Call, split: Split, step: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The sequence in which the `step`th of all blocks lies, and the step at which that starts."""
    index, start, passed = step * 0, step * 0, step * 0
    if split.scan > 1:
        for chunk in range(0, bound(call.batch) if split.scans_again else 1, split.scan):
            counts = _block_counts(at, length, call, split, chunk)
            before = passed + tl.cumsum(counts, 0) <= step
            index += tl.sum(before.to(tl.int32))
            start += tl.sum(tl.where(before, counts, 0))
            passed += tl.sum(counts)
    return index, start


@triton.jit
def stretch_of(
    at: Tensors, length: tl.tensor, call: Call, split: Split, worker: tl.tensor
) -> tuple[Stretch, Sequence]:
    """With its first sequence. Sequences of nearly equal length get workers of their own."""
    each = tl.maximum(split.each, 1)
    index = divide(worker, each, split.by.each)[0]
    sequence = sequence_of(at, length, call, tl.minimum(index, call.batch - 1))
    quota, total, longest = _quota(at, length, call, split)
    padded = tl.maximum(divide(longest + each - 1, each, split.by.each)[0], quota)
    padded = tl.where(longest <= padded + MERGING, longest, padded)
    if (split.each > 0) & (padded <= quota + SECOND_PIECE):
        quota, start = padded, index * each * padded
        total = tl.where(index < call.batch, start + blocks_of(at, split, sequence)[1], 0)
    else:
        index, start = _find(at, length, call, split, worker * quota)
        sequence = sequence_of(at, length, call, tl.minimum(index, call.batch - 1))
    stop = tl.minimum(worker * quota + quota, total)
    return Stretch(quota, worker * quota, stop, index, start), sequence


@triton.jit
def awaited(
    at: Tensors,
    length: tl.tensor,
    call: Call,
    split: Split,
    worker: tl.tensor,
    DEPENDENT: tl.constexpr,
) -> Stretch:
    """Once the kernel before has ended. It is empty where packed sequences cannot be trusted."""
    await_inputs(DEPENDENT, "later")
    quota, step, stop, index, start = stretch_of(at, length, call, split, worker)[0]
    if at.starts is not None:
        stop = tl.where(settle_packing(at, call), stop, step)
    return Stretch(quota, step, stop, index, start)


@triton.jit
def _append(
    at: Tensors, call: Call, tile: Tile, begin: tl.tensor, stop: tl.tensor, TOKENS: tl.constexpr
) -> None:
    """Writes the new keys and values whose positions are in `[begin, stop)`."""
    sequence, head = tile.sequence, tile.kv_head + tl.zeros([TOKENS], tl.int32)
    if call.rotary.pairs > 0:
        stop = tl.minimum(stop, call.rotary.positions)
    for first in range(bound(tl.maximum(begin, sequence.past)), bound(stop), TOKENS):
        position = first + tl.arange(0, TOKENS)
        row, live = sequence.first + position - sequence.past, position < stop
        starts = at.k + offset_of(call.strides.k, sequence.number, row, head)
        k = fetch(at, call, starts, call.strides.k[3], live, position, call.key)
        starts = at.v + offset_of(call.strides.v, sequence.number, row, head)
        v = load_heads(starts, call.strides.v[3], live, call.value)
        slots = slots_of(at, call, sequence, position, live)
        write(at, call, slots, head, turn(k, call.rotary, call.key), v)
    tl.debug_barrier()  # They are stored before any thread loads their block.


@triton.jit
def _repeated(q: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    """Up to a whole tile, whose further rows are never stored."""
    copies = tl.broadcast_to(q[None, :, :], [ROWS // q.shape[0], q.shape[0], q.shape[1]])
    return tl.reshape(copies, [ROWS, q.shape[1]])


@triton.jit
def run_piece(
    at: Tensors,
    call: Call,
    split: Split,
    tile: Tile,
    blocks: tl.tuple,
    team: Team,
    rank: tl.tensor,
    closing: tl.tensor | None,
) -> None:
    sequence, unturned = tile.sequence, fetch_queries(at, call, tile, split.partial_rows)
    begin, stop = blocks[0] * split.keys, tl.minimum(blocks[1] * split.keys, sequence.stop)
    if at.k is not None:
        _append(at, call, tile, begin, stop, split.appended)
    bad_page = lists_bad_page(
        at, call, sequence, tl.maximum(begin, sequence.begin), stop, IN_A_WARP
    )
    q = [_repeated(part, split.rows) for part in turn_queries(at, call, unturned)]
    state = attend(at, call, tile, q, blocks, sequence.faulty | bad_page, split.keys, closing)
    if team.size == 1:
        finish(at, call, tile, state)
    elif arrive(team, rank, state, split.partial_rows, split.partial_floats):
        finish(at, call, tile, merge(team, split, call.value.width))
