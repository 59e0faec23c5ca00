"""The Hopper matrix product. One warp loads, and each warpgroup multiplies and finishes its rows.

A worker is a cluster. Its CTAs sit side by side along P and Q, where they load what they share
once, and along K, where they add up their sums in shared memory.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma

from tilewright.kernels.epilogue import Output, Result, load_aux
from tilewright.kernels.handover import Meeting, hand_over
from tilewright.kernels.hopper import dense, partials, ptx, ring, wgmma
from tilewright.kernels.hopper.output import (
    Outlet,
    Region,
    allocate_staging,
    block_of,
    live_chunks,
    write_results,
)
from tilewright.kernels.hopper.ring import Cursor, Shape
from tilewright.kernels.partition import Work, divide, locate, piece_of, share_of


class Batched(NamedTuple):
    """1 for an operand that has a matrix for each of the batch, 0 for one that has one for all."""

    p: gl.tensor
    q: gl.tensor


@gluon.jit
def origin(
    work: Work, shape: Shape, turn: gl.tensor, V: gl.constexpr
) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
    """The batch, and the first rows of P and Q, of this CTA's part of a tile."""
    batch, row, col = locate(work.grid, turn)
    seat = ring.seat_of(shape)
    p = ((col if V.swap else row) << shape.p_bits) + seat.p
    q = ((row if V.swap else col) << shape.q_bits) + seat.q
    return batch, p * V.frame.rows, q * shape.width


@gluon.jit
def operands_of(
    maps: gl.tuple,
    batched: Batched,
    work: Work,
    shape: Shape,
    turn: gl.tensor,
    V: gl.constexpr,
) -> tuple[dense.Operand, dense.Operand]:
    """CTAs that sit side by side along Q have the same rows of P, and the other way round."""
    batch, p, q = origin(work, shape, turn, V)
    seat, along_p, along_q = ring.seat_of(shape), 1 << shape.p_bits, 1 << shape.q_bits
    one_of_each_q = divide((1 << along_p * along_q) - 1, (1 << along_p) - 1)[0]
    p_ctas = gl.where(along_q > 1, one_of_each_q << seat.plane + seat.p, 0)
    q_ctas = gl.where(along_p > 1, (1 << along_p) - 1 << seat.plane + seat.q * along_p, 0)
    return (
        dense.Operand(maps[0], batch * batched.p, p, V.frame.rows, seat.q, shape.q_bits, p_ctas),
        dense.Operand(maps[1], batch * batched.q, q, shape.width, seat.p, shape.p_bits, q_ctas),
    )


@gluon.jit
def load_pieces(
    maps: gl.tuple, batched: Batched, work: Work, shape: Shape, V: gl.constexpr
) -> None:
    maps = [ptx.address_of(descriptor) for descriptor in maps]
    for i in gl.static_range(len(maps)):
        ptx.prefetch_map(maps[i])
    share = share_of(work, ptx.special("%clusterid.x"), V.sharing)
    cursor = Cursor(gl.to_tensor(0), gl.to_tensor(1))  # At first, every stage counts as read.
    k_first, k_stride = ring.seat_of(shape).k * V.frame.k, V.frame.k << shape.k_bits
    for index in range(share.pieces):
        piece = piece_of(work, share, index, V.sharing)
        p, q = operands_of(maps, batched, work, shape, piece.tile, V)
        if index == 0:
            # Weights are seldom in L2, and memory has little to do while a kernel winds down.
            stop = gl.minimum(piece.k_begin + shape.prefetch_steps, piece.k_end)
            for step in range(piece.k_begin, stop):
                dense.prefetch(p if V.swap else q, k_first + step * k_stride, V.b_side, V)
            ptx.wait_for_previous_kernel()
        for step in range(piece.k_begin, piece.k_end):
            ptx.barrier_wait(ring.barrier_at(ring.EMPTY + cursor.stage, V), cursor.phase)
            full = ring.barrier_at(ring.FULL + cursor.stage, V)
            ptx.barrier_expect(full, shape.stage_bytes, ptx.elected())
            stage = ring.stage_at(shape, cursor.stage, V)
            dense.fill(p, q, k_first + step * k_stride, stage, full, V)
            cursor = ring.advance(cursor, shape)
    if shape.early == 2:
        ptx.let_next_kernel_start()
    if shape.p_bits + shape.q_bits > 0:  # This CTA must outlive the signals that others send it.
        for _ in range(shape.stages):
            ptx.barrier_wait(ring.barrier_at(ring.EMPTY + cursor.stage, V), cursor.phase)
            cursor = ring.advance(cursor, shape)


@gluon.jit
def produce(
    maps: gl.tuple, batched: Batched, work: Work, shape: Shape, V: gl.constexpr
) -> None:
    ring.join_cluster(shape)
    if ptx.warp_in_group() == 0:
        load_pieces(maps, batched, work, shape, V)
    elif shape.early == 1:
        ptx.wait_for_previous_kernel()
        ptx.let_next_kernel_start()


@gluon.jit
def region_of(
    result: Result, work: Work, shape: Shape, turn: gl.tensor, group: gl.tensor, V: gl.constexpr
) -> Region:
    batch, p, q = origin(work, shape, turn, V)
    p += group * (0 if V.frame.alternate else V.frame.blocks * 64)
    P_SUMS: gl.constexpr = 2 if V.gated == "p" else 1
    Q_SUMS: gl.constexpr = 2 if V.gated == "q" else 1
    p, q, q_end = p // P_SUMS, q // Q_SUMS, (q + shape.width) // Q_SUMS
    q_end = gl.minimum(q_end, result.m if V.swap else result.n)
    return Region(batch, p, q, result.n if V.swap else result.m, q_end)


@gluon.jit
def consume(
    outlet: Outlet,
    workspace: gl.tuple,
    work: Work,
    shape: Shape,
    group: gl.tensor,
    EPILOGUE: gl.constexpr,
    V: gl.constexpr,
) -> None:
    ring.join_cluster(shape)
    share = share_of(work, ptx.special("%clusterid.x"), V.sharing)
    cursor, slot = Cursor(gl.to_tensor(0), gl.to_tensor(0)), 0
    # Groups that alternate take whole tiles in turn, so one's epilogue hides behind the other's loop.
    for index in range(group if V.frame.alternate else 0, share.pieces, 1 + V.frame.alternate):
        piece = piece_of(work, share, index, V.sharing)
        region = region_of(outlet.output.result, work, shape, piece.tile, group, V)
        ptx.wait_for_previous_kernel()
        aux = load_aux(outlet.output, block_of(region, 0, V))
        if V.frame.alternate:
            laps, stage = divide(index * work.grid.steps, shape.stages)
            cursor = Cursor(stage, laps & 1)
            ptx.barrier_wait(ring.barrier_at(ring.TURN + group, V), (index - 1) >> 1 & 1)
        steps = piece.k_end - piece.k_begin
        sums, cursor = dense.multiply(shape, cursor, steps, group, V)
        live = live_chunks(region, V)
        if V.gathering:
            if shape.k_bits > 0:
                sums, live = partials.meet_in_cluster(sums, live, shape, group, V)
        complete = True
        if V.sharing:
            if live[0]:
                part = ptx.special("%cluster_ctarank") * V.frame.groups + group
                parts = ptx.special("%cluster_nctarank") * V.frame.groups
                meeting = Meeting(*workspace, part, parts, 128 * V.frame.sum_registers)
                sums, complete = hand_over(
                    sums, meeting, work, share, piece, live, partials.save_partial, partials.add_partial
                )
        if complete:
            slot = write_results(sums, aux, live, outlet, slot, region, EPILOGUE, V)
    if V.store != "direct":
        tma.store_wait(0)


@gluon.jit
def tilewright_hopper_product(
    maps: gl.tuple,
    out: gl.tensor,
    aux: gl.tuple,
    numbers: gl.tuple,
    workspace: gl.tuple,
    batched: Batched,
    result: Result,
    work: Work,
    shape: Shape,
    EPILOGUE: gl.constexpr,
    V: gl.constexpr,
) -> None:
    """`maps` are those of P, Q and, if it is staged, the output."""
    if shape.early == 0:
        ptx.let_next_kernel_start()
    ring.set_up(shape, V)
    fence_async_shared()
    output = Output(out, aux, numbers, result)
    out_map = None if V.store == "direct" else maps[2]
    ROLES: gl.constexpr = V.frame.roles
    outlets = [Outlet(output, out_map, allocate_staging(output, V)) for _ in ROLES[1:]]
    gl.warp_specialize(
        [
            (consume, (outlets[role], workspace, work, shape, role, EPILOGUE, V))
            if role < len(outlets)
            else (produce, (maps, batched, work, shape, V))
            for role in ROLES
        ],
        [4] * len(outlets),
        V.frame.role_registers,
    )
