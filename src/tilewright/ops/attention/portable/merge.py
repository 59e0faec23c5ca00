"""Where the workers that share a sequence meet. As in `fixup.py`, the last to arrive finishes.

A partial is the attention over a worker's own keys, and after that its log-sum-exp, in float32.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from tilewright.device.softmax import NO_MAX, inverse
from tilewright.ops.attention.portable.arguments import Split
from tilewright.ops.attention.portable.queries import Softmax
from tilewright.runtime.triton.interpreter import bound, fma


class Team(NamedTuple):
    """Those who share a tile's keys. Their partials lie side by side, but for the first."""

    partials: tl.tensor
    counter: tl.tensor
    size: tl.tensor
    first_slot: tl.tensor


@triton.jit
def _slot(team: Team, rank: tl.tensor, FLOATS: tl.constexpr) -> tl.tensor:
    return team.partials + tl.where(rank == 0, team.first_slot, rank) * FLOATS


@triton.jit
def arrive(
    team: Team, rank: tl.tensor, state: Softmax, ROWS: tl.constexpr, FLOATS: tl.constexpr
) -> tl.tensor:
    """Stores the first `ROWS` rows as this worker's partial. True for the last of the team."""
    WIDTH: tl.constexpr = state.acc.shape[1]
    slot, row = _slot(team, rank, FLOATS), tl.arange(0, state.acc.shape[0])
    mean = state.acc * inverse(state.row_sum)[:, None]
    tl.store(slot + row[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :], mean, row[:, None] < ROWS)
    tl.store(slot + ROWS * WIDTH + row, state.row_max + tl.log2(state.row_sum), row < ROWS)
    tl.debug_barrier()  # Every thread has stored before one of them says so.
    is_last = tl.atomic_add(team.counter, 1, sem="acq_rel") == team.size - 1
    tl.store(team.counter, 0, is_last)
    return is_last


@triton.jit
def merge(team: Team, split: Split, WIDTH: tl.constexpr) -> Softmax:
    """Adds up the partials in the order of their keys, with the loads of several in flight.

    Segments are added one by one, so that the bits do not depend on how many those are.
    """
    ROWS: tl.constexpr = split.partial_rows
    FLOATS: tl.constexpr = split.partial_floats
    AT_ONCE: tl.constexpr = split.merged
    row, channel = tl.arange(0, ROWS)[:, None], tl.arange(0, WIDTH)[None, :]
    row_max, row_sum = tl.full([ROWS, 1], NO_MAX, tl.float32), tl.zeros([ROWS, 1], tl.float32)
    acc, count = tl.zeros([ROWS, WIDTH], tl.float32), team.size
    for done in range(0, bound(count), AT_ONCE):
        means: tl.tuple = ()
        lses: tl.tuple = ()
        left, new_max = count - done + tl.zeros_like(row), row_max
        # Other SMs wrote these, so they are read past L1. All arithmetic needs the last loads,
        # or else ptxas would put some of it, with its waits, between them.
        first, others = _slot(team, done, FLOATS), team.partials + done * FLOATS
        for i in tl.static_range(AT_ONCE):
            pointers = (others if i else first) + (row * WIDTH + channel) + i * FLOATS
            means += (tl.load(pointers, left > i, 0.0, cache_modifier=".cg"),)
        for i in tl.static_range(AT_ONCE):
            pointers = (others if i else first) + row + (ROWS * WIDTH + i * FLOATS)
            lses += (tl.load(pointers, left > i, float("-inf"), cache_modifier=".cg"),)
            new_max = tl.maximum(new_max, lses[i])
        for i in tl.static_range(AT_ONCE):
            if split.segments is not None:
                new_max = tl.maximum(row_max, lses[i])
            share = tl.exp2(lses[i] - new_max)
            if i == 0 or split.segments is not None:
                rescale = tl.exp2(row_max - new_max)
                row_max, row_sum, acc = new_max, fma(row_sum, rescale, share), acc * rescale
            else:
                row_sum += share
            acc = fma(tl.broadcast_to(share, acc.shape), means[i], acc)
    return Softmax(tl.max(row_max, 1), tl.sum(row_sum, 1), acc)
