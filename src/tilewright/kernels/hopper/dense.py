"""The Hopper pipeline for 16-bit operands: TMA fills a stage, and `wgmma` reads it in place."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tilewright.kernels.hopper import ptx, ring, wgmma
from tilewright.kernels.hopper.ring import Cursor, Shape


class Operand(NamedTuple):
    """The rows of P or Q that one CTA multiplies, and its part in loading them."""

    tensor_map: gl.tensor
    batch: gl.tensor
    first_row: gl.tensor
    rows: gl.tensor
    part: gl.tensor  # It loads this one of `1 << bits` slices of each slab...
    bits: gl.tensor
    ctas: gl.tensor  # ...into these CTAs.


@gluon.jit
def box(
    operand: Operand, k: gl.tensor, slab: gl.tensor, SIDE: gl.constexpr, V: gl.constexpr
) -> tuple[tuple[gl.tensor, ...], gl.tensor]:
    """The coordinates of this CTA's slice of a slab, and the line where it lies in the stage."""
    if V.p_along_k if SIDE == "p" else V.q_along_k:
        line = (operand.rows >> operand.bits) * operand.part
        row = operand.first_row + line
        if V.gated == SIDE:  # The map deals out 8 gate rows, then their 8 up rows, and so on.
            at = (k + slab * 64, row * 0, row * 0, row >> 4)
        else:
            at = (k + slab * 64, row, operand.batch)
        line += slab * operand.rows
    else:
        line = (V.frame.k >> operand.bits) * operand.part
        at = (operand.first_row + slab * 64, k + line, operand.batch)
        line += slab * V.frame.k
    return at, line


@gluon.jit
def slabs(operand: Operand, SIDE: gl.constexpr, V: gl.constexpr) -> gl.tensor:
    return V.frame.k // 64 if (V.p_along_k if SIDE == "p" else V.q_along_k) else operand.rows >> 6


@gluon.jit
def prefetch(operand: Operand, k: gl.tensor, SIDE: gl.constexpr, V: gl.constexpr) -> None:
    for slab in range(slabs(operand, SIDE, V)):
        ptx.tma_prefetch(operand.tensor_map, box(operand, k, slab, SIDE, V)[0])


@gluon.jit
def fill(
    p: Operand, q: Operand, k: gl.tensor, stage: gl.tensor, full: gl.tensor, V: gl.constexpr
) -> None:
    """Start the loads of one stage: P, then Q."""
    for slab in range(slabs(p, "p", V)):
        at, line = box(p, k, slab, "p", V)
        ptx.tma_load(p.tensor_map, at, stage + line * 128, full, p.ctas)
    for slab in range(slabs(q, "q", V)):
        at, line = box(q, k, slab, "q", V)
        ptx.tma_load(q.tensor_map, at, stage + V.frame.p_bytes + line * 128, full, q.ctas)


@gluon.jit
def multiply(
    shape: Shape,
    cursor: Cursor,
    steps: gl.tensor,
    group: gl.tensor,
    V: gl.constexpr,
) -> tuple[wgmma.Sums, Cursor]:
    """The main loop. One step's products run while the next step's are issued."""
    ROW_BYTES: gl.constexpr = 128 if V.p_along_k else 2 * V.frame.k
    p_offset = group * (0 if V.frame.alternate else V.frame.blocks * 64 * ROW_BYTES)
    sums, previous = wgmma.zeros(V), cursor.stage
    gl.assume(steps > 0)
    for step in range(steps):
        ptx.barrier_wait(ring.barrier_at(ring.FULL + cursor.stage, V), cursor.phase)
        stage = ring.stage_at(shape, cursor.stage, V)
        sums = wgmma.issue_step(sums, stage + p_offset, stage + V.frame.p_bytes, shape.width, V)
        ring.release(shape, previous, step > 0, V)
        previous, cursor = cursor.stage, ring.advance(cursor, shape)
    if V.frame.alternate:
        ptx.barrier_arrive(ring.barrier_at(ring.TURN + (group ^ 1), V), ptx.thread_in_group() == 0)
    sums = wgmma.drain(sums, V)
    ring.release(shape, previous, True, V)
    return sums, cursor
