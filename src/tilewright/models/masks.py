"""Reads a dense attention mask as the lengths, left padding and window that our kernel takes."""

from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

Reach = dict[str, Any]  # arguments of `attention_with_kvcache`

_read = WeakIdKeyDictionary()  # for each mask, its reach and the layers that have asked for it


def _reach(mask: Tensor, batch: int, queries: int) -> Reach | None:
    """It guesses, builds the mask that the guess means, and compares. That waits for the device."""
    rows = mask[:, 0]
    visible = rows if mask.dtype == torch.bool else rows == 0
    keys = torch.arange(mask.shape[-1], dtype=torch.int32, device=mask.device)
    seen = visible.any(1)
    end = (seen * (keys + 1)).amax(1)
    begin = keys.where(seen, end[:, None]).amin(1)
    held = ((keys >= begin[:, None]) & (keys < end[:, None]))[:, None]
    places = end[:, None, None] + torch.arange(-queries, 0, device=mask.device)[:, None]
    # The last query stands at the last key, so no query sees more keys than it does.
    window = visible[:, -1].sum(1).amax()
    band = held & (keys <= places) & (keys > places - window)
    facts = [(visible == held).all(), (visible == band).all(), window]
    if mask.dtype != torch.bool:
        facts.append((visible | (rows <= torch.finfo(mask.dtype).min)).all())
    whole, banded, width, *only_hides = torch.stack(facts).tolist()
    if not (whole or banded) or not all(only_hides):
        return None
    reach = {"cache_seqlens": end.expand(batch), "cache_leftpad": begin.expand(batch)}
    return reach if whole else reach | {"causal": True, "window_size": (width - 1, 0)}


def reach_of(mask: Tensor, batch: int, queries: int, layer: torch.nn.Module) -> Reach | None:
    """None unless the kernel would see exactly what `mask [batch, 1, queries, keys]` shows.

    The layers of one pass share a reading. One that asks again starts the next pass, by when the
    mask may have been changed in place.
    """
    sizes, reach, asked = _read.get(mask, (None, None, set()))
    if sizes != (batch, queries) or id(layer) in asked:
        reach, asked = _reach(mask, batch, queries), set()
        _read[mask] = ((batch, queries), reach, asked)
    asked.add(id(layer))
    return reach
