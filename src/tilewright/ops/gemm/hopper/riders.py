"""Scales and zero points that TMA puts at the end of a stage, a line for each unit.

A thread's own load of them would queue behind all the weights that the ring has asked for.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tilewright.device.hopper import ptx
from tilewright.ops.gemm.hopper.regions import tensor_map_at
from tilewright.ops.gemm.hopper.ring import Shape
from tilewright.ops.gemm.hopper.scales import Four, rows_of_block


@gluon.jit
def load(
    batch: gl.tensor,
    row: gl.tensor,
    k: gl.tensor,
    end: gl.tensor,
    full: gl.tensor,
    shape: Shape,
    CFG: gl.constexpr,
) -> None:
    """Those of the step at `k`, for MMA-M's rows from `row` on. `end` is the stage's."""
    for i in gl.static_range(len(CFG.rider_bytes)):
        unit = k.to(gl.uint32) // (CFG.tile.k // CFG.dequant.units)
        word = (row.to(gl.uint32) // (2 * CFG.weight_halves) * CFG.dequant.riders[i]).to(gl.int32)
        at, into = (word, 0, unit.to(gl.int32), batch), end + CFG.rider_offsets[i]
        ptx.tma_load(tensor_map_at(CFG.first_rider_map + i), at, into, full, 0, shape.evict_first)


@gluon.jit
def _read_one(at: gl.tensor, DTYPE: gl.constexpr) -> gl.tensor:
    BITS: gl.constexpr = DTYPE.primitive_bitwidth
    TEXT: gl.constexpr = "ld.shared." + ("u8", "u16", "", "u32")[BITS // 8 - 1] + " $0, [$1];"
    bits = gl.inline_asm_elementwise(TEXT, "=r,r", [at], gl.uint32, False, 1)
    return bits.to((gl.uint8, gl.uint16, None, gl.uint32)[BITS // 8 - 1]).to(DTYPE, bitcast=True)


@gluon.jit
def read(sources: gl.tuple, end: gl.tensor, top: gl.tensor, CFG: gl.constexpr) -> gl.tuple:
    """As `mixed.load_stretch` gives them, for one step and the rows from `top` on."""
    BLOCKS: gl.constexpr = CFG.tile.all_blocks
    ROWS: gl.constexpr = CFG.tile.rows
    UNITS: gl.constexpr = CFG.dequant.units
    rows = top + rows_of_block(CFG)
    APART: gl.constexpr = 64 // CFG.weight_halves  # two blocks
    if CFG.gated != "":  # In a stage, gate rows and up rows alternate in eights.
        rows, up = (rows >> 4 << 3) + (rows & 7), rows >> 3 & 1
        rows = 2 * rows + up if CFG.interleaved else rows + up * (ROWS // 2)
    place = rows + (ptx.special("%laneid") & min(UNITS, 4) - 1) * ROWS
    loaded: gl.tuple = ()
    for unit in gl.static_range(0, UNITS, 4):
        four: gl.tuple = ()
        for i in gl.static_range(len(CFG.rider_bytes)):
            first = end + CFG.rider_offsets[i] + place * CFG.dequant.riders[i]
            at = [first + (unit * ROWS + b * APART) * CFG.dequant.riders[i] for b in BLOCKS]
            four += (Four([_read_one(one, sources[i].pointer.dtype.element_ty) for one in at], at),)
        loaded += (four,)
    return loaded
