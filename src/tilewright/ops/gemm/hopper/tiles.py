"""Which part of which tile a CTA takes. The loading warps and the multiplying ones both ask."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tilewright.device.groups import Groups, Span, counted, part_of, tile_of
from tilewright.device.hopper import ptx
from tilewright.device.partition import Share, Work, item_of, locate, share_of
from tilewright.ops.gemm.hopper import ring
from tilewright.ops.gemm.hopper.regions import Corner
from tilewright.ops.gemm.hopper.ring import Shape
from tilewright.planning.schedules import WorkItem


@gluon.jit
def my_share(work: Work, groups: Groups, shape: Shape, CFG: gl.constexpr) -> tuple[Work, Share]:
    if not CFG.settled:
        ptx.wait_for_previous_kernel()
    if CFG.grouped != "":
        grid, parts = counted(work, groups)
        work = Work(grid, parts, None)
    share = share_of(work, ring.worker_of(shape), CFG.sharing)
    if CFG.grouped != "":
        worker, wholes, team, begin, end, items = share
        share = Share(worker, wholes, team, begin, end, ptx.uniform(items))
    return work, share


@gluon.jit
def my_item(
    work: Work, shape: Shape, share: Share, index: gl.tensor, CFG: gl.constexpr
) -> WorkItem:
    """Where a cluster splits K, its last step may have nothing left for the later CTAs."""
    item = item_of(work, share, index, CFG.sharing)
    idle = (ring.cluster_coord(shape).k >= shape.last_ctas).to(gl.int32) if CFG.splits_k else 0
    return WorkItem(item.tile, item.k_begin, item.k_end - idle)


@gluon.jit
def origin(
    work: Work, groups: Groups, shape: Shape, m: gl.tensor, turn: gl.tensor, CFG: gl.constexpr
) -> Corner:
    coord = ring.cluster_coord(shape)
    if CFG.grouped == "":
        batch, row, col = locate(work.grid, turn, work.by)
        mma_m = (((col if CFG.swap_ab else row) << shape.m_bits) + coord.mma_m) * CFG.tile.rows
        mma_n = (((row if CFG.swap_ab else col) << shape.n_bits) + coord.mma_n) * shape.width
        return Corner(batch, mma_m, mma_n, Span(batch, 0, m, 0))
    else:
        found, col = tile_of(groups, work.grid, turn)
        if CFG.swap_ab and CFG.tile.pairs_up:
            found = part_of(found, coord.mma_n, shape.n_bits)
        span = Span(*[ptx.uniform(field) for field in found])
        n = ptx.uniform(col) * (CFG.tile.rows if CFG.swap_ab else shape.width)
        return Corner(
            span.expert, n if CFG.swap_ab else span.first, span.first if CFG.swap_ab else n, span
        )


@gluon.jit
def narrowed(shape: Shape, corner: Corner, CFG: gl.constexpr) -> Shape:
    """A tile is only as wide as its expert has rows."""
    if CFG.grouped == "n":
        STEP: gl.constexpr = CFG.widths.step
        rows = corner.span.end - corner.span.first + (STEP - 1) & -STEP
        return ring.with_width(shape, gl.maximum(rows, CFG.widths.start))
    else:
        return shape
