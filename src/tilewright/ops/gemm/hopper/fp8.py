"""The Hopper pipeline for two fp8 operands. They are loaded as if each pair were a 16-bit number.

The tensor cores keep only about 14 bits of an fp8 sum. So each step's 128 terms start from zero,
and are then scaled and added in float32. Meanwhile another warpgroup has the tensor cores.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tilewright.device.codes import widen_scale
from tilewright.device.hopper import ptx
from tilewright.ops.gemm.hopper import ring, wgmma
from tilewright.ops.gemm.hopper.regions import Corner
from tilewright.ops.gemm.hopper.ring import Cursor, Shape
from tilewright.ops.gemm.hopper.scales import (
    OF_M,
    OF_N,
    Four,
    Source,
    from_lane,
    load_four,
    pick,
    places,
    places_of_m,
)
from tilewright.planning.schedules import WorkItem


class Step(NamedTuple):
    """All that a step's first products need. It is worked out while the step before runs."""

    cursor: Cursor
    operands: gl.tensor
    landed: gl.tensor


@gluon.jit
def places_of_n(source: Source, corner: Corner, CFG: gl.constexpr) -> gl.tuple:
    """A row of them for each chunk. If a chunk shares a scale, each four lanes take one chunk's."""
    if CFG.scales[1] == "chunk":
        NUM_ACCS: gl.constexpr = 2 if CFG.gated == "n" else 1
        ALL_SCALES: gl.constexpr = CFG.chunk_scales
        owns = [first + (ptx.special("%laneid") >> 2) for first in ALL_SCALES[::8]]
        cols = [
            corner.mma_n + own // NUM_ACCS % CFG.tile.chunks * CFG.tile.chunk + own % NUM_ACCS * 8
            for own in owns
        ]
    else:
        # Scales that wait for the loop's end are spread over the lanes, to spare registers.
        WIDE: gl.constexpr = CFG.tile.chunk // 2
        SPREAD: gl.constexpr = gl.BlockedLayout([1, 2], [32 // WIDE, WIDE], [4, 1], [1, 0])
        LAYOUT: gl.constexpr = SPREAD if CFG.scales[1] == "sum" else wgmma.zeros(CFG)[0].type.layout
        ALL: gl.constexpr = CFG.tile.all_chunks
        CHUNKS: gl.constexpr = ALL[: CFG.tile.chunks]
        first = corner.mma_n + gl.arange(0, CFG.tile.chunk, gl.SliceLayout(0, LAYOUT))
        cols = [first + CFG.tile.chunk * i for i in CHUNKS]
    return [places(source, corner, col, "n", CFG) for col in cols]


@gluon.jit
def picked_of_n(held: gl.tuple, step: gl.tensor, CFG: gl.constexpr) -> gl.tuple:
    if CFG.scales[1] == "chunk":
        ALL: gl.constexpr = CFG.chunk_scales
        return [from_lane(held[i // 8], i % 8 * 4 + (step & 3)) for i in ALL]
    else:
        return [pick(row, step, OF_N) for row in held]


@gluon.jit
def widened(four: Four, SIDE: gl.constexpr, CFG: gl.constexpr) -> gl.tuple:
    return [widen_scale(scale, CFG.scale_formats[SIDE]) for scale in four.stored]


@gluon.jit
def add_scaled(
    acc: wgmma.Acc, parts: wgmma.Acc, of_m: gl.tensor, of_n: gl.tuple, CFG: gl.constexpr
) -> wgmma.Acc:
    """One block's `acc + scales * parts`."""
    added: gl.tuple = ()
    for i in gl.static_range(len(acc)):
        factor = of_m[:, None] if CFG.scales[0] != "sum" else 1.0
        if CFG.scales[1] == "row":
            factor *= of_n[i][None, :]
        elif CFG.scales[1] == "chunk" and CFG.gated == "n":
            cols = gl.arange(0, CFG.tile.chunk, gl.SliceLayout(0, acc[i].type.layout))[None, :]
            factor = gl.where(cols & 8 == 0, factor * of_n[2 * i], factor * of_n[2 * i + 1])
        elif CFG.scales[1] == "chunk":
            factor *= of_n[i]
        added += (acc[i] + parts[i] * factor,)
    return added


@gluon.jit
def load_scales(
    at: gl.tuple,
    sources: gl.tuple,
    shape: Shape,
    step: gl.tensor,
    SIDE: gl.constexpr,
    GOES_ON: gl.constexpr,
    CFG: gl.constexpr,
) -> Four:
    APART: gl.constexpr = OF_M if SIDE == 0 or CFG.scales[1] == "chunk" else OF_N
    return load_four(at, sources[SIDE].layout, shape, step, 1, APART, GOES_ON)


@gluon.jit
def first_scales(
    sources: gl.tuple, shape: Shape, item: WorkItem, corner: Corner, CFG: gl.constexpr
) -> tuple[Four, Four]:
    m_at, n_at = places_of_m(sources[0], corner, CFG), places_of_n(sources[1], corner, CFG)
    return (
        load_scales(m_at, sources, shape, item.k_begin, 0, False, CFG),
        load_scales(n_at, sources, shape, item.k_begin, 1, False, CFG),
    )


@gluon.jit
def scaled_sums(acc: wgmma.Acc, of_m: Four, of_n: Four, CFG: gl.constexpr) -> wgmma.Acc:
    """By those of the scales that span all of K."""
    scaled: gl.tuple = ()
    for i in gl.static_range(len(acc)):
        total = acc[i]
        if CFG.scales[0] == "sum":
            total *= widened(of_m, 0, CFG)[i // CFG.tile.chunks][:, None]
        if CFG.scales[1] == "sum":
            row = widened(of_n, 1, CFG)[i % CFG.tile.chunks][None, :]
            total *= gl.convert_layout(row, total.type.layout)
        scaled += (total,)
    return scaled


@gluon.jit
def await_stage(now: Step, CFG: gl.constexpr) -> None:
    if not now.landed:
        ptx.barrier_wait(ring.barrier_at(ring.FULL + now.cursor.stage, CFG), now.cursor.phase)
    ring.show_to_wgmma(CFG)


@gluon.jit
def leave_stage(shape: Shape, now: Step, following: Cursor, CFG: gl.constexpr) -> gl.tensor:
    """Once the step's last products are done. Returns whether the following stage has landed."""
    ring.release(shape, now.cursor.stage, True, CFG)
    return ptx.barrier_test(ring.barrier_at(ring.FULL + following.stage, CFG), following.phase)


@gluon.jit
def issue_block(
    parts: wgmma.Acc,
    shape: Shape,
    now: Step,
    top: gl.tensor,
    BLOCK: gl.constexpr,
    CFG: gl.constexpr,
) -> wgmma.Acc:
    parts = wgmma.issue_fresh(parts, now.operands, top + BLOCK * 64, shape.width, CFG)
    return parts


@gluon.jit
def start_step(
    parts: wgmma.Acc, shape: Shape, now: Step, top: gl.tensor, CFG: gl.constexpr
) -> wgmma.Acc:
    """Start the products of a step's first block."""
    await_stage(now, CFG)
    return issue_block(parts, shape, now, top, 0, CFG)


@gluon.jit
def finish_step(
    acc: wgmma.Acc,
    parts: wgmma.Acc,
    held: gl.tuple,
    step: gl.tensor,
    shape: Shape,
    now: Step,
    top: gl.tensor,
    CFG: gl.constexpr,
) -> gl.tuple:
    """The new sums and parts, and the next step."""
    BLOCKS: gl.constexpr = CFG.tile.blocks
    CHUNKS: gl.constexpr = CFG.tile.chunks
    of_m = [pick(four, step, OF_M) for four in held[0]] if CFG.scales[0] != "sum" else held[0]
    of_n = picked_of_n(held[1], step, CFG) if CFG.scales[1] != "sum" else held[1]
    if CFG.scales_steps:
        ring.keep_order(CFG)
    following = ring.advance(now.cursor, shape)
    added: gl.tuple = ()
    for block in gl.static_range(BLOCKS):
        if block > 0:
            parts = issue_block(parts, shape, now, top, block, CFG)
        parts = wgmma.drain(parts)
        if block == BLOCKS - 1:
            landed = leave_stage(shape, now, following, CFG)
        own = acc[block * CHUNKS : (block + 1) * CHUNKS]
        own = add_scaled(own, parts, of_m[block], of_n, CFG)
        added += wgmma.pinned(own) if block < BLOCKS - 1 else own
    return added, parts, Step(following, ring.operands_at(shape, following.stage, CFG), landed)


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
    """`sources` are those of MMA-M's scales and of MMA-N's.

    From one block's products to the next, a group should do nothing but add. So scales are fetched
    while products run.
    """
    CHUNKS: gl.constexpr = CFG.tile.chunks
    M_STEPS: gl.constexpr = CFG.scales[0] != "sum"
    N_STEPS: gl.constexpr = CFG.scales[1] != "sum"
    m_next, n_next = first_scales(sources, shape, item, corner, CFG)
    acc, top = wgmma.zeros(CFG), group * CFG.tile.group_rows
    now = Step(cursor, ring.operands_at(shape, cursor.stage, CFG), gl.to_tensor(False))
    parts, steps = acc[:CHUNKS], item.k_end - item.k_begin
    gl.assume(steps > 0)
    for first in range(0, steps, 4 if CFG.scales_steps else 1):
        parts = start_step(parts, shape, now, top, CFG)
        held, ahead = (widened(m_next, 0, CFG), widened(n_next, 1, CFG)), item.k_begin + first + 4
        if M_STEPS:
            m_next = load_scales(m_next.at, sources, shape, ahead, 0, True, CFG)
        if N_STEPS:
            n_next = load_scales(n_next.at, sources, shape, ahead, 1, True, CFG)
        acc, parts, now = finish_step(acc, parts, held, first, shape, now, top, CFG)
        if CFG.scales_steps:
            for step in range(first + 1, gl.minimum(first + 4, steps)):
                parts = start_step(parts, shape, now, top, CFG)
                acc, parts, now = finish_step(acc, parts, held, step, shape, now, top, CFG)
    return scaled_sums(acc, m_next, n_next, CFG), now.cursor
