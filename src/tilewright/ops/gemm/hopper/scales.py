"""Scales on their way from global memory to the threads that apply them.

Four lanes of a warp need the same scale. So each loads that of another unit of K, and they pass
them round: a quarter of the loads, each made four units ahead. To Gluon the four hold the same
element, so these tensors must keep their layouts.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tilewright.device.arguments import Strides
from tilewright.device.groups import sources
from tilewright.device.hopper import ptx
from tilewright.device.partition import divide
from tilewright.ops.gemm.hopper import ring, wgmma
from tilewright.ops.gemm.hopper.regions import Corner
from tilewright.ops.gemm.hopper.ring import Shape

# How far apart the four lanes are: those that hold one row of MMA-M, or one row of MMA-N.
OF_M, OF_N = gl.constexpr(1), gl.constexpr(4)


class Blocks(NamedTuple):
    """The layout of an operand's scales or zero points."""

    strides: Strides
    block_rows: gl.tensor
    rows: gl.tensor  # of the operand
    unit_bits: gl.tensor  # the logarithm of the units in a block
    last: gl.tensor  # block along K
    prefetched: gl.tensor  # bytes of them, by each CTA


class Source(NamedTuple):
    pointer: gl.tensor
    layout: Blocks
    tokens: gl.tensor | None  # as in `Groups`


@gluon.jit
def prefetch(source: Source, shape: Shape) -> None:
    """They are loaded too shortly before their use to come from memory."""
    nbytes = source.layout.prefetched
    if nbytes > 0:
        first = source.pointer.to(gl.int64) + 15 & -16
        ptx.prefetch_bytes(first + gl.program_id(0) * nbytes, nbytes, shape.evict_first)


@gluon.jit
def places(
    source: Source, corner: Corner, rows: gl.tensor, SIDE: gl.constexpr, CFG: gl.constexpr
) -> gl.tensor:
    """Where the first scales of these rows lie. A row past the end gets those of the last."""
    layout = source.layout
    if CFG.grouped == SIDE:
        rows = sources(source.tokens, corner.span, rows)
    elif CFG.gated == SIDE:  # In a stage, gate rows and up rows alternate in eights.
        rows, up = (rows >> 4 << 3) + (rows & 7), rows >> 3 & 1
        rows = 2 * rows + up if CFG.interleaved else rows + up * (layout.rows >> 1)
    lines = divide(gl.minimum(rows, layout.rows - 1), layout.block_rows)[0]
    first = source.pointer + corner.batch.to(gl.int64) * layout.strides.batch
    return first + lines.to(gl.int64) * layout.strides.row


@gluon.jit
def rows_of_block(CFG: gl.constexpr) -> gl.tensor:
    return gl.arange(0, 64, gl.SliceLayout(1, wgmma.zeros(CFG)[0].type.layout))


@gluon.jit
def places_of_m(source: Source, corner: Corner, CFG: gl.constexpr) -> gl.tuple:
    """One tensor for each block of 64 rows."""
    BLOCKS: gl.constexpr = CFG.tile.all_blocks
    rows = corner.mma_m + rows_of_block(CFG)
    return [places(source, corner, rows + 64 * block, "m", CFG) for block in BLOCKS]


class Four(NamedTuple):
    """The scales of four units, and where they lie.

    The pointers move in place. A load holds on to its address until it has left, so one that was
    computed in a spare register would keep the next load, and the products, waiting.
    """

    stored: gl.tuple
    at: gl.tuple


@gluon.jit
def _block_of(
    layout: Blocks, shape: Shape, first: gl.tensor, UNITS: gl.constexpr, APART: gl.constexpr
) -> gl.tensor:
    own = first.to(gl.uint32) + (ptx.special("%laneid") // APART & 3)
    unit = ((own // UNITS << shape.k_bits) + ring.cluster_coord(shape).k) * UNITS + own % UNITS
    return gl.minimum(unit >> layout.unit_bits, layout.last).to(gl.int32)


@gluon.jit
def load_four(
    at: gl.tuple,
    layout: Blocks,
    shape: Shape,
    first: gl.tensor,
    UNITS: gl.constexpr,
    APART: gl.constexpr,
    GOES_ON: gl.constexpr,
) -> Four:
    """What this CTA's units need, from its `first` on. A step has `UNITS`.

    If it `GOES_ON`, `at` is that of the four units before, and otherwise it comes from `places`.
    """
    blocks = _block_of(layout, shape, first, UNITS, APART)
    if GOES_ON:
        blocks -= _block_of(layout, shape, first - 4, UNITS, APART)
    moved = [place + blocks * layout.strides.col for place in at]
    return Four([gl.load(place) for place in moved], moved)


@gluon.jit
def from_lane(held: gl.tensor, lane: gl.tensor) -> gl.tensor:
    TEXT: gl.constexpr = "shfl.sync.idx.b32 $0, $1, $2, 31, -1;"
    if held.dtype == gl.int16:  # Those of a thread's two rows go together.
        return gl.inline_asm_elementwise(TEXT, "=r,r,r,r", [held, lane], held.dtype, False, 2)
    else:
        return gl.inline_asm_elementwise(TEXT, "=r,r,r", [held, lane], held.dtype, False, 1)


@gluon.jit
def pick(held: gl.tensor, unit: gl.tensor, APART: gl.constexpr) -> gl.tensor:
    """The bits of one of the four units."""
    return from_lane(held, ptx.special("%laneid") & (31 - 3 * APART) | (unit & 3) * APART)


@gluon.jit
def largest_of_four(held: gl.tensor) -> gl.tensor:
    """Of the units of MMA-M's rows."""
    lane = ptx.special("%laneid")
    held = gl.maximum(held, from_lane(held, lane ^ 1))
    return gl.maximum(held, from_lane(held, lane ^ 2))
