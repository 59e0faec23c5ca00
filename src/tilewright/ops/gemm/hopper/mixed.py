"""The Hopper pipeline for a quantized MMA-M and a 16-bit MMA-N. MMA-M is decoded in registers.

A step has one or more runs. Each is decoded while the run before, or another group, multiplies.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tilewright.device.codes import widen_scale
from tilewright.device.hopper import ptx
from tilewright.ops.gemm.hopper import dequant, riders, ring, wgmma
from tilewright.ops.gemm.hopper.dequant import Factors
from tilewright.ops.gemm.hopper.regions import Corner
from tilewright.ops.gemm.hopper.ring import Cursor, Shape
from tilewright.ops.gemm.hopper.scales import OF_M, load_four, pick, places_of_m
from tilewright.planning.schedules import WorkItem
from tilewright.runtime.triton.v3_8 import inline_asm


@gluon.jit
def load_stretch(
    sources: gl.tuple,
    at: gl.tuple,
    shape: Shape,
    step: gl.tensor,
    GOES_ON: gl.constexpr,
    CFG: gl.constexpr,
) -> gl.tuple:
    """The scales and zero points from `step` on: for each four units, a `Four` of each source."""
    UNITS: gl.constexpr = CFG.dequant.units
    loaded: gl.tuple = ()
    for unit in gl.static_range(0, UNITS, 4):
        four: gl.tuple = ()
        for i in gl.static_range(len(at)):
            first, layout = step * UNITS + unit, sources[i].layout
            four += (load_four(at[i], layout, shape, first, UNITS, OF_M, GOES_ON or unit > 0),)
        loaded, at = loaded + (four,), [one.at for one in four]
    return loaded


@gluon.jit
def prepared(four: gl.tuple, BLOCK: gl.constexpr, CFG: gl.constexpr) -> Factors:
    stored = four[0].stored[BLOCK]
    if CFG.dequant.scaling == "exponent":
        return dequant.of_exponents(stored)
    else:
        zero = four[1].stored[BLOCK].to(gl.float32) if CFG.dequant.zero else None
        return dequant.factors_of(widen_scale(stored, CFG.scale_formats[0]), zero, CFG)


@gluon.jit
def all_prepared(stretch: gl.tuple, CFG: gl.constexpr) -> gl.tuple:
    BLOCKS: gl.constexpr = CFG.tile.all_blocks
    return [[prepared(four, block, CFG) for block in BLOCKS] for four in stretch]


@gluon.jit
def largest_zero(held: gl.tuple) -> gl.tensor:
    """For each row, of the units that this lane holds."""
    largest = held[0][0].zero
    for i in gl.static_range(len(held)):
        for block in gl.static_range(len(held[i])):
            largest = gl.maximum(largest, held[i][block].zero)
    return largest


@gluon.jit
def any_unfolded(held: gl.tuple) -> gl.tensor:
    """Whether a scale of this warp is past 2, as few of a real weight's are."""
    TEXT: gl.constexpr = "{ .reg .b32 x; max.s32 x, $1, $2; setp.gt.s32 $0, x, $3; }"
    own = inline_asm(TEXT, "=b,r,r,r", [largest_zero(held), gl.to_tensor(dequant.FOLDED)], gl.int1)
    return inline_asm("vote.sync.any.pred $0, $1, -1;", "=b,b", [own], gl.int1)


@gluon.jit
def lifted(
    values: gl.tuple, held: gl.tuple, step: gl.tensor, K: gl.constexpr, CFG: gl.constexpr
) -> gl.tuple:
    """The run from `K` on, times what its scales have past 2."""
    BLOCKS: gl.constexpr = CFG.tile.blocks
    UNITS: gl.constexpr = CFG.dequant.units
    UNIT: gl.constexpr = CFG.tile.k // UNITS
    scaled: gl.tuple = ()
    for at in gl.static_range(K, K + CFG.dequant.run, 8):
        if at % UNIT == 0 or at == K:
            unit = step * UNITS + at // UNIT
            exponents = [pick(of_block.zero, unit, OF_M) for of_block in held[at // UNIT // 4]]
        for block in gl.static_range(BLOCKS):
            scaled += (dequant.lifted(values[(at - K) // 8 * BLOCKS + block], exponents[block]),)
    return scaled


@gluon.jit
def picked(held: Factors, unit: gl.tensor, CFG: gl.constexpr) -> Factors:
    scale = pick(held.scale, unit, OF_M) if CFG.dequant.scaling != "sum" else held.scale
    return Factors(scale, pick(held.zero, unit, OF_M) if CFG.dequant.zero else held.zero)


@gluon.jit
def add_scaled(acc: wgmma.Acc, parts: wgmma.Acc, factors: gl.tuple, CFG: gl.constexpr) -> wgmma.Acc:
    CHUNKS: gl.constexpr = CFG.tile.all_chunks
    scales = [of_block.scale.to(gl.float32, bitcast=True)[:, None] for of_block in factors]
    return [acc[i] + parts[i] * scales[i // CFG.tile.chunks] for i in CHUNKS]


@gluon.jit
def by_rows(acc: wgmma.Acc, scales: gl.tuple, CFG: gl.constexpr) -> wgmma.Acc:
    CHUNKS: gl.constexpr = CFG.tile.all_chunks
    return [acc[i] * scales[i // CFG.tile.chunks][:, None] for i in CHUNKS]


@gluon.jit
def issue_step(
    acc: wgmma.Acc,
    carried: gl.tuple,
    held: gl.tuple,
    step: gl.tensor,
    stages: gl.tuple,
    group: gl.tensor,
    shape: Shape,
    CFG: gl.constexpr,
) -> gl.tuple:
    """The new `acc` and `carried`: a deferred run, or one or two sets of single units' sums.

    `stages` are this step's, and the one to release once the products before have ended.
    """
    BLOCKS: gl.constexpr = CFG.tile.all_blocks
    UNITS: gl.constexpr = CFG.dequant.units
    UNIT: gl.constexpr = CFG.tile.k // UNITS
    RUN: gl.constexpr = CFG.dequant.run
    stage, top = ring.stage_at(shape, stages[0], CFG), group * CFG.tile.group_rows
    unfolded = any_unfolded(held) if CFG.dequant.scaling == "exponent" else False
    mma_n, factors = ring.operands_at(shape, stages[0], CFG), held[0]
    for k in gl.static_range(0, UNITS * UNIT, RUN):
        if k == 0 or not CFG.dequant.shuffled:
            codes = [dequant.load_run(stage, top + 64 * block, k, CFG) for block in BLOCKS]
        present, before = codes, factors
        if k + RUN < CFG.tile.k and CFG.dequant.shuffled:  # These take few registers.
            codes = [dequant.load_run(stage, top + 64 * block, k + RUN, CFG) for block in BLOCKS]
        values: gl.tuple = ()
        for at in gl.static_range(k, k + RUN, 8):
            if at % UNIT == 0:
                unit = step * UNITS + at // UNIT
                factors = [picked(of_block, unit, CFG) for of_block in held[at // UNIT // 4]]
            values += [
                dequant.values_of(present[b][(at - k) // 8], factors[b], at, CFG) for b in BLOCKS
            ]
        if CFG.dequant.scaling == "exponent":
            if unfolded:
                values = lifted(values, held, step, k, CFG)
        if CFG.scales_units:
            if CFG.takes_turns:
                values = wgmma.pinned_codes(values)
                ring.take_turn(group, True)
            started = wgmma.issue_run(carried[0], values, mma_n, shape.width, k, CFG)
            if CFG.takes_turns:
                ring.give_turn(group, True, CFG)
            carried = carried[1:]
            if k > 0:
                carried = (wgmma.drain(carried[0], True),)
                acc = add_scaled(acc, carried[0], before, CFG)
            carried += (started,)
        else:
            if CFG.defers_run and k + RUN == CFG.tile.k:
                carried = wgmma.pinned_codes(values)
            else:
                acc = wgmma.issue_run(acc, values, mma_n, shape.width, k, CFG)
            if CFG.defers_run:  # Or it would decode with few products under way, or none.
                ptx.divide_schedule()
        if k == 0 and CFG.spans_steps:
            ring.release(shape, stages[1], step > 0, CFG)
    if CFG.scales_units:
        carried = carried[:-1] + (wgmma.drain(carried[-1]),)
        ring.release(shape, stages[0], True, CFG)
        acc = add_scaled(acc, carried[-1], factors, CFG)
    elif CFG.tile.warpgroups > 1:
        acc = wgmma.drain(acc)
        if not CFG.spans_steps:
            ring.release(shape, stages[0], True, CFG)
    return acc, carried


@gluon.jit
def issue_deferred(
    acc: wgmma.Acc, values: gl.tuple, stage: gl.tensor, shape: Shape, CFG: gl.constexpr
) -> wgmma.Acc:
    LAST: gl.constexpr = CFG.tile.k - CFG.dequant.run
    mma_n = ring.operands_at(shape, stage, CFG)
    return wgmma.issue_part(acc, values, mma_n, shape.width, LAST, True, CFG)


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
    """`sources` are those of MMA-M's scales, and of any zero points or global scales."""
    RIDE: gl.constexpr = CFG.riding_bytes > 0
    STRETCH: gl.constexpr = 1 if RIDE else max(4 // CFG.dequant.units, 1)  # steps with one load
    at, top = [places_of_m(source, corner, CFG) for source in sources], group * CFG.tile.group_rows
    if CFG.dequant.global_scale:
        whole, at = [gl.load(place) for place in at[1]], at[:1]
    if not RIDE:
        coming = load_stretch(sources, at, shape, item.k_begin, False, CFG)
    acc, previous, steps = wgmma.zeros(CFG), 0, item.k_end - item.k_begin
    if CFG.defers_run:
        carried = (dequant.blank(CFG),) * (CFG.dequant.run // 8 * CFG.tile.blocks)
    else:
        carried = (acc, acc)[: CFG.dequant.units]
    gl.assume(steps > 0)
    for first in range(0, steps, STRETCH):
        if not RIDE:
            held = all_prepared(coming, CFG)
            if CFG.dequant.scaling != "sum":
                last, ahead = [four.at for four in coming[-1]], item.k_begin + first + STRETCH
                coming = load_stretch(sources, last, shape, ahead, True, CFG)
        for step in range(first, gl.minimum(first + STRETCH, steps)):
            if CFG.defers_run:
                if step > 0:
                    acc = issue_deferred(acc, carried, previous, shape, CFG)
            ptx.barrier_wait(ring.barrier_at(ring.FULL + cursor.stage, CFG), cursor.phase)
            ring.show_to_wgmma(CFG)
            if RIDE:
                end = ring.stage_at(shape, cursor.stage + 1, CFG)
                held = all_prepared(riders.read(sources, end, top, CFG), CFG)
            stages = (cursor.stage, previous)
            acc, carried = issue_step(acc, carried, held, step, stages, group, shape, CFG)
            previous, cursor = cursor.stage, ring.advance(cursor, shape)
    if CFG.defers_run:
        acc = issue_deferred(acc, carried, previous, shape, CFG)
    if CFG.spans_steps:
        acc = wgmma.drain(acc)
        ring.release(shape, previous, True, CFG)
    if CFG.dequant.scaling == "sum":
        acc = by_rows(acc, [widen_scale(x, CFG.scale_formats[0]) for x in coming[0][0].stored], CFG)
    if CFG.dequant.global_scale:
        acc = by_rows(acc, whole, CFG)
    return [sums * CFG.dequant.shrinkage for sums in acc], cursor
