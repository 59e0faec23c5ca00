"""Adds up the partials of the tiles that the Hopper kernel's workers have shared.

A partial is the attention over an item's keys, and after that its log-sum-exp, in float32. Each
has some programs, which take their part of its tile through all the tile's partials. So however
many share a tile, a program reads the same amount.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from tilewright.device.pdl import await_inputs
from tilewright.device.softmax import LOG2_E, NO_MAX, inverse
from tilewright.ops.attention.plan.hopper.work import Item, Lists
from tilewright.ops.attention.plan.problem import Tensors
from tilewright.ops.attention.portable.heads import offset_of
from tilewright.ops.attention.portable.schedule import FIELDS
from tilewright.runtime.triton.interpreter import bound, narrow

RUN = tl.constexpr(32)  # channels of one row that stay together


class Partials(NamedTuple):
    workers: tl.tensor
    rows: tl.constexpr
    width: tl.constexpr
    size: tl.constexpr  # of a head
    heads: tl.constexpr  # of one token in a tile
    group: tl.constexpr
    programs: tl.constexpr  # for each


@triton.jit
def _gathered(
    lists: Lists,
    shape: Partials,
    size: tl.tensor,
    leader: tl.tensor,
    run: tl.tensor,
    live: tl.tensor,
    ABREAST: tl.constexpr,
    AT_ONCE: tl.constexpr,
) -> tl.tuple:
    """The maxima, sums and weighted means of some runs, over all of a tile's partials.

    Threads take `ABREAST` partials side by side, and meet only at the end. Each has the loads of
    `AT_ONCE` in flight.
    """
    RUNS: tl.constexpr = run.shape[0]
    row_max = tl.full([ABREAST, RUNS, 1], NO_MAX, tl.float32)
    row_sum, acc = tl.zeros_like(row_max), tl.zeros([ABREAST, RUNS, RUN], tl.float32)
    for done in range(0, bound(size), ABREAST * AT_ONCE):
        means: tl.tuple = ()
        lses: tl.tuple = ()
        new_max = row_max
        for i in tl.static_range(AT_ONCE):
            rank = tl.arange(0, ABREAST)[:, None, None] + done + i * ABREAST
            slot, mask = leader + tl.where(rank > 0, rank, shape.workers), (rank < size) & live
            starts = lists.partials + slot * (shape.rows * (shape.width + 1))
            means += (tl.load(starts + run * RUN + tl.arange(0, RUN)[None, :], mask, 0.0),)
            starts += shape.rows * shape.width
            lses += (tl.load(starts + run // (shape.width // RUN), mask, float("-inf")),)
            new_max = tl.maximum(new_max, lses[i])
        rescale = tl.exp2(row_max - new_max)
        row_max, row_sum, acc = new_max, row_sum * rescale, acc * rescale
        for i in tl.static_range(AT_ONCE):
            share = tl.exp2(lses[i] - row_max)
            row_sum, acc = row_sum + share, acc + share * means[i]
    top = tl.max(row_max, 0)
    rescale = tl.exp2(row_max - top)
    return top, tl.sum(row_sum * rescale, 0), tl.sum(acc * rescale, 0)


@triton.jit
def _add_up(
    at: Tensors,
    lists: Lists,
    strides: Tensors,
    shape: Partials,
    item: Item,
    leader: tl.tensor,
    part: tl.tensor,
    ABREAST: tl.constexpr,
    AT_ONCE: tl.constexpr,
    RUNS: tl.constexpr,
) -> None:
    ACROSS: tl.constexpr = shape.width // RUN
    runs = item.tokens * shape.heads * ACROSS
    each = tl.cdiv(runs, item.size * shape.programs)
    begin, end = part * each, tl.minimum(part * each + each, runs)
    for first in range(bound(begin), bound(end), RUNS):
        run = first + tl.arange(0, RUNS)[:, None]
        row, channel = run // ACROSS, run % ACROSS * RUN + tl.arange(0, RUN)[None, :]
        token, head = item.row + row // shape.heads, item.head + row % shape.heads
        live = (run < end) & (head < (item.kv_head + 1) * shape.group)
        row_max, row_sum, acc = _gathered(
            lists, shape, item.size, leader, run, live, ABREAST, AT_ONCE
        )
        out = narrow(acc * inverse(row_sum), at.out.dtype.element_ty)
        starts = at.out + offset_of(strides.out, item.sequence, token, head)
        tl.store(starts + channel, out, live & (channel < shape.size))
        if at.lse is not None:
            starts = at.lse + offset_of(strides.lse, item.sequence, token, head)
            tl.store(starts, (row_max + tl.log2(row_sum)) / LOG2_E, live & (run % ACROSS == 0))


@triton.jit
def tilewright_combine(
    at: Tensors, lists: Lists, strides: Tensors, shape: Partials, DEPENDENT: tl.constexpr
) -> None:
    """A worker has two slots: for the tail of one tile, and for the head of another.

    A tail is its worker's first item. A head is known by the tail that the next worker has.
    """
    slot, part = tl.program_id(0) // shape.programs, tl.program_id(0) % shape.programs
    is_head = (slot >= shape.workers).to(tl.int32)
    entry = slot + is_head * (1 - shape.workers)
    # The schedule ended before the kernel ahead let this one start, so its items need no wait.
    fields: tl.tuple = ()
    for i in tl.static_range(FIELDS):
        fields += (tl.load(lists.items + entry * FIELDS + i, cache_modifier=".cg"),)
    item = Item(*fields)
    has_partial = tl.where(is_head > 0, item.rank == 1, item.rank > 0)
    # Those with no work make room, but for one that holds the next kernel back.
    if has_partial | (tl.program_id(0) == 0):
        await_inputs(DEPENDENT)
    if has_partial:
        leader, part = entry - item.rank, (item.rank - is_head) * shape.programs + part
        if item.size <= 4:
            _add_up(at, lists, strides, shape, item, leader, part, 1, 4, 64)
        elif item.size <= 16:
            _add_up(at, lists, strides, shape, item, leader, part, 1, 8, 32)
        elif item.size <= 64:
            _add_up(at, lists, strides, shape, item, leader, part, 4, 8, 8)
        else:
            _add_up(at, lists, strides, shape, item, leader, part, 16, 9, 1)
