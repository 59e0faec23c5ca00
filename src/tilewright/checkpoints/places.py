"""Where each stored weight goes in a model, by transformers' own table of renamings and merges."""

import copy
import re
import warnings
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    Concatenate,
    MergeModulelist,
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
)

from tilewright.checkpoints.readers.stored import Stored

# Tables that models work out for themselves, and static scales for inputs and the cache.
UNNEEDED = (
    r"\.inv_freq$|position_ids$|\.masked_bias$|\.(attn|attention)\.bias$"
    r"|[._](input|output|activation|q|k|v|kv)_(scale|zero_point)$"
)


@dataclass
class Place:
    """The stored weights that make up a parameter, by the converter's pattern that took them."""

    converter: Any
    sources: dict[Any, list[Stored]] = field(default_factory=dict)

    @property
    def stored(self) -> list[Stored]:
        return [one for group in self.sources.values() for one in group]

    @property
    def stacks_experts(self) -> bool:
        """Whether it stacks the experts' matrices, and does no more than join gate and up."""
        steps = [
            (type(op), getattr(op, "dim", 0)) for op in getattr(self.converter, "operations", ())
        ]
        return steps in ([(MergeModulelist, 0)], [(MergeModulelist, 0), (Concatenate, 1)])

    def by_expert(self, experts: int) -> list[tuple[Stored, ...]]:
        groups = [self.sources.get(pattern, []) for pattern in self.converter.source_patterns]
        for pattern, group in zip(self.converter.source_patterns, groups, strict=True):
            if len(group) != experts:
                came = f"the checkpoint has {len(group)} of {pattern}"
                raise ValueError(f"{came}: want {experts}, one for each expert")
        return list(zip(*groups, strict=True))

    def converted(self, name: str, model: Any) -> dict[str, Any]:
        """By transformers' own operations, which may yield several parameters."""
        converter = copy.deepcopy(self.converter)
        for pattern, group in self.sources.items():
            for one in group:
                converter.add_tensor(name, one.name, pattern, one.read)
        made = converter.convert(name, model=model, config=model.config)
        return {key: t[0] if isinstance(t, list) else t for key, t in made.items()}


def places_of(model: Any, weights: Iterable[Stored]) -> tuple[dict[str, Place], list[Stored]]:
    """By parameter. Then come the weights that have no place."""
    table, wanted = get_model_conversion_mapping(model), model.state_dict()
    renamings = [entry for entry in table if isinstance(entry, WeightRenaming)]
    converters = [entry for entry in table if isinstance(entry, WeightConverter)]
    by_pattern = {pattern: entry for entry in converters for pattern in entry.source_patterns}
    places, spare = dict[str, Place](), []
    for one in sorted(weights, key=lambda one: dot_natural_key(one.name)):
        prefix = model.base_model_prefix
        name, pattern = rename_source_key(one.name, renamings, converters, prefix, wanted)
        if name not in wanted:
            name, pattern = one.name, None
        # A pattern for an expert's weight also matches a stray scale of it.
        if name in wanted and not (pattern and re.search(r"\.weight_\w+$", one.name)):
            place = places.setdefault(name, Place(by_pattern.get(pattern or "")))
            place.sources.setdefault(pattern, []).append(one)
        else:
            spare.append(one)
    return places, spare


def report_spare(model: Any, spare: Iterable[Stored]) -> None:
    """AutoGPTQ gives every layer a bias, of zeros where the model has none."""
    expected = "|".join([UNNEEDED, *(model._keys_to_ignore_on_load_unexpected or ())])
    unused = [
        one.name
        for one in spare
        if not re.search(expected, one.name)
        and not (one.name.endswith(".bias") and not one.read().any())
    ]
    if unused:
        came = f"{type(model).__name__} has no use for {len(unused)} of the checkpoint's tensors"
        warnings.warn(f"{came}, such as {', '.join(unused[:3])}", stacklevel=4)
