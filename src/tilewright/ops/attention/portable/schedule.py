"""Lists the Hopper kernel's work, by the lengths on the device.

Most tiles stay whole, and each goes to the worker that is free first. But a sequence's long tiles
that fill no whole wave are shared, as in `decode.py`: their blocks are laid end to end, and each
worker begins with an equal stretch of them. Up to four lanes of workers take such tiles side by
side, so that those of one KV head meet in L2. What is summed with what depends on the lengths
alone, so the bits repeat.

    entries  | each stretch's first item | whole tiles | stops | each shared tile's first item |

Worker `w` starts at entry `w`, and an item names the next of its stretch. After that, workers take
the entries from `workers` on by ticket, until each has met a stop.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from tilewright.device.partition import divide
from tilewright.device.pdl import await_inputs
from tilewright.ops.attention.plan.hopper.work import Item, Lists
from tilewright.ops.attention.plan.problem import Tensors
from tilewright.ops.attention.portable.arguments import Call
from tilewright.ops.attention.portable.cache import lists_bad_page
from tilewright.ops.attention.portable.queries import settle_packing
from tilewright.ops.attention.portable.sequences import Sequence, sequence_of
from tilewright.runtime.triton.interpreter import bound

PAGES_AT_ONCE = tl.constexpr(1024)
FIELDS = tl.constexpr(len(Item._fields))


class Deal(NamedTuple):
    """`plan/hopper/work.py` explains most of these."""

    workers: tl.tensor
    section_blocks: tl.tensor
    decoded: tl.tensor
    starved: tl.tensor  # 1 if there are fewer tiles than workers
    shares: tl.constexpr
    tokens: tl.constexpr  # of a tile
    heads: tl.constexpr
    head_tiles: tl.constexpr
    keys: tl.constexpr  # of a block
    item_cost: tl.constexpr
    sharing_cost: tl.constexpr
    least_stretch: tl.constexpr
    tolerance: tl.constexpr
    scan: tl.constexpr  # sequences that are read at a time, and items that are written


class Load(NamedTuple):
    """A sequence's tiles, over all KV heads. The shared ones are the first in their order."""

    whole: tl.tensor
    shared: tl.tensor
    steps: tl.tensor  # that each of those counts for


class Line(NamedTuple):
    """The shared tiles of one lane, end to end."""

    lanes: tl.tensor  # 1, 2 or 4, so that half of it is its logarithm
    steps: tl.tensor
    stretches: tl.tensor


@triton.jit
def _blocks_of(call: Call, deal: Deal, sequence: Sequence, token: tl.tensor) -> tl.tuple:
    """The first block that the tile from `token` on sees, and how many."""
    base = sequence.end - sequence.queries
    last = tl.minimum(token + deal.tokens, sequence.queries) - 1
    begin = tl.maximum(base + token - call.scoring.left, sequence.begin)
    stop = tl.minimum(base + last + call.scoring.right + 1, sequence.stop)
    first = begin // deal.keys
    return first, tl.where(begin < stop, tl.cdiv(stop, deal.keys) - first, 0)


@triton.jit
def _parts(total: tl.tensor, each: tl.tensor) -> tl.tensor:
    return divide(total + each - 1, each)[0]


@triton.jit
def _load_of(call: Call, deal: Deal, sequence: Sequence, live: tl.tensor) -> Load:
    live &= sequence.queries > deal.decoded
    along = tl.where(live, tl.cdiv(sequence.queries, deal.tokens), 0)
    tiles = along * deal.head_tiles * call.kv_heads
    first = _blocks_of(call, deal, sequence, along * 0)[1]
    last = _blocks_of(call, deal, sequence, (along - 1) * deal.tokens)[1]
    longest, shared = tl.maximum(first, last), tiles * 0
    if deal.shares:
        # Short tiles come last, and fill the gaps that the long ones leave, if there are enough.
        waves, rest = divide(tiles, deal.workers)
        blocks = tl.where(deal.starved > 0, longest, tl.minimum(first, last))
        borne = deal.sharing_cost + longest * (waves + 1) // deal.tolerance
        shared = tl.where(blocks * (deal.workers - rest) > borne * deal.workers, rest, 0)
    return Load(tiles - shared, shared, longest + deal.item_cost)


@triton.jit
def _survey(
    at: Tensors, length: tl.tensor, call: Call, deal: Deal, own: tl.tensor
) -> tuple[Line, tl.tensor, Load]:
    """The line, all whole tiles, and the totals of the sequences before this program's `own`."""
    zeros = tl.zeros([deal.scan], tl.int32)
    whole, shared, steps, counts = zeros + 0, zeros + 0, zeros + 0, zeros + (deal.workers | 4)
    before = Load(zeros + 0, zeros + 0, zeros + 0)
    for chunk in range(0, bound(call.batch), deal.scan):
        index = chunk + tl.arange(0, deal.scan)
        sequences = sequence_of(at, length, call, tl.minimum(index, call.batch - 1))
        load = _load_of(call, deal, sequences, index < call.batch)
        whole, shared, counts = whole + load.whole, shared + load.shared, counts | load.shared
        steps += load.shared * load.steps
        before = Load(
            tl.where(index < own, whole, before.whole),
            tl.where(index < own, shared, before.shared),
            tl.where(index < own, steps, before.steps),
        )
    none = own * 0
    line, passed = Line(none + 1, none, none), Load(tl.sum(before.whole), none, none)
    if deal.shares:
        lanes = tl.min(counts & -counts)
        total, rounds = tl.sum(steps) >> lanes // 2, tl.maximum(tl.sum(shared) >> lanes // 2, 1)
        most = tl.maximum(tl.minimum(deal.workers >> lanes // 2, total // deal.least_stretch), 1)
        # With these few, no stretch straddles two tiles of equal length.
        even = most - divide(most, rounds)[1]
        if rounds > most:
            even = _parts(rounds, _parts(rounds, most))
        dearer = divide(total, even)[0] - divide(total, most)[0] > deal.sharing_cost
        line = Line(lanes, total, tl.where(total > 0, tl.where(dearer, most, even), 0))
        passed = Load(passed.whole, tl.sum(before.shared), tl.sum(before.steps) >> lanes // 2)
    return line, tl.sum(whole), passed


@triton.jit
def _start_of(line: Line, stretch: tl.tensor) -> tl.tensor:
    each, extra = divide(line.steps, line.stretches)
    return stretch * each + divide(stretch * extra, line.stretches)[0]


@triton.jit
def _stretch_at(line: Line, step: tl.tensor) -> tl.tensor:
    near = (step.to(tl.float32) * (line.stretches / line.steps)).to(tl.int32)
    early, late = _start_of(line, near + 1) <= step, _start_of(line, near) > step
    return near + early.to(tl.int32) - late.to(tl.int32)


@triton.jit
def _item_of(call: Call, deal: Deal, sequence: Sequence, turn: tl.tensor, heads: tl.tensor) -> Item:
    """The whole tile whose `turn` it is. They go last first, in sections of KV `heads`."""
    tiles = tl.cdiv(sequence.queries, deal.tokens) * deal.head_tiles
    section, turn = divide(turn, heads * tiles)
    back, kv_head = divide(turn, tl.maximum(tl.minimum(call.kv_heads - section * heads, heads), 1))
    kv_head, tile, none = section * heads + kv_head, tiles - 1 - back, turn * 0
    head = kv_head * call.group + tile % deal.head_tiles * deal.heads
    token = tile // deal.head_tiles * deal.tokens
    tokens = tl.minimum(sequence.queries - token, deal.tokens)
    block, blocks = _blocks_of(call, deal, sequence, token)
    return Item(
        *(block, blocks, none, sequence.number),
        *(sequence.begin, sequence.stop, sequence.page, kv_head),
        *(sequence.first + token, tokens, head, sequence.end - sequence.queries + token),
        *(token, none - 1, none, none + 1),
    )


@triton.jit
def _side_by_side(columns: tl.tuple) -> tl.tensor:
    if len(columns) == 1:
        return columns[0]
    else:
        return tl.join(_side_by_side(columns[::2]), _side_by_side(columns[1::2]))


@triton.jit
def _write(lists: Lists, entry: tl.tensor, item: Item, live: tl.tensor) -> None:
    """An item without keys still gets a block, all masked, so that its result is written."""
    blocks, stop = tl.maximum(item.blocks, 1), tl.where(item.blocks > 0, item.stop, 0)
    fields = (item.block, blocks, item.next, item.sequence, item.begin, stop) + item[6:]
    # Stored field by field, they would take longer than all the rest of this kernel.
    rows = _side_by_side([tl.zeros_like(entry) + field for field in fields])
    places = lists.items + entry.to(tl.int64)[:, None] * FIELDS + tl.arange(0, FIELDS)[None, :]
    tl.store(places, tl.reshape(rows, places.shape), live[:, None])


@triton.jit
def _list_whole(
    lists: Lists, call: Call, deal: Deal, sequence: Sequence, load: Load, entry: tl.tensor
) -> None:
    """A section has as many KV heads as L2 holds. If some tiles are shared, all go head by head."""
    fit = tl.maximum(divide(deal.section_blocks, load.steps)[0], 1)
    heads = tl.where(load.shared > 0, 1, _parts(call.kv_heads, _parts(call.kv_heads, fit)))
    for first in range(0, bound(load.whole), deal.scan):
        number = first + tl.arange(0, deal.scan)
        item = _item_of(call, deal, sequence, load.shared + number, heads)
        _write(lists, entry + number, item, number < load.whole)


@triton.jit
def _scaled(step: tl.tensor, steps: tl.tensor, blocks: tl.tensor) -> tl.tensor:
    """The block at which a step of the line falls, in a tile that may be shorter than it counts."""
    block = (tl.maximum(step, 0).to(tl.float32) * (blocks / steps)).to(tl.int32)
    return tl.where(step >= steps, blocks, tl.minimum(block, blocks))


@triton.jit
def _list_shared(
    lists: Lists,
    call: Call,
    deal: Deal,
    sequence: Sequence,
    load: Load,
    line: Line,
    begin: tl.tensor,
    link: tl.tensor,
) -> None:
    """The first item of each of its tiles, then that of each stretch that starts among them.

    On the line they lie from the step `begin` on. `link` is the entry of the first.
    """
    bits = line.lanes // 2
    end = begin + (load.shared >> bits) * load.steps
    earliest = _stretch_at(line, begin)
    earliest += (_start_of(line, earliest) < begin).to(tl.int32)
    count = load.shared + (_stretch_at(line, end - 1) + 1 - earliest << bits)
    for first in range(0, bound(count), deal.scan):
        number = first + tl.arange(0, deal.scan)
        lane, opens = number & line.lanes - 1, number >= load.shared
        stretch = earliest + (tl.maximum(number - load.shared, 0) >> bits)
        row = tl.where(
            opens, divide(_start_of(line, stretch) - begin, load.steps)[0], number >> bits
        )
        start, turn = begin + row * load.steps, (row << bits) + lane
        leader = _stretch_at(line, start)
        stretch, size = tl.where(opens, stretch, leader), _stretch_at(line, start + load.steps - 1)
        worker, rank, size = lane * line.stretches + stretch, stretch - leader, size + 1 - leader
        whole = _item_of(call, deal, sequence, turn, begin * 0 + 1)
        stop = _start_of(line, stretch + 1) - start
        skipped = _scaled(_start_of(line, stretch) - start, load.steps, whole.blocks)
        blocks = _scaled(stop, load.steps, whole.blocks) - skipped
        follower = tl.where(stop > load.steps, link + turn + line.lanes, 0)
        slot = tl.where(size > 1, worker + tl.where(rank > 0, 0, deal.workers), -1)
        fields: tl.tuple = (whole.block + skipped, blocks, follower) + whole[3:13]
        item = Item(*(fields + (slot, rank, size)))
        _write(lists, tl.where(opens, worker, link + number), item, number < count)


@triton.jit
def _list_stops(lists: Lists, deal: Deal, begin: tl.tensor, end: tl.tensor) -> None:
    AT_ONCE: tl.constexpr = 4 * deal.scan
    for first in range(0, bound((end - begin) * FIELDS), AT_ONCE):
        word = first + tl.arange(0, AT_ONCE)
        tl.store(lists.items + begin.to(tl.int64) * FIELDS + word, 0, word < (end - begin) * FIELDS)
    tl.store(lists.ticket, deal.workers)


@triton.jit
def tilewright_schedule(
    at: Tensors, length: tl.tensor, lists: Lists, call: Call, deal: Deal, DEPENDENT: tl.constexpr
) -> None:
    """A sequence has a program that lists its tiles, and one that checks its pages.

    The last program lists the stops.
    """
    index, checks = tl.program_id(0) // 2, tl.program_id(0) % 2 == 1
    await_inputs(DEPENDENT)
    sequence = sequence_of(at, length, call, tl.minimum(index, call.batch - 1))
    if checks:
        bad_page = lists_bad_page(at, call, sequence, sequence.begin, sequence.stop, PAGES_AT_ONCE)
        tl.store(lists.faults + index, tl.where(sequence.faulty | bad_page, float("nan"), 0.0))
        if at.starts is not None:
            settle_packing(at, call)
    else:
        line, wholes, passed = _survey(at, length, call, deal, index)
        sound = index >= 0
        if at.starts is not None:
            sound = settle_packing(at, call)
        busy = line.lanes * line.stretches
        stops = tl.where(sound, busy + wholes, 0)
        links = tl.maximum(stops, deal.workers) + deal.workers
        if index == call.batch:
            _list_stops(lists, deal, stops, links)
        elif sound:
            load = _load_of(call, deal, sequence, sound)
            if load.whole > 0:
                _list_whole(lists, call, deal, sequence, load, busy + passed.whole)
            if deal.shares:
                if load.shared > 0:
                    link = links + passed.shared
                    _list_shared(lists, call, deal, sequence, load, line, passed.steps, link)
