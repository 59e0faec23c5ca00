"""Plain weights that stay in their files until their block runs, so that one block is held."""

from collections.abc import Collection
from typing import Any

import torch

from tilewright.checkpoints.filling import Filler
from tilewright.checkpoints.mapping import Place
from tilewright.checkpoints.skeleton import owner_of
from tilewright.models.calibrating.stepping import blocks_of


class Deferred:
    """Of `names`, those that are in blocks. Making it fills in the rest of the model."""

    def __init__(self, filler: Filler, places: dict[str, Place], names: Collection[str]) -> None:
        self.filler, self.places, self.model = filler, places, filler.model
        for name in names:
            if name in places and any(one.keys for one in places[name].stored):
                raise ValueError(f"{name} is already quantized: want weights=None, or it in skip")
        self.blocks = blocks_of(self.model, {owner_of(self.model, name)[0] for name in names})
        inside = {module for block in self.blocks for module in block.modules()}
        tied = {name for pair in self.model.all_tied_weights_keys.items() for name in pair}
        self.owners = {name: owner_of(self.model, name)[0] for name in self.model.state_dict()}
        later = {name for name in names if self.owners[name] in inside} - tied
        self.names = [name for name in places if name in later]
        filler.fill({name: place for name, place in places.items() if name not in later})
        filler.check_filled(name for name, owner in self.owners.items() if owner not in inside)

    def _within(self, module: Any, names: Collection[str]) -> list[str]:
        inside = set(module.modules())
        return [name for name in names if self.owners[name] in inside]

    def fetch(self, module: Any) -> None:
        """What it lacks."""
        for name in self._within(module, self.names):
            if self.model.get_parameter(name).is_meta:
                self.filler.fill_one(name, self.places)
        self.filler.check_filled(self._within(module, self.owners))

    def release(self, module: Any) -> None:
        for name in self._within(module, self.names):
            empty = torch.nn.Parameter(self.model.get_parameter(name).to("meta"))
            setattr(*owner_of(self.model, name), empty)
