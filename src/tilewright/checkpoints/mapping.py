"""Where each stored weight goes in a model, by transformers' own table of renamings and merges."""

import copy
import re
from collections.abc import Iterable, Sequence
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
from tilewright.models.classes import is_transposed

# Quantizers store each expert as linear layers, also where a family's plain files stack them.
LINEAR_EXPERT = re.compile(r"(.+\.experts)\.\d+\.(gate|up|down)_proj\.(weight|bias)")
STACKS = {"gate_up_proj": ("gate", "up"), "up_proj": ("up",), "down_proj": ("down",)}


@dataclass
class Place:
    """The stored weights that make up a parameter, by the pattern that took them."""

    converter: Any = None
    projections: Sequence[str] = ()  # the patterns, if it stacks experts and does no more
    sources: dict[Any, list[Stored]] = field(default_factory=dict)

    @property
    def stored(self) -> list[Stored]:
        return [one for group in self.sources.values() for one in group]

    def by_expert(self, experts: int) -> list[tuple[Stored, ...]]:
        groups = [self.sources.get(pattern, []) for pattern in self.projections]
        for pattern, group in zip(self.projections, groups, strict=True):
            if len(group) != experts:
                came = f"the checkpoint has {len(group)} of {pattern}"
                raise ValueError(f"{came}: want {experts}, one for each expert")
            for number, one in enumerate(group):
                if re.findall(r"\.(\d+)\.", one.name)[-1:] != [str(number)]:
                    raise ValueError(f"the checkpoint has {one.name}: want expert {number} there")
        return list(zip(*groups, strict=True))

    def converted(self, name: str, model: Any) -> dict[str, Any]:
        """By transformers' own operations, which may yield several parameters."""
        converter = copy.deepcopy(self.converter)
        for pattern, group in self.sources.items():
            for one in group:
                converter.add_tensor(name, one.name, pattern, one.read)
        made = converter.convert(name, model=model, config=model.config)
        return {key: t[0] if isinstance(t, list) else t for key, t in made.items()}


class Mapping:
    """From the names in a checkpoint to those in a model."""

    def __init__(self, model: Any) -> None:
        self.model, self.wanted = model, model.state_dict()
        table = get_model_conversion_mapping(model)
        self.renamings = [entry for entry in table if isinstance(entry, WeightRenaming)]
        self.converters = [entry for entry in table if isinstance(entry, WeightConverter)]
        self.by_pattern = {p: entry for entry in self.converters for p in entry.source_patterns}

    def renamed(self, name: str, converts: bool = False) -> tuple[str, str | None]:
        """With the pattern of the converter that takes it, if any may."""
        converters, prefix = self.converters if converts else [], self.model.base_model_prefix
        new, pattern = rename_source_key(name, self.renamings, converters, prefix, self.wanted)
        return (name, None) if new not in self.wanted and name in self.wanted else (new, pattern)

    def aliases(self, layer: str) -> list[str]:
        """A config may name a layer as the model does, or as its files do."""
        if match := LINEAR_EXPERT.fullmatch(f"{layer}.weight"):  # The model has only their stack.
            stem = self.renamed(f"{match[1]}.down_proj")[0].removesuffix(".down_proj")
            return [stem + layer.removeprefix(match[1]), layer]
        return [self.renamed(f"{layer}.weight")[0].removesuffix(".weight"), layer]

    def module(self, layer: str) -> str | None:
        """The path of a module with layers inside it, such as attention."""
        for child in ("k_proj", "o_proj", "qkv_proj", "query_key_value", "c_attn", "out_proj"):
            if (name := self.renamed(f"{layer}.{child}.weight")[0]) in self.wanted:
                return name.removesuffix(f".{child}.weight")
        return None

    def _stacks_experts(self, name: str, converter: Any) -> bool:
        steps = [(type(op), getattr(op, "dim", 0)) for op in converter.operations]
        plainly = steps in ([(MergeModulelist, 0)], [(MergeModulelist, 0), (Concatenate, 1)])
        layer = self.model.get_submodule(name.rpartition(".")[0])
        return plainly and self.wanted[name].dim() == 3 and not is_transposed(layer)

    def find(self, stored: str) -> tuple[str, str | None, Place] | None:
        """The parameter, the pattern, and a place for them that is still empty."""
        name, pattern = self.renamed(stored, converts=True)
        if name in self.wanted and pattern is None:
            return name, None, Place()
        # A pattern for an expert's weight also matches a stray scale of it.
        if name in self.wanted and pattern and not re.search(r"\.weight_\w+$", stored):
            converter = self.by_pattern[pattern]
            stacks = self._stacks_experts(name, converter)
            return name, pattern, Place(converter, converter.source_patterns if stacks else ())
        if match := LINEAR_EXPERT.fullmatch(stored):
            stem, own, kind = match.groups()
            for stack, parts in STACKS.items():
                name = self.renamed(f"{stem}.{stack}{'_bias' * (kind == 'bias')}")[0]
                if own in parts and name in self.wanted:
                    patterns = [f"experts.*.{part}_proj.{kind}" for part in parts]
                    return name, patterns[parts.index(own)], Place(None, patterns)
        return None

    def places(self, weights: Iterable[Stored]) -> tuple[dict[str, Place], list[Stored]]:
        """By parameter. Then come the weights that have no place."""
        places, spare = dict[str, Place](), []
        for one in sorted(weights, key=lambda one: dot_natural_key(one.name)):
            if (found := self.find(one.name)) is None:
                spare.append(one)
                continue
            name, pattern, empty = found
            place = places.setdefault(name, empty)
            if (pattern is None) != (None in place.sources) and place.sources:
                came = f"the checkpoint has both {place.stored[0].name} and {one.name}"
                raise ValueError(f"{came}: want {name} to be stored in one way")
            place.sources.setdefault(pattern, []).append(one)
        return places, spare
