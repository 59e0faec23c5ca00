"""Which weights to quantize as they are read, and how. `patch` decides, in a rehearsal."""

import logging
from typing import Any

from tilewright.checkpoints.errors import naming
from tilewright.checkpoints.fitting import one_of
from tilewright.checkpoints.mapping import Place
from tilewright.formats.quantized import Quantized
from tilewright.formats.ranges import global_scale_of
from tilewright.models.patch import patch
from tilewright.models.weights import Recipe, shared_global_scales


def _muted(record: logging.LogRecord) -> bool:
    return False


def quietly_patched(model: Any, **options: Any) -> Any:
    """The last patch of the real model will say the same."""
    log = logging.getLogger("tilewright")
    log.addFilter(_muted)
    try:
        return patch(model, **options)
    finally:
        log.removeFilter(_muted)


def _outside_the_language_model(model: Any) -> set[str]:
    if (text := model.config.get_text_config()) is model.config:
        return set()
    parts = [m for m in model.modules() if getattr(m, "config", None) is text]
    parts += filter(None, [model.get_output_embeddings()])
    inside = {id(t) for part in parts for t in part.parameters()}
    return {name for name, t in model.named_parameters() if id(t) not in inside}


def recipes_of(on_meta: Any, options: dict[str, Any], for_saving: bool) -> dict[str, Recipe]:
    """By parameter. It uses the model up.

    `for_saving` keeps to what other programs open: experts get no zero points, nor static scales
    for their inputs, and a vision tower stays plain.
    """
    towers = _outside_the_language_model(on_meta) if for_saving else set()
    recipes = {}
    for name, t in quietly_patched(on_meta, **options).state_dict().items():
        if isinstance(t, Quantized) and name not in towers:
            limited = for_saving and t.dim() == 3
            recipes[name] = Recipe(t.format, t.parts.block, t.zero is None or limited, not limited)
    return recipes


def with_global_scales(
    recipes: dict[str, Recipe], places: dict[str, Place], model: Any
) -> dict[str, Recipe]:
    """A linear layer's depends on its siblings and on other ranks' parts, so all are read first."""
    own = {}
    for name, place in places.items():
        if name not in recipes or not recipes[name].has_global_scale or place.projections:
            continue
        with naming(f"{name} cannot be loaded", RuntimeError):
            made = place.converter and place.converted(name, model)
            for key, t in (made or {name: one_of(place.stored).read()}).items():
                if key in recipes and t.dim() == 2 and not isinstance(t, Quantized):
                    fitted = t.to(model.get_parameter(key).dtype)
                    own[key.removesuffix(".weight")] = float(global_scale_of(fitted))
    shared = shared_global_scales(own)
    return {
        name: recipe._replace(global_scale=shared.get(name.removesuffix(".weight")))
        for name, recipe in recipes.items()
    }
