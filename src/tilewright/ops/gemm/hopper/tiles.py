"""Which part of which tile a CTA takes. The loading warps and the multiplying ones both ask."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tilewright.device.groups import Groups, Span, counted, part_of, tile_of
from tilewright.device.hopper import ptx
from tilewright.device.partition import Share, Work, locate, piece_of, share_of
from tilewright.ops.gemm.hopper import ring
from tilewright.ops.gemm.hopper.regions import Corner
from tilewright.ops.gemm.hopper.ring import Shape
from tilewright.planning.schedules import Piece


@gluon.jit
def my_share(work: Work, groups: Groups, shape: Shape, V: gl.constexpr) -> tuple[Work, Share]:
    if not V.settled:
        ptx.wait_for_previous_kernel()
    if groups is not None:
        work = counted(work, groups)
    share = share_of(work, ring.worker_of(shape), V.sharing)
    if groups is not None:
        share = Share(share.worker, share.wholes, share.begin, share.end, ptx.uniform(share.pieces))
    return work, share


@gluon.jit
def my_piece(work: Work, shape: Shape, share: Share, index: gl.tensor, V: gl.constexpr) -> Piece:
    """Where a cluster splits K, its last step may have nothing left for the later CTAs."""
    piece = piece_of(work, share, index, V.sharing)
    idle = (ring.seat_of(shape).k >= shape.last_seats).to(gl.int32) if V.gathering else 0
    return Piece(piece.tile, piece.k_begin, piece.k_end - idle)


@gluon.jit
def origin(
    work: Work, groups: Groups, shape: Shape, m: gl.tensor, turn: gl.tensor, V: gl.constexpr
) -> Corner:
    seat = ring.seat_of(shape)
    if groups is None:
        batch, row, col = locate(work.grid, turn)
        p = (((col if V.swap else row) << shape.p_bits) + seat.p) * V.frame.rows
        q = (((row if V.swap else col) << shape.q_bits) + seat.q) * shape.width
        return Corner(batch, p, q, Span(batch, 0, m, 0))
    else:
        found, col = tile_of(groups, work.grid, turn)
        if V.swap and V.frame.pairs_up:
            found = part_of(found, seat.q, shape.q_bits)
        span = Span(*[ptx.uniform(field) for field in found])
        n = ptx.uniform(col) * (V.frame.rows if V.swap else shape.width)
        return Corner(span.expert, n if V.swap else span.first, span.first if V.swap else n, span)


@gluon.jit
def narrowed(shape: Shape, corner: Corner, V: gl.constexpr) -> Shape:
    """A tile is only as wide as its expert has rows."""
    if V.grouped == "q":
        rows = corner.span.end - corner.span.first
        return ring.with_width(shape, gl.maximum(rows + 7 & -8, V.widths.start))
    else:
        return shape
