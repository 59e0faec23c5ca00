"""Decoding whose bits do not depend on the batch.

A sequence's blocks are cut into segments by its own length alone. The workers take equal stretches
as in `decode.py`, and each runs the segments that start in its stretch, one by one:

    segments   |0  |1  |2  |0|0  |1 |0    |1    |2    |3    |
    workers    |0       |1       |2       |3       |4       |

So the batch decides only who works out a partial, and not what is in it.
"""

import triton
import triton.language as tl

from tilewright.device.partition import divide
from tilewright.ops.attention.plan.problem import Tensors
from tilewright.ops.attention.portable.arguments import Call, Split
from tilewright.ops.attention.portable.merge import Team
from tilewright.ops.attention.portable.queries import Tile
from tilewright.ops.attention.portable.sequences import sequence_of
from tilewright.ops.attention.portable.stretches import LEAD, awaited, blocks_of, lane_of, run_piece


@triton.jit
def _place_of(
    call: Call, split: Split, index: tl.tensor, first: tl.tensor, last: tl.tensor
) -> tl.tensor:
    """For the partials of a sequence whose segments the workers `first` to `last` run.

    In a large batch each worker has two places: for the sequences that it ends, and for its last.
    """
    return tl.where(
        call.batch <= 2 * split.workers, index, 2 * first + tl.where(first < last, 1, 0)
    )


@triton.jit
def work_by_segments(
    at: Tensors,
    length: tl.tensor,
    workspace: tl.tuple,
    call: Call,
    split: Split,
    DEPENDENT: tl.constexpr,
) -> None:
    worker, lane, number, kv_head = lane_of(call, split)
    quota, step, last_step, index, start = awaited(at, length, call, split, worker, DEPENDENT)
    while step < last_step:
        tile = Tile(sequence_of(at, length, call, index), kv_head, number * split.rows)
        first, count = blocks_of(at, split, tile.sequence)
        span = divide(count + split.segments - 1, split.segments)[0]
        span = tl.maximum(span, split.least_blocks)
        segments, rank = divide(count + span - 1, span)[0], divide(step - start + span - 1, span)[0]
        if (rank < segments) & (start + rank * span < last_step):
            last = divide(start + (segments - 1) * span, quota)[0]
            place = (
                _place_of(call, split, index, divide(start, quota)[0], last) * split.lanes + lane
            )
            partials = workspace[0] + (place * split.slots).to(tl.int64) * split.partial_floats
            team = Team(partials, workspace[1] + place, segments, rank * 0)
            blocks = (first + rank * span, first + tl.minimum(rank * span + span, count))
            closing = last_step - start - rank * span - LEAD
            run_piece(at, call, split, tile, blocks, team, rank, closing if DEPENDENT else None)
        step = start + tl.minimum(rank * span + span, count)
        if step == start + count:
            index, start = index + 1, step
