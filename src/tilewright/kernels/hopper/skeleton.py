"""The Hopper matrix product. One warp loads, and each warpgroup multiplies and finishes its rows.

A worker is a cluster. Its CTAs sit side by side along P and Q, where they load what they share
once, and along K, where they add up their sums in shared memory.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from tilewright.kernels.epilogue import Output, Result
from tilewright.kernels.handover import Meeting, hand_over
from tilewright.kernels.hopper import dense, output, partials, ptx, ring
from tilewright.kernels.hopper.output import Outlet
from tilewright.kernels.hopper.regions import Region, live_chunks
from tilewright.kernels.hopper.ring import Cursor, Shape
from tilewright.kernels.hopper.scales import Source
from tilewright.kernels.partition import Share, Work, divide, locate, piece_of, share_of
from tilewright.planning.schedules import Piece


class Operands(NamedTuple):
    """The rows of P and Q, and for each 1 if it has a batch or 0 if one matrix serves all."""

    p_rows: gl.tensor
    q_rows: gl.tensor
    p_batched: gl.tensor
    q_batched: gl.tensor


@gluon.jit
def my_piece(work: Work, shape: Shape, share: Share, index: gl.tensor, V: gl.constexpr) -> Piece:
    """Where a cluster splits K, its last step may have nothing left for the later CTAs."""
    piece = piece_of(work, share, index, V.sharing)
    idle = (ring.seat_of(shape).k >= shape.last_seats).to(gl.int32) if V.gathering else 0
    return Piece(piece.tile, piece.k_begin, piece.k_end - idle)


@gluon.jit
def origin(work: Work, shape: Shape, turn: gl.tensor, V: gl.constexpr) -> gl.tuple:
    """The batch, and the first rows of P and Q, of this CTA's part of a tile."""
    batch, row, col = locate(work.grid, turn)
    seat = ring.seat_of(shape)
    p = ((col if V.swap else row) << shape.p_bits) + seat.p
    q = ((row if V.swap else col) << shape.q_bits) + seat.q
    return batch, p * V.frame.rows, q * shape.width


@gluon.jit
def feeds_of(
    maps: gl.tuple, operands: Operands, work: Work, shape: Shape, turn: gl.tensor, V: gl.constexpr
) -> tuple[dense.Feed, dense.Feed]:
    """CTAs that sit side by side along Q have the same rows of P, and the other way round."""
    batch, p, q = origin(work, shape, turn, V)
    seat, along_p, along_q = ring.seat_of(shape), 1 << shape.p_bits, 1 << shape.q_bits
    one_of_each_q = divide((1 << along_p * along_q) - 1, (1 << along_p) - 1)[0]
    p_ctas = gl.where(along_q > 1, one_of_each_q << (seat.plane + seat.p), 0)
    q_ctas = gl.where(along_p > 1, ((1 << along_p) - 1) << (seat.plane + seat.q * along_p), 0)
    p_batch, q_batch = batch * operands.p_batched, batch * operands.q_batched
    p_rows = dense.Rows(p_batch, p, V.frame.rows, operands.p_rows, p_ctas, shape.q_bits, seat.q)
    q_rows = dense.Rows(q_batch, q, shape.width, operands.q_rows, q_ctas, shape.p_bits, seat.p)
    return (
        dense.feed_of(maps[:2], p_rows, "p", V),
        dense.feed_of(maps[2:4], q_rows, "q", V),
    )


@gluon.jit
def load_pieces(
    descriptors: gl.tuple, operands: Operands, work: Work, shape: Shape, V: gl.constexpr
) -> None:
    maps = [ptx.address_of(descriptor) for descriptor in descriptors]
    share = share_of(work, ring.worker_of(shape), V.sharing)
    cursor = Cursor(gl.to_tensor(0), gl.to_tensor(1))  # At first, every stage counts as read.
    k_first, k_stride = ring.seat_of(shape).k * V.frame.k, V.frame.k << shape.k_bits
    for index in range(share.pieces):
        piece = my_piece(work, shape, share, index, V)
        p, q = feeds_of(maps, operands, work, shape, piece.tile, V)
        if index == 0:
            # Weights are seldom in L2, and memory has little to do while a kernel winds down.
            stop = gl.minimum(piece.k_begin + shape.prefetch_steps, piece.k_end)
            for step in range(piece.k_begin, stop):
                dense.load(p if V.swap else q, k_first + step * k_stride, None, None, V.b_side, V)
            ptx.wait_for_previous_kernel()
        for step in range(piece.k_begin, piece.k_end):
            ptx.barrier_wait(ring.barrier_at(ring.EMPTY + cursor.stage, V), cursor.phase)
            full = ring.barrier_at(ring.FULL + cursor.stage, V)
            dense.fill(
                p, q, k_first + step * k_stride, ring.stage_at(shape, cursor.stage, V), full, V
            )
            cursor = ring.advance(cursor, shape)
    if shape.p_bits + shape.q_bits > 0:  # This CTA must outlive the signals that others send it.
        for _ in range(shape.stages):
            ptx.barrier_wait(ring.barrier_at(ring.EMPTY + cursor.stage, V), cursor.phase)
            cursor = ring.advance(cursor, shape)


@gluon.jit
def produce(maps: gl.tuple, operands: Operands, work: Work, shape: Shape, V: gl.constexpr) -> None:
    ring.join_cluster(shape)
    if ptx.warp_in_group() == 0:
        load_pieces(maps, operands, work, shape, V)
    else:
        # No sooner: kernels would pile up on the SMs, and then spread badly over them.
        ptx.wait_for_previous_kernel()
        ptx.let_next_kernel_start()


@gluon.jit
def region_of(result: Result, shape: Shape, corner: gl.tuple, V: gl.constexpr) -> Region:
    batch, p, q = corner
    P_SUMS: gl.constexpr = 2 if V.gated == "p" else 1
    Q_SUMS: gl.constexpr = 2 if V.gated == "q" else 1
    q_end = gl.minimum((q + shape.width) // Q_SUMS, result.m if V.swap else result.n)
    return Region(batch, p // P_SUMS, q // Q_SUMS, result.n if V.swap else result.m, q_end)


@gluon.jit
def consume(
    outlet: Outlet,
    scales: gl.tuple,
    workspace: gl.tuple,
    work: Work,
    shape: Shape,
    group: gl.tensor,
    PIPELINE: gl.constexpr,
    EPILOGUE: gl.constexpr,
    V: gl.constexpr,
) -> None:
    AUX: gl.constexpr = V.all_aux
    TURNS: gl.constexpr = 2 if V.frame.alternate else 1
    ring.join_cluster(shape)
    share = share_of(work, ring.worker_of(shape), V.sharing)
    cursor, slot = Cursor(gl.to_tensor(0), gl.to_tensor(0)), 0
    # Groups that alternate take whole tiles in turn: one's epilogue hides behind the other's loop.
    for index in range(group % TURNS, share.pieces, TURNS):
        piece = my_piece(work, shape, share, index, V)
        batch, p, q = origin(work, shape, piece.tile, V)
        ptx.compute_now((batch, p, q))
        corner = (batch, p + group * V.frame.group_rows, q)
        region = region_of(outlet.output.result, shape, corner, V)
        ptx.wait_for_previous_kernel()
        early = [output.fetch_early(outlet.output, region, j, V) for j in AUX]
        staged = ring.barrier_at(ring.STAGED + group, V)
        if V.stages_aux:
            output.fetch_staged(outlet, region, live_chunks(region, V), staged, V)
        if V.frame.alternate:
            laps, stage = divide(index * work.grid.steps, shape.stages)
            cursor = Cursor(stage, laps & 1)
            ptx.barrier_wait(ring.barrier_at(ring.TURN + group, V), (index - 1) >> 1 & 1)
        sums, cursor = PIPELINE(scales, shape, cursor, piece, corner, group, V)
        if V.stages_aux:
            ptx.barrier_wait(staged, index // TURNS & 1)
        live, complete = live_chunks(region, V), True
        if V.gathering:
            sums, live = partials.meet_in_cluster(sums, live, shape, group, V)
        if V.sharing:
            if live[0]:
                part = ptx.special("%cluster_ctarank") * V.frame.groups + group
                parts = ptx.special("%cluster_nctarank") * V.frame.groups
                meeting = Meeting(
                    workspace[0], workspace[1], part, parts, 128 * V.frame.sum_registers
                )
                sums, complete = hand_over(
                    sums, meeting, work, share, piece, live, partials.save, partials.add_saved
                )
        if complete:
            slot = output.write_results(sums, early, live, outlet, slot, region, EPILOGUE, V)
    if V.by_tma:
        tma.store_wait(0)


@gluon.jit
def tilewright_hopper_product(
    maps: gl.tuple,
    scales: gl.tuple,
    out: gl.tensor,
    aux: gl.tuple,
    numbers: gl.tuple,
    workspace: gl.tuple,
    operands: Operands,
    scale_layouts: gl.tuple,
    result: Result,
    work: Work,
    shape: Shape,
    PIPELINE: gl.constexpr,
    EPILOGUE: gl.constexpr,
    V: gl.constexpr,
) -> None:
    """`maps` are two for P, two for Q, and those of an `Outlet`. `scales` include zero points."""
    if ptx.warp_in_group() == 0:
        for i in gl.static_range(len(maps)):
            ptx.prefetch_map(ptx.address_of(maps[i]))
    ring.set_up(shape, V)
    ROLES: gl.constexpr = V.frame.roles
    sides: gl.tuple = ()
    for i in gl.static_range(len(scales)):
        sides += (Source(scales[i], scale_layouts[i]),)
    target = Output(out, aux, numbers, result)
    outlets = [Outlet(target, maps[4:], output.allocate_staging(target, V)) for _ in ROLES[1:]]
    gl.warp_specialize(
        [
            (consume, (outlets[role], sides, workspace, work, shape, role, PIPELINE, EPILOGUE, V))
            if role < len(outlets)
            else (produce, (maps[:4], operands, work, shape, V))
            for role in ROLES
        ],
        [4] * len(outlets),
        V.frame.role_registers,
    )
