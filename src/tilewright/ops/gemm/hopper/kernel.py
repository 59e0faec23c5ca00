"""The Hopper matrix product. One warp loads, and each warpgroup multiplies and finishes its rows.

A worker is a cluster. Its CTAs sit side by side along MMA-M and MMA-N, where they load what they
share once, and along K, where they add up their sums in shared memory.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

from tilewright.device.epilogue import Output, Result
from tilewright.device.fixup import Fixup, fix_up
from tilewright.device.groups import Groups, bounds_of
from tilewright.device.hopper import ptx
from tilewright.device.partition import Work, divide
from tilewright.ops.gemm.hopper import output, partials, ragged, ring, wgmma
from tilewright.ops.gemm.hopper.loader import Operands, produce
from tilewright.ops.gemm.hopper.output import Outlet
from tilewright.ops.gemm.hopper.regions import Corner, Region, live_chunks, tensor_map_at
from tilewright.ops.gemm.hopper.ring import Cursor, Shape
from tilewright.ops.gemm.hopper.scales import Source
from tilewright.ops.gemm.hopper.tiles import my_item, my_share, narrowed, origin
from tilewright.planning.schedules import WorkItem


@gluon.jit
def region_of(result: Result, shape: Shape, corner: Corner, CFG: gl.constexpr) -> Region:
    M_ACCS: gl.constexpr = 2 if CFG.gated == "m" else 1
    N_ACCS: gl.constexpr = 2 if CFG.gated == "n" else 1
    rows_end = corner.span.end
    n_end = gl.minimum(
        (corner.mma_n + shape.width) // N_ACCS, rows_end if CFG.swap_ab else result.n
    )
    m_end = result.n if CFG.swap_ab else rows_end
    return Region(corner.batch, corner.mma_m // M_ACCS, corner.mma_n // N_ACCS, m_end, n_end)


@gluon.jit
def multiply(
    scales: gl.tuple,
    shape: Shape,
    cursor: Cursor,
    place: gl.tuple,
    LOOP: gl.constexpr,
    MAINLOOP: gl.constexpr,
    CFG: gl.constexpr,
) -> gl.tuple:
    """The sums and the cursor, by the first of the loops from `LOOP` on that has this width."""
    OWN: gl.constexpr = CFG.loops[LOOP]
    if len(CFG.loops) == LOOP + 1 or shape.width == OWN.widths[-1]:
        acc, cursor = MAINLOOP(scales, shape, cursor, *place, OWN)
        if len(acc) < len(CFG.tile.all_chunks):  # Unless pinned, they would serialize `wgmma`.
            acc = wgmma.pinned(acc) + wgmma.zeros(CFG)[len(acc) :]
    else:
        acc, cursor = multiply(scales, shape, cursor, place, LOOP + 1, MAINLOOP, CFG)
    return acc, cursor


@gluon.jit
def consume(
    outlet: Outlet,
    scales: gl.tuple,
    workspace: gl.tuple,
    work: Work,
    groups: Groups,
    launched: Shape,
    group: gl.tensor,
    MAINLOOP: gl.constexpr,
    EPILOGUE: gl.constexpr,
    CFG: gl.constexpr,
) -> None:
    AUX: gl.constexpr = CFG.all_aux
    TURNS: gl.constexpr = 2 if CFG.tile.pingpong else 1
    if group == 0:
        ring.set_up(launched, CFG)
    ptx.cluster_arrive()
    ptx.cluster_wait()
    work, share = my_share(work, groups, launched, CFG)
    if CFG.takes_turns:
        ring.give_turn(group, group == CFG.tile.warpgroups - 1, CFG)
    # What only the epilogue reads would miss the cache after the last product.
    ptx.touch(outlet.output.pointer.to(gl.int64).to(gl.int32))
    ptx.touch(outlet.output.result.m ^ outlet.output.result.n)
    start, slot = Cursor(gl.to_tensor(0), gl.to_tensor(0)), 0
    cursor: gl.tuple = (start, gl.to_tensor(0)) if CFG.tile.smem_scales else start
    # Groups that alternate take whole tiles in turn: one's epilogue hides behind the other's loop.
    for index in range(group % TURNS, share.items, TURNS):
        item = my_item(work, launched, share, index, CFG)
        batch, mma_m, mma_n, span = origin(
            work, groups, launched, outlet.output.result.m, item.tile, CFG
        )
        if CFG.ragged:
            steps = ragged.steps_of(*bounds_of(groups.table, batch), CFG)
            item = WorkItem(item.tile, item.k_begin, ptx.uniform(steps))
        ptx.compute_now((batch, mma_m, mma_n))
        corner = Corner(batch, mma_m + group * CFG.tile.group_rows, mma_n, span)
        shape = narrowed(launched, corner, CFG)
        region = region_of(outlet.output.result, shape, corner, CFG)
        ptx.wait_for_previous_kernel()
        early = [output.fetch_early(outlet.output, region, j, CFG) for j in AUX]
        staged = ring.barrier_at(ring.STAGED + group, CFG)
        if CFG.stages_aux:
            output.fetch_staged(outlet, region, live_chunks(region, CFG), staged, CFG)
        if CFG.tile.pingpong:
            laps, stage = divide(index * work.grid.steps, shape.stages)
            cursor = Cursor(stage, laps & 1)
            ptx.barrier_wait(ring.barrier_at(ring.TURN + group, CFG), (index - 1) >> 1 & 1)
        acc, cursor = multiply(scales, shape, cursor, (item, corner, group), 0, MAINLOOP, CFG)
        if CFG.stages_aux:
            ptx.barrier_wait(staged, index // TURNS & 1)
        live, complete = live_chunks(region, CFG), True
        if CFG.splits_k:
            acc, live = partials.reduce_in_cluster(acc, live, shape, group, CFG)
        if CFG.sharing:
            if live[0]:
                part = ptx.special("%cluster_ctarank") * CFG.tile.warpgroups + group
                parts = ptx.special("%cluster_nctarank") * CFG.tile.warpgroups
                fixup = Fixup(workspace[0], workspace[1], part, parts, 128 * CFG.tile.acc_registers)
                acc, complete = fix_up(
                    acc, fixup, work, share, item, live, partials.save, partials.add_saved
                )
        if CFG.scaled_chunks > 0:
            trade = (shape, group, index // TURNS)
            output.write_in_blocks(acc, early, live, outlet, region, trade, EPILOGUE, CFG)
        elif complete:
            slot = output.write_results(acc, early, live, outlet, slot, region, EPILOGUE, CFG)
    if CFG.by_tma:
        tma.store_wait(0)
    ptx.leave()


@gluon.jit
def tilewright_hopper_gemm(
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
    MAINLOOP: gl.constexpr,
    EPILOGUE: gl.constexpr,
    CFG: gl.constexpr,
) -> None:
    """`maps` are two for MMA-M, two for MMA-N, and any of the output, a staged aux and riders.

    `scales` include zero points. `scattered` is a `Scattered` and `groups` are `Groups`, or None.
    """
    if ptx.warp_in_group() == 0:
        for i in gl.static_range(len(maps)):
            ptx.prefetch_map(tensor_map_at(i))
    ROLES: gl.constexpr = CFG.tile.roles
    sides: gl.tuple = ()
    for i in gl.static_range(len(scales)):
        sides += (Source(scales[i], scale_layouts[i], groups.tokens if CFG.gathered else None),)
    target = Output(out, aux, numbers, result)
    staging = output.allocate_staging(target, CFG)
    sinks = [Outlet(target, staging, role * CFG.tile.slots) for role in ROLES[:-1]]
    gl.warp_specialize(
        [
            (consume, (sinks[i], sides, workspace, work, groups, shape, i, MAINLOOP, EPILOGUE, CFG))
            if i < len(sinks)
            else (
                ragged.produce if CFG.ragged else produce,
                (sides, scattered, operands, work, groups, shape, CFG),
            )
            for i in ROLES
        ],
        [4] * len(sinks),
        CFG.role_registers,
    )
