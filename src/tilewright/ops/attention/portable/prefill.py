"""Attention for many queries. A program takes one tile of them through all its keys."""

import triton
import triton.language as tl

from tilewright.device.partition import divide
from tilewright.device.pdl import await_inputs
from tilewright.ops.attention.plan.problem import Tensors
from tilewright.ops.attention.portable.arguments import Call
from tilewright.ops.attention.portable.cache import lists_bad_page
from tilewright.ops.attention.portable.queries import (
    Tile,
    fetch_queries,
    finish,
    settle_packing,
    turn_queries,
)
from tilewright.ops.attention.portable.sequences import first_tile, owner_of, sequence_of
from tilewright.ops.attention.portable.softmax import attend, seen_by, tokens_of


@triton.jit
def _run_tile(at: Tensors, call: Call, tile: Tile, ROWS: tl.constexpr, KEYS: tl.constexpr) -> None:
    sequence, unturned = tile.sequence, fetch_queries(at, call, tile, ROWS)
    spoiled = sequence.faulty | lists_bad_page(at, call, sequence, sequence.begin, sequence.stop)
    q = turn_queries(at, call, unturned)
    first, last = tokens_of(call, tile, ROWS)
    begin, stop = seen_by(call, tile, first)[0], seen_by(call, tile, last)[1]
    blocks = (begin // KEYS, tl.cdiv(tl.maximum(stop, 0), KEYS))
    finish(at, call, tile, attend(at, call, tile, q, blocks, spoiled, KEYS))


@triton.jit
def tilewright_prefill(
    at: Tensors,
    length: tl.tensor,
    call: Call,
    decoded: tl.tensor,
    ROWS: tl.constexpr,
    KEYS: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """Sequences run one after another, so that their keys stay in L2.

    Each starts with its last tile, which under a causal mask has the most keys. Packed sequences
    of up to `decoded` queries are left out.
    """
    number, kv_head = divide(tl.num_programs(0) - 1 - tl.program_id(0), call.kv_heads)
    await_inputs(DEPENDENT)
    if at.starts is None:
        index, number = divide(number, tl.cdiv(call.queries * call.group, ROWS))
        tile = Tile(sequence_of(at, length, call, index), kv_head, number * ROWS)
        _run_tile(at, call, tile, ROWS, KEYS)
    elif settle_packing(at, call):
        sequence = sequence_of(at, length, call, owner_of(at, call, number, call.group, ROWS))
        first_row = (number - first_tile(sequence.first, sequence.number, call.group, ROWS)) * ROWS
        live = (first_row >= 0) & (first_row < sequence.queries * call.group)
        if live & (sequence.queries > decoded):
            _run_tile(at, call, Tile(sequence, kv_head, first_row), ROWS, KEYS)
