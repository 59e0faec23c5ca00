"""The pipeline for large fp8 tiles with scales in blocks, which spare warps lay out beforehand.

It multiplies as `fp8.py` does, but its groups neither load scales nor pass them round. A buffer in
shared memory has eight steps. In each, a thread finds the four factors that it needs in one vector:
MMA-M's scales times MMA-N's. Each group has two buffers, and a warp of the loading group that fills
them.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tilewright.device.codes import widen_scale
from tilewright.device.hopper import ptx
from tilewright.device.partition import Work
from tilewright.ops.gemm.hopper import ring, wgmma
from tilewright.ops.gemm.hopper.fp8 import Step, await_stage, issue_block, leave_stage
from tilewright.ops.gemm.hopper.regions import Corner
from tilewright.ops.gemm.hopper.ring import Shape
from tilewright.ops.gemm.hopper.scales import Source, places
from tilewright.ops.gemm.hopper.tiles import my_item, my_share, origin
from tilewright.planning.schedules import WorkItem
from tilewright.runtime.triton.v3_8 import inline_asm

STEPS = gl.constexpr(8)
STEP_BYTES = gl.constexpr(64 * 16 + 16)  # The last 16 move each step to other banks.


@gluon.jit
def _at(count: gl.tensor, group: gl.tensor, CFG: gl.constexpr) -> gl.tensor:
    """Where the group's buffer number `count` starts."""
    first = ring.barrier_at(0, CFG) - CFG.tile.scale_bytes
    return first + (count & 1) * (STEPS * STEP_BYTES) + group * (32 * 16)


@gluon.jit
def _barrier(
    KIND: gl.constexpr, count: gl.tensor, group: gl.tensor, CFG: gl.constexpr
) -> gl.tensor:
    return ring.barrier_at(KIND + 2 * group + (count & 1), CFG)


@gluon.jit
def _along_k(source: Source, step: gl.tensor) -> gl.tensor:
    layout = source.layout
    return gl.minimum(step >> layout.unit_bits, layout.last) * layout.strides.col


@gluon.jit
def _write(
    sources: gl.tuple, corner: Corner, step: gl.tensor, into: gl.tensor, CFG: gl.constexpr
) -> None:
    """A lane takes one step of a quarter of the group's rows, so that eight lanes read a sector."""
    mma_m, mma_n = sources
    ENDS: gl.constexpr = (0,) if CFG.tile.blocks == 2 else (0, CFG.widths[-1] - 1)
    ROWS: gl.constexpr = (0, 8, 64, 72)[: 2 * CFG.tile.blocks]
    FIRSTS: gl.constexpr = (0, 4, 16, 20)
    TEXT: gl.constexpr = "st.shared.v4.f32 [$0], {$1, $2, $3, $4};"
    of_n = [
        gl.load(places(mma_n, corner, corner.mma_n + end, "n", CFG) + _along_k(mma_n, step))
        for end in ENDS
    ]
    start = (
        mma_m.pointer
        + corner.batch.to(gl.int64) * mma_m.layout.strides.batch
        + _along_k(mma_m, step)
    )
    for top in range(0, 64, 32):
        row = ptx.uniform(corner.mma_m + top) + (ptx.special("%laneid") >> 3)
        of_m: gl.tuple = ()
        for i in gl.static_range(4):
            rows = [gl.minimum(row + FIRSTS[i] + below, mma_m.layout.rows - 1) for below in ROWS]
            of_m += ([gl.load(start + one * mma_m.layout.strides.row) for one in rows],)
        for i in gl.static_range(4):
            factors: gl.tuple = ()
            for end in gl.static_range(len(of_n)):
                scale = widen_scale(of_n[end], CFG.scale_formats[1])
                factors += [widen_scale(one, CFG.scale_formats[0]) * scale for one in of_m[i]]
            inline_asm(TEXT, "r,f,f,f,f", (into + top * 8 + i * 64,) + factors)


@gluon.jit
def fill(sources: gl.tuple, work: Work, shape: Shape, group: gl.tensor, CFG: gl.constexpr) -> None:
    work, share = my_share(work, None, shape, CFG)
    lane, count = ptx.special("%laneid"), 0
    ptx.wait_for_previous_kernel()
    for index in range(share.items):
        item = my_item(work, shape, share, index, CFG)
        batch, mma_m, mma_n, span = origin(work, None, shape, 0, item.tile, CFG)
        corner = Corner(batch, mma_m + group * CFG.tile.group_rows, mma_n, span)
        for first in range(item.k_begin, item.k_end, STEPS):
            ptx.barrier_wait(_barrier(ring.READ, count, group, CFG), ~count >> 1 & 1)
            into = _at(count, group, CFG) + (lane & 7) * STEP_BYTES + (lane >> 3) * 16
            step = (first + (lane & 7) << shape.k_bits) + ring.cluster_coord(shape).k
            _write(sources, corner, step, into, CFG)
            inline_asm("bar.warp.sync -1;")
            ptx.barrier_arrive(_barrier(ring.WRITTEN, count, group, CFG), lane == 0)
            count += 1


@gluon.jit
def _factors_at(place: gl.tensor, border: gl.tensor, CFG: gl.constexpr) -> gl.tuple:
    """Those of each chunk's rows. A single block has MMA-N's next scale from the `border` on."""
    LAYOUT: gl.constexpr = gl.SliceLayout(1, wgmma.zeros(CFG)[0].type.layout)
    ROWS: gl.constexpr = gl.zeros([64], gl.float32, LAYOUT).type
    TEXT: gl.constexpr = "ld.shared.v4.f32 {$0, $1, $2, $3}, [$4];"
    first, last = inline_asm(TEXT, "=f,=f,=f,=f,r", [place], (ROWS, ROWS))
    if CFG.tile.blocks == 2:
        return first, first, last, last
    else:
        CHUNK: gl.constexpr = CFG.tile.chunk
        factors: gl.tuple = (first,)
        for start in gl.static_range(CHUNK, CHUNK * CFG.tile.chunks, CHUNK):
            factors += (gl.where(start < border, first, last) if start < 128 else last,)
        return factors


@gluon.jit
def _step(
    acc: wgmma.Acc,
    parts: wgmma.Acc,
    place: gl.tensor,
    border: gl.tensor,
    shape: Shape,
    now: Step,
    top: gl.tensor,
    CFG: gl.constexpr,
) -> gl.tuple:
    """The new sums and parts, and the next step."""
    BLOCKS: gl.constexpr = CFG.tile.blocks
    CHUNKS: gl.constexpr = CFG.tile.chunks
    await_stage(now, CFG)
    factors = _factors_at(place, border, CFG)
    following = ring.advance(now.cursor, shape)
    added: gl.tuple = ()
    for block in gl.static_range(BLOCKS):
        parts = issue_block(parts, shape, now, top, block, CFG)
        parts = wgmma.drain(parts)
        if block == BLOCKS - 1:
            landed = leave_stage(shape, now, following, CFG)
        for i in gl.static_range(CHUNKS):
            added += (acc[block * CHUNKS + i] + parts[i] * factors[block * CHUNKS + i][:, None],)
    return added, parts, Step(following, ring.operands_at(shape, following.stage, CFG), landed)


@gluon.jit
def multiply(
    sources: gl.tuple,
    shape: Shape,
    cursors: gl.tuple,
    item: WorkItem,
    corner: Corner,
    group: gl.tensor,
    CFG: gl.constexpr,
) -> gl.tuple:
    """`cursors` are the ring's, and the number of buffers that the group has used up."""
    cursor, count = cursors
    acc, top = wgmma.zeros(CFG), group * CFG.tile.group_rows
    now = Step(cursor, ring.operands_at(shape, cursor.stage, CFG), gl.to_tensor(False))
    parts, steps = acc[: CFG.tile.chunks], item.k_end - item.k_begin
    border = 128 - (corner.mma_n & 127)
    gl.assume(steps > 0)
    for first in range(0, steps, STEPS):
        ptx.barrier_wait(_barrier(ring.WRITTEN, count, group, CFG), count >> 1 & 1)
        place = _at(count, group, CFG) + (ptx.thread_in_group() >> 2) * 16
        many = gl.minimum(steps - first, STEPS)
        gl.assume(many > 0)
        for _ in range(many):
            acc, parts, now = _step(acc, parts, place, border, shape, now, top, CFG)
            place += STEP_BYTES
        ptx.barrier_arrive(_barrier(ring.READ, count, group, CFG), ptx.special("%laneid") == 0)
        count += 1
    return acc, (now.cursor, count)
