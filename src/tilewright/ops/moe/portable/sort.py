"""Sorts the pairs of a token and an expert by expert, and keeps their order within each.

Each program takes a stretch of the pairs. With several, one launch counts and a second places.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from tilewright.device.groups import list_tiles
from tilewright.device.pairs import Pairs, experts_of, load_pairs
from tilewright.device.pdl import await_inputs
from tilewright.runtime.triton.interpreter import bound, widen


class Sorted(NamedTuple):
    places: tl.tensor  # for each pair its sorted row, or -1
    tokens: tl.tensor  # for each sorted row
    weights: tl.tensor  # likewise
    pairs: tl.tensor | None  # likewise, for experts that train
    tables: tuple[tl.tensor, ...]  # of tiles, for each product


@triton.jit
def histogram(experts: tl.tensor, EXPERTS: tl.constexpr) -> tl.tensor:
    return tl.histogram(tl.maximum(experts, 0), EXPERTS, experts >= 0)


@triton.jit
def count_stretch(
    ids: tl.tensor, expert_map: tl.tensor, pairs: Pairs, STEP: tl.constexpr, EXPERTS: tl.constexpr
) -> tl.tensor:
    counts, first = tl.zeros([EXPERTS], tl.int32), tl.program_id(0) * pairs.stretch
    for start in range(bound(first), bound(first + pairs.stretch), STEP):
        counts += histogram(experts_of(ids, expert_map, pairs, start + tl.arange(0, STEP)), EXPERTS)
    return counts


@triton.jit
def tilewright_count_pairs(
    ids: tl.tensor,
    expert_map: tl.tensor,
    counts: tl.tensor,
    pairs: Pairs,
    STEP: tl.constexpr,
    EXPERTS: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    await_inputs(DEPENDENT)
    at = counts + tl.program_id(0) * EXPERTS + tl.arange(0, EXPERTS)
    tl.store(at, count_stretch(ids, expert_map, pairs, STEP, EXPERTS))


@triton.jit
def add_counts(counts: tl.tensor, EXPERTS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """Those of all stretches, and of the ones before this program's."""
    AT_ONCE: tl.constexpr = 8192 // EXPERTS if EXPERTS > 128 else 64
    total, before = tl.zeros([EXPERTS], tl.int32), tl.zeros([EXPERTS], tl.int32)
    for first in range(0, bound(tl.num_programs(0)), AT_ONCE):
        stretches = first + tl.arange(0, AT_ONCE)[:, None]
        at = counts + stretches * EXPERTS + tl.arange(0, EXPERTS)[None, :]
        some = tl.load(at, stretches < tl.num_programs(0), 0)
        total += tl.sum(some, 0)
        before += tl.sum(tl.where(stretches < tl.program_id(0), some, 0), 0)
    return total, before


@triton.jit
def tilewright_sort_pairs(
    ids: tl.tensor,
    expert_map: tl.tensor,
    counts: tl.tensor,
    weights: tl.tensor,
    out: Sorted,
    pairs: Pairs,
    heights: tl.tuple,
    repeats: tl.tensor,
    STEP: tl.constexpr,
    EXPERTS: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """`counts` is None where there is one program. `repeats` pairs in a run share an input row.

    A table whose height is None gets the end of each expert's rows, instead of tiles.
    """
    await_inputs(DEPENDENT)
    if counts is None:
        total, before = count_stretch(ids, expert_map, pairs, STEP, EXPERTS), 0
    else:
        total, before = add_counts(counts, EXPERTS)
    starts = tl.cumsum(total, 0) - total
    for i in tl.static_range(len(heights)):
        if heights[i] is not None:
            list_tiles(out.tables[i], heights[i], starts, total)
        elif tl.program_id(0) == 0:
            every = tl.arange(0, EXPERTS)
            tl.store(out.tables[i] + every, starts + total, every < pairs.experts)
    free, first, lanes = starts + before, tl.program_id(0) * pairs.stretch, tl.arange(0, STEP)
    for start in range(bound(first), bound(first + pairs.stretch), STEP):
        at = start + lanes
        experts = experts_of(ids, expert_map, pairs, at)
        weight = widen(load_pairs(weights, pairs.weights, pairs, at))
        earlier = (experts[:, None] == experts[None, :]) & (lanes[:, None] < lanes[None, :])
        rows = tl.gather(free, tl.maximum(experts, 0), 0) + tl.sum(earlier.to(tl.int32), 0)
        tl.store(out.places + at, tl.where(experts >= 0, rows, -1), at < pairs.count)
        tl.store(out.tokens + rows, at // repeats, experts >= 0)
        tl.store(out.weights + rows, weight, experts >= 0)
        if out.pairs is not None:
            tl.store(out.pairs + rows, at, experts >= 0)
        free += histogram(experts, EXPERTS)
