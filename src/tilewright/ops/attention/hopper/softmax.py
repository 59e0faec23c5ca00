"""The online softmax of a thread's two rows, with logits in base 2."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tilewright.device.hopper import ptx
from tilewright.device.softmax import LOG2_E, NO_MAX, tanh
from tilewright.ops.attention.hopper import rings, warp
from tilewright.ops.attention.hopper.arguments import Facts
from tilewright.ops.attention.hopper.wgmma import Matrix
from tilewright.ops.attention.plan.hopper.work import Item, Lists
from tilewright.ops.attention.plan.problem import Tensors
from tilewright.runtime.triton.v3_8 import inline_asm


class Row(NamedTuple):
    token: gl.tensor  # within the tile
    head: gl.tensor
    live: gl.tensor


class Tally(NamedTuple):
    """For each row: about its largest logit, and this thread's sum of `2 ** (logit - that)`."""

    maxes: gl.tuple
    sums: gl.tuple


class Scene(NamedTuple):
    """What a thread keeps of an item while it runs."""

    turn: gl.tensor  # the item's
    row: gl.tensor  # the upper one, within the tile
    clear_begin: gl.tensor  # `[clear_begin, clear_stop)` are the keys that every row sees
    clear_stop: gl.tensor
    scale: gl.tensor
    slopes: gl.tuple
    positions: gl.tuple  # less that of the thread's first column in a block


@gluon.jit
def row_of(item: Item, row: gl.tensor, CFG: gl.constexpr) -> Row:
    token = (row.to(gl.uint32) // CFG.heads).to(gl.int32)
    head = item.head + row - token * CFG.heads
    live = token < item.tokens
    if CFG.group % CFG.heads != 0:
        live &= head < (item.kv_head + 1) * CFG.group
    return Row(token, head, live)


@gluon.jit
def scale_of(scales: gl.tensor, strides: gl.tuple, number: gl.tensor, item: Item) -> gl.tensor:
    if scales is not None:
        number *= gl.load(scales + item.kv_head.to(gl.int64) * strides[0]).to(gl.float32)
    return number


@gluon.jit
def _slope_of(at: Tensors, facts: Facts, item: Item, row: Row) -> gl.tensor:
    slope = gl.to_tensor(0.0)
    if at.slopes is not None:
        own = at.slopes + item.sequence.to(gl.int64) * facts.strides.slopes[0]
        own += row.head.to(gl.int64) * facts.strides.slopes[1]
        slope = gl.load(own, row.live, 0).to(gl.float32)
    return slope


@gluon.jit
def scene_of(
    at: Tensors, facts: Facts, item: Item, turn: gl.tensor, row: gl.tensor, CFG: gl.constexpr
) -> Scene:
    begin = gl.maximum(item.position + item.tokens - 1 - facts.left, item.begin)
    stop = gl.minimum(item.position + facts.right + 1, item.stop)
    if at.mask is not None:
        stop = gl.minimum(stop, item.position - item.token)
    scale = facts.scale * scale_of(at.k_scale, facts.strides.k_scale, facts.k_scale, item)
    rows = (row_of(item, row, CFG), row_of(item, row + 8, CFG))
    slopes = [_slope_of(at, facts, item, one) for one in rows]
    positions = [item.position + one.token - (warp.lane() & 3) * 2 for one in rows]
    return Scene(turn, row, ptx.uniform(begin), ptx.uniform(stop), scale, slopes, positions)


@gluon.jit
def fresh(lists: Lists, item: Item) -> Tally:
    """A faulty sequence's sums start as NaN."""
    return Tally((gl.to_tensor(NO_MAX),) * 2, (gl.load(lists.faults + item.sequence),) * 2)


@gluon.jit
def _biased(
    at: Tensors, facts: Facts, scene: Scene, scores: Matrix, key: gl.tensor, ROW: gl.constexpr
) -> gl.tuple:
    """A row's logits, where those are more than a multiple of its scores."""
    if facts.cap is not None:
        shrink = scene.scale / facts.cap
        logits: gl.tuple = [tanh(score * shrink) * facts.cap for score in scores[ROW]]
    else:
        logits = [score * scene.scale for score in scores[ROW]]
    if at.slopes is not None:
        behind, plain, logits = (scene.positions[ROW] - key).to(gl.float32), logits, ()
        for i in gl.static_range(len(plain)):
            logits += (plain[i] - scene.slopes[ROW] * gl.abs(behind - (i // 2 * 8 + i % 2)),)
    return logits


@gluon.jit
def _columns_before(end: gl.tensor) -> gl.tensor:
    """A bit for each of the thread's columns whose key lies before `end`, within a block."""
    ahead = gl.minimum(gl.maximum(end - (warp.lane() & 3) * 2, 0), 128)
    count = (ahead >> 3) * 2 + gl.minimum(ahead & 7, 2)
    return inline_asm("bmsk.clamp.b32 $0, 0, $1;", "=r,r", [count], gl.int32, is_pure=True)


@gluon.jit
def columns_within(begin: gl.tensor, stop: gl.tensor) -> gl.tensor:
    return _columns_before(stop) & ~_columns_before(begin)


@gluon.jit
def only_where(seen: gl.tensor, row: gl.tuple, OTHER: gl.constexpr) -> gl.tuple:
    """`seen` has a bit for each of the row's numbers."""
    kept: gl.tuple = ()
    for i in gl.static_range(len(row)):
        kept += (gl.where(seen >> i & 1 != 0, row[i], OTHER),)
    return kept


@gluon.jit
def _masked(
    at: Tensors,
    facts: Facts,
    item: Item,
    row: Row,
    logits: gl.tuple,
    key: gl.tensor,
    CFG: gl.constexpr,
) -> gl.tuple:
    position = item.position + row.token
    begin = gl.maximum(position - facts.left, item.begin)
    stop = gl.minimum(position + facts.right + 1, item.stop)
    seen = columns_within(begin - key, stop - key)
    if at.mask is not None:
        flags = at.mask + item.sequence.to(gl.int64) * facts.strides.mask[0]
        flags += (item.token + row.token).to(gl.int64) * facts.strides.mask[1]
        first = key + (warp.lane() & 3) * 2 - (item.position - item.token)
        for column in range(len(logits)):
            draft = first + (column >> 1) * 8 + (column & 1)
            listed = row.live & (draft >= 0) & (seen >> column & 1 != 0)
            allowed = gl.load(flags + draft.to(gl.int64) * facts.strides.mask[2], listed, 1)
            seen = gl.where(allowed, seen, seen & ~(1 << column))
    return only_where(seen, logits, float("-inf"))


@gluon.jit
def _largest(row: gl.tuple) -> gl.tensor:
    even, odd = row[0], row[1]
    for i in gl.static_range(2, len(row), 2):
        even, odd = gl.maximum(even, row[i]), gl.maximum(odd, row[i + 1])
    return gl.maximum(even, odd)


@gluon.jit
def _sum(row: gl.tuple) -> gl.tensor:
    even, odd = row[0], row[1]
    for i in gl.static_range(2, len(row), 2):
        even, odd = even + row[i], odd + row[i + 1]
    return even + odd


@gluon.jit
def absorb(
    at: Tensors,
    facts: Facts,
    scene: Scene,
    tally: Tally,
    scores: Matrix,
    block: gl.tensor,
    CFG: gl.constexpr,
) -> tuple[Matrix, Tally, gl.tuple]:
    """A block's probabilities, the tally with them, and what the sums so far shrink by."""
    key, logits, to_base_2 = block * CFG.keys, scores, scene.scale * LOG2_E
    if not CFG.plain:
        logits = [_biased(at, facts, scene, scores, key, row) for row in (0, 1)]
        to_base_2 = gl.to_tensor(LOG2_E)
    if (key < scene.clear_begin) | (key + CFG.keys > scene.clear_stop):
        item = rings.item_at(scene.turn, CFG)
        logits = [
            _masked(at, facts, item, row_of(item, scene.row + 8 * i, CFG), logits[i], key, CFG)
            for i in (0, 1)
        ]
    tops = [_largest(row) for row in logits]
    for bit in gl.static_range(1, 3):
        tops = [gl.maximum(top, warp.from_partner(top, bit)) for top in tops]
    tops, olds = [top * to_base_2 for top in tops], tally.maxes
    maxes = [gl.where(tops[i] > olds[i] + CFG.slack, tops[i], olds[i]) for i in (0, 1)]
    factors = [warp.exp2(olds[i] - maxes[i]) for i in (0, 1)]
    probs = [[warp.exp2(gl.fma(x, to_base_2, -maxes[i])) for x in logits[i]] for i in (0, 1)]
    sums = [gl.fma(tally.sums[i], factors[i], _sum(probs[i])) for i in (0, 1)]
    return probs, Tally(maxes, sums), factors


@gluon.jit
def rescaled(acc: Matrix, factors: gl.tuple) -> Matrix:
    """After the first blocks a maximum seldom moves, and then this is skipped."""
    if warp.in_any_lane(gl.minimum(factors[0], factors[1]) < 1):
        acc = ([total * factors[0] for total in acc[0]], [total * factors[1] for total in acc[1]])
    return acc
