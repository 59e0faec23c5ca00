"""The main loop of both attention kernels: an online softmax over blocks of keys."""

import triton
import triton.language as tl

from tilewright.kernels.interpreter import bound, dot, narrow, widen
from tilewright.kernels.portable.attention.arguments import Call
from tilewright.kernels.portable.attention.cache import read, scale_of
from tilewright.kernels.portable.attention.queries import LOG2_E, NO_PEAK, Sums, Tile, rows_of
from tilewright.planning.attention.problem import Tensors


@triton.jit
def seen_by(call: Call, tile: Tile, token: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The half-open range of keys that a query sees. The last query stands at the last key."""
    position = tile.sequence.end - tile.sequence.queries + token
    begin = tl.maximum(position - call.scoring.left, tile.sequence.begin)
    return begin, tl.minimum(position + call.scoring.right + 1, tile.sequence.stop)


@triton.jit
def tokens_of(call: Call, tile: Tile, ROWS: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The first and the last."""
    last = tl.minimum((tile.first_row + ROWS - 1) // call.group, tile.sequence.queries - 1)
    return tile.first_row // call.group, last


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    """Near zero the exponential cancels, and a large cap would magnify that."""
    square = x * x
    series = x + x * square * (
        -1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835)))
    )
    return tl.where(square < 0.0625, series, 1 - 2 / (tl.exp2(x * (2 * LOG2_E)) + 1))


@triton.jit
def _slopes_of(at: Tensors, call: Call, tile: Tile, ROWS: tl.constexpr) -> tl.tensor:
    row = at.slopes + tile.sequence.number.to(tl.int64) * call.strides.slopes[0]
    return widen(
        tl.load(row + rows_of(call, tile, ROWS).head.to(tl.int64) * call.strides.slopes[1])
    )


@triton.jit
def attend(
    at: Tensors,
    call: Call,
    tile: Tile,
    q: tl.tensor,
    blocks: tl.tuple,
    spoiled: tl.tensor,
    KEYS: tl.constexpr,
) -> Sums:
    """The sums of the tile's rotated `q` over a half-open range of blocks. NaN, if `spoiled`."""
    ROWS: tl.constexpr = q.shape[0]
    # With few rows the warps lie along the keys, and a sum over those would cost a barrier a step.
    SUM_LAST: tl.constexpr = ROWS < 64
    token = rows_of(call, tile, ROWS).token[:, None]
    first_token, last_token = tokens_of(call, tile, ROWS)
    clear_begin, clear_stop = (
        seen_by(call, tile, last_token)[0],
        seen_by(call, tile, first_token)[1],
    )
    scale = (
        scale_of(at.k_scale, call.strides.k_scale, call.cache.k_scale, tile.kv_head)
        * call.scoring.scale
    )
    to_base_2 = scale * LOG2_E if call.scoring.plain else LOG2_E
    if at.slopes is not None:
        slopes = _slopes_of(at, call, tile, ROWS)[:, None]
    peak = tl.full([ROWS], NO_PEAK, tl.float32)
    weight = tl.zeros([ROWS, KEYS] if SUM_LAST else [ROWS], tl.float32)
    mix = tl.zeros([ROWS, call.value.width], tl.float32)
    # In a `while`, Triton 3.9 knows no alignment inside a loop that does not count from a constant.
    for step in range(bound(blocks[1] - blocks[0])):
        block = blocks[0] + step
        k, v = read(at, call, tile.sequence, tile.kv_head, block, KEYS)
        scores = dot(q, tl.trans(k), tl.zeros([ROWS, KEYS], tl.float32), call.scoring.precision)
        key = tl.arange(0, KEYS)[None, :]
        if call.scoring.cap is not None:
            scores = _tanh(scores * (scale / call.scoring.cap)) * call.scoring.cap
        elif not call.scoring.plain:
            scores *= scale
        if at.slopes is not None:
            ahead = tile.sequence.end - tile.sequence.queries - block * KEYS + token - key
            scores -= slopes * tl.abs(ahead).to(tl.float32)
        # A branch, since a loop of their own for the edges would have to fill the pipeline again.
        if (block * KEYS < clear_begin) | (block * KEYS + KEYS > clear_stop):
            begin, stop = seen_by(call, tile, token)
            seen = (key >= begin - block * KEYS) & (key < stop - block * KEYS)
            scores = tl.where(seen, scores, float("-inf"))
        higher = tl.maximum(peak, tl.max(scores, 1) * to_base_2)
        shares, fade = tl.exp2(scores * to_base_2 - higher[:, None]), tl.exp2(peak - higher)
        if SUM_LAST:
            weight = weight * fade[:, None] + shares
        else:
            weight = weight * fade + tl.sum(shares, 1)
        mix = dot(narrow(shares, q.dtype), v, mix * fade[:, None], call.scoring.precision)
        peak = higher
    if SUM_LAST:
        weight = tl.sum(weight, 1)
    return Sums(peak, weight + tl.where(spoiled, float("nan"), 0.0), mix)
