"""The Hopper pipeline for 16-bit operands: TMA fills a stage, and `wgmma` reads it in place."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tilewright.device.hopper import ptx
from tilewright.ops.gemm.hopper import ring, wgmma
from tilewright.ops.gemm.hopper.regions import Corner
from tilewright.ops.gemm.hopper.ring import Cursor, Shape
from tilewright.planning.schedules import WorkItem
from tilewright.runtime.triton.v3_8 import inline_asm


class Rows(NamedTuple):
    """The rows of MMA-M or MMA-N that one CTA multiplies, and the CTAs that have the same."""

    batch: gl.tensor
    first: gl.tensor
    count: gl.tensor
    end: gl.tensor  # of the whole operand
    ctas: gl.tensor  # as a bit mask, or 0 for this one alone
    bits: gl.tensor  # the logarithm of their number
    coord: gl.tensor  # this one's place among them


class Feed(NamedTuple):
    """One CTA's loads of an operand: a box in each slab, which it sends to all of `ctas`."""

    tensor_map: gl.tensor
    batch: gl.tensor
    row: gl.tensor
    line: gl.tensor  # where the box lies in a slab
    slab_lines: gl.tensor
    slabs: gl.tensor  # unless its rows lie along K. For an expert's, the boxes in each slab.
    ctas: gl.tensor  # as `tma_load` takes them
    landing_bytes: gl.tensor  # in each stage, from all of them
    evict_first: gl.tensor


@gluon.jit
def feed_of(
    tensor_map: gl.tensor, rows: Rows, shape: Shape, SIDE: gl.constexpr, CFG: gl.constexpr
) -> Feed:
    """TMA makes up zeros several times slower than it loads, so rows past the end are left out.

    The next map has the box of the one slice that the end cuts. What the stage holds in those
    rows reaches only sums that are never stored.
    """
    present, ctas = gl.minimum(gl.maximum(rows.end - rows.first, 0), rows.count), rows.ctas
    if CFG.grouped == SIDE:
        row, line, slab_lines = rows.first, 0, CFG.lines(SIDE)
        slabs = 0 if CFG.gathered else gl.cdiv(present, CFG.strip)
        present = slabs * CFG.strip
    elif CFG.along_k(SIDE):
        lines = rows.count >> rows.bits
        line = lines * rows.coord
        tensor_map = gl.where(line + lines <= present, tensor_map, tensor_map + ptx.MAP_BYTES)
        row, slab_lines = rows.first + line, rows.count
        slabs, ctas = 0, gl.where(line < present, ctas, -1)
    else:
        line = (CFG.tile.k >> rows.bits) * rows.coord
        row, slab_lines, slabs = rows.first, CFG.tile.k, (present + 63) >> 6
        present = slabs * 64
    evict_first = shape.evict_first if CFG.b_side == SIDE else 0
    landing_bytes = present * CFG.tile.row_bytes(SIDE) + CFG.riding_bytes * (SIDE == "m")
    return Feed(
        tensor_map, rows.batch, row, line, slab_lines, slabs, ctas, landing_bytes, evict_first
    )


@gluon.jit
def box(
    feed: Feed, k: gl.tensor, slab: gl.tensor, SIDE: gl.constexpr, CFG: gl.constexpr
) -> gl.tuple:
    word = k // (CFG.tile.k * 2 // CFG.tile.row_bytes(SIDE)) + slab * 64
    if CFG.gated == SIDE:  # The map deals out 8 gate rows, then their 8 up rows, and so on.
        return (word, 0, 0, feed.row >> 4, feed.batch)[: 4 if CFG.grouped == "" else 5]
    elif CFG.along_k(SIDE):
        return word, feed.row, feed.batch
    else:
        return feed.row + slab * 64, k + feed.line, feed.batch


@gluon.jit
def load(
    feed: Feed,
    k: gl.tensor,
    into: gl.tensor,
    full: gl.tensor,
    SIDE: gl.constexpr,
    CFG: gl.constexpr,
) -> None:
    """Start one step's loads. Without `into`, they go only as far as L2."""
    LINE_BYTES: gl.constexpr = CFG.tile.line_bytes(SIDE)
    if CFG.grouped == SIDE:
        for strip in range(feed.slabs):
            for slab in range(CFG.tile.k // 64):
                line = slab * feed.slab_lines + strip * CFG.strip
                at = (k + slab * 64, feed.row + strip * CFG.strip, feed.batch)
                ptx.tma_load(feed.tensor_map, at, into + line * 128, full, 0, 0)
    elif into is not None or feed.ctas >= 0:
        for slab in range(
            CFG.tile.row_bytes(SIDE) // LINE_BYTES if CFG.along_k(SIDE) else feed.slabs
        ):
            if CFG.gathered and not CFG.along_k(SIDE):  # Unrolled, it makes the loader spill.
                inline_asm('.pragma "nounroll";')
            at = box(feed, k, slab, SIDE, CFG)
            if into is None:
                ptx.tma_prefetch(feed.tensor_map, at, feed.evict_first)
            else:
                line = slab * feed.slab_lines + feed.line
                ptx.tma_load(
                    feed.tensor_map, at, into + line * LINE_BYTES, full, feed.ctas, feed.evict_first
                )


@gluon.jit
def fill(
    mma_m: Feed, mma_n: Feed, k: gl.tensor, stage: gl.tensor, full: gl.tensor, CFG: gl.constexpr
) -> None:
    ptx.barrier_expect(full, mma_m.landing_bytes + mma_n.landing_bytes, ptx.elected())
    load(mma_m, k, stage, full, "m", CFG)
    load(mma_n, k, stage + CFG.tile.m_bytes, full, "n", CFG)


@gluon.jit
def multiply(
    sources: gl.tuple,
    shape: Shape,
    cursor: Cursor,
    item: WorkItem,
    corner: Corner,
    group: gl.tensor,
    CFG: gl.constexpr,
) -> tuple[wgmma.Acc, Cursor]:
    """The main loop. One step's products run while the next step's are issued."""
    # Not `cursor.stage`: Triton takes a variable for constant if it starts as what it is set to.
    acc, previous = wgmma.zeros(CFG), 0
    steps = item.k_end - item.k_begin
    gl.assume(steps > 0)
    for step in range(steps):
        ptx.barrier_wait(ring.barrier_at(ring.FULL + cursor.stage, CFG), cursor.phase)
        ring.show_to_wgmma(CFG)
        stage = ring.operands_at(shape, cursor.stage, CFG)
        acc = wgmma.issue_step(acc, stage, group * CFG.tile.group_rows, shape.width, CFG)
        ring.release(shape, previous, step > 0, CFG)
        previous, cursor = cursor.stage, ring.advance(cursor, shape)
    if CFG.tile.pingpong:
        ptx.barrier_arrive(
            ring.barrier_at(ring.TURN + (group ^ 1), CFG), ptx.thread_in_group() == 0
        )
    acc = wgmma.drain(acc)
    ring.release(shape, previous, True, CFG)
    return acc, cursor
