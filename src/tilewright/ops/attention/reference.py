"""Appending and attention in plain PyTorch. It sees the lengths, so it raises for bad ones."""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from tilewright.formats.numbers import encode
from tilewright.ops.attention.arguments import names_of
from tilewright.ops.attention.plan.problem import Problem, Tensors

QUERIES_AT_ONCE = 128
Slots = tuple[Tensor, Tensor]  # pages and rows


class Sequence(NamedTuple):
    number: int
    tokens: tuple[int | slice, ...]  # indexes q, k and v
    queries: int
    begin: int  # the first key that a query sees
    end: int
    seen: Slots  # of keys `[begin, end)`
    written: Slots  # of the new keys that are no padding
    key_positions: Tensor  # or -1 for padding
    query_positions: Tensor
    kept: Tensor | slice = slice(None)  # which new keys are written


def _arange(*ends: int) -> Tensor:
    return torch.arange(*ends, device="cpu")  # whatever PyTorch's default device is


def _check_range(what: str, values: Tensor, limit: int) -> None:
    outside = values[(values < 0) | (values >= limit)]
    if len(outside):
        raise ValueError(f"{what} {outside[0]}: want 0 to {limit - 1}")


def _slots(problem: Problem, t: Tensors, number: int, first: int, begin: int, end: int) -> Slots:
    if end > problem.capacity:
        came = f"cache_seqlens[{number}] with its new tokens is {end}"
        raise ValueError(f"{came}: want at most the {problem.capacity} that the cache holds")
    keys = _arange(min(begin, end), end)
    if t.table is not None:
        pages = t.table[number, keys // problem.page_rows].long()
        _check_range(f"block_table[{number}] has page", pages, problem.pages)
        return pages, keys % problem.page_rows
    if problem.cacheless and problem.packed:
        return torch.zeros_like(keys), first + keys
    pages = torch.full_like(keys, number if t.cache_rows is None else int(t.cache_rows[number]))
    _check_range(f"cache_batch_idx[{number}] is", pages, problem.pages)
    return pages, keys


def _spans(name: str, starts: Tensor, tokens: int, longest: int) -> list[tuple[int, int]]:
    spans = list(pairwise(starts.tolist()))
    for first, end in spans:
        if not 0 <= first <= end <= min(tokens, first + longest):
            wanted = f"it to rise within 0 to {tokens}, by at most {longest} a step"
            raise ValueError(f"{name} goes from {first} to {end}: want {wanted}")
    return spans


def sequences_of(problem: Problem, t: Tensors, length: int) -> Iterator[Sequence]:
    names, spans = names_of(problem.options), [(0, problem.rows)] * problem.batch
    if t.starts is not None:
        spans = _spans(names.starts, t.starts, problem.rows, problem.queries)
    key_spans = spans
    if t.key_starts is not None:
        key_spans = _spans(names.key_starts, t.key_starts, problem.pages, problem.new)
    for number, (span, (first, last)) in enumerate(zip(spans, key_spans, strict=True)):
        tokens = (slice(*span),) if problem.packed else (number,)
        queries, new = min(problem.queries, span[1] - span[0]), min(problem.new, last - first)
        past = length if t.lengths is None else int(t.lengths[number])
        if past < 0 or not queries + new:
            continue
        leftpad = 0 if t.leftpad is None else int(t.leftpad[number])
        if leftpad < 0:
            raise ValueError(f"cache_leftpad[{number}] is {leftpad}: want 0 or more")
        end = past + new
        begin = (
            max(leftpad, end - queries - problem.options.reach[0])
            if problem.options.attends
            else end
        )
        seen, written = (_slots(problem, t, number, first, start, end) for start in (begin, past))
        positions = (past + _arange(new), past + _arange(queries) * problem.options.query_step)
        if t.positions is not None:
            positions = (t.positions[tokens], t.positions[tokens][:queries])
        if problem.pairs:
            _check_range("rotary_cos has no row", torch.cat(positions), problem.rotary_positions)
        yield Sequence(number, tokens, queries, begin, end, seen, written, *positions)


def _mapped(problem: Problem, t: Tensors) -> Sequence:
    """All tokens as one sequence, where `slot_mapping` places them."""
    kept = t.slots >= 0
    slots, positions = t.slots[kept].long(), t.slots if t.positions is None else t.positions
    _check_range("slot_mapping has slot", slots, problem.pages * problem.page_rows)
    if problem.pairs:
        _check_range("rotary_cos has no row", positions[kept], problem.rotary_positions)
    written = (slots // problem.page_rows, slots % problem.page_rows)
    return Sequence(
        0, (slice(None),), len(kept), 0, 0, written, written, positions, positions, kept
    )


def _rotated(problem: Problem, t: Tensors, heads: Tensor, positions: Tensor) -> Tensor:
    """`[tokens, heads, D]` as float32. Padding, which has no row in the tables, gives zeros."""
    x, pairs = heads.to(torch.float32, copy=True), problem.pairs
    if not pairs:
        return x
    known = (positions >= 0) & (positions < problem.rotary_positions)
    cos, sin = (table[positions * known, None].float() for table in (t.cos, t.sin))
    a, b = x[..., :pairs], x[..., pairs : 2 * pairs]
    if problem.options.interleaved:
        a, b = x[..., 0 : 2 * pairs : 2], x[..., 1 : 2 * pairs : 2]
    a[...], b[...] = a * cos - b * sin, b * cos + a * sin
    return x.where(known[:, None, None], 0)


def _caches(problem: Problem, t: Tensors) -> Iterator[tuple[Tensor, Tensor]]:
    """Each as `[pages, rows, heads, D]`, with its scale."""
    numbers = (problem.options.k_scale, problem.options.v_scale)
    for cache, scales, number in zip(
        (t.k_cache, t.v_cache), (t.k_scale, t.v_scale), numbers, strict=True
    ):
        scale = cache.new_tensor(number, dtype=torch.float32) if scales is None else scales.float()
        yield cache if cache.dim() == 4 else cache[None], scale.reshape(-1, 1)


def _append(problem: Problem, t: Tensors, sequence: Sequence) -> None:
    k = _rotated(problem, t, t.k[sequence.tokens], sequence.key_positions)
    news = (k,) if problem.latent else (k, t.v[sequence.tokens])
    for (cache, scale), new in zip(_caches(problem, t), news, strict=False):
        new = new[sequence.kept]
        cache[sequence.written] = (
            encode(new.float() / scale, problem.format) if problem.format else new.to(cache.dtype)
        )


def logits_of(
    problem: Problem, t: Tensors, sequence: Sequence, scores: Tensor, rank: Tensor
) -> Tensor:
    """`[heads, queries, keys]`, for the queries at `rank` in their sequence."""
    logits, cap = scores * problem.softmax_scale, problem.options.softcap
    if cap:
        logits = (logits / cap).tanh() * cap
    keys = sequence.begin + _arange(scores.shape[-1])
    ahead = keys - (sequence.end - sequence.queries + rank)[:, None]
    if t.slopes is not None:
        slopes = t.slopes.expand(problem.batch, -1)[sequence.number]
        logits = logits - slopes.float()[:, None, None] * ahead.abs()
    left, right = problem.options.reach
    hidden = (ahead < -left) | (ahead > right)
    if t.mask is not None:
        draft = keys - (sequence.end - sequence.queries)
        mask = t.mask.expand(problem.batch, -1, -1)[sequence.number]
        hidden |= (draft >= 0) & ~mask[rank][:, draft.clamp(min=0)]
    return logits.masked_fill(hidden, -torch.inf)


def _attend(problem: Problem, t: Tensors, sequence: Sequence, q: Tensor) -> None:
    keys, values = (
        (cache[sequence.seen].float() * scale).transpose(0, 1)
        for cache, scale in _caches(problem, t)
    )
    for rank in _arange(sequence.queries).split(QUERIES_AT_ONCE):
        grouped = q[rank].float().transpose(0, 1).unflatten(0, (problem.kv_heads, problem.group))
        scores = torch.einsum("hgqd,hkd->hgqk", grouped, keys).flatten(0, 1)
        logits = logits_of(problem, t, sequence, scores, rank)
        lse = logits.logsumexp(-1)
        if t.sinks is not None:
            lse = lse.logaddexp(t.sinks.float()[:, None])
        shares = (logits - lse.where(lse != -torch.inf, 0)[..., None]).exp()
        out = torch.einsum("hgqk,hkd->qhgd", shares.unflatten(0, grouped.shape[:2]), values)
        t.out[sequence.tokens][rank] = out.flatten(1, 2).to(q.dtype)
        if t.lse is not None:
            t.lse.mT[sequence.tokens][rank] = lse.T


@torch.autocast("cpu", enabled=False)
def run(problem: Problem, t: Tensors, length: int) -> None:
    """All sequences are checked before any is written."""
    sequences = list(sequences_of(problem, t, length)) if t.slots is None else [_mapped(problem, t)]
    if t.out is not None:
        t.out.zero_()
    if t.lse is not None:
        t.lse.mT[...] = -torch.inf if t.sinks is None else t.sinks
    for sequence in sequences if t.k is not None else ():
        _append(problem, t, sequence)
    for sequence in sequences if t.q is not None else ():
        q = _rotated(problem, t, t.q[sequence.tokens], sequence.query_positions).to(t.q.dtype)
        if problem.options.attends:
            _attend(problem, t, sequence, q)
        else:
            t.out[sequence.tokens] = q
