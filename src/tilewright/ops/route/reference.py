"""Routing in plain PyTorch."""

import torch
from torch import Tensor

from tilewright.ops.route.plan import Routing


def _best_first(choice: Tensor, allowed: Tensor | None = None) -> Tensor:
    """Each row's order. Ties keep theirs, and NaNs come last of those that are allowed."""
    order = choice.nan_to_num(-torch.inf, torch.inf, -torch.inf).argsort(
        stable=True, descending=True
    )
    rank = choice.isnan().int() + (0 if allowed is None else 2 * ~allowed)
    return order.gather(1, rank.gather(1, order).argsort(stable=True))


def route(logits: Tensor, bias: Tensor | None, how: Routing, scale: float) -> tuple[Tensor, Tensor]:
    x = logits.detach().float()
    scores = x.sigmoid() if how.sigmoid else x.softmax(1)
    choice, allowed = x if bias is None else scores + bias.detach(), None
    if how.top_groups < how.groups:
        members = choice.masked_fill(choice.isnan(), -torch.inf).unflatten(1, (how.groups, -1))
        counted = 1 if bias is None else min(how.group_size, 2)
        kept = _best_first(members.topk(counted).values.sum(2)).argsort() < how.top_groups
        allowed = kept.repeat_interleave(how.group_size, 1)
    ids = _best_first(choice, allowed)[:, : how.top_k]
    weights = scores.gather(1, ids)
    if how.renormalize:
        weights = weights / (weights.sum(1, keepdim=True) + 1e-20)
    return weights * scale, ids.int()


def gradient(logits: Tensor, ids: Tensor, grad: Tensor, how: Routing, scale: float) -> Tensor:
    x, chosen, given = logits.float(), ids.long().clamp(min=0), grad * scale
    scores = x.sigmoid() if how.sigmoid else x.softmax(1)
    found = scores.gather(1, chosen)
    if how.renormalize:
        found = found / (found.sum(1, keepdim=True) + 1e-20)
        given = given - (given * found).sum(1, keepdim=True)
    total = torch.zeros_like(x).scatter(1, chosen, given * found)
    if how.sigmoid:
        total = total * (-x).sigmoid()
    elif not how.renormalize:
        total = total - scores * total.sum(1, keepdim=True)
    return total.where(ids[:, :1] >= 0, 0)
