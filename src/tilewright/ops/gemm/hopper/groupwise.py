"""The Hopper pipeline for 4 bits by 8, and for 8 by 8 with scales that the others cannot take.

MMA-M is unpacked in registers. Each span of K is a sum of its own, which is then scaled and added
in float32. A group lays MMA-N's scales out in shared memory, since each thread needs a quarter.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tilewright.device.codes import widen_scale
from tilewright.device.hopper import ptx
from tilewright.ops.gemm.hopper import ring, unpack, wgmma
from tilewright.ops.gemm.hopper.mixed import largest_zero, load_stretch
from tilewright.ops.gemm.hopper.regions import Corner
from tilewright.ops.gemm.hopper.ring import Cursor, Shape
from tilewright.ops.gemm.hopper.scales import (
    OF_M,
    Source,
    largest_of_four,
    pick,
    places,
    places_of_m,
    rows_of_block,
)
from tilewright.ops.gemm.hopper.unpack import load_run
from tilewright.planning.schedules import WorkItem
from tilewright.runtime.triton.v3_8 import inline_asm


class Turn(NamedTuple):
    """One pass over a stage. There is a second only where a zero point lies far past the codes."""

    step: gl.tensor
    stage: gl.tensor
    number: gl.tensor
    is_last: gl.tensor


@gluon.jit
def places_of_n(source: Source, corner: Corner, CFG: gl.constexpr) -> gl.tuple:
    FIRSTS: gl.constexpr = CFG.tile.staged_firsts
    return [places(source, corner, corner.mma_n + x + rows_of_block(CFG), "n", CFG) for x in FIRSTS]


@gluon.jit
def staged_at(group: gl.tensor, unit: gl.tensor, CFG: gl.constexpr) -> gl.tensor:
    UNITS: gl.constexpr = CFG.tile.staged_units
    line = group * UNITS + (unit & UNITS - 1)
    return ring.barrier_at(0, CFG) - CFG.tile.scale_bytes + line * CFG.tile.staged_line_bytes


@gluon.jit
def stage_scales(stretch: gl.tuple, group: gl.tensor, CFG: gl.constexpr) -> None:
    """Of each 16 columns, a thread finds its four in one vector."""
    TEXT: gl.constexpr = "st.shared.f32 [$0], $1; st.shared.f32 [$0 + 8], $2;"
    thread = ptx.thread_in_group()
    place = (thread >> 5) * 64 + (thread >> 3 & 3) * 16 + (thread & 4)
    gl.barrier()  # Those before have been read.
    for i in gl.static_range(len(stretch)):
        at = staged_at(group, 4 * i + (thread & 3), CFG) + place
        for block in gl.static_range(len(stretch[i][0].stored)):
            scales = widen_scale(stretch[i][0].stored[block], CFG.scale_formats[1])
            inline_asm(TEXT, "r,f,f,~{memory}", [at + block * 256, scales])
    gl.barrier()


@gluon.constexpr_function
def _vectors(count: int, first: int) -> str:
    load = "ld.shared.v4.f32 {{${}, ${}, ${}, ${}}}, [${} + {}];"
    starts = range(0, 4 * count, 4)
    return "".join([load.format(*range(i, i + 4), 4 * count, 4 * first + 16 * i) for i in starts])


@gluon.jit
def staged_scales(
    group: gl.tensor, unit: gl.tensor, CHUNK: gl.constexpr, CFG: gl.constexpr
) -> gl.tensor:
    WIDE: gl.constexpr = CFG.tile.chunk
    LAYOUT: gl.constexpr = gl.SliceLayout(0, wgmma.zeros(CFG)[0].type.layout)
    TYPE: gl.constexpr = gl.zeros([WIDE], gl.float32, LAYOUT).type
    TEXT: gl.constexpr = _vectors(WIDE // 16, CHUNK % CFG.tile.chunks * WIDE)
    at = staged_at(group, unit, CFG) + (ptx.special("%laneid") & 3) * 16
    return inline_asm(TEXT, "=&f," * (WIDE // 4) + "r,~{memory}", [at], TYPE)[None, :]


@gluon.jit
def add_scaled(
    acc: wgmma.Acc,
    parts: wgmma.Acc,
    of_m: gl.tuple,
    unit: gl.tensor,
    group: gl.tensor,
    PASS: gl.constexpr,
    CFG: gl.constexpr,
) -> wgmma.Acc:
    FIRST: gl.constexpr = PASS * len(parts)
    added: gl.tuple = ()
    for i in gl.static_range(FIRST, FIRST + len(parts)):
        part = wgmma.as_floats(parts[i - FIRST], CFG)
        if CFG.scales[1] != "sum":
            part *= staged_scales(group, unit, i, CFG)
        added += (acc[i] + part * of_m[i // CFG.tile.chunks][:, None],)
    return acc[:FIRST] + wgmma.pinned(added) + acc[FIRST + len(parts) :]


@gluon.jit
def unpacked(
    codes: gl.tuple, held: gl.tuple, turn: Turn, K: gl.constexpr, CFG: gl.constexpr
) -> gl.tuple:
    """A run's values, from the word `K` on, as `wgmma.issue_part` takes them."""
    BLOCKS: gl.constexpr = CFG.tile.all_blocks
    UNIT: gl.constexpr = CFG.tile.k // CFG.dequant.units
    values: gl.tuple = ()
    for at in gl.static_range(K, K + CFG.unpacked_run, 8):
        if at % UNIT == 0 or at == K:
            zeros = [of_block.zero for of_block in held[at // UNIT // 4]]
            if CFG.dequant.zero or CFG.dequant.scaling == "exponent":
                unit = turn.step * CFG.dequant.units + at // UNIT
                zeros = [pick(zero, unit, OF_M) for zero in zeros]
        values += [
            unpack.values_of(codes[b][(at - K) // 8], zeros[b], turn.number, CFG) for b in BLOCKS
        ]
    return values


@gluon.jit
def issue_step(
    acc: wgmma.Acc,
    parts: gl.tuple,
    held: gl.tuple,
    turn: Turn,
    shape: Shape,
    group: gl.tensor,
    CFG: gl.constexpr,
) -> gl.tuple:
    """The new `acc` and `parts`. With two sets of those, one is added while the other is summed."""
    BLOCKS: gl.constexpr = CFG.tile.all_blocks
    UNITS: gl.constexpr = CFG.dequant.units
    UNIT: gl.constexpr = CFG.tile.k // UNITS
    SPAN: gl.constexpr = CFG.dequant.run
    RUN: gl.constexpr = CFG.unpacked_run
    PASSES: gl.constexpr = CFG.tile.passes
    stage, top = ring.stage_at(shape, turn.stage, CFG), group * CFG.tile.group_rows
    mma_n, first_unit = ring.operands_at(shape, turn.stage, CFG), turn.step * UNITS
    if CFG.dequant.zero:
        held = [[unpack.in_turn(x, turn.number) for x in four] for four in held]
    codes = [load_run(stage, top + 64 * b, 0, CFG) for b in BLOCKS]
    of_m, unit = held[0], first_unit  # those of the products before
    for first in gl.static_range(0, UNITS * UNIT, SPAN):
        values: gl.tuple = ()
        for part in gl.static_range(PASSES):
            started = parts[0]
            if part == 0:
                for k in gl.static_range(first, first + SPAN, RUN):
                    present = codes
                    if k > first:
                        ring.keep_order(CFG)
                    if k + RUN < CFG.tile.k:
                        codes = [load_run(stage, top + 64 * b, k + RUN, CFG) for b in BLOCKS]
                    own = unpacked(present, held, turn, k, CFG)
                    if k == first and CFG.takes_turns:
                        own = wgmma.pinned_codes(own)
                        ring.take_turn(group, turn.number == 0)
                    started = wgmma.issue_part(started, own, mma_n, shape.width, k, k > first, CFG)
                    values += own
            else:
                later = mma_n + part * (CFG.widths[-1] // PASSES * 8)
                started = wgmma.issue_part(started, values, later, shape.width, first, False, CFG)
            if CFG.takes_turns and part == PASSES - 1:
                ring.give_turn(group, turn.number == 0, CFG)
            if len(parts) == 2 and first + part > 0:
                parts = (started, wgmma.drain(parts[1], True))
                acc = add_scaled(
                    acc, parts[1], of_m, unit, group, (part + PASSES - 1) % PASSES, CFG
                )
            if part == 0:
                unit = first_unit + first // UNIT
                of_m = [pick(of_block.scale, unit, OF_M) for of_block in held[first // UNIT // 4]]
            if len(parts) == 1 or (first + SPAN == CFG.tile.k and part == PASSES - 1):
                started = wgmma.drain(started)
                if first + SPAN == CFG.tile.k and part == PASSES - 1:
                    ring.release(shape, turn.stage, turn.is_last, CFG)
                acc = add_scaled(acc, started, of_m, unit, group, part, CFG)
            parts = parts[1:] + (started,)
    return acc, parts


@gluon.jit
def any_far_zero(held: gl.tuple) -> gl.tensor:
    """1 or 0, for the whole group."""
    largest = gl.max(largest_of_four(largest_zero(held)), 0)
    return ptx.uniform((largest > unpack.LARGEST_ZERO).to(gl.int32))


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
    """`sources` are those of MMA-M's scales, of its zero points if it has any, and of MMA-N's."""
    BLOCKS: gl.constexpr = CFG.tile.all_blocks
    CHUNKS: gl.constexpr = CFG.tile.all_chunks
    STRETCH: gl.constexpr = max(4 // CFG.dequant.units, 1)  # steps whose scales are loaded at once
    N_STEPS: gl.constexpr = CFG.scales[1] != "sum"
    m_at = [places_of_m(source, corner, CFG) for source in sources[:-1]]
    n_at = (places_of_n(sources[-1], corner, CFG),)
    m_next = load_stretch(sources[:-1], m_at, shape, item.k_begin, False, CFG)
    n_next = load_stretch(sources[-1:], n_at, shape, item.k_begin, False, CFG)
    if not N_STEPS:
        stage_scales(n_next[:1], group, CFG)
    acc, steps = wgmma.zeros(CFG), item.k_end - item.k_begin
    of_pass = acc[: len(acc) // CFG.tile.passes]
    parts = (of_pass, of_pass)[: CFG.sets_of_parts]
    gl.assume(steps > 0)
    for first in range(0, steps, STRETCH):
        held = [[unpack.factors_of(four, block, CFG) for block in BLOCKS] for four in m_next]
        ahead, m_at = item.k_begin + first + STRETCH, [four.at for four in m_next[-1]]
        m_next = load_stretch(sources[:-1], m_at, shape, ahead, True, CFG)
        if N_STEPS:
            stage_scales(n_next, group, CFG)
            n_next = load_stretch(sources[-1:], (n_next[-1][0].at,), shape, ahead, True, CFG)
        last_turn = any_far_zero(held) if CFG.dequant.zero else 0
        for step in range(first, gl.minimum(first + STRETCH, steps)):
            ptx.barrier_wait(ring.barrier_at(ring.FULL + cursor.stage, CFG), cursor.phase)
            ring.show_to_wgmma(CFG)
            for number in range(last_turn + 1):
                turn = Turn(step, cursor.stage, number, number == last_turn)
                acc, parts = issue_step(acc, parts, held, turn, shape, group, CFG)
            cursor = ring.advance(cursor, shape)
    if not N_STEPS:
        acc = [acc[i] * staged_scales(group, 0, i, CFG) for i in CHUNKS]
    return acc, cursor
