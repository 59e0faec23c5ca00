"""The loader for a `RaggedK`. A line in a stage is 64 rows of an operand at one k.

The steps end where a tile's part of K does. Before its start both sides get zeros: a NaN there
would survive a factor of 0. For TMA, K is a start and a place in the window of one step from there.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tilewright.device.groups import Groups, bounds_of
from tilewright.device.hopper import ptx
from tilewright.device.partition import Work
from tilewright.ops.gemm.hopper import dense, ring
from tilewright.ops.gemm.hopper.gather import Scattered, arrive_once_landed, own_vector
from tilewright.ops.gemm.hopper.loader import Operands, feeds_of
from tilewright.ops.gemm.hopper.ring import Cursor, Shape
from tilewright.ops.gemm.hopper.tiles import my_item, my_share, origin
from tilewright.runtime.triton.v3_8 import inline_asm


@gluon.jit
def steps_of(first: gl.tensor, end: gl.tensor, CFG: gl.constexpr) -> gl.tensor:
    """An empty part has one, all zeros, so that its results are written."""
    return gl.maximum(gl.cdiv(end - first, CFG.tile.k), 1)


@gluon.jit
def _tokens_from(groups: Groups, k: gl.tensor, bounds: gl.tuple, CFG: gl.constexpr) -> gl.tuple:
    """Those of this thread's lines, with -1 outside the `bounds`."""
    FIRSTS: gl.constexpr = CFG.gathered_lines
    ks = [k + (ptx.thread_in_group() >> 3) + first for first in FIRSTS]
    return [gl.load(groups.tokens + own, (own >= bounds[0]) & (own < bounds[1]), -1) for own in ks]


@gluon.constexpr_function
def _copies(slabs: int) -> str:
    """Of one line in each slab. The operands end with the token, and its words that are left."""
    lines = [
        f"""setp.gt.s32 real, $4, {64 * i};
        @real cp.async.cg.shared.global [$0 + {64 * 128 * i}], [source + {128 * i}], 16, absent;"""
        for i in range(slabs)
    ]
    start = """{ .reg .pred real, absent; .reg .b32 row; .reg .b64 source;
        setp.lt.s32 absent, $3, 0; max.s32 row, $3, 0; mad.wide.u32 source, row, $2, $1;"""
    return "\n".join([start, *lines, "}"])


@gluon.jit
def _gather(
    a: Scattered,
    tokens: gl.tuple,
    row: gl.tensor,
    into: gl.tensor,
    full: gl.tensor,
    CFG: gl.constexpr,
) -> None:
    """As `gather.fill`, for MMA-M's rows from `row` on."""
    vector, into = own_vector(into)
    word = row + vector * 8
    start = a.address.to(gl.int64) + word.to(gl.int64) * 2
    for i in gl.static_range(len(tokens)):
        place = into + CFG.gathered_lines[i] * 128
        operands = (place, start, a.row_bytes, tokens[i], a.words - word)
        inline_asm(_copies(CFG.tile.rows // 64), "r,l,r,r,r", operands)
    arrive_once_landed(full)


@gluon.jit
def _from(feed: dense.Feed, start: gl.tensor) -> dense.Feed:
    return dense.Feed(feed.tensor_map, start, *feed[2:])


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
    STEP: gl.constexpr = CFG.tile.k
    ptx.cluster_arrive()
    ptx.cluster_wait()
    drives = ptx.warp_in_group() == 0
    if CFG.gathered or drives:
        work, share = my_share(work, None, shape, CFG)
        cursor = Cursor(gl.to_tensor(0), gl.to_tensor(1))
        for index in range(share.items):
            corner = origin(work, None, shape, 0, my_item(work, shape, share, index, CFG).tile, CFG)
            mma_m, mma_n = feeds_of(operands, shape, corner, CFG)
            first, end = [ptx.uniform(x) for x in bounds_of(groups.table, corner.batch)]
            begin = end - steps_of(first, end, CFG) * STEP
            tokens = _tokens_from(groups, begin, (first, end), CFG) if CFG.gathered else ()
            ptx.let_next_kernel_start(index == share.items - 1)
            for k in range(begin, end, STEP):
                ptx.barrier_wait(ring.barrier_at(ring.EMPTY + cursor.stage, CFG), cursor.phase)
                full = ring.barrier_at(ring.FULL + cursor.stage, CFG)
                stage, start = ring.stage_at(shape, cursor.stage, CFG), gl.maximum(k, first)
                place, of_n = k - start, _from(mma_n, start)
                if CFG.gathered:
                    if drives:
                        ptx.barrier_expect(full, of_n.landing_bytes, ptx.elected())
                        dense.load(of_n, place, stage + CFG.tile.m_bytes, full, "n", CFG)
                    _gather(scattered, tokens, corner.mma_m, stage, full, CFG)
                    tokens = _tokens_from(groups, k + STEP, (first, end), CFG)
                else:
                    dense.fill(_from(mma_m, start), of_n, place, stage, full, CFG)
                cursor = ring.advance(cursor, shape)
        ring.close(shape, cursor, CFG)
    ptx.leave_unforeseen()
