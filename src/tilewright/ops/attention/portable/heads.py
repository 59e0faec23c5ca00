"""Tiles whose rows are heads of q, k or v, and their rotation."""

from typing import NamedTuple

import triton
import triton.language as tl

from tilewright.ops.attention.plan.problem import Tensors
from tilewright.ops.attention.portable.arguments import Call, Head, Rotary
from tilewright.runtime.triton.interpreter import fma, widen

KEEP = tl.constexpr("")  # Triton 3.6 takes no bare string for a default.


class Unturned(NamedTuple):
    """All that a rotation reads. Loading is apart from using, so that the loads overlap others."""

    own: tl.tensor
    partner: tl.tensor
    cos: tl.tensor
    sin: tl.tensor


@triton.jit
def offset_of(strides: tl.tuple, outer: tl.tensor, row: tl.tensor, head: tl.tensor) -> tl.tensor:
    outer, row, head = outer.to(tl.int64), row.to(tl.int64), head.to(tl.int64)
    return outer * strides[0] + row * strides[1] + head * strides[2]


@triton.jit
def channels(
    starts: tl.tensor, stride: tl.tensor, live: tl.tensor, head: Head
) -> tuple[tl.tensor, tl.tensor]:
    """The addresses and the mask of a tile, from those of its rows."""
    channel = tl.arange(0, head.width)[None, :]
    mask = live[:, None]
    if head.size < head.width:
        mask = mask & (channel < head.size)
    if head.first > 0:
        channel += head.first
    return starts[:, None] + channel.to(tl.int64) * stride, mask


@triton.jit
def load_heads(
    starts: tl.tensor, stride: tl.tensor, live: tl.tensor, head: Head, EVICT: tl.constexpr = KEEP
) -> tl.tensor:
    pointers, mask = channels(starts, stride, live, head)
    return tl.load(pointers, mask, 0, eviction_policy=EVICT)


@triton.jit
def store_heads(
    starts: tl.tensor, stride: tl.tensor, live: tl.tensor, head: Head, tile: tl.tensor
) -> None:
    pointers, mask = channels(starts, stride, live, head)
    tl.store(pointers, tile, mask)


@triton.jit
def _in_runs(index: tl.tensor, rotary: Rotary) -> tl.tensor:
    """Tells the compiler how wide its loads can be, which it does not see through a remainder."""
    return tl.max_contiguous(tl.multiple_of(index, rotary.run), rotary.run).to(tl.int64)[None, :]


@triton.jit
def fetch(
    at: Tensors,
    call: Call,
    starts: tl.tensor,
    stride: tl.tensor,
    live: tl.tensor,
    position: tl.tensor,
    head: Head,
) -> Unturned:
    """Heads of q or k, each with its position. One outside the tables is turned into zeros."""
    PAIRS: tl.constexpr = call.rotary.pairs
    own = load_heads(starts, stride, live, head)
    partner, cos, sin = own, own, own
    if PAIRS > 0:
        if call.rotary.interleaved:
            pair = (tl.arange(0, head.width // 2) + head.first // 2).to(tl.int64)[None, :]
            turns = pair < PAIRS
        else:
            channel = tl.arange(0, head.width) + head.first
            pair, turns = _in_runs(channel % PAIRS, call.rotary), channel[None, :] < 2 * PAIRS
            opposite = _in_runs((channel + PAIRS) % (2 * PAIRS), call.rotary)
            partner = tl.load(starts[:, None] + opposite * stride, live[:, None] & turns, 0)
        known = (live & (position >= 0) & (position < call.rotary.positions))[:, None] & turns
        row = position.to(tl.int64)[:, None]
        cos = tl.load(at.cos + row * call.strides.cos[0] + pair * call.strides.cos[1], known, 0)
        sin = tl.load(at.sin + row * call.strides.sin[0] + pair * call.strides.sin[1], known, 0)
    return Unturned(own, partner, cos, sin)


@triton.jit
def turn(heads: Unturned, rotary: Rotary, head: Head) -> tl.tensor:
    """The rotated heads, as float32. Every kernel rounds the same one of the two products."""
    x = widen(heads.own)
    if rotary.pairs > 0:
        cos, sin = widen(heads.cos), widen(heads.sin)
        channel = tl.arange(0, x.shape[1])[None, :] + head.first
        if rotary.interleaved:
            a, b = tl.split(tl.reshape(x, [x.shape[0], x.shape[1] // 2, 2]))
            turned = tl.reshape(tl.join(fma(a, cos, -b * sin), fma(b, cos, a * sin)), x.shape)
        else:
            sin = tl.where(channel < rotary.pairs, -sin, sin)
            turned = fma(x, cos, widen(heads.partner) * sin)
        x = tl.where(channel < 2 * rotary.pairs, turned, x)
    return x
