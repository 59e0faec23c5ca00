"""Rotation, append and attention for a few queries, in one launch.

A lane is one tile of one KV head's queries, in every sequence. The blocks of keys of all sequences
are laid end to end, and each worker of a lane takes an equal stretch of them:

    sequences  |0          |1|2    |3                     |
    workers    |0       |1       |2       |3       |4     |

A new key is written by the worker that then reads its block, so no worker waits for another.
Lanes of the same KV head write the same bytes, each before it reads them.
"""

import triton
import triton.language as tl

from tilewright.device.partition import divide
from tilewright.device.pdl import let_next_start, prefetch_rows
from tilewright.ops.attention.plan.problem import Tensors
from tilewright.ops.attention.portable.arguments import Call, Split
from tilewright.ops.attention.portable.cache import prefetch, slots_of
from tilewright.ops.attention.portable.invariant import work_by_segments
from tilewright.ops.attention.portable.merge import Team
from tilewright.ops.attention.portable.queries import Tile
from tilewright.ops.attention.portable.sequences import sequence_of
from tilewright.ops.attention.portable.stretches import (
    LEAD,
    awaited,
    blocks_of,
    lane_of,
    run_piece,
    stretch_of,
)

SHORT = tl.constexpr(4)  # blocks of a stretch whose first loads a second prefetch would hold up


@triton.jit
def _work(
    at: Tensors,
    length: tl.tensor,
    workspace: tl.tuple,
    call: Call,
    split: Split,
    DEPENDENT: tl.constexpr,
) -> None:
    worker, lane, number, kv_head = lane_of(call, split)
    partials = workspace[0] + (2 * lane * split.workers).to(tl.int64) * split.partial_floats
    counters = workspace[1] + lane * split.workers
    # With the wait in the loop, all that the compiler lifts out of that precedes it. But a large
    # batch then spills, and Triton before 3.9 cannot compile that form for AMD's cards.
    LATE: tl.constexpr = DEPENDENT and not split.scans_again
    if LATE:
        quota, step, last_step, index, start = lane * 0, lane * 0 - 1, lane * 0, lane * 0, lane * 0
    else:
        quota, step, last_step, index, start = awaited(at, length, call, split, worker, DEPENDENT)
    while step < last_step:
        if LATE and step < 0:
            quota, step, last_step, index, start = awaited(
                at, length, call, split, worker, DEPENDENT
            )
        if step < last_step:
            tile = Tile(sequence_of(at, length, call, index), kv_head, number * split.rows)
            first, count = blocks_of(at, split, tile.sequence)
            blocks = (first + step - start, first + tl.minimum(last_step - start, count))
            leader, last = divide(start, quota)[0], divide(start + count - 1, quota)[0]
            # A worker has two slots: for the tail of one sequence, and for the head of another.
            slots = partials + leader * split.partial_floats
            team = Team(slots, counters + leader, last + 1 - leader, split.workers)
            closing = last_step - step - LEAD
            run_piece(
                at, call, split, tile, blocks, team, worker - leader, closing if DEPENDENT else None
            )
            index, start = index + 1, start + count
            step = start


@triton.jit
def _prefetch(at: Tensors, length: tl.tensor, call: Call, split: Split) -> None:
    """The worker's first blocks and its rotation. The lengths may yet change, so it is a guess."""
    worker, _, _, kv_head = lane_of(call, split)
    stretch, sequence = stretch_of(at, length, call, split, worker)
    let_next_start(stretch.quota <= split.brief)
    block = blocks_of(at, split, sequence)[0] + stretch.step - stretch.start
    position, left = block * split.keys + tl.arange(0, split.keys), stretch.stop - stretch.step
    slots = slots_of(at, call, sequence, position, (position >= 0) & (left > 0))
    prefetch(at, call, slots, kv_head)
    if left > SHORT:
        position += split.keys
        prefetch(at, call, slots_of(at, call, sequence, position, position >= 0), kv_head)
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
    if split.segments is None:
        _work(at, length, workspace, call, split, DEPENDENT)
    else:
        work_by_segments(at, length, workspace, call, split, DEPENDENT)
