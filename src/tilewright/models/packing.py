"""Reads a dense attention mask as packed sequences, for `attention`, which has gradients.

A batch's tokens stay where they are, laid end to end, and its padding is sequences with no keys or
no queries. Under a causal mask, padding on the right does see keys, and takes a second call.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewright.models.masks import spans_of
from tilewright.ops.attention.api import attention

Span = tuple[Tensor, Tensor]  # the first and the end of each of some ranges of tokens


class Trailing(NamedTuple):
    """The queries that follow their sequence's last key."""

    options: dict[str, Any]
    queries: Tensor  # some more than once
    kept: Tensor  # the first of each among those
    places: Tensor  # `queries[kept]`


class Packing(NamedTuple):
    options: dict[str, Any]  # of `attention`
    trailing: Trailing | None = None


def _runs(member: Tensor, joined: Tensor) -> Span:
    """Of the members, where each is in one run with the one before it if it is `joined`."""
    joined = joined & member & member.roll(1)
    joined[0] = False
    return (member & ~joined).nonzero()[:, 0], (member & ~joined.roll(-1)).nonzero()[:, 0] + 1


def _packed(queries: Span, keys: Span, device: torch.device) -> dict[str, Any]:
    """Before each sequence come two more: the queries that it skips, and the keys."""
    q = torch.stack([queries[0], queries[0], queries[1]], 1).flatten()
    k = torch.stack([keys[1].roll(1), keys[0], keys[1]], 1).flatten()
    k[0] = k[1]
    starts = torch.stack([q, k])
    starts = starts[:, starts.diff(prepend=starts[:, :1] - 1).any(0)]
    values = (*starts.to(device, torch.int32), *starts.diff().amax(1).tolist())
    names = ("cu_seqlens_q", "cu_seqlens_k", "max_seqlen_q", "max_seqlen_k")
    return dict(zip(names, values, strict=True))


def _trailing(
    firsts: Tensor, counts: Tensor, keys: Span, window: int | None, device: torch.device
) -> Trailing:
    """A window counts from the last query, so under one, all sequences get as many queries."""
    firsts, counts, first_keys, end_keys = (t[counts > 0] for t in (firsts, counts, *keys))
    most = int(counts.max())
    taken = counts if window is None else torch.full_like(counts, most)
    ends, owner = taken.cumsum(0), torch.repeat_interleave(taken)
    rank = torch.arange(len(owner), device="cpu") - (ends - taken)[owner]
    queries = (firsts[owner] + rank.minimum(counts[owner] - 1)).to(device)
    kept = (rank < counts[owner]).nonzero()[:, 0].to(device)
    options = _packed((ends - taken, ends), (first_keys, end_keys), device)
    options["window_size"] = (-1 if window is None else window - 1 - most, -1)
    return Trailing(options, queries, kept, queries[kept])


def _apart(keys: Span) -> bool:
    return len(keys[0]) > 0 and bool((keys[0][1:] >= keys[1][:-1]).all())


def packing_of(mask: Tensor, batch: int, queries: int) -> Packing | None:
    """None unless the kernel would see exactly what `mask [batch, 1, queries, keys]` shows."""
    if (spans := spans_of(mask)) is None:
        return None
    keys, rows = mask.shape[-1], torch.arange(batch, device="cpu")
    begin, end = ((t.expand(batch, queries) + rows[:, None] * keys).flatten() for t in spans)
    sees = begin < end

    def options_of(own: Span, seen: Span) -> dict[str, Any]:
        whole = (rows * queries, (rows + 1) * queries, rows * keys, (rows + 1) * keys)
        dense = all(map(torch.equal, (*own, *seen), whole))
        return {} if dense else _packed(own, seen, mask.device)

    own = _runs(sees, (begin == begin.roll(1)) & (end == end.roll(1)))
    if _apart(seen := (begin[own[0]], end[own[0]])):
        return Packing(options_of(own, seen))

    # Else it is causal. The guess is that a sequence goes on while its queries see their own keys.
    token = torch.arange(batch * queries, device="cpu")
    place = token + (token // queries + 1) * (keys - queries)
    own = _runs(sees & (end == place + 1), (begin < place) & (token % queries > 0))
    if not _apart(seen := (begin[own[0]], end[own[1] - 1])):
        return None
    token, place, begin, end = token[sees], place[sees], begin[sees], end[sees]
    owner, window = (
        torch.searchsorted(own[0], token, right=True) - 1,
        int((place - begin).max()) + 1,
    )
    trails, cut = token >= own[1][owner], begin > seen[0][owner]
    counts = owner[trails].clamp(min=0).bincount(minlength=len(own[0]))
    holds = (owner >= 0) & (token < (own[1] + counts)[owner])
    holds &= begin == seen[0][owner].maximum(place + 1 - window)
    if not (holds & (end == seen[1][owner].minimum(place + 1))).all():
        return None
    left = window - 1 if cut[~trails].any() else -1
    options = options_of(own, seen) | {"causal": True, "window_size": (left, 0)}
    if not trails.any():
        return Packing(options)
    reach = window if cut[trails].any() else None
    return Packing(options, _trailing(own[1], counts, seen, reach, mask.device))


def attend_packed(q: Tensor, k: Tensor, v: Tensor, packing: Packing, **scoring: Any) -> Tensor:
    """All are `[batch, tokens, heads, D]`."""
    if "cu_seqlens_q" not in packing.options:
        return attention(q, k, v, **packing.options, **scoring)
    outer, (q, k, v) = q.shape[:2], (t.flatten(0, 1) for t in (q, k, v))
    out = attention(q, k, v, **packing.options, **scoring)
    if (trailing := packing.trailing) is not None:
        rest = attention(q.index_select(0, trailing.queries), k, v, **trailing.options, **scoring)
        out = out.index_copy(0, trailing.places, rest.index_select(0, trailing.kept))
    return out.unflatten(0, outer)
