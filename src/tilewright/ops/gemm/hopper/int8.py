"""The Hopper pipeline for two int8 operands whose scales span all of K.

Integer sums are exact, so they stay in the tensor cores until the loop ends, as 16-bit ones do.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tilewright.ops.gemm.hopper import dense, fp8, wgmma
from tilewright.ops.gemm.hopper.regions import Corner
from tilewright.ops.gemm.hopper.ring import Cursor, Shape
from tilewright.planning.schedules import WorkItem


@gluon.jit
def multiply(
    sources: gl.tuple,
    shape: Shape,
    cursor: Cursor,
    item: WorkItem,
    corner: Corner,
    group: gl.tensor,
    CFG: gl.constexpr,
) -> tuple[wgmma.Acc, Cursor]:
    """`sources` are those of MMA-M's scales and of MMA-N's."""
    of_m, of_n = fp8.first_scales(sources, shape, item, corner, CFG)
    acc, cursor = dense.multiply(sources, shape, cursor, item, corner, group, CFG)
    CHUNKS: gl.constexpr = CFG.tile.chunks
    ALL: gl.constexpr = CFG.tile.all_chunks
    rows, cols = fp8.widened(of_m, 0, CFG), fp8.widened(of_n, 1, CFG)
    scaled: gl.tuple = ()
    for i in gl.static_range(CHUNKS):  # A chunk's scales take 16 registers, so one at a time.
        factors = gl.convert_layout(cols[i][None, :], acc[i].type.layout)
        own = [wgmma.as_floats(acc[j], CFG) * rows[j // CHUNKS][:, None] for j in ALL[i::CHUNKS]]
        scaled += (wgmma.pinned([total * factors for total in own]),)
    return [scaled[j % CHUNKS][j // CHUNKS] for j in ALL], cursor
