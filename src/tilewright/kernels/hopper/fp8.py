"""The Hopper pipeline for two fp8 operands. They are loaded as if each pair were a 16-bit number.

The tensor cores keep only about 14 bits of an fp8 sum. So each step's 128 terms start from zero,
and are then scaled and added in float32. Meanwhile another warpgroup has the tensor cores.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tilewright.kernels.codes import widen_scale
from tilewright.kernels.epilogue import Strides
from tilewright.kernels.hopper import ptx, ring, wgmma
from tilewright.kernels.hopper.ring import Cursor, Shape
from tilewright.kernels.partition import divide
from tilewright.planning.schedules import Piece


class Scales(NamedTuple):
    """The layout of the scales of P or Q."""

    strides: Strides
    block_rows: gl.tensor
    rows: gl.tensor  # of the operand


@gluon.jit
def places(side: gl.tuple, batch: gl.tensor, rows: gl.tensor, GATED: gl.constexpr) -> gl.tensor:
    """Where the first scales of these rows lie. A row past the end gets those of the last."""
    pointer, layout = side
    if GATED:  # In a stage, gate rows and up rows alternate in eights.
        rows = (rows >> 4 << 3) + (rows & 7) + (rows >> 3 & 1) * (layout.rows >> 1)
    lines = divide(gl.minimum(rows, layout.rows - 1), layout.block_rows)[0]
    return (
        pointer
        + batch.to(gl.int64) * layout.strides.batch
        + lines.to(gl.int64) * layout.strides.row
    )


@gluon.jit
def of_blocks(side: gl.tuple, corner: gl.tuple, V: gl.constexpr) -> gl.tuple:
    """The places of P's scales, as a column for each block of 64 rows."""
    MMA: gl.constexpr = wgmma.zeros(V)[0].type.layout
    CHUNKS: gl.constexpr = V.frame.all_chunks
    rows = corner[1] + gl.arange(0, 64, gl.SliceLayout(1, MMA))[:, None]
    BLOCKS: gl.constexpr = CHUNKS[: V.frame.blocks]
    return [places(side, corner[0], rows + 64 * block, V.gated == "p") for block in BLOCKS]


@gluon.jit
def of_chunks(side: gl.tuple, corner: gl.tuple, V: gl.constexpr) -> gl.tuple:
    """The places of Q's scales for each chunk: one for all of it, or a row of them."""
    ALL: gl.constexpr = V.frame.all_chunks
    CHUNKS: gl.constexpr = ALL[: V.frame.chunks]
    if V.scales[1] == "chunk":
        cols = 0
    else:
        # Scales that wait for the loop's end are spread over the lanes, to spare registers.
        WIDE: gl.constexpr = V.frame.chunk // 2
        SPREAD: gl.constexpr = gl.BlockedLayout([1, 2], [32 // WIDE, WIDE], [4, 1], [1, 0])
        LAYOUT: gl.constexpr = SPREAD if V.scales[1] == "sum" else wgmma.zeros(V)[0].type.layout
        cols = gl.arange(0, V.frame.chunk, gl.SliceLayout(0, LAYOUT))[None, :]
    first = corner[2] + cols
    return [places(side, corner[0], first + V.frame.chunk * i, V.gated == "q") for i in CHUNKS]


@gluon.jit
def load_scales(at: gl.tuple, layout: Scales, slab: gl.tensor) -> gl.tuple:
    offset = slab * layout.strides.col  # in 32 bits: this is on the path to each step's products
    return [gl.load(place + offset) for place in at]


@gluon.jit
def factor(stored: gl.tensor, FORMAT: gl.constexpr, APPLIES: gl.constexpr) -> gl.tensor:
    return widen_scale(stored, FORMAT) if APPLIES else 1.0


@gluon.jit
def multiply(
    scales: gl.tuple,
    shape: Shape,
    cursor: Cursor,
    piece: Piece,
    corner: gl.tuple,
    group: gl.tensor,
    V: gl.constexpr,
) -> tuple[wgmma.Sums, Cursor]:
    """`scales` holds a pointer and its `Scales` for P, and then for Q."""
    BLOCKS: gl.constexpr = V.frame.blocks
    CHUNKS: gl.constexpr = V.frame.chunks
    P_STEPS: gl.constexpr = V.scales[0] != "sum"
    Q_STEPS: gl.constexpr = V.scales[1] != "sum"
    of_p, of_q, seat = scales[0][1], scales[1][1], ring.seat_of(shape).k
    p_at, q_at = of_blocks(scales[0], corner, V), of_chunks(scales[1], corner, V)
    first = (piece.k_begin << shape.k_bits) + seat
    p_next = load_scales(p_at, of_p, first * P_STEPS)
    q_next = load_scales(q_at, of_q, first * Q_STEPS)
    sums = wgmma.zeros(V)
    for step in range(piece.k_begin, piece.k_end):
        p_scales, q_scales = p_next, q_next
        upcoming = (gl.minimum(step + 1, piece.k_end - 1) << shape.k_bits) + seat
        if P_STEPS:
            p_next = load_scales(p_at, of_p, upcoming)
        if Q_STEPS:
            q_next = load_scales(q_at, of_q, upcoming)
        ptx.barrier_wait(ring.barrier_at(ring.FULL + cursor.stage, V), cursor.phase)
        stage = ring.stage_at(shape, cursor.stage, V)
        added: gl.tuple = ()
        for block in gl.static_range(BLOCKS):
            p = stage + (group * V.frame.group_rows + block * 64) * 128
            of_rows = gl.full_like(sums[0], 1.0) * factor(
                p_scales[block], V.scale_formats[0], P_STEPS
            )
            factors = [of_rows * factor(stored, V.scale_formats[1], Q_STEPS) for stored in q_scales]
            own, q = sums[block * CHUNKS : (block + 1) * CHUNKS], stage + V.frame.p_bytes
            added += wgmma.add_scaled_step(own, factors, p, q, shape.width, V)
        ring.release(shape, cursor.stage, True, V)
        sums, cursor = added, ring.advance(cursor, shape)
    scaled: gl.tuple = ()
    for i in gl.static_range(BLOCKS * CHUNKS):
        total = sums[i] * factor(p_next[i // CHUNKS], V.scale_formats[0], not P_STEPS)
        if not Q_STEPS:
            total *= gl.convert_layout(
                factor(q_next[i % CHUNKS], V.scale_formats[1], True), total.type.layout
            )
        scaled += (total,)
    return scaled, cursor
