"""Which weights to quantize as they are read, and how. `patch` decides, in a rehearsal."""

import logging
from typing import Any, NamedTuple

from tilewright.formats.quantized import Block, Quantized
from tilewright.models.patch import patch


class Recipe(NamedTuple):
    """For a plain weight `[..., N, K]`."""

    format: str
    block: Block
    symmetric: bool


def _muted(record: logging.LogRecord) -> bool:
    return False


def _outside_the_language_model(model: Any) -> set[str]:
    if (text := model.config.get_text_config()) is model.config:
        return set()
    parts = [m for m in model.modules() if getattr(m, "config", None) is text]
    parts += filter(None, [model.get_output_embeddings()])
    inside = {id(t) for part in parts for t in part.parameters()}
    return {name for name, t in model.named_parameters() if id(t) not in inside}


def recipes_of(on_meta: Any, options: dict[str, Any], for_saving: bool) -> dict[str, Recipe]:
    """By parameter. It uses the model up.

    `for_saving` keeps to what other programs open: experts get no zero points, and a vision tower
    stays plain.
    """
    towers = _outside_the_language_model(on_meta) if for_saving else set()
    log = logging.getLogger("tilewright")
    log.addFilter(_muted)  # Patching the real model will say the same.
    try:
        state = patch(on_meta, **options).state_dict()
    finally:
        log.removeFilter(_muted)
    return {
        name: Recipe(t.format, t.parts.block, t.zero is None or (for_saving and t.dim() == 3))
        for name, t in state.items()
        if isinstance(t, Quantized) and name not in towers
    }
