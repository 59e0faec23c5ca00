"""What both kernels do with a tile of scores. Its rows are queries in one, keys in the other."""

from typing import NamedTuple

import triton
import triton.language as tl

from tilewright.device.softmax import LOG2_E, tanh
from tilewright.ops.attention.portable.arguments import Call
from tilewright.runtime.triton.interpreter import dot, narrow


class Band(NamedTuple):
    """A row meets the columns `[begin, stop)`, and stands at the column `own`."""

    own: tl.tensor
    begin: tl.tensor
    stop: tl.tensor


class Blocks(NamedTuple):
    """Those of a tile's columns. The clear ones need no mask, and lie between the edges."""

    first: tl.tensor
    edges: tl.tensor  # before and after the clear ones, in all
    first_clear: tl.tensor
    clears: tl.tensor


@triton.jit
def blocks_of(top: Band, bottom: Band, SIZE: tl.constexpr) -> Blocks:
    """From the bands of a tile's first and last rows."""
    first = top.begin // SIZE
    end = tl.maximum(tl.cdiv(tl.maximum(bottom.stop, 0), SIZE), first)
    first_clear = tl.minimum(tl.cdiv(bottom.begin, SIZE), end)
    clears = tl.maximum(tl.maximum(top.stop, 0) // SIZE - first_clear, 0)
    return Blocks(first, end - first - clears, first_clear, clears)


@triton.jit
def block_at(blocks: Blocks, index: tl.tensor, EDGE: tl.constexpr) -> tl.tensor:
    """Both edges share one loop, which steps over the clear blocks."""
    if EDGE:
        block = blocks.first + index
        block += tl.where(block < blocks.first_clear, 0, blocks.clears)
    else:
        block = blocks.first_clear + index
    return block


@triton.jit
def _counted_from(first: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """A thread's columns share bits 1 and 2. With those apart, the rest are constants."""
    column = tl.arange(0, SIZE)[None, :]
    return first[:, None] + (column & 6) + (column & -7)


@triton.jit
def probabilities(
    call: Call,
    scores: tl.tensor,
    shifts: tl.tensor,
    slopes: tl.tensor | None,
    band: Band,
    first_column: tl.tensor,
    EDGE: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """The forward pass's, and the same times the soft cap's derivative."""
    SIZE: tl.constexpr = scores.shape[1]
    if call.scoring.cap is not None:
        capped = tanh(scores * (call.scoring.scale / call.scoring.cap))
        logits = capped * (call.scoring.cap * LOG2_E) - shifts
    else:
        logits = scores * (call.scoring.scale * LOG2_E) - shifts
    if slopes is not None:
        distance = tl.abs(_counted_from(first_column - band.own, SIZE))
        logits -= slopes * LOG2_E * distance.to(tl.float32)
    probs = tl.exp2(logits)
    if EDGE:  # Unsigned, a column before the band lies far after it.
        within = _counted_from(first_column - band.begin, SIZE).to(tl.uint32)
        width = tl.maximum(band.stop - band.begin, 0).to(tl.uint32)
        probs = tl.where(within < width[:, None], probs, 0.0)
    sloped = probs
    if call.scoring.cap is not None:
        sloped = probs * (1 - capped * capped)
    return probs, sloped


@triton.jit
def dots_of(call: Call, rows: tl.tuple, columns: tl.tuple) -> tl.tensor:
    """Of each head of `rows` with each of `columns`. Both come in parts."""
    dots = tl.zeros([rows[0].shape[0], columns[0].shape[0]], tl.float32)
    for i in tl.static_range(len(rows)):
        dots = dot(rows[i], tl.trans(columns[i]), dots, call.scoring.precision)
    return dots


@triton.jit
def weighed_into(call: Call, sums: tl.tuple, weights: tl.tensor, heads: tl.tuple) -> tl.tuple:
    """`sums + weights @ heads`, part by part."""
    narrowed = narrow(weights, heads[0].dtype)
    added: tl.tuple = ()
    for i in tl.static_range(len(heads)):
        added += (dot(narrowed, heads[i], sums[i], call.scoring.precision),)
    return added
