"""The warpgroup that fills the ring. One of its warps drives TMA, and all of them gather."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tilewright.device.groups import Groups, Span
from tilewright.device.hopper import ptx
from tilewright.device.partition import Work, divide
from tilewright.ops.gemm.hopper import dense, gather, ring, scales
from tilewright.ops.gemm.hopper import smem_scales as sheets
from tilewright.ops.gemm.hopper.gather import Scattered
from tilewright.ops.gemm.hopper.regions import Corner, tensor_map_at
from tilewright.ops.gemm.hopper.ring import Cursor, Shape
from tilewright.ops.gemm.hopper.tiles import my_piece, my_share, origin
from tilewright.planning.schedules import Piece
from tilewright.runtime.triton.v3_8 import inline_asm


class Operands(NamedTuple):
    """The rows of P and Q, and for each 1 if it has a batch or 0 if one matrix serves all."""

    p_rows: gl.tensor
    q_rows: gl.tensor
    p_batched: gl.tensor
    q_batched: gl.tensor


@gluon.jit
def feeds_of(
    operands: Operands, shape: Shape, corner: Corner, V: gl.constexpr
) -> tuple[dense.Feed, dense.Feed]:
    """CTAs that sit side by side along Q have the same rows of P, and the other way round."""
    batch, p, q, span = corner
    p_end, q_end, source_end = operands.p_rows, operands.q_rows, span.source + span.end - span.first
    if V.grouped == "p":
        p, p_end = span.source, source_end
    elif V.grouped == "q":
        q, q_end = span.source, source_end
    seat, along_p, along_q = ring.seat_of(shape), 1 << shape.p_bits, 1 << shape.q_bits
    one_of_each_q = divide((1 << along_p * along_q) - 1, (1 << along_p) - 1)[0]
    p_ctas = gl.where(along_q > 1, one_of_each_q << (seat.plane + seat.p), 0)
    q_ctas = gl.where(along_p > 1, ((1 << along_p) - 1) << (seat.plane + seat.q * along_p), 0)
    p_batch, q_batch = batch * operands.p_batched, batch * operands.q_batched
    p_rows = dense.Rows(p_batch, p, V.frame.rows, p_end, p_ctas, shape.q_bits, seat.q)
    q_rows = dense.Rows(q_batch, q, shape.width, q_end, q_ctas, shape.p_bits, seat.p)
    return (
        dense.feed_of(tensor_map_at(0), p_rows, shape, "p", V),
        dense.feed_of(tensor_map_at(2), q_rows, shape, "q", V),
    )


@gluon.jit
def fill_early(
    b: dense.Feed, k: gl.tensor, stages: gl.tensor, shape: Shape, V: gl.constexpr
) -> None:
    """Load resting weights into the first `stages`.

    While the kernel before runs, only a few are on their way at a time, or it would wait behind
    them. A CTA that had to wait for that kernel's SM is late, and asks for all at once.
    """
    ended, phase = ring.barrier_at(ring.ENDED, V), gl.to_tensor(0)
    for stage in range(stages):
        if stage >= shape.prefetch_steps:
            before = ring.barrier_at(ring.EARLY + stage - shape.prefetch_steps, V)
            while not (ptx.barrier_test(before, phase) | ptx.barrier_test(ended, phase)):
                pass
        landed = ring.barrier_at(ring.EARLY + stage, V)
        into = ring.stage_at(shape, stage, V) + V.frame.p_bytes * (not V.swap)
        ptx.barrier_expect(landed, b.landing_bytes, ptx.elected())
        dense.load(b, k + (stage * V.frame.k << shape.k_bits), into, landed, V.b_side, V)


@gluon.jit
def complete_early(operands: Operands, work: Work, shape: Shape, V: gl.constexpr) -> None:
    """Meanwhile, another warp adds `a` to those stages as soon as it may be read."""
    work, share = my_share(work, None, shape, V)
    if share.pieces > 0:
        piece = my_piece(work, shape, share, gl.to_tensor(0), V)
        corner = origin(work, None, shape, 0, piece.tile, V)
        a = feeds_of(operands, shape, corner, V)[1 if V.swap else 0]
        stages = gl.minimum(shape.stages, piece.k_end - piece.k_begin)
        ptx.wait_for_previous_kernel()
        ptx.barrier_arrive(ring.barrier_at(ring.ENDED, V), ptx.elected())
        for stage in range(stages):
            k = (ring.seat_of(shape).k + (piece.k_begin + stage << shape.k_bits)) * V.frame.k
            into = ring.stage_at(shape, stage, V) + V.frame.p_bytes * V.swap
            dense.load(a, k, into, ring.barrier_at(ring.FULL + stage, V), V.a_side, V)
        for stage in range(stages):
            ptx.barrier_wait(ring.barrier_at(ring.EARLY + stage, V), gl.to_tensor(0))
            full = ring.barrier_at(ring.FULL + stage, V)
            ptx.barrier_expect(full, a.landing_bytes, ptx.elected())


@gluon.jit
def prefetch(b: dense.Feed, piece: Piece, shape: Shape, V: gl.constexpr) -> None:
    """The weights of a first piece, while the kernel before ends."""
    stop = gl.minimum(piece.k_begin + shape.prefetch_steps, piece.k_end)
    for step in range(piece.k_begin, stop, shape.prefetch_stride):
        k = (ring.seat_of(shape).k + (step << shape.k_bits)) * V.frame.k
        dense.load(b, k, None, None, V.b_side, V)


@gluon.jit
def prefetch_by_guess(operands: Operands, work: Work, shape: Shape, V: gl.constexpr) -> None:
    """While the pairs are sorted, suppose that each expert gets one row of tiles."""
    expert, col = divide(ring.worker_of(shape), work.grid.tiles_n)
    n = col * (V.frame.rows if V.swap else shape.width)
    corner = Corner(expert, n, n, Span(expert, 0, 0, 0))
    b = feeds_of(operands, shape, corner, V)[0 if V.swap else 1]
    prefetch(b, Piece(0, 0, work.grid.steps), shape, V)


@gluon.jit
def load_pieces(
    scattered: Scattered,
    operands: Operands,
    work: Work,
    groups: Groups,
    shape: Shape,
    V: gl.constexpr,
) -> None:
    if V.gathered and ptx.warp_in_group() == 0:
        prefetch_by_guess(operands, work, shape, V)
    work, share = my_share(work, groups, shape, V)
    cursor = Cursor(gl.to_tensor(0), gl.to_tensor(1))  # At first, every stage counts as read.
    k_first, k_stride = ring.seat_of(shape).k * V.frame.k, V.frame.k << shape.k_bits
    drives = ptx.warp_in_group() == 0 if V.gathered else True
    for index in range(share.pieces):
        piece = my_piece(work, shape, share, index, V)
        corner = origin(work, groups, shape, 0, piece.tile, V)
        p, q = feeds_of(operands, shape, corner, V)
        rows = gather.rows_of(groups.tokens, corner.span, V) if V.gathered else None
        begin = piece.k_begin
        if V.resting:
            if index == 0:
                filled = gl.minimum(shape.stages, piece.k_end - begin)
                fill_early(p if V.swap else q, k_first + begin * k_stride, filled, shape, V)
                ptx.wait_for_previous_kernel()
                begin, cursor = begin + filled, ring.skip(cursor, filled, shape)
        elif V.settled:
            if index == 0:
                prefetch(p if V.swap else q, piece, shape, V)
                ptx.wait_for_previous_kernel()
        closing = piece.k_end - gl.where(index == share.pieces - 1, shape.lead, 0)
        if V.resting:
            ptx.let_next_kernel_start(begin > closing)
        for step in range(begin, piece.k_end):
            # Stages are read in order, so only a burst's first step really waits.
            last = ring.skip(cursor, ~step & shape.burst, shape)
            ptx.barrier_wait(ring.barrier_at(ring.EMPTY + last.stage, V), last.phase)
            full = ring.barrier_at(ring.FULL + cursor.stage, V)
            k, stage = k_first + step * k_stride, ring.stage_at(shape, cursor.stage, V)
            if drives:
                dense.fill(p, q, k, stage, full, V)
            if V.gathered:
                gather.fill(scattered, rows, k, stage + V.frame.p_bytes * V.swap, full, V)
            ptx.let_next_kernel_start(step >= closing)
            cursor = ring.advance(cursor, shape)
    if V.gathered:
        inline_asm("cp.async.wait_all;")
    if shape.p_bits + shape.q_bits > 0:  # This CTA must outlive the signals that others send it.
        for _ in range(shape.stages):
            ptx.barrier_wait(ring.barrier_at(ring.EMPTY + cursor.stage, V), cursor.phase)
            cursor = ring.advance(cursor, shape)


@gluon.jit
def produce(
    sources: gl.tuple,
    scattered: Scattered,
    operands: Operands,
    work: Work,
    groups: Groups,
    shape: Shape,
    V: gl.constexpr,
) -> None:
    ring.join_cluster(shape)
    warp = ptx.warp_in_group()
    if V.grouped == "":
        for i in gl.static_range(len(sources)):
            if warp == 1:
                scales.prefetch(sources[i], shape)
    if V.resting and warp == 1:
        complete_early(operands, work, shape, V)
    if V.frame.sheets and warp >= 2:
        sheets.fill(sources, work, shape, warp - 2, V)
    if V.gathered or warp == 0:
        load_pieces(scattered, operands, work, groups, shape, V)
