"""The Hopper matrix product. One warp loads, and each warpgroup multiplies and finishes its rows.

A worker is a cluster. Its CTAs sit side by side along P and Q, where they load what they share
once, and along K, where they add up their sums in shared memory.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from tilewright.device.epilogue import Output, Result
from tilewright.device.fixup import Meeting, hand_over
from tilewright.device.groups import Groups
from tilewright.device.hopper import ptx
from tilewright.device.partition import Work, divide
from tilewright.ops.gemm.hopper import output, partials, ring
from tilewright.ops.gemm.hopper.loader import Operands, produce
from tilewright.ops.gemm.hopper.output import Outlet
from tilewright.ops.gemm.hopper.regions import Corner, Region, live_chunks, tensor_map_at
from tilewright.ops.gemm.hopper.ring import Cursor, Shape
from tilewright.ops.gemm.hopper.scales import Source
from tilewright.ops.gemm.hopper.tiles import my_piece, my_share, narrowed, origin


@gluon.jit
def region_of(result: Result, shape: Shape, corner: Corner, V: gl.constexpr) -> Region:
    P_SUMS: gl.constexpr = 2 if V.gated == "p" else 1
    Q_SUMS: gl.constexpr = 2 if V.gated == "q" else 1
    m_end = corner.span.end
    q_end = gl.minimum((corner.q + shape.width) // Q_SUMS, m_end if V.swap else result.n)
    p_end = result.n if V.swap else m_end
    return Region(corner.batch, corner.p // P_SUMS, corner.q // Q_SUMS, p_end, q_end)


@gluon.jit
def consume(
    outlet: Outlet,
    scales: gl.tuple,
    workspace: gl.tuple,
    work: Work,
    groups: Groups,
    launched: Shape,
    group: gl.tensor,
    PIPELINE: gl.constexpr,
    EPILOGUE: gl.constexpr,
    V: gl.constexpr,
) -> None:
    AUX: gl.constexpr = V.all_aux
    TURNS: gl.constexpr = 2 if V.frame.alternate else 1
    ring.join_cluster(launched)
    work, share = my_share(work, groups, launched, V)
    start, slot = Cursor(gl.to_tensor(0), gl.to_tensor(0)), 0
    cursor: gl.tuple = (start, gl.to_tensor(0)) if V.frame.sheets else start
    # Groups that alternate take whole tiles in turn: one's epilogue hides behind the other's loop.
    for index in range(group % TURNS, share.pieces, TURNS):
        piece = my_piece(work, launched, share, index, V)
        batch, p, q, span = origin(work, groups, launched, outlet.output.result.m, piece.tile, V)
        ptx.compute_now((batch, p, q))
        corner = Corner(batch, p + group * V.frame.group_rows, q, span)
        shape = narrowed(launched, corner, V)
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
        if V.frame.favours_widest and shape.width == V.widths[-1]:
            sums, cursor = PIPELINE(scales, shape, cursor, piece, corner, group, V.widest)
        else:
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
    scattered: gl.tuple,
    out: gl.tensor,
    aux: gl.tuple,
    numbers: gl.tuple,
    workspace: gl.tuple,
    groups: gl.tuple,
    operands: Operands,
    scale_layouts: gl.tuple,
    result: Result,
    work: Work,
    shape: Shape,
    PIPELINE: gl.constexpr,
    EPILOGUE: gl.constexpr,
    V: gl.constexpr,
) -> None:
    """`maps` are two for P, two for Q, the output's and the staged aux's, if it has those.

    `scales` include zero points. `scattered` is a `Scattered` and `groups` are `Groups`, or None.
    """
    if ptx.warp_in_group() == 0:
        for i in gl.static_range(len(maps)):
            ptx.prefetch_map(tensor_map_at(i))
    ring.set_up(shape, V)
    ROLES: gl.constexpr = V.frame.roles
    sides: gl.tuple = ()
    for i in gl.static_range(len(scales)):
        sides += (Source(scales[i], scale_layouts[i], groups.tokens if V.gathered else None),)
    target = Output(out, aux, numbers, result)
    staging = output.allocate_staging(target, V)
    outlets = [Outlet(target, staging, role * V.frame.slots) for role in ROLES[:-1]]
    gl.warp_specialize(
        [
            (
                consume,
                (outlets[role], sides, workspace, work, groups, shape, role, PIPELINE, EPILOGUE, V),
            )
            if role < len(outlets)
            else (produce, (sides, scattered, operands, work, groups, shape, V))
            for role in ROLES
        ],
        [4] * len(outlets),
        V.role_registers,
    )
