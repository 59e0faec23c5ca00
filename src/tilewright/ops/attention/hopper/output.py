"""An item's results leave straight from registers: as a part of `out`, or as a partial."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tilewright.device.hopper import ptx
from tilewright.device.softmax import LOG2_E, inverse
from tilewright.ops.attention.hopper import rings, warp
from tilewright.ops.attention.hopper.arguments import Facts
from tilewright.ops.attention.hopper.softmax import Row, Tally, row_of, scale_of
from tilewright.ops.attention.hopper.wgmma import Matrix
from tilewright.ops.attention.plan.hopper.work import Item, Lists
from tilewright.ops.attention.plan.problem import Tensors


@gluon.jit
def _normalizer(
    at: Tensors, facts: Facts, item: Item, row: Row, row_max: gl.tensor, row_sum: gl.tensor
) -> gl.tuple:
    """What the row's sums are multiplied by, and its log-sum-exp in base 2."""
    row_sum += warp.from_partner(row_sum, 1)
    row_sum += warp.from_partner(row_sum, 2)
    factor = scale_of(at.v_scale, facts.strides.v_scale, facts.v_scale, item)
    if at.sinks is not None:  # Of a shared tile, the first item counts it.
        own = at.sinks + row.head.to(gl.int64) * facts.strides.sinks[0]
        sink = gl.load(own, row.live & (item.rank == 0), float("-inf")).to(gl.float32) * LOG2_E
        top = gl.maximum(row_max, sink)
        rescale = warp.exp2(row_max - top)
        row_max, row_sum, factor = top, row_sum * rescale + warp.exp2(sink - top), factor * rescale
    return factor * inverse(row_sum), row_max + gl.log2(row_sum)


@gluon.jit
def _traded(low: gl.tensor, high: gl.tensor, BIT: gl.constexpr) -> gl.tuple:
    is_high = warp.lane() & BIT != 0
    got = warp.from_partner(gl.where(is_high, low, high), BIT)
    return gl.where(is_high, got, low), gl.where(is_high, high, got)


@gluon.jit
def _transposed(words: gl.tuple) -> gl.tuple:
    """Four words of each thread of a quad, so that each has eight neighbouring columns."""
    a, b = _traded(words[0], words[1], 1)
    c, d = _traded(words[2], words[3], 1)
    a, c = _traded(a, c, 2)
    b, d = _traded(b, d, 2)
    return a, b, c, d


@gluon.jit
def _offset_of(strides: gl.tuple, item: Item, row: Row) -> gl.tensor:
    token, head = (item.row + row.token).to(gl.int64), row.head.to(gl.int64)
    return item.sequence.to(gl.int64) * strides[0] + token * strides[1] + head * strides[2]


@gluon.jit
def _store_row(
    at: Tensors,
    facts: Facts,
    item: Item,
    row: Row,
    means: gl.tuple,
    lse: gl.tensor,
    FIRST: gl.constexpr,
    CFG: gl.constexpr,
) -> None:
    END: gl.constexpr = min(FIRST + CFG.width, CFG.value_size)
    words, own = warp.packed(means, CFG.dtype), (warp.lane() & 3) * 8
    start = at.out + _offset_of(facts.strides.out, item, row) + own
    for channel in gl.static_range(FIRST, END, 32):
        vector = _transposed(words[(channel - FIRST) // 8 : (channel - FIRST) // 8 + 4])
        warp.store_global(start + channel, vector, row.live & (own < CFG.value_size - channel))
    if at.lse is not None and FIRST == 0:
        start = at.lse + _offset_of(facts.strides.lse, item, row)
        warp.store_global(start, (lse * (1 / LOG2_E),), row.live & (own == 0))


@gluon.jit
def _store_partial(
    slot: gl.tensor,
    row: gl.tensor,
    live: gl.tensor,
    means: gl.tuple,
    lse: gl.tensor,
    FIRST: gl.constexpr,
    CFG: gl.constexpr,
) -> None:
    END: gl.constexpr = min(FIRST + CFG.width, CFG.partial_width)
    own = (warp.lane() & 3) * 2
    start = slot + row * CFG.partial_width + own
    for channel in gl.static_range(FIRST, END, 8):
        pair = means[(channel - FIRST) // 4 : (channel - FIRST) // 4 + 2]
        warp.store_global(start + channel, pair, live)
    if FIRST == 0:
        warp.store_global(slot + CFG.rows * CFG.partial_width + row, (lse,), live & (own == 0))


@gluon.jit
def finish(
    at: Tensors,
    lists: Lists,
    facts: Facts,
    turn: gl.tensor,
    upper: gl.tensor,
    acc: Matrix,
    tally: Tally,
    FIRST: gl.constexpr,
    CFG: gl.constexpr,
) -> None:
    """Stores the channels from `FIRST` on of the item of this `turn`, and releases that."""
    item = rings.item_at(turn, CFG)
    slot = ptx.uniform(item.slot)
    for i in gl.static_range(2):
        row = row_of(item, upper + 8 * i, CFG)
        factor, lse = _normalizer(at, facts, item, row, tally.maxes[i], tally.sums[i])
        means = [total * factor for total in acc[i]]
        if slot < 0:
            _store_row(at, facts, item, row, means, lse, FIRST, CFG)
        else:
            start = lists.partials + slot * CFG.partial_floats
            _store_partial(start, upper + 8 * i, row.live, means, lse, FIRST, CFG)
    rings.release_item(turn, CFG)
