"""What the kernels know of a call, beside the addresses of its `Tensors`."""

from typing import NamedTuple

import triton.language as tl

from tilewright.ops.attention.plan.problem import Tensors


class Head(NamedTuple):
    size: tl.constexpr
    width: tl.constexpr  # of a tile that holds it


class Cache(NamedTuple):
    """Without a page table, each sequence has one page."""

    pages: tl.tensor
    page_rows: tl.tensor  # a constant, with a page table
    capacity: tl.tensor  # positions that one sequence can hold
    packed: tl.constexpr  # whether it is only the new tokens, so that a page is a token
    offset_type: tl.constexpr
    alike: tl.constexpr  # whether K and V have the same strides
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
    value: Head
    cache: Cache
    rotary: Rotary
    scoring: Scoring
    group: tl.constexpr  # query heads to a KV head
    # How lengths and pages are cached. Unless a constant is last, Triton 3.6 loses the nested ones.
    reading: tl.constexpr
