"""The main loop of both attention kernels: an online softmax over blocks of keys."""

import triton
import triton.language as tl

from tilewright.device.pdl import let_next_start
from tilewright.device.softmax import LOG2_E, NO_MAX, tanh
from tilewright.ops.attention.plan.problem import Tensors
from tilewright.ops.attention.portable.arguments import Call
from tilewright.ops.attention.portable.cache import read, scale_of
from tilewright.ops.attention.portable.queries import Softmax, Tile, rows_of
from tilewright.runtime.triton.interpreter import bound, dot, narrow, widen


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
def _slopes_of(at: Tensors, call: Call, tile: Tile, ROWS: tl.constexpr) -> tl.tensor:
    row = at.slopes + tile.sequence.number.to(tl.int64) * call.strides.slopes[0]
    return widen(
        tl.load(row + rows_of(call, tile, ROWS).head.to(tl.int64) * call.strides.slopes[1])
    )


@triton.jit
def _biased(
    call: Call,
    tile: Tile,
    scores: tl.tensor,
    scale: tl.tensor,
    slopes: tl.tensor | None,
    first_key: tl.tensor,
) -> tl.tensor:
    """The logits, where those are more than a multiple of the scores."""
    if call.scoring.cap is not None:
        logits = tanh(scores * (scale / call.scoring.cap)) * call.scoring.cap
    else:
        logits = scores * scale
    if slopes is not None:
        token = rows_of(call, tile, scores.shape[0]).token
        position = tile.sequence.end - tile.sequence.queries + token - first_key
        distance = tl.abs(position[:, None] - tl.arange(0, scores.shape[1])[None, :])
        logits -= slopes[:, None] * distance.to(tl.float32)
    return logits


@triton.jit
def _allowed(at: Tensors, call: Call, tile: Tile, key: tl.tensor, ROWS: tl.constexpr) -> tl.tensor:
    """Whether `at.mask` lets each row see each key. It speaks only of a sequence's last keys."""
    sequence, rows = tile.sequence, rows_of(call, tile, ROWS)
    draft = key - (sequence.end - sequence.queries)
    starts = at.mask + sequence.number.to(tl.int64) * call.strides.mask[0]
    starts += rows.token.to(tl.int64)[:, None] * call.strides.mask[1]
    listed = rows.live[:, None] & (draft >= 0) & (draft < sequence.queries)
    return tl.load(starts + draft.to(tl.int64) * call.strides.mask[2], listed, 1)


@triton.jit
def _masked(
    at: Tensors, call: Call, tile: Tile, scores: tl.tensor, first_key: tl.tensor
) -> tl.tensor:
    """Only blocks at an edge pay. A loop of their own would have to fill the pipeline again."""
    ROWS: tl.constexpr = scores.shape[0]
    KEYS: tl.constexpr = scores.shape[1]
    first, last = tokens_of(call, tile, ROWS)
    clear_begin, clear_stop = seen_by(call, tile, last)[0], seen_by(call, tile, first)[1]
    if at.mask is not None:
        clear_stop = tl.minimum(clear_stop, tile.sequence.end - tile.sequence.queries)
    masked, at_edge = scores, (first_key < clear_begin) | (first_key + KEYS > clear_stop)
    if at_edge:
        begin, stop = seen_by(call, tile, rows_of(call, tile, ROWS).token[:, None])
        # A thread's keys all have the same bits 1 and 2. With those apart, the rest are constants,
        # and take no registers. Unsigned, a key before the range lies far after it.
        key = tl.arange(0, KEYS)[None, :]
        within = (first_key - begin + (key & 6) + (key & -7)).to(tl.uint32)
        masked = tl.where(within < tl.maximum(stop - begin, 0).to(tl.uint32), scores, float("-inf"))
        if at.mask is not None:
            allowed = _allowed(at, call, tile, first_key + key, ROWS)
            masked = tl.where(allowed, masked, float("-inf"))
    # This costs nothing. Triton gives two products one layout only if it sees one feed the other.
    return tl.where(at_edge, masked, scores)


@triton.jit
def _in_float16(q: tl.tuple) -> tuple[tl.tuple, tl.tensor]:
    """Bfloat16 rows, each moved to the top of float16's range, and the factors that undo that."""
    largest = tl.zeros([q[0].shape[0]], tl.float32)
    for i in tl.static_range(len(q)):
        largest = tl.maximum(largest, tl.max(tl.abs(widen(q[i])), 1))
    exponent = tl.minimum(tl.maximum(largest.to(tl.int32, bitcast=True) >> 23, 15), 254)[:, None]
    factor = ((268 - exponent) << 23).to(tl.float32, bitcast=True)
    undone = ((exponent - 14) << 23).to(tl.float32, bitcast=True)
    return [(widen(part) * factor).to(tl.float16) for part in q], undone


@triton.jit
def attend(
    at: Tensors,
    call: Call,
    tile: Tile,
    q: tl.tuple,
    blocks: tl.tuple,
    spoiled: tl.tensor,
    KEYS: tl.constexpr,
    closing: tl.tensor | None = None,
) -> Softmax:
    """The sums of the tile's rotated `q` over a half-open range of blocks. NaN, if `spoiled`.

    With `closing` the blocks are read once, and from that step on the next kernel may start.
    """
    EVICT: tl.constexpr = "" if closing is None else "evict_first"
    ROWS: tl.constexpr = q[0].shape[0]
    PRECISION: tl.constexpr = call.scoring.precision
    # With few rows the warps lie along the keys, and a sum over those would cost a barrier a step.
    SUM_LAST: tl.constexpr = ROWS < 64
    # Codes become float16 in a fifth of the instructions that bfloat16 takes.
    MOVED: tl.constexpr = call.cache.format is not None and q[0].dtype == tl.bfloat16
    if MOVED:
        q, undone = _in_float16(q)
    scale = call.scoring.scale * scale_of(
        at.k_scale, call.strides.k_scale, call.cache.k_scale, tile.kv_head
    )
    to_base_2 = scale * LOG2_E if call.scoring.plain else LOG2_E
    slopes = None if at.slopes is None else _slopes_of(at, call, tile, ROWS)
    row_max = tl.full([ROWS], NO_MAX, tl.float32)
    row_sum = tl.zeros([ROWS, KEYS] if SUM_LAST else [ROWS], tl.float32)
    acc = tl.zeros([ROWS, call.value.width], tl.float32)
    # In a `while`, Triton 3.9 knows no alignment inside a loop that does not count from a constant.
    for step in range(bound(blocks[1] - blocks[0])):
        block = blocks[0] + step
        k, v = read(at, call, tile.sequence, tile.kv_head, block, KEYS, q[0].dtype, EVICT)
        if closing is not None:
            let_next_start(step >= closing)
        scores = tl.zeros([ROWS, KEYS], tl.float32)
        for i in tl.static_range(len(q)):
            scores = dot(q[i], tl.trans(k[i]), scores, PRECISION)
        if MOVED:
            scores *= undone
        if not call.scoring.plain:
            scores = _biased(call, tile, scores, scale, slopes, block * KEYS)
        scores = _masked(at, call, tile, scores, block * KEYS)
        new_max = tl.maximum(row_max, tl.max(scores, 1) * to_base_2)
        probs, rescale = tl.exp2(scores * to_base_2 - new_max[:, None]), tl.exp2(row_max - new_max)
        row_max = new_max
        row_sum = (
            row_sum * rescale[:, None] + probs if SUM_LAST else row_sum * rescale + tl.sum(probs, 1)
        )
        acc = dot(narrow(probs, v.dtype), v, acc * rescale[:, None], PRECISION)
    if SUM_LAST:
        row_sum = tl.sum(row_sum, 1)
    return Softmax(row_max, row_sum + tl.where(spoiled, float("nan"), 0.0), acc)
