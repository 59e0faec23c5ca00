"""The pairs of a token and an expert, and what multiplies a token's row on its way to one."""

from typing import NamedTuple

import triton
import triton.language as tl

from tilewright.device.arguments import Strides
from tilewright.runtime.triton.interpreter import widen


class Pairs(NamedTuple):
    """Pair `p` is slot `p % top_k` of token `p // top_k`."""

    count: tl.tensor
    top_k: tl.tensor
    stretch: tl.tensor  # of each program
    experts: tl.tensor
    ids: Strides
    weights: Strides
    map_size: tl.tensor
    map_stride: tl.tensor


@triton.jit
def load_pairs(pointer: tl.tensor, strides: Strides, pairs: Pairs, at: tl.tensor) -> tl.tensor:
    token, slot = (at // pairs.top_k).to(tl.int64), (at % pairs.top_k).to(tl.int64)
    return tl.load(pointer + token * strides.row + slot * strides.col, at < pairs.count, -1)


@triton.jit
def experts_of(ids: tl.tensor, expert_map: tl.tensor, pairs: Pairs, at: tl.tensor) -> tl.tensor:
    """With -1 where a pair has none."""
    found = load_pairs(ids, pairs.ids, pairs, at)
    if expert_map is not None:
        known = (found >= 0) & (found < pairs.map_size)
        found = tl.load(expert_map + found.to(tl.int64) * pairs.map_stride, known, -1)
    return tl.where((found >= 0) & (found < pairs.experts), found, -1).to(tl.int32)


class Factors(NamedTuple):
    """What multiplies a token's row on its way to one expert. Either may be None."""

    smooth: tl.tensor
    weights: tl.tensor
    ids: tl.tensor
    expert_map: tl.tensor
    smooth_strides: Strides
    pairs: Pairs


@triton.jit
def multiplied(
    values: tl.tensor, f: Factors, at: tl.tensor, cols: tl.tensor, inside: tl.tensor
) -> tl.tensor:
    """`values` are these `cols` of the pairs `at`."""
    if f.smooth is not None:
        experts = tl.maximum(experts_of(f.ids, f.expert_map, f.pairs, at), 0).to(tl.int64)
        offsets = experts * f.smooth_strides.row + cols.to(tl.int64) * f.smooth_strides.col
        values *= widen(tl.load(f.smooth + offsets, inside, 0.0))
    if f.weights is not None:
        values *= widen(load_pairs(f.weights, f.pairs.weights, f.pairs, at))
    return values
