"""The Hopper pipeline for a quantized P and a 16-bit Q. P is decoded in registers.

A step has an even number of runs. One is decoded while the products of the one before are running.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tilewright.device.codes import widen_scale
from tilewright.device.hopper import ptx
from tilewright.ops.gemm.hopper import dequant as decode
from tilewright.ops.gemm.hopper import ring, wgmma
from tilewright.ops.gemm.hopper.dequant import Factors
from tilewright.ops.gemm.hopper.regions import Corner
from tilewright.ops.gemm.hopper.ring import Cursor, Shape
from tilewright.ops.gemm.hopper.scales import OF_P, load_four, pick, places_of_p
from tilewright.planning.schedules import Piece


@gluon.jit
def load_stretch(
    sources: gl.tuple,
    at: gl.tuple,
    shape: Shape,
    step: gl.tensor,
    GOES_ON: gl.constexpr,
    V: gl.constexpr,
) -> gl.tuple:
    """The scales and zero points from `step` on: for each four units, a `Four` of each source."""
    UNITS: gl.constexpr = V.decoding.units
    loaded: gl.tuple = ()
    for unit in gl.static_range(0, UNITS, 4):
        four: gl.tuple = ()
        for i in gl.static_range(len(sources)):
            first, layout = step * UNITS + unit, sources[i].layout
            four += (load_four(at[i], layout, shape, first, UNITS, OF_P, GOES_ON or unit > 0),)
        loaded, at = loaded + (four,), [one.at for one in four]
    return loaded


@gluon.jit
def prepared(four: gl.tuple, BLOCK: gl.constexpr, V: gl.constexpr) -> Factors:
    zero = four[1].stored[BLOCK].to(gl.float32) if V.decoding.zero else None
    return decode.factors_of(widen_scale(four[0].stored[BLOCK], V.scale_formats[0]), zero, V)


@gluon.jit
def picked(held: Factors, unit: gl.tensor, V: gl.constexpr) -> Factors:
    scale = pick(held.scale, unit, OF_P) if V.decoding.scaling != "sum" else held.scale
    return Factors(scale, pick(held.zero, unit, OF_P) if V.decoding.zero else held.zero)


@gluon.jit
def add_scaled(
    sums: wgmma.Sums, parts: wgmma.Sums, factors: gl.tuple, V: gl.constexpr
) -> wgmma.Sums:
    CHUNKS: gl.constexpr = V.frame.all_chunks
    scales = [of_block.scale.to(gl.float32, bitcast=True)[:, None] for of_block in factors]
    return [sums[i] + parts[i] * scales[i // V.frame.chunks] for i in CHUNKS]


@gluon.jit
def issue_step(
    sums: wgmma.Sums,
    parts: gl.tuple,
    held: gl.tuple,
    step: gl.tensor,
    stages: gl.tuple,
    top: gl.tensor,
    shape: Shape,
    V: gl.constexpr,
) -> gl.tuple:
    """The new `sums` and `parts`, which are two sets of registers for the sums of single units.

    `stages` are this step's, and the one to release once the products before have ended.
    """
    BLOCKS: gl.constexpr = V.frame.all_blocks
    UNITS: gl.constexpr = V.decoding.units
    UNIT: gl.constexpr = V.frame.k // UNITS
    RUN: gl.constexpr = V.decoding.run
    stage = ring.stage_at(shape, stages[0], V)
    q, factors = ring.operands_at(shape, stages[0], V), held[0]
    for k in gl.static_range(0, UNITS * UNIT, RUN):
        if k == 0 or not V.decoding.shuffled:
            codes = [decode.load_run(stage, top + 64 * block, k, V) for block in BLOCKS]
        present, before = codes, factors
        if k + RUN < V.frame.k and V.decoding.shuffled:  # These take few registers, so load ahead.
            codes = [decode.load_run(stage, top + 64 * block, k + RUN, V) for block in BLOCKS]
        values: gl.tuple = ()
        for at in gl.static_range(k, k + RUN, 8):
            if at % UNIT == 0:
                unit = step * UNITS + at // UNIT
                factors = [picked(of_block, unit, V) for of_block in held[at // UNIT // 4]]
            values += [decode.values_of(present[b][(at - k) // 8], factors[b], V) for b in BLOCKS]
        if V.decoding.scaling == "unit":
            started, ended = wgmma.issue_run(parts[0], values, q, shape.width, k, V), parts[1]
            if k > 0:
                ended = wgmma.drain(ended, True)
                sums = add_scaled(sums, ended, before, V)
            parts = (ended, started)
        else:
            sums = wgmma.issue_run(sums, values, q, shape.width, k, V)
        if k == 0 and V.spans_steps:
            ring.release(shape, stages[1], step > 0, V)
    if V.decoding.scaling == "unit":
        parts = (parts[0], wgmma.drain(parts[1]))
        sums = add_scaled(sums, parts[1], factors, V)
    elif not V.spans_steps:
        sums = wgmma.drain(sums)
    if not V.spans_steps:
        ring.release(shape, stages[0], True, V)
    return sums, parts


@gluon.jit
def multiply(
    sources: gl.tuple,
    shape: Shape,
    cursor: Cursor,
    piece: Piece,
    corner: Corner,
    group: gl.tensor,
    V: gl.constexpr,
) -> tuple[wgmma.Sums, Cursor]:
    """`sources` are those of P's scales, and of its zero points if it has any."""
    BLOCKS: gl.constexpr = V.frame.all_blocks
    STRETCH: gl.constexpr = max(4 // V.decoding.units, 1)  # steps whose scales are loaded at once
    at = [places_of_p(source, corner, V) for source in sources]
    coming = load_stretch(sources, at, shape, piece.k_begin, False, V)
    sums, previous, steps = wgmma.zeros(V), 0, piece.k_end - piece.k_begin
    parts = (sums, sums)
    gl.assume(steps > 0)
    for first in range(0, steps, STRETCH):
        held = [[prepared(four, block, V) for block in BLOCKS] for four in coming]
        if V.decoding.scaling != "sum":
            last = [four.at for four in coming[-1]]
            coming = load_stretch(sources, last, shape, piece.k_begin + first + STRETCH, True, V)
        for step in range(first, gl.minimum(first + STRETCH, steps)):
            ptx.barrier_wait(ring.barrier_at(ring.FULL + cursor.stage, V), cursor.phase)
            ring.show_to_wgmma(V)
            stages, top = (cursor.stage, previous), group * V.frame.group_rows
            sums, parts = issue_step(sums, parts, held, step, stages, top, shape, V)
            previous, cursor = cursor.stage, ring.advance(cursor, shape)
    if V.spans_steps:
        sums = wgmma.drain(sums)
        ring.release(shape, previous, True, V)
    if V.decoding.scaling == "sum":
        CHUNKS: gl.constexpr = V.frame.all_chunks
        scales = [widen_scale(x, V.scale_formats[0])[:, None] for x in coming[0][0].stored]
        sums = [sums[i] * scales[i // V.frame.chunks] for i in CHUNKS]
    return sums, cursor
