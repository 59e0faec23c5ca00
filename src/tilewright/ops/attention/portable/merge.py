"""Where the workers that share a sequence meet. As in `fixup.py`, the last to arrive finishes.

A partial is the attention over a worker's own keys, and after that its log-sum-exp, in float32.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from tilewright.ops.attention.portable.queries import NO_MAX, Softmax, inverse
from tilewright.runtime.triton.interpreter import bound


class Team(NamedTuple):
    """The workers `first` to `last` of a lane, which has its own partials and counters."""

    partials: tl.tensor
    counters: tl.tensor
    first: tl.tensor
    last: tl.tensor


@triton.jit
def _slot(team: Team, rank: tl.tensor, FLOATS: tl.constexpr) -> tl.tensor:
    """A worker has two slots: for the tail of one sequence, and for the head of another."""
    return team.partials + (2 * (team.first + rank) + tl.where(rank == 0, 1, 0)) * FLOATS


@triton.jit
def arrive(
    team: Team, worker: tl.tensor, state: Softmax, ROWS: tl.constexpr, FLOATS: tl.constexpr
) -> tl.tensor:
    """Stores the first `ROWS` rows as this worker's partial. True for the last of the team."""
    WIDTH: tl.constexpr = state.acc.shape[1]
    slot, row = _slot(team, worker - team.first, FLOATS), tl.arange(0, state.acc.shape[0])
    mean = state.acc * inverse(state.row_sum)[:, None]
    tl.store(slot + row[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :], mean, row[:, None] < ROWS)
    tl.store(slot + ROWS * WIDTH + row, state.row_max + tl.log2(state.row_sum), row < ROWS)
    tl.debug_barrier()  # Every thread has stored before one of them says so.
    counter = team.counters + team.first
    is_last = tl.atomic_add(counter, 1, sem="acq_rel") == team.last - team.first
    tl.store(counter, 0, is_last)
    return is_last


@triton.jit
def merge(
    team: Team, ROWS: tl.constexpr, WIDTH: tl.constexpr, FLOATS: tl.constexpr, AT_ONCE: tl.constexpr
) -> Softmax:
    """Adds up the partials in the workers' order, with the loads of `AT_ONCE` of them in flight."""
    row, channel = tl.arange(0, ROWS)[:, None], tl.arange(0, WIDTH)[None, :]
    row_max, row_sum = tl.full([ROWS, 1], NO_MAX, tl.float32), tl.zeros([ROWS, 1], tl.float32)
    acc, count = tl.zeros([ROWS, WIDTH], tl.float32), team.last + 1 - team.first
    for done in range(0, bound(count), AT_ONCE):
        means: tl.tuple = ()
        lses: tl.tuple = ()
        left, new_max = count - done + tl.zeros_like(row), row_max
        # Other SMs wrote these, so they are read past L1. All arithmetic needs the last loads,
        # or else ptxas would put some of it, with its waits, between them.
        for i in tl.static_range(AT_ONCE):
            pointers = _slot(team, done + i, FLOATS) + row * WIDTH + channel
            means += (tl.load(pointers, left > i, 0.0, cache_modifier=".cg"),)
        for i in tl.static_range(AT_ONCE):
            pointers = _slot(team, done + i, FLOATS) + ROWS * WIDTH + row
            lses += (tl.load(pointers, left > i, float("-inf"), cache_modifier=".cg"),)
            new_max = tl.maximum(new_max, lses[i])
        rescale = tl.exp2(row_max - new_max)
        row_max, row_sum, acc = new_max, row_sum * rescale, acc * rescale
        for i in tl.static_range(AT_ONCE):
            share = tl.exp2(lses[i] - row_max)
            row_sum, acc = row_sum + share, acc + share * means[i]
    return Softmax(tl.max(row_max, 1), tl.sum(row_sum, 1), acc)
