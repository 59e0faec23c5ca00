"""The scales of a quantized result, for blocks that lie along MMA-N.

A block with its gate may be twice as wide as a tile. Then two CTAs of a cluster trade their maxima.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tilewright.device.epilogue import Block, Output, addresses
from tilewright.device.hopper import ptx
from tilewright.device.rounding import finite_sizes
from tilewright.device.scales import choose_scales
from tilewright.ops.gemm.hopper import ring
from tilewright.ops.gemm.hopper.regions import Region, block_of
from tilewright.ops.gemm.hopper.ring import Shape
from tilewright.ops.gemm.plan.hopper.tilings import TRADED_BYTES
from tilewright.runtime.triton.v3_8 import inline_asm

TRADED = gl.constexpr(TRADED_BYTES)


@gluon.jit
def traded(
    sizes: gl.tuple, shape: Shape, group: gl.tensor, count: gl.tensor, CFG: gl.constexpr
) -> gl.tuple:
    """The larger of each row's two. The other CTA may be a tile ahead, so tiles take turns."""
    SEND: gl.constexpr = """{ .reg .pred first; setp.eq.s32 first, $4, 0;
        @first st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v2.f32
        [$2], {$0, $1}, [$3]; }"""
    LOAD: gl.constexpr = "ld.shared.v2.f32 {$0, $1}, [$2];"
    box, thread = 2 * group + (count & 1), ptx.thread_in_group()
    barrier = ring.barrier_at(ring.INBOX + box, CFG)
    at = ring.barrier_at(0, CFG) - CFG.tile.scale_bytes - TRADED + box * 512 + (thread >> 2) * 8
    other = ptx.special("%cluster_ctarank") ^ 1 << shape.m_bits
    for i in gl.static_range(len(sizes)):
        there = (ptx.in_cta(at + i * 256, other), ptx.in_cta(barrier, other))
        inline_asm(SEND, "f,f,r,r,r,~{memory}", (sizes[i],) + there + (thread & 3,))
    ptx.barrier_expect(barrier, len(sizes) * 256, thread == 0)
    ptx.barrier_wait(barrier, count >> 1 & 1)
    larger: gl.tuple = ()
    for i in gl.static_range(len(sizes)):
        theirs = inline_asm(LOAD, "=f,=f,r,~{memory}", [at + i * 256], sizes[i].type)
        larger += (gl.maximum(sizes[i], theirs),)
    return larger


@gluon.jit
def largest(values: gl.tuple, region: Region, FIRST: gl.constexpr, CFG: gl.constexpr) -> gl.tensor:
    """Of each row, in the chunks that share a scale with this one. Past the edge lies anything."""
    sizes = gl.zeros_like(values[FIRST])
    for i in gl.static_range(FIRST, FIRST + CFG.scaled_chunks):
        block = block_of(region, i, sizes.type.layout, CFG)
        real = block.cols < block.col_end - block.col
        sizes = gl.maximum(sizes, gl.where(real, finite_sizes(values[i]), 0.0))
    return gl.max(sizes, 1)


@gluon.jit
def find_scales(
    values: gl.tuple,
    output: Output,
    region: Region,
    shape: Shape,
    group: gl.tensor,
    count: gl.tensor,
    CFG: gl.constexpr,
) -> gl.tuple:
    """A column for each chunk. They are also stored, in the last of the epilogue's tensors."""
    FIRSTS: gl.constexpr = CFG.scaled_firsts
    BLOCK: gl.constexpr = CFG.rounding.block
    sizes = [largest(values, region, first, CFG) for first in FIRSTS]
    if CFG.trades:
        sizes = traded(sizes, shape, group, count, CFG)
    scales: gl.tuple = ()
    for i in gl.static_range(len(sizes)):
        scale = choose_scales(sizes[i][:, None], None, CFG.rounding.format)[0]
        own = block_of(region, FIRSTS[i], values[0].type.layout, CFG)
        col = own.col // BLOCK
        writes = (own.col < own.col_end) & (own.col % BLOCK == 0)
        column = Block(own.batch, own.row, col, own.rows, col * 0, own.row_end, col + writes)
        pointers, inside = addresses(output.aux[-1], output.result.aux_strides[-1], column)
        gl.store(pointers, scale, inside)
        for _ in gl.static_range(len(values) // len(sizes)):
            scales += (scale,)
    return scales
