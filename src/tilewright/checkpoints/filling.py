"""Puts stored weights into an empty model, one parameter at a time."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from tilewright.checkpoints import pieces
from tilewright.checkpoints.errors import naming
from tilewright.checkpoints.parts import Part
from tilewright.checkpoints.places import Place
from tilewright.checkpoints.progress import tracked
from tilewright.checkpoints.readers.stored import Stored
from tilewright.checkpoints.recipes import Recipe
from tilewright.checkpoints.separate import SeparateExperts, linear_on
from tilewright.checkpoints.skeleton import owner_of, tie
from tilewright.formats.quantized import WIDE_FLOATS, Quantized
from tilewright.models.cuts import WHOLE, Cut
from tilewright.models.experts import fusable_layers, weight_names
from tilewright.models.routers import patch_routers
from tilewright.models.sharding import Sharding
from tilewright.ops.quantize import prepack


def _is_transposed(layer: Any) -> bool:
    return isinstance(layer, Conv1D) or getattr(layer, "is_transposed", False)


def _checked(t: Tensor, like: Tensor, shape: Sequence[int]) -> Tensor:
    if like.is_floating_point() and t.dtype not in WIDE_FLOATS:
        raise ValueError(f"it is {t.dtype}: want floats, or scales and a quantization config")
    if t.shape != tuple(shape):
        raise ValueError(f"it is {list(t.shape)}: want {list(shape)}, as config.json has it")
    return (
        Quantized.of(t.parts, like.dtype, t.transposed)
        if type(t) is Quantized
        else t.to(like.dtype)
    )


def _check_plain(t: Tensor, recipe: Recipe | None) -> None:
    if recipe is not None and isinstance(t, Quantized):
        raise ValueError(f"it is already {t.format}: want weights=None, or it in skip")


def _cooked(t: Tensor, recipe: Recipe | None) -> Tensor:
    _check_plain(t, recipe)
    return t if recipe is None else pieces.quantized(t, *recipe)


class Filler:
    """`recipes` are by parameter. `activations`, if given, overrides the checkpoint's."""

    def __init__(
        self,
        model: Any,
        recipes: dict[str, Recipe],
        activations: str | None,
        sharding: Sharding | None,
    ) -> None:
        self.model, self.recipes, self.activations = model, recipes, activations
        self.experts = fusable_layers(model)
        self.cuts: dict[str, Cut] = {}  # of parameters that can be read just as they are cut
        self.parts: dict[str, Part] = {}  # of linear layers' weights
        self.columns: dict[str, Tensor] = {}  # the inputs that a part in act-order takes
        self.shows_progress = sharding is None or sharding.ranks.rank == 0
        if sharding is not None:
            self.cuts = dict(sharding.cuts)
            for name in (f"{path}.weight" for path in sharding.styles):
                self.parts[name] = Part(self.cuts.pop(name), sharding.ranks, recipes.get(name))

    def fill(self, places: dict[str, Place]) -> None:
        places = dict(places)
        apart = [path for path in self.experts if self._is_permuted(path, places)]
        for name in tracked([*apart, *places], "Loading", self.shows_progress):
            with naming(f"{name} cannot be loaded"):
                if name in apart:
                    self._separate(name, places)
                elif name in places:
                    self._fill(name, places[name])
        tie(self.model)
        for name in self.recipes:  # Only one that was tied can be left.
            weight = getattr(*owner_of(self.model, name))
            if not isinstance(weight, Quantized) and not weight.is_meta:
                self._put(name, weight.detach(), None)
                self.model.all_tied_weights_keys.pop(name, None)
        if missing := [name for name, t in self.model.state_dict().items() if t.is_meta]:
            came = f"the checkpoint has no weights for {', '.join(missing[:3])}"
            raise ValueError(came + f" and {len(missing) - 3} more" * (len(missing) > 3))

    def _fill(self, name: str, place: Place) -> None:
        layer, attribute = owner_of(self.model, name)
        like, activations = getattr(layer, attribute), place.stored[0].activations
        if place.converter is None:
            stored, part = place.stored[0], self.parts.get(name)
            cover = part.cover(stored) if part else self.cuts.get(name, WHOLE)
            self._put(name, stored.read(cut=cover), activations, cover)
        elif place.stacks_experts and like.dim() == 3 and not _is_transposed(layer):
            groups = self._own_experts(name, place)
            matrices = (
                _cooked(pieces.joined(self._read_expert(group, like)), self.recipes.get(name))
                for group in groups
            )
            self._set(name, pieces.stacked(matrices, len(groups)), activations)
        else:
            with naming("transformers could not convert it", RuntimeError):
                made = place.converted(name, self.model)
            for key in list(made):
                self._put(key, made.pop(key), activations)

    def _own_experts(self, name: str, place: Place) -> list[tuple[Stored, ...]]:
        groups = place.by_expert(len(self.model.get_parameter(name)))
        return groups[cut.start : cut.stop] if (cut := self.cuts.get(name)) else groups

    def _read_expert(self, group: Sequence[Stored], like: Tensor) -> list[Tensor]:
        matrices, shape = [], (like.shape[1] // len(group), like.shape[2])
        for one in group:
            with naming(one.name):
                matrices.append(_checked(one.read(), like, shape))
        return matrices

    def _put(self, name: str, t: Tensor, activations: str | None, cover: Cut = WHOLE) -> None:
        """`cover` says how much of the parameter `t` is."""
        layer, attribute = owner_of(self.model, name)
        like, recipe = getattr(layer, attribute), self.recipes.get(name)
        turned = _is_transposed(layer) and (recipe is not None or isinstance(t, Quantized))
        t = _checked(
            t.mT if turned and isinstance(t, Quantized) else t, like, cover.shape(like.shape)
        )
        if name in self.parts:
            _check_plain(t, recipe)
            t, columns = self.parts[name].trimmed(t, cover)
            self.columns |= {} if columns is None else {name: columns}
        else:
            if name in self.cuts and cover.is_whole:  # It had to be converted as a whole.
                t = self.cuts[name].of(t).clone()
            t = _cooked(t.mT if turned else t, recipe)
        self._set(name, t, activations)

    def _set(self, name: str, t: Tensor, activations: str | None) -> None:
        """A `Quantized` comes as `[..., N, K]`, and stays one if `patch` takes its layer."""
        layer, attribute = owner_of(self.model, name)
        if isinstance(t, Quantized):
            runs = type(layer) in (torch.nn.Linear, Conv1D) or layer in self.experts.values()
            t = prepack(t) if runs else t.dequantize()
            t = t.mT if _is_transposed(layer) else t
            if runs:
                layer.input_dtype = self.activations or activations
        if isinstance(getattr(layer, attribute), torch.nn.Parameter):
            t = torch.nn.Parameter(t, t.is_floating_point() and not isinstance(t, Quantized))
        setattr(layer, attribute, t)

    def _is_permuted(self, path: str, places: dict[str, Place]) -> bool:
        own = [places.get(f"{path}.{name}") for name in weight_names(self.experts[path])]
        stacks = [place for place in own if place and place.stacks_experts]
        permuted = any(one.permuted for place in stacks for one in place.stored)
        return permuted and len(stacks) == 2 and not self.experts[path].has_bias

    def _separate(self, path: str, places: dict[str, Place]) -> None:
        stock, experts = self.experts[path], dict[int, list[Any]]()
        for name in weight_names(stock):
            like, recipe = getattr(stock, name), self.recipes.get(f"{path}.{name}")
            groups = self._own_experts(f"{path}.{name}", places.pop(f"{path}.{name}"))
            for index, group in enumerate(groups):
                activations = self.activations or group[0].activations
                matrices = [prepack(_cooked(t, recipe)) for t in self._read_expert(group, like)]
                experts.setdefault(index, []).extend(linear_on(t, activations) for t in matrices)
        self.model.set_submodule(path, SeparateExperts(stock, list(experts.values())).eval())
        patch_routers(self.model, [path])
