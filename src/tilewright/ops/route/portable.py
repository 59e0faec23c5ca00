"""Routing: each token's scores, and its best experts."""

import triton
import triton.language as tl

from tilewright.device.arguments import Strides
from tilewright.device.pdl import await_inputs
from tilewright.runtime.triton.interpreter import narrow, widen

TAKEN = tl.constexpr(-(2**31))  # the key of what may not be chosen; a NaN's is just above it


@triton.jit
def key_of(x: tl.tensor) -> tl.tensor:
    """An integer that orders as `x` does."""
    bits = tl.where(x == 0, 0.0, x).to(tl.int32, bitcast=True)
    return tl.where(x == x, bits ^ (bits >> 31 & 0x7FFFFFFF), TAKEN + 1)


@triton.jit
def scores_of(some: tl.tensor, logits: tl.tensor, SIGMOID: tl.constexpr) -> tl.tensor:
    """Of `some` of each row's `logits`."""
    if SIGMOID:
        return 1.0 / (1.0 + tl.exp(-some))
    else:
        top = tl.max(logits, 1, keep_dims=True)
        return tl.exp(some - top) / tl.sum(tl.exp(logits - top), 1, keep_dims=True)


@triton.jit
def first_best(keys: tl.tensor, numbers: tl.tensor) -> tl.tensor:
    """In each row, the lowest of the `numbers` that have the largest key."""
    best = tl.max(keys, 1, keep_dims=True)
    return tl.min(tl.where(keys == best, numbers, 2**30), 1, keep_dims=True)


@triton.jit
def in_best_groups(
    choice: tl.tensor,
    real: tl.tensor,
    GROUPS: tl.constexpr,
    TOP: tl.constexpr,
    BY_TWO: tl.constexpr,
) -> tl.tensor:
    """Whether each expert's group is one of the `TOP`. Groups are padded to `choice`'s width."""
    TOKENS: tl.constexpr = choice.shape[0]
    SIZE: tl.constexpr = choice.shape[1] // GROUPS
    members = tl.where(real & (choice == choice), choice, -float("inf")).reshape(
        TOKENS * GROUPS, SIZE
    )
    score = tl.max(members, 1, keep_dims=True)
    if BY_TWO:
        places = tl.arange(0, SIZE)[None, :]
        others = tl.where(places == first_best(members, places), -float("inf"), members)
        score += tl.max(others, 1, keep_dims=True)
    keys, numbers = key_of(score).reshape(TOKENS, GROUPS), tl.arange(0, GROUPS)[None, :]
    keys = tl.where(tl.max(real.to(tl.int32).reshape(1, GROUPS, SIZE), 2) > 0, keys, TAKEN)
    mine, theirs = keys[:, :, None], keys[:, None, :]
    ahead = (theirs > mine) | ((theirs == mine) & (numbers[:, None, :] < numbers[:, :, None]))
    kept = tl.sum(ahead.to(tl.int32), 2, keep_dims=True) < TOP
    return tl.broadcast_to(kept, (TOKENS, GROUPS, SIZE)).reshape(TOKENS, GROUPS * SIZE)


@triton.jit
def tilewright_route(
    logits: tl.tensor,
    bias: tl.tensor,
    padding: tl.tensor,
    weights: tl.tensor,
    ids: tl.tensor,
    scale: tl.tensor,
    count: tl.tensor,
    strides: Strides,
    bias_stride: tl.tensor,
    R: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """`R` is a `plan.Routing`."""
    await_inputs(DEPENDENT)
    TOKENS: tl.constexpr = R.tokens_each
    GROUPS: tl.constexpr = R.padded_groups
    SIZE: tl.constexpr = R.padded_size
    SLOTS: tl.constexpr = R.padded_top_k
    TOP_K: tl.constexpr = R.top_k
    tokens = (tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS))[:, None]
    places = tl.arange(0, GROUPS * SIZE)[None, :]
    experts = places // SIZE * R.group_size + places % SIZE
    real = (places // SIZE < R.groups) & (places % SIZE < R.group_size)
    logits += tokens * strides.row
    at = logits + experts.to(tl.int64) * strides.col
    x = tl.where(real, widen(tl.load(at, real & (tokens < count), 0.0)), -float("inf"))
    if padding is not None:
        skipped = tl.load(padding + tokens, tokens < count, 0) != 0
    choice = x  # Logits order as their scores do, and do not tie where those have saturated.
    if bias is not None:
        choice = scores_of(x, x, R.sigmoid)
        choice += widen(tl.load(bias + experts * bias_stride, real, 0.0))
    keys = tl.where(real, key_of(choice), TAKEN)
    if R.top_groups < R.groups:
        BY_TWO: tl.constexpr = bias is not None and R.group_size > 1
        keys = tl.where(in_best_groups(choice, real, GROUPS, R.top_groups, BY_TWO), keys, TAKEN)
    slots = tl.arange(0, SLOTS)[None, :]
    chosen = tl.zeros([TOKENS, SLOTS], tl.int32)
    for slot in range(TOP_K):
        best = first_best(keys, places)
        chosen, keys = tl.where(slots == slot, best, chosen), tl.where(places == best, TAKEN, keys)
    chosen, kept = chosen // SIZE * R.group_size + chosen % SIZE, (tokens < count) & (slots < TOP_K)
    # Reading their logits again is quicker than passing their scores round the warp.
    again = widen(tl.load(logits + chosen.to(tl.int64) * strides.col, tokens < count, 0.0))
    found = tl.where(slots < TOP_K, scores_of(again, x, R.sigmoid), 0.0)
    if R.renormalize:
        found /= tl.sum(found, 1, keep_dims=True) + 1e-20
    if padding is not None:
        chosen = tl.where(skipped, -1, chosen)
    tl.store(weights + tokens * TOP_K + slots, found * scale, kept)
    tl.store(ids + tokens * TOP_K + slots, chosen, kept)


@triton.jit
def tilewright_route_gradient(
    logits: tl.tensor,
    ids: tl.tensor,
    grad: tl.tensor,
    out: tl.tensor,
    scale: tl.tensor,
    count: tl.tensor,
    strides: Strides,
    R: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """That of the logits, from the weights' `grad`. A row of padding gets zeros."""
    await_inputs(DEPENDENT)
    TOKENS: tl.constexpr = R.tokens_each
    EXPERTS: tl.constexpr = R.padded_size
    SLOTS: tl.constexpr = R.padded_top_k
    TOP_K: tl.constexpr = R.top_k
    tokens = (tl.program_id(0).to(tl.int64) * TOKENS + tl.arange(0, TOKENS))[:, None]
    experts, slots = tl.arange(0, EXPERTS)[None, :], tl.arange(0, SLOTS)[None, :]
    real, kept = (tokens < count) & (experts < R.experts), (tokens < count) & (slots < TOP_K)
    logits += tokens * strides.row
    x = widen(tl.load(logits + experts.to(tl.int64) * strides.col, real, 0.0))
    x = tl.where(real, x, -float("inf"))
    chosen = tl.load(ids + tokens * TOP_K + slots, kept, -1)
    again = widen(tl.load(logits + chosen.to(tl.int64) * strides.col, chosen >= 0, 0.0))
    found = tl.where(chosen >= 0, scores_of(again, x, R.sigmoid), 0.0)
    given = tl.load(grad + tokens * TOP_K + slots, kept, 0.0) * scale
    if R.renormalize:
        found /= tl.sum(found, 1, keep_dims=True) + 1e-20
        given -= tl.sum(given * found, 1, keep_dims=True)
    of_logs = given * found  # the gradient of the chosen scores' logarithms
    total = tl.zeros([TOKENS, EXPERTS], tl.float32)
    for slot in range(TOP_K):
        expert = tl.sum(tl.where(slots == slot, chosen, 0), 1, keep_dims=True)
        value = tl.sum(tl.where(slots == slot, of_logs, 0.0), 1, keep_dims=True)
        total = tl.where(experts == expert, value, total)
    if R.sigmoid:
        total *= scores_of(-x, x, True)
    elif not R.renormalize:  # Otherwise the softmax's own sum cancels.
        total -= scores_of(x, x, False) * tl.sum(of_logs, 1, keep_dims=True)
    total = tl.where(tl.max(chosen, 1, keep_dims=True) >= 0, total, 0.0)
    tl.store(out + tokens * R.experts + experts, narrow(total, out.dtype.element_ty), real)
