"""Where the partial sums of a shared tile meet.

Each worker stores its float32 partial and bumps the tile's counter. The last to arrive adds them up
in a fixed order and resets the counter. So nobody waits, no launch clears memory, and the bits do
not depend on who was last.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from tilewright.device.partition import Share, Work, sharer_of
from tilewright.planning.schedules import WorkItem
from tilewright.runtime.triton.interpreter import bound


class Fixup(NamedTuple):
    """The workspace and the counters, as seen by one of the `parts` teams of warps of a worker."""

    partials: tl.tensor
    counters: tl.tensor
    part: tl.tensor
    parts: tl.tensor
    floats: tl.tensor  # in one part's partial


@triton.jit
def slot(fixup: Fixup, sharer: tl.tensor, first: tl.tensor) -> tl.tensor:
    """A worker has two slots: for the tail of one tile, and for the head of another."""
    index = (2 * sharer + (sharer == first).to(tl.int32)) * fixup.parts + fixup.part
    return fixup.partials + index.to(tl.int64) * fixup.floats


@triton.jit
def fix_up(
    acc: tl.tuple,
    fixup: Fixup,
    work: Work,
    share: Share,
    item: WorkItem,
    context: tl.core.base_value,
    SAVE: tl.constexpr,
    ADD: tl.constexpr,
) -> tuple[tuple[tl.tensor, ...], tl.tensor]:
    """The tile's sums, and whether they are complete, so that the caller has to finish the tile.

    `SAVE(acc, slot, context)` stores a partial, and `ADD(acc, slot, context)` adds a stored one.
    """
    complete = item.k_end - item.k_begin == work.grid.steps
    if not complete:
        me = share.worker - work.partition.first_sharer
        first = sharer_of(work, item.tile, 0)
        last = sharer_of(work, item.tile, work.grid.steps - 1)
        counter = fixup.counters + first * fixup.parts + fixup.part
        if (me == last) & (share.items > 1):  # The others have most likely been here already.
            complete = tl.atomic_add(counter, 0, sem="acquire") == last - first
        if not complete:
            SAVE(acc, slot(fixup, me, first), context)
            tl.debug_barrier()  # Every thread has stored before one of them says so.
            complete = tl.atomic_add(counter, 1, sem="acq_rel") == last - first
        if complete:
            tl.store(counter, 0)
            # The order is last to first. Its first two terms commute, so either may stay in place.
            stays = me >= last - 1
            acc = [tl.where(stays, total, 0) for total in acc]
            for back in range(bound(last - first + 1)):
                if (last - back != me) | (not stays):
                    acc = ADD(acc, slot(fixup, last - back, first), context)
    return acc, complete
