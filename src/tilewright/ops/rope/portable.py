"""Rotary embedding of Q and K in one launch, after an RMSNorm of each head if they have one."""

from typing import NamedTuple

import triton
import triton.language as tl

from tilewright.device.partition import divide
from tilewright.device.pdl import await_inputs
from tilewright.runtime.triton.interpreter import narrow, widen


class Heads(NamedTuple):
    count: tl.tensor
    token_stride: tl.tensor
    stride: tl.tensor


class Tables(NamedTuple):
    position_stride: tl.tensor
    rows: tl.tensor
    cos_stride: tl.tensor
    sin_stride: tl.tensor
    apart: tl.constexpr  # the columns of a pair's two channels


@triton.jit
def load_halves(at: tl.tensor, real: tl.tensor, APART: tl.constexpr) -> tl.tuple:
    return widen(tl.load(at, real, 0.0)), widen(tl.load(at + APART, real, 0.0))


@triton.jit
def tilewright_rope(
    q: tl.tensor,
    k: tl.tensor,
    cos: tl.tensor,
    sin: tl.tensor,
    positions: tl.tensor,
    q_weight: tl.tensor,
    k_weight: tl.tensor,
    q_out: tl.tensor,
    k_out: tl.tensor,
    eps: tl.tensor,
    of_q: Heads,
    of_k: Heads,
    tables: Tables,
    parts: tl.tensor,
    HEADS: tl.constexpr,
    HALF: tl.constexpr,
    PADDED_HALF: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """A program takes `HEADS` of one token's heads, of which K's follow Q's."""
    number, part = divide(tl.program_id(0), parts)
    token, cols = number.to(tl.int64), tl.arange(0, PADDED_HALF)[None, :]
    heads = (part * HEADS + tl.arange(0, HEADS)).to(tl.int64)[:, None]
    is_q, keys = heads < of_q.count, heads - of_q.count
    in_q, in_k = is_q & (cols < HALF), (keys >= 0) & (keys < of_k.count) & (cols < HALF)
    await_inputs(DEPENDENT, "before")
    queries = load_halves(q + token * of_q.token_stride + heads * of_q.stride + cols, in_q, HALF)
    others = load_halves(k + token * of_k.token_stride + keys * of_k.stride + cols, in_k, HALF)
    first, second = tl.where(is_q, queries[0], others[0]), tl.where(is_q, queries[1], others[1])
    row = token
    if positions is not None:
        row = tl.load(positions + token * tables.position_stride).to(tl.int64)
    known = cols < tl.where((row >= 0) & (row < tables.rows), HALF, 0)
    cosines = load_halves(cos + row * tables.cos_stride + cols, known, tables.apart)
    sines = load_halves(sin + row * tables.sin_stride + cols, known, tables.apart)
    if q_weight is not None:
        of_queries = load_halves(q_weight + cols, cols < HALF, HALF)
        of_keys = load_halves(k_weight + cols, cols < HALF, HALF)
        squares = tl.sum(first * first + second * second, 1, keep_dims=True)
        inverse = tl.rsqrt(squares / (2 * HALF) + eps)
        first *= inverse * tl.where(is_q, of_queries[0], of_keys[0])
        second *= inverse * tl.where(is_q, of_queries[1], of_keys[1])
    first = tl.where(known, first, float("nan"))
    turned = (first * cosines[0] - second * sines[0], second * cosines[1] + first * sines[1])
    q_out += (token * of_q.count + heads) * (2 * HALF) + cols
    k_out += (token * of_k.count + keys) * (2 * HALF) + cols
    for i in tl.static_range(2):
        tl.store(q_out + i * HALF, narrow(turned[i], q_out.dtype.element_ty), in_q)
        tl.store(k_out + i * HALF, narrow(turned[i], k_out.dtype.element_ty), in_k)
