"""Where the workers that share a sequence meet. As in `handover.py`, the last to arrive finishes.

A partial is the attention over a worker's own keys, and after that its log-sum-exp, in float32.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from tilewright.ops.attention.portable.queries import NO_PEAK, Sums, inverse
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
    team: Team, worker: tl.tensor, sums: Sums, ROWS: tl.constexpr, FLOATS: tl.constexpr
) -> tl.tensor:
    """Stores the first `ROWS` rows as this worker's partial. True for the last of the team."""
    WIDTH: tl.constexpr = sums.mix.shape[1]
    slot, row = _slot(team, worker - team.first, FLOATS), tl.arange(0, sums.mix.shape[0])
    mean = sums.mix * inverse(sums.weight)[:, None]
    tl.store(slot + row[:, None] * WIDTH + tl.arange(0, WIDTH)[None, :], mean, row[:, None] < ROWS)
    tl.store(slot + ROWS * WIDTH + row, sums.peak + tl.log2(sums.weight), row < ROWS)
    tl.debug_barrier()  # Every thread has stored before one of them says so.
    counter = team.counters + team.first
    is_last = tl.atomic_add(counter, 1, sem="acq_rel") == team.last - team.first
    tl.store(counter, 0, is_last)
    return is_last


@triton.jit
def merge(
    team: Team, ROWS: tl.constexpr, WIDTH: tl.constexpr, FLOATS: tl.constexpr, AT_ONCE: tl.constexpr
) -> Sums:
    """Adds up the partials in the workers' order, with the loads of `AT_ONCE` of them in flight."""
    row, channel = tl.arange(0, ROWS)[:, None], tl.arange(0, WIDTH)[None, :]
    peak, weight = tl.full([ROWS, 1], NO_PEAK, tl.float32), tl.zeros([ROWS, 1], tl.float32)
    mix, count = tl.zeros([ROWS, WIDTH], tl.float32), team.last + 1 - team.first
    for done in range(0, bound(count), AT_ONCE):
        means: tl.tuple = ()
        lses: tl.tuple = ()
        left, higher = count - done + tl.zeros_like(row), peak
        # Other SMs wrote these, so they are read past L1. All arithmetic needs the last loads,
        # or else ptxas would put some of it, with its waits, between them.
        for i in tl.static_range(AT_ONCE):
            pointers = _slot(team, done + i, FLOATS) + row * WIDTH + channel
            means += (tl.load(pointers, left > i, 0.0, cache_modifier=".cg"),)
        for i in tl.static_range(AT_ONCE):
            pointers = _slot(team, done + i, FLOATS) + ROWS * WIDTH + row
            lses += (tl.load(pointers, left > i, float("-inf"), cache_modifier=".cg"),)
            higher = tl.maximum(higher, lses[i])
        fade = tl.exp2(peak - higher)
        peak, weight, mix = higher, weight * fade, mix * fade
        for i in tl.static_range(AT_ONCE):
            share = tl.exp2(lses[i] - peak)
            weight, mix = weight + share, mix + share * means[i]
    return Sums(tl.max(peak, 1), tl.sum(weight, 1), mix)
