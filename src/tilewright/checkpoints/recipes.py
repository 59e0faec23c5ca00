"""Which weights to quantize as they are read, and how. `patch` decides, in a rehearsal."""

import logging
from typing import Any, NamedTuple

import torch

from tilewright.formats.quantized import Block, Quantized
from tilewright.models.patch import patch


class Recipe(NamedTuple):
    """For a plain weight `[..., N, K]`."""

    format: str
    block: Block
    symmetric: bool


def _muted(record: logging.LogRecord) -> bool:
    return False


def recipes_of(
    on_meta: torch.nn.Module, options: dict[str, Any], symmetric_experts: bool
) -> dict[str, Recipe]:
    """By parameter. It uses the model up."""
    log = logging.getLogger("tilewright")
    log.addFilter(_muted)  # Patching the real model will say the same.
    try:
        state = patch(on_meta, **options).state_dict()
    finally:
        log.removeFilter(_muted)
    return {
        name: Recipe(
            t.format, t.parts.block, t.zero is None or (symmetric_experts and t.dim() == 3)
        )
        for name, t in state.items()
        if isinstance(t, Quantized)
    }
