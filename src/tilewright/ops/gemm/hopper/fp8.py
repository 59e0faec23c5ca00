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
    OF_P,
    OF_Q,
    Four,
    Source,
    from_lane,
    load_four,
    pick,
    places,
    places_of_p,
)
from tilewright.planning.schedules import Piece


class Step(NamedTuple):
    """All that a step's first products need. It is worked out while the step before runs."""

    cursor: Cursor
    operands: gl.tensor
    landed: gl.tensor


@gluon.jit
def places_of_q(source: Source, corner: Corner, V: gl.constexpr) -> gl.tuple:
    """A row of them for each chunk. If a chunk shares a scale, each four lanes take one chunk's."""
    if V.scales[1] == "chunk":
        SUMS: gl.constexpr = 2 if V.gated == "q" else 1
        ALL_SCALES: gl.constexpr = V.chunk_scales
        owns = [first + (ptx.special("%laneid") >> 2) for first in ALL_SCALES[::8]]
        cols = [
            corner.q + own // SUMS % V.frame.chunks * V.frame.chunk + own % SUMS * 8 for own in owns
        ]
    else:
        # Scales that wait for the loop's end are spread over the lanes, to spare registers.
        WIDE: gl.constexpr = V.frame.chunk // 2
        SPREAD: gl.constexpr = gl.BlockedLayout([1, 2], [32 // WIDE, WIDE], [4, 1], [1, 0])
        LAYOUT: gl.constexpr = SPREAD if V.scales[1] == "sum" else wgmma.zeros(V)[0].type.layout
        ALL: gl.constexpr = V.frame.all_chunks
        CHUNKS: gl.constexpr = ALL[: V.frame.chunks]
        first = corner.q + gl.arange(0, V.frame.chunk, gl.SliceLayout(0, LAYOUT))
        cols = [first + V.frame.chunk * i for i in CHUNKS]
    return [places(source, corner, col, "q", V) for col in cols]


@gluon.jit
def picked_of_q(held: gl.tuple, step: gl.tensor, V: gl.constexpr) -> gl.tuple:
    if V.scales[1] == "chunk":
        ALL: gl.constexpr = V.chunk_scales
        return [from_lane(held[i // 8], i % 8 * 4 + (step & 3)) for i in ALL]
    else:
        return [pick(row, step, OF_Q) for row in held]


@gluon.jit
def widened(four: Four, SIDE: gl.constexpr, V: gl.constexpr) -> gl.tuple:
    return [widen_scale(scale, V.scale_formats[SIDE]) for scale in four.stored]


@gluon.jit
def add_scaled(
    sums: wgmma.Sums, parts: wgmma.Sums, of_p: gl.tensor, of_q: gl.tuple, V: gl.constexpr
) -> wgmma.Sums:
    """One block's `sums + scales * parts`."""
    added: gl.tuple = ()
    for i in gl.static_range(len(sums)):
        factor = of_p[:, None] if V.scales[0] != "sum" else 1.0
        if V.scales[1] == "row":
            factor *= of_q[i][None, :]
        elif V.scales[1] == "chunk" and V.gated == "q":
            cols = gl.arange(0, V.frame.chunk, gl.SliceLayout(0, sums[i].type.layout))[None, :]
            factor = gl.where(cols & 8 == 0, factor * of_q[2 * i], factor * of_q[2 * i + 1])
        elif V.scales[1] == "chunk":
            factor *= of_q[i]
        added += (sums[i] + parts[i] * factor,)
    return added


@gluon.jit
def load_scales(
    at: gl.tuple,
    sources: gl.tuple,
    shape: Shape,
    step: gl.tensor,
    SIDE: gl.constexpr,
    GOES_ON: gl.constexpr,
    V: gl.constexpr,
) -> Four:
    APART: gl.constexpr = OF_P if SIDE == 0 or V.scales[1] == "chunk" else OF_Q
    return load_four(at, sources[SIDE].layout, shape, step, 1, APART, GOES_ON)


@gluon.jit
def await_stage(now: Step, V: gl.constexpr) -> None:
    if not now.landed:
        ptx.barrier_wait(ring.barrier_at(ring.FULL + now.cursor.stage, V), now.cursor.phase)
    ring.show_to_wgmma(V)


@gluon.jit
def leave_stage(shape: Shape, now: Step, following: Cursor, V: gl.constexpr) -> gl.tensor:
    """Once the step's last products are done. Returns whether the following stage has landed."""
    ring.release(shape, now.cursor.stage, True, V)
    return ptx.barrier_test(ring.barrier_at(ring.FULL + following.stage, V), following.phase)


@gluon.jit
def start_step(
    parts: wgmma.Sums, shape: Shape, now: Step, top: gl.tensor, V: gl.constexpr
) -> wgmma.Sums:
    """Start the products of a step's first block."""
    await_stage(now, V)
    return wgmma.issue_fresh(parts, now.operands, top, shape.width, V)


@gluon.jit
def finish_step(
    sums: wgmma.Sums,
    parts: wgmma.Sums,
    held: gl.tuple,
    step: gl.tensor,
    shape: Shape,
    now: Step,
    top: gl.tensor,
    V: gl.constexpr,
) -> gl.tuple:
    """The new sums and parts, and the next step."""
    BLOCKS: gl.constexpr = V.frame.blocks
    CHUNKS: gl.constexpr = V.frame.chunks
    of_p = [pick(four, step, OF_P) for four in held[0]] if V.scales[0] != "sum" else held[0]
    of_q = picked_of_q(held[1], step, V) if V.scales[1] != "sum" else held[1]
    if V.scales_steps:
        # Nothing arrives there, so it returns at once. But `ptxas` moves no work past a wait.
        ptx.barrier_wait(ring.barrier_at(ring.TURN, V), gl.to_tensor(1))
    following = ring.advance(now.cursor, shape)
    added: gl.tuple = ()
    for block in gl.static_range(BLOCKS):
        if block > 0:
            parts = wgmma.issue_fresh(parts, now.operands, top + block * 64, shape.width, V)
        parts = wgmma.drain(parts)
        if block == BLOCKS - 1:
            landed = leave_stage(shape, now, following, V)
        own = sums[block * CHUNKS : (block + 1) * CHUNKS]
        added += add_scaled(own, parts, of_p[block], of_q, V)
    return added, parts, Step(following, ring.operands_at(shape, following.stage, V), landed)


@gluon.jit
def multiply(
    sources: gl.tuple,
    shape: Shape,
    cursor: Cursor,
    piece: Piece,
    corner: Corner,
    group: gl.tensor,
    V: gl.constexpr,
) -> tuple[wgmma.Sums, Cursor]:
    """`sources` are those of P's scales and of Q's.

    From one block's products to the next, a group should do nothing but add. So scales are fetched
    while products run.
    """
    BLOCKS: gl.constexpr = V.frame.blocks
    CHUNKS: gl.constexpr = V.frame.chunks
    P_STEPS: gl.constexpr = V.scales[0] != "sum"
    Q_STEPS: gl.constexpr = V.scales[1] != "sum"
    p_at, q_at = places_of_p(sources[0], corner, V), places_of_q(sources[1], corner, V)
    p_next = load_scales(p_at, sources, shape, piece.k_begin, 0, False, V)
    q_next = load_scales(q_at, sources, shape, piece.k_begin, 1, False, V)
    sums, top = wgmma.zeros(V), group * V.frame.group_rows
    now = Step(cursor, ring.operands_at(shape, cursor.stage, V), gl.to_tensor(False))
    parts, steps = sums[:CHUNKS], piece.k_end - piece.k_begin
    gl.assume(steps > 0)
    for first in range(0, steps, 4 if V.scales_steps else 1):
        parts = start_step(parts, shape, now, top, V)
        held, ahead = (widened(p_next, 0, V), widened(q_next, 1, V)), piece.k_begin + first + 4
        if P_STEPS:
            p_next = load_scales(p_next.at, sources, shape, ahead, 0, True, V)
        if Q_STEPS:
            q_next = load_scales(q_next.at, sources, shape, ahead, 1, True, V)
        sums, parts, now = finish_step(sums, parts, held, first, shape, now, top, V)
        if V.scales_steps:
            for step in range(first + 1, gl.minimum(first + 4, steps)):
                parts = start_step(parts, shape, now, top, V)
                sums, parts, now = finish_step(sums, parts, held, step, shape, now, top, V)
    scaled: gl.tuple = ()
    for i in gl.static_range(BLOCKS * CHUNKS):
        total = sums[i]
        if not P_STEPS:
            total *= widened(p_next, 0, V)[i // CHUNKS][:, None]
        if not Q_STEPS:
            row = widened(q_next, 1, V)[i % CHUNKS][None, :]
            total *= gl.convert_layout(row, total.type.layout)
        scaled += (total,)
    return scaled, now.cursor
