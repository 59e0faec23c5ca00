"""The warpgroup that fills the ring. One of its warps drives TMA, and all of them gather."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tilewright.device.groups import Groups, Span
from tilewright.device.hopper import ptx
from tilewright.device.partition import Work, divide
from tilewright.ops.gemm.hopper import dense, gather, riders, ring, scales, smem_scales
from tilewright.ops.gemm.hopper.gather import Scattered
from tilewright.ops.gemm.hopper.regions import Corner, tensor_map_at
from tilewright.ops.gemm.hopper.ring import Cursor, Shape
from tilewright.ops.gemm.hopper.tiles import my_item, my_share, origin
from tilewright.planning.schedules import WorkItem


class Operands(NamedTuple):
    """Each side's rows, and for each 1 if it has a batch or 0 if one matrix serves all."""

    m_rows: gl.tensor
    n_rows: gl.tensor
    m_batched: gl.tensor
    n_batched: gl.tensor


@gluon.jit
def feeds_of(
    operands: Operands, shape: Shape, corner: Corner, CFG: gl.constexpr
) -> tuple[dense.Feed, dense.Feed]:
    """CTAs that sit side by side along one side have the same rows of the other."""
    batch, mma_m, mma_n, span = corner
    m_end, n_end, source_end = operands.m_rows, operands.n_rows, span.source + span.end - span.first
    if CFG.grouped == "m":
        mma_m, m_end = span.source, source_end
    elif CFG.grouped == "n":
        mma_n, n_end = span.source, source_end
    coord = ring.cluster_coord(shape)
    m_ctas = shape.m_ctas << coord.plane + coord.mma_m
    n_ctas = shape.n_ctas << coord.plane + (coord.mma_n << shape.m_bits)
    m_batch, n_batch = batch * operands.m_batched, batch * operands.n_batched
    m_rows = dense.Rows(m_batch, mma_m, CFG.tile.rows, m_end, m_ctas, shape.n_bits, coord.mma_n)
    n_rows = dense.Rows(n_batch, mma_n, shape.width, n_end, n_ctas, shape.m_bits, coord.mma_m)
    return (
        dense.feed_of(tensor_map_at(0), m_rows, shape, "m", CFG),
        dense.feed_of(tensor_map_at(2), n_rows, shape, "n", CFG),
    )


@gluon.jit
def fill_early(
    b: dense.Feed, k: gl.tensor, stages: gl.tensor, shape: Shape, CFG: gl.constexpr
) -> None:
    """Load static weights into the first `stages`.

    While the kernel before runs, only a few are on their way at a time, or it would wait behind
    them. A CTA that had to wait for that kernel's SM is late, and asks for all at once.
    """
    ended, phase = ring.barrier_at(ring.ENDED, CFG), gl.to_tensor(0)
    for stage in range(stages):
        if stage >= shape.prefetch_steps:
            before = ring.barrier_at(ring.EARLY + stage - shape.prefetch_steps, CFG)
            while not (ptx.barrier_test(before, phase) | ptx.barrier_test(ended, phase)):
                pass
        landed = ring.barrier_at(ring.EARLY + stage, CFG)
        into = ring.stage_at(shape, stage, CFG) + CFG.tile.m_bytes * (not CFG.swap_ab)
        ptx.barrier_expect(landed, b.landing_bytes, ptx.elected())
        dense.load(b, k + (stage * CFG.tile.k << shape.k_bits), into, landed, CFG.b_side, CFG)


@gluon.jit
def complete_early(operands: Operands, work: Work, shape: Shape, CFG: gl.constexpr) -> None:
    """Meanwhile, another warp adds `a` to those stages as soon as it may be read."""
    work, share = my_share(work, None, shape, CFG)
    if share.items > 0:
        item = my_item(work, shape, share, gl.to_tensor(0), CFG)
        corner = origin(work, None, shape, 0, item.tile, CFG)
        a = feeds_of(operands, shape, corner, CFG)[1 if CFG.swap_ab else 0]
        stages = gl.minimum(shape.stages, item.k_end - item.k_begin)
        ptx.wait_for_previous_kernel()
        ptx.barrier_arrive(ring.barrier_at(ring.ENDED, CFG), ptx.elected())
        for stage in range(stages):
            k = (ring.cluster_coord(shape).k + (item.k_begin + stage << shape.k_bits)) * CFG.tile.k
            into = ring.stage_at(shape, stage, CFG) + CFG.tile.m_bytes * CFG.swap_ab
            dense.load(a, k, into, ring.barrier_at(ring.FULL + stage, CFG), CFG.a_side, CFG)
        for stage in range(stages):
            ptx.barrier_wait(ring.barrier_at(ring.EARLY + stage, CFG), gl.to_tensor(0))
            full = ring.barrier_at(ring.FULL + stage, CFG)
            ptx.barrier_expect(full, a.landing_bytes, ptx.elected())


@gluon.jit
def prefetch(b: dense.Feed, item: WorkItem, shape: Shape, CFG: gl.constexpr) -> None:
    """The weights of a first work item, while the kernel before ends."""
    stop = gl.minimum(item.k_begin + shape.prefetch_steps, item.k_end)
    for step in range(item.k_begin, stop, shape.prefetch_stride):
        k = (ring.cluster_coord(shape).k + (step << shape.k_bits)) * CFG.tile.k
        dense.load(b, k, None, None, CFG.b_side, CFG)


@gluon.jit
def prefetch_by_guess(operands: Operands, work: Work, shape: Shape, CFG: gl.constexpr) -> None:
    """While the pairs are sorted, suppose that each expert gets one row of tiles."""
    expert, col = divide(ring.worker_of(shape), work.grid.tiles_n)
    n = col * (CFG.tile.rows if CFG.swap_ab else shape.width)
    corner = Corner(expert, n, n, Span(expert, 0, 0, 0))
    b = feeds_of(operands, shape, corner, CFG)[0 if CFG.swap_ab else 1]
    prefetch(b, WorkItem(0, 0, work.grid.steps), shape, CFG)


@gluon.jit
def load_items(
    scattered: Scattered,
    operands: Operands,
    work: Work,
    groups: Groups,
    shape: Shape,
    CFG: gl.constexpr,
) -> None:
    if CFG.gathered and ptx.warp_in_group() == 0:
        prefetch_by_guess(operands, work, shape, CFG)
    work, share = my_share(work, groups, shape, CFG)
    cursor = Cursor(gl.to_tensor(0), gl.to_tensor(1))  # At first, every stage counts as read.
    k_first, k_stride = ring.cluster_coord(shape).k * CFG.tile.k, CFG.tile.k << shape.k_bits
    if CFG.meets_late:
        gl.assume(share.items > 0)
    drives = ptx.warp_in_group() == 0 if CFG.gathered else True
    for index in range(share.items):
        item = my_item(work, shape, share, index, CFG)
        corner = origin(work, groups, shape, 0, item.tile, CFG)
        mma_m, mma_n = feeds_of(operands, shape, corner, CFG)
        rows = gather.rows_of(groups.tokens, corner.span, CFG) if CFG.gathered else None
        begin = item.k_begin
        if CFG.meets_late:
            a = mma_n if CFG.swap_ab else mma_m
            ptx.compute_now((a.row, a.batch, a.ctas, a.tensor_map.to(gl.int32)))
            ptx.compute_now((mma_m.landing_bytes + mma_n.landing_bytes,))
        if CFG.static_weights:
            if index == 0:
                filled = gl.minimum(shape.stages, item.k_end - begin)
                fill_early(
                    mma_m if CFG.swap_ab else mma_n, k_first + begin * k_stride, filled, shape, CFG
                )
                ptx.wait_for_previous_kernel()
                begin, cursor = begin + filled, ring.skip(cursor, filled, shape)
        elif CFG.settled:
            if index == 0:
                prefetch(mma_m if CFG.swap_ab else mma_n, item, shape, CFG)
                if CFG.meets_late:
                    ptx.cluster_wait()
                ptx.wait_for_previous_kernel()
        closing = item.k_end - gl.where(index == share.items - 1, shape.lead, 0)
        if CFG.static_weights:
            ptx.let_next_kernel_start(begin > closing)
        for step in range(begin, item.k_end):
            # Stages are read in order, so only a burst's first step really waits.
            last = ring.skip(cursor, ~step & shape.burst, shape)
            ptx.barrier_wait(ring.barrier_at(ring.EMPTY + last.stage, CFG), last.phase)
            full = ring.barrier_at(ring.FULL + cursor.stage, CFG)
            k, stage = k_first + step * k_stride, ring.stage_at(shape, cursor.stage, CFG)
            if drives:
                dense.fill(mma_m, mma_n, k, stage, full, CFG)
                riders.load(
                    mma_m.batch, corner.mma_m, k, stage + shape.stage_bytes, full, shape, CFG
                )
            if CFG.gathered:
                gather.fill(scattered, rows, k, stage + CFG.tile.m_bytes * CFG.swap_ab, full, CFG)
            ptx.let_next_kernel_start(step >= closing)
            cursor = ring.advance(cursor, shape)
    ring.close(shape, cursor, CFG)


@gluon.jit
def produce(
    sources: gl.tuple,
    scattered: Scattered,
    operands: Operands,
    work: Work,
    groups: Groups,
    shape: Shape,
    CFG: gl.constexpr,
) -> None:
    ptx.cluster_arrive()
    warp = ptx.warp_in_group()
    if CFG.grouped == "":
        for i in gl.static_range(len(sources)):
            if warp == 1:
                scales.prefetch(sources[i], shape)
    if warp > 0 or not CFG.meets_late:
        ptx.cluster_wait()
    if CFG.static_weights and warp == 1:
        complete_early(operands, work, shape, CFG)
    if CFG.tile.smem_scales and warp >= 2:
        smem_scales.fill(sources, work, shape, warp - 2, CFG)
    if CFG.gathered or warp == 0:
        load_items(scattered, operands, work, groups, shape, CFG)
    ptx.leave_unforeseen()
