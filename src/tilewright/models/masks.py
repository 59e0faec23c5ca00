"""Reads a dense attention mask as the lengths, left padding and window that our kernel takes."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

Reach = dict[str, Any]  # arguments of `attention_with_kvcache`

_read = WeakIdKeyDictionary()  # for each mask, a reading and the layers that have asked for it


def _visible(mask: Tensor) -> tuple[Tensor, list[Tensor]]:
    """`[batch, queries, keys]`, and for a mask that is added, whether it does nothing but hide."""
    rows = mask[:, 0]
    if mask.dtype == torch.bool:
        return rows, []
    visible = rows == 0
    return visible, [(visible | (rows <= torch.finfo(mask.dtype).min)).all()]


def spans_of(mask: Tensor) -> Tensor | None:
    """On the host, each query's first key and its end. None unless it sees all between them."""
    visible, facts = _visible(mask)
    keys, marks = torch.arange(mask.shape[-1], device=mask.device), visible.view(torch.uint8)
    begin, end = marks.argmax(-1), (len(keys) - marks.flip(-1).argmax(-1)) * visible.any(-1)
    facts.append((visible == (keys >= begin[..., None]) & (keys < end[..., None])).all())
    spans = torch.stack([begin, end]).where(torch.stack(facts).all(), -1).cpu()
    return spans if spans.min() >= 0 else None


def reach_of(mask: Tensor, batch: int, queries: int) -> Reach | None:
    """None unless the kernel would see exactly what `mask [batch, 1, queries, keys]` shows.

    It guesses, builds the mask that the guess means, and compares. That waits for the device.
    """
    visible, hiding = _visible(mask)
    keys = torch.arange(mask.shape[-1], dtype=torch.int32, device=mask.device)
    seen = visible.any(1)
    end = (seen * (keys + 1)).amax(1)
    begin = keys.where(seen, end[:, None]).amin(1)
    held = ((keys >= begin[:, None]) & (keys < end[:, None]))[:, None]
    places = end[:, None, None] + torch.arange(-queries, 0, device=mask.device)[:, None]
    # The last query stands at the last key, so no query sees more keys than it does.
    window = visible[:, -1].sum(1).amax()
    band = held & (keys <= places) & (keys > places - window)
    facts = [(visible == held).all(), (visible == band).all(), window, *hiding]
    whole, banded, width, *only_hides = torch.stack(facts).tolist()
    if not (whole or banded) or not all(only_hides):
        return None
    reach = {"cache_seqlens": end.expand(batch), "cache_leftpad": begin.expand(batch)}
    return reach if whole else reach | {"causal": True, "window_size": (width - 1, 0)}


def shared_reading(
    read: Callable[..., Any], mask: Tensor, batch: int, queries: int, layer: torch.nn.Module
) -> Any:
    """`read(mask, batch, queries)`, which the layers of one pass share.

    One that asks again starts the next pass, by when the mask may have been changed in place.
    """
    question, reading, asked = _read.get(mask, (None, None, set()))
    if question != (read, batch, queries) or id(layer) in asked:
        reading, asked = read(mask, batch, queries), set()
        _read[mask] = ((read, batch, queries), reading, asked)
    asked.add(id(layer))
    return reading
