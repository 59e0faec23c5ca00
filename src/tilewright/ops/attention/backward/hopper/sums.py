"""Each group takes 64 rows of a tile through the blocks that they meet.

A step adds the block before to the sums, and scores its own block with both parts of the tile. The
exponentials run beside the second scores, and the rest beside the other group's products.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tilewright.device.hopper import ptx
from tilewright.device.softmax import LOG2_E
from tilewright.ops.attention.backward.hopper import items
from tilewright.ops.attention.backward.hopper.items import BLOCK, HELD, Facts
from tilewright.ops.attention.backward.plan.hopper import Item
from tilewright.ops.attention.backward.plan.tilings import Gradients
from tilewright.ops.attention.hopper import output, rings, softmax, warp, wgmma
from tilewright.ops.attention.hopper.wgmma import Matrix
from tilewright.runtime.triton.v3_8 import inline_asm

TURNS = gl.constexpr(8)  # named barriers, one for each group: the other has started its step


class Scene(NamedTuple):
    """What a thread keeps of an item while it runs."""

    turn: gl.tensor
    group: gl.tensor
    first_step: gl.tensor  # the item's, among all of the launch
    origin: gl.tensor  # the first token of that step's block
    clear_begin: gl.tensor  # `[clear_begin, clear_stop)` are the tokens that every row meets
    clear_stop: gl.tensor
    held: gl.tuple  # the words of each part
    numbers: gl.tuple  # of held queries: the shifts and the deltas of the thread's two rows


@gluon.jit
def _band(facts: Facts, item: Item, row: gl.tensor) -> gl.tuple:
    """The streamed tokens that a row of the tile meets."""
    own = item.own + row
    return gl.maximum(own - facts.before, item.begin), gl.minimum(own + facts.after + 1, item.stop)


@gluon.jit
def _add_dot(total: gl.tensor, one: gl.tensor, other: gl.tensor, DTYPE: gl.constexpr) -> gl.tensor:
    TEXT: gl.constexpr = warp.filled(
        """{ .reg .b16 h<4>; .reg .f32 x<4>; mov.b32 {h0, h1}, $2; mov.b32 {h2, h3}, $3;
        cvt.f32.# x0, h0; cvt.f32.# x1, h1; cvt.f32.# x2, h2; cvt.f32.# x3, h3;
        fma.rn.f32 x0, x0, x2, $1; fma.rn.f32 $0, x1, x3, x0; }""",
        *(DTYPE, DTYPE, DTYPE, DTYPE),
    )
    return inline_asm(TEXT, "=f,f,r,r", [total, one, other], gl.float32, is_pure=True)


@gluon.jit
def _hold(
    lse: gl.tensor,
    grads: Gradients,
    facts: Facts,
    item: Item,
    turn: gl.tensor,
    group: gl.tensor,
    CFG: gl.constexpr,
) -> gl.tuple:
    """The last two of a `Scene`. It stores the queries' numbers, for the launch of dK and dV."""
    if not CFG.of_keys:
        rows = [group * 64 + warp.upper_row() + below for below in (0, 8)]
        places = [items.first_number(facts, item, item.head) + item.first + row for row in rows]
        live = [row >= HELD - item.rows for row in rows]
        shifts = [gl.load(lse + places[i], live[i], 0.0) for i in (0, 1)]
        if grads.lse is not None:
            of_lse = [gl.load(grads.lse + places[i], live[i], 0.0) for i in (0, 1)]
    rings.await_full(CFG.tile_ring, turn)
    tile = rings.stage_at(CFG.tile_ring, turn) + group * 64 * 128
    held = [wgmma.hold(tile + CFG.offset(part, HELD), CFG.scoring[part]) for part in (0, 1)]
    if not CFG.of_keys:
        results = wgmma.hold(tile + CFG.offset(2, HELD), CFG.scoring[1])
    if CFG.holds:
        rings.release(CFG.tile_ring, turn, True)
    numbers: gl.tuple = ()
    for i in gl.static_range(0 if CFG.of_keys else 2):
        shift, delta = shifts[i] * LOG2_E, gl.to_tensor(0.0)
        for word in gl.static_range(i, len(results), 2):
            delta = _add_dot(delta, results[word], held[1][word], CFG.dtype)
        delta += warp.from_partner(delta, 1)
        delta += warp.from_partner(delta, 2)
        if grads.lse is not None:
            delta -= of_lse[i]
        delta = gl.where(shift == float("-inf"), 0.0, delta)  # as in `portable/queries.py`
        tells = live[i] & (warp.lane() & 3 == 0)
        warp.store_global(grads.shifts + places[i], (shift,), tells)
        warp.store_global(grads.deltas + places[i], (delta,), tells)
        numbers += ((shift, delta),)
    return held, numbers


@gluon.jit
def _numbers(scene: Scene, step: gl.tensor, KIND: gl.constexpr, CFG: gl.constexpr) -> Matrix:
    """Each score's shift, or its delta."""
    if CFG.of_keys:
        at = rings.stage_at(CFG.number_ring, step) + (warp.lane() & 3) * 16 + KIND * BLOCK * 4
        words: gl.tuple = ()
        for column in gl.static_range(0, BLOCK, 16):
            words += warp.load_words(at + column * 4, 4)
        return ([word.to(gl.float32, bitcast=True) for word in words],) * 2
    else:
        return [(of_row[KIND],) * (BLOCK // 4) for of_row in scene.numbers]


@gluon.jit
def _block_at(step: gl.tensor, PART: gl.constexpr, CFG: gl.constexpr) -> gl.tensor:
    return rings.operand_at(CFG.block_ring, step) + CFG.offset(PART, BLOCK) // 16


@gluon.jit
def _start_scores(scene: Scene, step: gl.tensor, PART: gl.constexpr, CFG: gl.constexpr) -> Matrix:
    tile = rings.operand_at(CFG.tile_ring, scene.turn) + scene.group * 64 * 8
    tile += CFG.offset(PART, HELD) // 16
    return wgmma.start_scoring(
        tile, scene.held[PART], _block_at(step, PART, CFG), CFG.scoring[PART]
    )


@gluon.jit
def _start_sums(sums: gl.tuple, weights: gl.tuple, step: gl.tensor, CFG: gl.constexpr) -> gl.tuple:
    PARTS: gl.constexpr = CFG.summed_parts
    adds = gl.to_tensor(1)
    return [
        wgmma.start_weighing(sums[i], adds, weights[i], _block_at(step, i, CFG), CFG.weighing[i])
        for i in PARTS
    ]


@gluon.jit
def _weights(
    facts: Facts, scene: Scene, step: gl.tensor, scores: Matrix, CFG: gl.constexpr
) -> gl.tuple:
    """From the `scores` that have been started: the words of dS, and for keys those of P."""
    COLUMNS: gl.constexpr = CFG.columns
    dprobs = _start_scores(scene, step, 1, CFG)
    if CFG.pingpong:
        warp.come_by(TURNS, scene.group ^ 1)
    shifts, to_base_2 = _numbers(scene, step, 0, CFG), facts.scale * LOG2_E
    scores = wgmma.drain(scores, 1)
    probs = [
        [warp.exp2(gl.fma(scores[i][j], to_base_2, -shifts[i][j])) for j in COLUMNS] for i in (0, 1)
    ]
    probs = wgmma.pinned(probs)
    first = (
        scene.origin + ((step - scene.first_step).to(gl.uint32) // CFG.members).to(gl.int32) * BLOCK
    )
    if (first < scene.clear_begin) | (first + BLOCK > scene.clear_stop):
        item, row = items.item_at(scene.turn, CFG), scene.group * 64 + warp.upper_row()
        bands = [_band(facts, item, row + below) for below in (0, 8)]
        seen = [softmax.columns_within(band[0] - first, band[1] - first) for band in bands]
        probs = [softmax.only_where(seen[i], probs[i], 0.0) for i in (0, 1)]
    deltas = _numbers(scene, step, 1, CFG)
    dprobs = wgmma.drain(dprobs, 0)
    dscores = [[probs[i][j] * (dprobs[i][j] - deltas[i][j]) for j in COLUMNS] for i in (0, 1)]
    both = (dscores, probs)[: len(CFG.summed_parts)]
    return [wgmma.pinned([warp.packed(row, CFG.dtype) for row in one]) for one in both]


@gluon.jit
def _drained(sums: gl.tuple, PENDING: gl.constexpr) -> gl.tuple:
    first = wgmma.drain(sums[0], PENDING)
    others: gl.tuple = [wgmma.pinned(other) for other in sums[1:]]
    return (first,) + others


@gluon.jit
def _await_block(step: gl.tensor, group: gl.tensor, CFG: gl.constexpr) -> None:
    rings.await_full(CFG.block_ring, step)
    if CFG.pingpong:
        warp.meet(TURNS, group)


@gluon.jit
def _skip(begin: gl.tensor, end: gl.tensor, group: gl.tensor, CFG: gl.constexpr) -> None:
    """Blocks that only the other group meets."""
    for step in range(begin, end):
        _await_block(step, group, CFG)
        if CFG.pingpong:
            warp.come_by(TURNS, group ^ 1)
        rings.release(CFG.block_ring, step, True)


@gluon.jit
def _sum_blocks(
    facts: Facts, scene: Scene, begin: gl.tensor, end: gl.tensor, CFG: gl.constexpr
) -> gl.tuple:
    PARTS: gl.constexpr = CFG.summed_parts
    sums = [wgmma.zeros(CFG.weighing[part].channels) for part in PARTS]
    if begin < end:
        _await_block(begin, scene.group, CFG)
        weights = _weights(facts, scene, begin, _start_scores(scene, begin, 0, CFG), CFG)
        for step in range(begin + 1, end):
            _await_block(step, scene.group, CFG)
            sums = _start_sums(sums, weights, step - 1, CFG)
            scores = _start_scores(scene, step, 0, CFG)
            sums = _drained(sums, 1)  # The second scores need the weights' registers.
            rings.release(CFG.block_ring, step - 1, True)
            weights = _weights(facts, scene, step, scores, CFG)
        if not CFG.holds:
            rings.release(CFG.tile_ring, scene.turn, True)
        sums = _drained(_start_sums(sums, weights, end - 1, CFG), 0)
        rings.release(CFG.block_ring, end - 1, True)
    elif not CFG.holds:
        rings.release(CFG.tile_ring, scene.turn, True)
    return sums


@gluon.jit
def _store(grads: Gradients, facts: Facts, scene: Scene, sums: gl.tuple, CFG: gl.constexpr) -> None:
    """A row that meets nothing gets zeros, whatever it holds."""
    item = items.item_at(scene.turn, CFG)
    for i in gl.static_range(2):
        row = scene.group * 64 + warp.upper_row() + 8 * i
        (begin, stop), live = _band(facts, item, row), row >= HELD - item.rows
        place = (
            item.batch.to(gl.int64) * facts.tokens + item.first + row
        ) * facts.heads + item.head
        for part in gl.static_range(len(sums)):
            gradient = grads.v if part else grads.k if CFG.of_keys else grads.q
            factor = 1.0 if part else facts.scale
            values = [gl.where(begin < stop, total * factor, 0.0) for total in sums[part][i]]
            head = gradient + place * CFG.sizes[part]
            if gradient.dtype.element_ty == gl.float32:
                output.store_floats(head, values, live, 0, CFG.sizes[part])
            else:
                output.store_rounded(head, values, live, 0, CFG.sizes[part], CFG.dtype)


@gluon.jit
def consume(lse: gl.tensor, grads: Gradients, facts: Facts, CFG: gl.constexpr) -> None:
    group, turn, step = ptx.uniform(ptx.special("%tid.x") >> 7), 0, 0
    if CFG.pingpong and group == 1:
        warp.come_by(TURNS, group * 0)
    ptx.wait_for_previous_kernel()
    item = items.take_item(turn, CFG)
    while item.rows > 0:
        first_row, last_row = gl.maximum(group * 64, HELD - item.rows), group * 64 + 63
        top, bottom = _band(facts, item, first_row), _band(facts, item, last_row)
        origin, meets = (
            item.stop - item.blocks * BLOCK,
            (first_row <= last_row) & (top[0] < bottom[1]),
        )
        begin = step + gl.where(meets, (top[0] - origin) // BLOCK, 0) * CFG.members
        end = step + gl.where(meets, gl.cdiv(bottom[1] - origin, BLOCK), 0) * CFG.members
        kept = _hold(lse, grads, facts, item, turn, group, CFG)
        scene = Scene(turn, group, step, origin, bottom[0], top[1], *kept)
        _skip(step, begin, group, CFG)
        _store(grads, facts, scene, _sum_blocks(facts, scene, begin, end, CFG), CFG)
        rings.release_item(turn, CFG)
        turn, step = turn + 1, step + item.blocks * CFG.members
        _skip(end, step, group, CFG)
        item = items.take_item(turn, CFG)
    if CFG.pingpong and group == 0:
        warp.meet(TURNS, group)
