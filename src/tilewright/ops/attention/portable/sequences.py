"""What the lengths on the device say of a sequence. Whatever they hold, it stays in bounds."""

from typing import NamedTuple

import triton
import triton.language as tl

from tilewright.ops.attention.plan.problem import MAX_LENGTH, Tensors
from tilewright.ops.attention.portable.arguments import Call
from tilewright.runtime.triton.interpreter import bound

TOO_LONG = tl.constexpr(MAX_LENGTH + 1)
SCAN = tl.constexpr(128)  # sequences that a search reads at a time


class Sequence(NamedTuple):
    """Keys are counted by their positions in the cache."""

    number: tl.tensor
    first: tl.tensor  # its first row among packed tokens
    queries: tl.tensor
    past: tl.tensor  # keys before the append, or -1 for padding
    end: tl.tensor  # and after it
    begin: tl.tensor  # `[begin, stop)` are the keys that the cache holds and some query sees
    stop: tl.tensor
    page: tl.tensor  # where there is no page table
    faulty: tl.tensor


@triton.jit
def entry(
    call: Call, vector: tl.tensor, strides: tl.tuple, index: tl.tensor, HIGHEST: tl.constexpr
) -> tl.tensor:
    """An integer of either width as int32. All negative ones become -1."""
    value = tl.load(vector + index.to(tl.int64) * strides[0], cache_modifier=call.reading)
    return tl.minimum(tl.maximum(value, -1), HIGHEST).to(tl.int32)


@triton.jit
def start_of(at: Tensors, call: Call, index: tl.tensor) -> tl.tensor:
    return entry(call, at.starts, call.strides.starts, index, TOO_LONG)


@triton.jit
def _key_start_of(at: Tensors, call: Call, index: tl.tensor) -> tl.tensor:
    return entry(call, at.key_starts, call.strides.key_starts, index, TOO_LONG)


@triton.jit
def sequence_of(at: Tensors, length: tl.tensor, call: Call, index: tl.tensor) -> Sequence:
    """`index` is one sequence, or a vector of them. `length` stands in for `at.lengths`."""
    zero = index * 0
    first, queries, new = zero, zero + call.queries, zero + call.new
    past, begin, page = zero + length, zero, index
    if at.starts is not None:
        first = start_of(at, call, index)
        queries = start_of(at, call, index + 1) - first
        new = tl.minimum(queries, new)
    if call.cache.packed:
        page = first
    if at.key_starts is not None:
        page = _key_start_of(at, call, index)
        new = _key_start_of(at, call, index + 1) - page
    if at.lengths is not None:
        past = entry(call, at.lengths, call.strides.lengths, index, TOO_LONG)
    if at.leftpad is not None:
        begin = entry(call, at.leftpad, call.strides.leftpad, index, TOO_LONG)
    end = tl.where((past < 0) | (queries + new == 0), 0, past + new)
    stop = tl.minimum(end, call.cache.capacity)
    faulty = (stop < end) | (begin < 0)
    if at.cache_rows is not None:
        page = entry(call, at.cache_rows, call.strides.cache_rows, index, 2**31 - 1)
        lost = (page < 0) | (page >= call.cache.pages)
        stop, faulty = tl.where(lost, 0, stop), faulty | lost
    if call.rotary.pairs > 0:
        last = tl.maximum(end - 1, past + (queries - 1) * call.rotary.query_step)
        faulty |= last >= call.rotary.positions
    begin = tl.maximum(tl.maximum(begin, 0), end - queries - call.scoring.left)
    return Sequence(index, first, queries, past, end, begin, stop, page, faulty & (past >= 0))


@triton.jit
def _flawed(first: tl.tensor, end: tl.tensor, tokens: tl.tensor, longest: tl.tensor) -> tl.tensor:
    return ((first < 0) | (end > tokens) | (end < first) | (end - first > longest)).to(tl.int32)


@triton.jit
def starts_are_sound(at: Tensors, call: Call) -> tl.tensor:
    """Whether packed sequences follow one another within the tokens, and none is too long."""
    flaws = tl.zeros([SCAN], tl.int32)
    for chunk in range(0, bound(call.batch), SCAN):
        index = tl.minimum(chunk + tl.arange(0, SCAN), call.batch - 1)
        first, end = start_of(at, call, index), start_of(at, call, index + 1)
        flaws |= _flawed(first, end, call.rows, call.queries)
        if at.key_starts is not None:
            first, end = _key_start_of(at, call, index), _key_start_of(at, call, index + 1)
            flaws |= _flawed(first, end, call.cache.pages, call.new)
    return tl.max(flaws) == 0


@triton.jit
def first_tile(
    first: tl.tensor, index: tl.tensor, GROUP: tl.constexpr, ROWS: tl.constexpr
) -> tl.tensor:
    """Numbers the tiles of packed sequences with no running sum: each gets one tile to spare."""
    return first * GROUP // ROWS + (index if ROWS > 1 else 0)


@triton.jit
def owner_of(
    at: Tensors, call: Call, tile: tl.tensor, GROUP: tl.constexpr, ROWS: tl.constexpr
) -> tl.tensor:
    """The packed sequence that has this tile, or else the nearest. A token is `GROUP` rows."""
    before = tl.zeros([SCAN], tl.int32)
    for chunk in range(1, bound(call.batch), SCAN):
        index = chunk + tl.arange(0, SCAN)
        first = start_of(at, call, tl.minimum(index, call.batch))
        before += ((index < call.batch) & (first_tile(first, index, GROUP, ROWS) <= tile)).to(
            tl.int32
        )
    return tl.sum(before)
