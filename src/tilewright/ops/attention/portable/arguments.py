"""What the kernels know of a call, beside the addresses of its `Tensors`."""

from typing import NamedTuple

import triton.language as tl

from tilewright.device.partition import Reciprocal
from tilewright.ops.attention.plan.problem import Tensors


class Head(NamedTuple):
    """Or a part of one."""

    size: tl.constexpr
    width: tl.constexpr  # of a tile that holds it
    first: tl.constexpr  # channel


class Cache(NamedTuple):
    """Without a page table, each sequence has one page."""

    pages: tl.tensor
    page_rows: tl.tensor  # a constant, with a page table
    capacity: tl.tensor  # positions that one sequence can hold
    packed: tl.constexpr  # whether it is only the new tokens, so that a page is a token
    offset_type: tl.constexpr
    alike: tl.constexpr  # whether K and V have the same strides
    latent: tl.constexpr  # whether V is K's first channels
    reads_once: tl.constexpr  # whether the tile of K's first part is V's
    format: tl.constexpr  # of 8-bit codes, or None
    native: tl.constexpr  # whether the card converts those itself
    k_scale: tl.tensor  # these multiply the tensors of the same names
    v_scale: tl.tensor


class Rotary(NamedTuple):
    pairs: tl.constexpr  # 0 for no rotation
    run: tl.constexpr  # the largest power of two that divides `pairs`
    interleaved: tl.constexpr
    positions: tl.tensor
    query_step: tl.tensor  # 1 if each query has a position of its own, else 0


class Scoring(NamedTuple):
    scale: tl.tensor
    cap: tl.tensor | None
    plain: tl.constexpr  # whether logits are scores times a positive number
    left: tl.tensor  # how far a query sees
    right: tl.tensor
    precision: tl.constexpr


class Call(NamedTuple):
    """The strides of tokens and of caches are `(batch or page, row, head, channel)`."""

    strides: Tensors
    batch: tl.tensor
    rows: tl.tensor  # of a sequence in q or k, whichever has more; if packed, of all sequences
    queries: tl.tensor  # in a sequence; if packed, the most
    new: tl.tensor  # likewise, keys
    kv_heads: tl.tensor
    key: Head
    key_parts: tl.tuple  # the one or two tiles that the products take it in
    value: Head
    cache: Cache
    rotary: Rotary
    scoring: Scoring
    group: tl.constexpr  # query heads to a KV head
    # How lengths and pages are cached. Unless a constant is last, Triton 3.6 loses the nested ones.
    reading: tl.constexpr


class Reciprocals(NamedTuple):
    kv_heads: Reciprocal
    lanes: Reciprocal
    workers: Reciprocal
    each: Reciprocal


class Split(NamedTuple):
    """How decoding shares out the keys. The first three are only for `batch_invariant`."""

    segments: tl.tensor | None  # the most that a sequence is cut into
    slots: tl.tensor | None  # for the partials of one sequence
    most_queries: tl.tensor | None  # of a sequence that is not left to the prompt kernel
    lanes: tl.tensor
    workers: tl.tensor  # of a lane
    each: tl.tensor  # that each sequence may have to itself, or 0
    least_blocks: tl.tensor  # that a worker takes
    brief: tl.tensor  # the largest quota with which the next kernel starts before this one's wait
    by: Reciprocals
    rows: tl.constexpr  # of a tile
    keys: tl.constexpr  # of a block
    scan: tl.constexpr  # sequences whose lengths are read at a time
    scans_again: tl.constexpr  # whether the batch may have more
    appended: tl.constexpr  # tokens that are written at a time
    partial_rows: tl.constexpr
    partial_floats: tl.constexpr
    merged: tl.constexpr  # partials that are read at a time
