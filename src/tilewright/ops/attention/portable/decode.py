"""Rotation, append and attention for a few queries, in one launch.

A lane is one tile of one KV head's queries, in every sequence. The blocks of keys of all sequences
are laid end to end, and each worker of a lane takes an equal stretch of them:

    sequences  |0          |1|2    |3                     |
    workers    |0       |1       |2       |3       |4     |

A new key is written by the worker that then reads its block, so no worker waits for another.
Lanes of the same KV head write the same bytes, each before it reads them.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from tilewright.device.partition import divide
from tilewright.device.pdl import await_inputs, let_next_start, prefetch_rows
from tilewright.ops.attention.plan.problem import Tensors
from tilewright.ops.attention.portable.arguments import Call
from tilewright.ops.attention.portable.cache import lists_bad_page, prefetch, slots_of, write
from tilewright.ops.attention.portable.heads import fetch, load_heads, offset_of, turn
from tilewright.ops.attention.portable.merge import Team, arrive, merge
from tilewright.ops.attention.portable.queries import (
    Softmax,
    Tile,
    fetch_queries,
    finish,
    settle_packing,
)
from tilewright.ops.attention.portable.sequences import Sequence, sequence_of
from tilewright.ops.attention.portable.softmax import attend
from tilewright.runtime.triton.interpreter import bound, narrow

LEAD = tl.constexpr(3)  # blocks that a worker has left when the next kernel may start


class Split(NamedTuple):
    lanes: tl.tensor
    workers: tl.tensor  # of a lane
    least_blocks: tl.tensor  # that a worker takes
    brief: tl.tensor  # the largest quota with which the next kernel starts before this one's wait
    rows: tl.constexpr  # of a tile
    keys: tl.constexpr  # of a block
    scan: tl.constexpr  # sequences whose lengths are read at a time
    appended: tl.constexpr  # tokens that are written at a time
    partial_rows: tl.constexpr
    partial_floats: tl.constexpr
    merged: tl.constexpr  # partials that are read at a time


@triton.jit
def _blocks_of(at: Tensors, sequence: Sequence, KEYS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The first and how many. An empty sequence has one too, so that someone writes its result."""
    begin = sequence.begin
    if at.k is not None:  # A new key is written even if it is outside every window.
        begin = tl.minimum(begin, tl.maximum(sequence.past, 0))
    first = begin // KEYS
    return first, tl.maximum(tl.cdiv(sequence.stop, KEYS) - first, 1)


@triton.jit
def _block_counts(
    at: Tensors, length: tl.tensor, call: Call, split: Split, chunk: tl.tensor
) -> tl.tensor:
    index = chunk + tl.arange(0, split.scan)
    sequences = sequence_of(at, length, call, tl.minimum(index, call.batch - 1))
    return tl.where(index < call.batch, _blocks_of(at, sequences, split.keys)[1], 0)


@triton.jit
def _quota(at: Tensors, length: tl.tensor, call: Call, split: Split) -> tuple[tl.tensor, tl.tensor]:
    """The blocks of one worker, and of all."""
    counts = tl.zeros([split.scan], tl.int32)
    for chunk in range(0, bound(call.batch), split.scan):
        counts += _block_counts(at, length, call, split, chunk)
    total = tl.sum(counts)
    # A round of merging takes about as long as a block. At this quota there are as many of each.
    balanced = tl.sqrt(total.to(tl.float32) / (call.batch * split.merged)).to(tl.int32)
    even = divide(total + split.workers - 1, split.workers)[0]
    return tl.maximum(even, tl.maximum(balanced, split.least_blocks)), total


@triton.jit
def _find(
    at: Tensors, length: tl.tensor, call: Call, split: Split, step: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The sequence in which the `step`th of all blocks lies, and the step at which that starts."""
    index, start, passed = step * 0, step * 0, step * 0
    if split.scan > 1:
        for chunk in range(0, bound(call.batch), split.scan):
            counts = _block_counts(at, length, call, split, chunk)
            before = passed + tl.cumsum(counts, 0) <= step
            index += tl.sum(before.to(tl.int32))
            start += tl.sum(tl.where(before, counts, 0))
            passed += tl.sum(counts)
    return index, start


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
        k = fetch(at, call, starts, call.strides.k[3], live, position)
        starts = at.v + offset_of(call.strides.v, sequence.number, row, head)
        v = load_heads(starts, call.strides.v[3], live, call.value)
        write(at, call, slots_of(at, call, sequence, position, live), head, turn(k, call.rotary), v)
    tl.debug_barrier()  # They are stored before any thread loads their block.


@triton.jit
def _run_item(
    at: Tensors, call: Call, split: Split, tile: Tile, blocks: tl.tuple, closing: tl.tensor | None
) -> Softmax:
    sequence, unturned = tile.sequence, fetch_queries(at, call, tile, split.rows)
    begin, stop = blocks[0] * split.keys, tl.minimum(blocks[1] * split.keys, sequence.stop)
    if at.k is not None:
        _append(at, call, tile, begin, stop, split.appended)
    bad_page = lists_bad_page(at, call, sequence, tl.maximum(begin, sequence.begin), stop)
    q = narrow(turn(unturned, call.rotary), at.q.dtype.element_ty)
    return attend(at, call, tile, q, blocks, sequence.faulty | bad_page, split.keys, closing)


@triton.jit
def _work(
    at: Tensors,
    length: tl.tensor,
    workspace: tl.tuple,
    call: Call,
    split: Split,
    DEPENDENT: tl.constexpr,
) -> None:
    # The heads of a token lie side by side, so programs side by side take the same blocks.
    worker, lane = divide(tl.program_id(0), split.lanes)
    number, kv_head = divide(lane, call.kv_heads)
    partials = workspace[0] + (2 * lane * split.workers).to(tl.int64) * split.partial_floats
    counters = workspace[1] + lane * split.workers
    quota, total = _quota(at, length, call, split)
    step, last_step = worker * quota, tl.minimum(worker * quota + quota, total)
    index, start = _find(at, length, call, split, step)
    while step < last_step:
        tile = Tile(sequence_of(at, length, call, index), kv_head, number * split.rows)
        first, count = _blocks_of(at, tile.sequence, split.keys)
        blocks = (first + step - start, first + tl.minimum(last_step - start, count))
        state = _run_item(
            at, call, split, tile, blocks, last_step - step - LEAD if DEPENDENT else None
        )
        team = Team(
            partials, counters, divide(start, quota)[0], divide(start + count - 1, quota)[0]
        )
        if team.first == team.last:
            finish(at, call, tile, state)
        elif arrive(team, worker, state, split.partial_rows, split.partial_floats):
            whole = merge(
                team, split.partial_rows, call.value.width, split.partial_floats, split.merged
            )
            finish(at, call, tile, whole)
        index, start = index + 1, start + count
        step = start


@triton.jit
def _prefetch(at: Tensors, length: tl.tensor, call: Call, split: Split) -> None:
    """The worker's first block and its rotation. The lengths may yet change, so it is a guess."""
    worker, lane = divide(tl.program_id(0), split.lanes)
    quota, total = _quota(at, length, call, split)
    let_next_start(quota <= split.brief)
    step = worker * quota
    index, start = _find(at, length, call, split, step)
    sequence = sequence_of(at, length, call, tl.minimum(index, call.batch - 1))
    block = _blocks_of(at, sequence, split.keys)[0] + step - start
    position = block * split.keys + tl.arange(0, split.keys)
    slots = slots_of(at, call, sequence, position, (position >= 0) & (step < total))
    prefetch(at, call, slots, divide(lane, call.kv_heads)[1])
    if call.rotary.pairs > 0:
        row, known = sequence.past.to(tl.int64), sequence.past.to(tl.uint32) < call.rotary.positions
        cos, sin = at.cos + row * call.strides.cos[0], at.sin + row * call.strides.sin[0]
        prefetch_rows(cos, call.strides.cos[1], known, call.rotary.pairs, call.key.width)
        prefetch_rows(sin, call.strides.sin[1], known, call.rotary.pairs, call.key.width)


@triton.jit
def tilewright_decode(
    at: Tensors,
    length: tl.tensor,
    workspace: tl.tuple,
    call: Call,
    split: Split,
    DEPENDENT: tl.constexpr,
) -> None:
    if DEPENDENT:  # L1 must not keep what is read before the wait.
        _prefetch(at, length, Call(*call[:-1], tl.constexpr(".cg")), split)
    await_inputs(DEPENDENT, "later")
    if at.starts is None or settle_packing(at, call):
        _work(at, length, workspace, call, split, DEPENDENT)
