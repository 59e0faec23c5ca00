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
def store_rounded(
    head: gl.tensor,
    row: gl.tuple,
    live: gl.tensor,
    FIRST: gl.constexpr,
    SIZE: gl.constexpr,
    DTYPE: gl.constexpr,
) -> None:
    """A thread's numbers of a `row`, which are channels from `FIRST` on of a `head` of `SIZE`."""
    words, own = warp.packed(row, DTYPE), (warp.lane() & 3) * 8
    for channel in gl.static_range(FIRST, min(FIRST + 4 * len(row), SIZE), 32):
        vector = _transposed(words[(channel - FIRST) // 8 : (channel - FIRST) // 8 + 4])
        warp.store_global(head + own + channel, vector, live & (own < SIZE - channel))


@gluon.jit
def store_floats(
    head: gl.tensor, row: gl.tuple, live: gl.tensor, FIRST: gl.constexpr, SIZE: gl.constexpr
) -> None:
    start = head + (warp.lane() & 3) * 2
    for channel in gl.static_range(FIRST, min(FIRST + 4 * len(row), SIZE), 8):
        pair = row[(channel - FIRST) // 4 : (channel - FIRST) // 4 + 2]
        warp.store_global(start + channel, pair, live)


@gluon.jit
def _offset_of(strides: gl.tuple, item: Item, row: Row) -> gl.tensor:
    token, head = (item.row + row.token).to(gl.int64), row.head.to(gl.int64)
    return item.sequence.to(gl.int64) * strides[0] + token * strides[1] + head * strides[2]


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
        tells = row.live & (warp.lane() & 3 == 0)
        if slot < 0:
            head = at.out + _offset_of(facts.strides.out, item, row)
            store_rounded(head, means, row.live, FIRST, CFG.value_size, CFG.dtype)
            if at.lse is not None and FIRST == 0:
                place = at.lse + _offset_of(facts.strides.lse, item, row)
                warp.store_global(place, (lse * (1 / LOG2_E),), tells)
        else:
            start, line = lists.partials + slot * CFG.partial_floats, upper + 8 * i
            store_floats(
                start + line * CFG.partial_width, means, row.live, FIRST, CFG.partial_width
            )
            if FIRST == 0:
                warp.store_global(start + CFG.rows * CFG.partial_width + line, (lse,), tells)
    rings.release_item(turn, CFG)
