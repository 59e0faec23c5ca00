"""Puts stored weights into an empty model, one parameter at a time."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from tilewright.checkpoints import chunks
from tilewright.checkpoints.errors import naming
from tilewright.checkpoints.fitting import fitted, one_of
from tilewright.checkpoints.mapping import Place
from tilewright.checkpoints.readers.stored import Stored
from tilewright.checkpoints.separate import SeparateExperts, linear_on
from tilewright.checkpoints.shards import Part
from tilewright.checkpoints.skeleton import owner_of, tie
from tilewright.formats.quantized import Quantized
from tilewright.models.calibration import Inputs, set_expert_scales, set_inputs
from tilewright.models.classes import is_transposed, linear_classes
from tilewright.models.cuts import WHOLE, Cut
from tilewright.models.experts import fusable_layers, weight_names
from tilewright.models.progress import tracked
from tilewright.models.routers import patch_routers
from tilewright.models.sharding import Sharding
from tilewright.models.weights import Recipe
from tilewright.ops.quantize.api import prepack


def _check_plain(t: Tensor, recipe: Recipe | None) -> None:
    if recipe is not None and isinstance(t, Quantized):
        raise ValueError(f"it is already {t.format}: want weights=None, or it in skip")


def _cooked(t: Tensor, recipe: Recipe | None) -> Tensor:
    _check_plain(t, recipe)
    return t if recipe is None else chunks.quantized(t, recipe)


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
        self.separated = set[str]()  # the stacks whose experts have become linear layers
        self.shows_progress = sharding is None or sharding.ranks.rank == 0
        if sharding is not None:
            self.cuts = dict(sharding.cuts)
            for name in (f"{path}.weight" for path in sharding.styles):
                self.parts[name] = Part(self.cuts.pop(name), sharding.ranks, recipes.get(name))

    def fill(self, places: dict[str, Place]) -> None:
        for name in tracked([*places], "Loading", self.shows_progress):
            self.fill_one(name, places)
        tie(self.model)
        for name in [name for name in self.recipes if name not in places]:  # It was tied.
            layer, attribute = owner_of(self.model, name)
            if isinstance(weight := getattr(layer, attribute), Quantized):
                vars(layer).setdefault("input_dtype", self.activations)
            elif not weight.is_meta:
                self._put(name, weight.detach(), Inputs())
                self.model.all_tied_weights_keys.pop(name, None)

    def fill_one(self, name: str, places: dict[str, Place]) -> None:
        path = name.rpartition(".")[0]
        with naming(f"{name} cannot be loaded"):
            if name not in self.separated and not self._fill(name, places):
                self._separate(path, places)
                self.separated |= {f"{path}.{one}" for one in weight_names(self.experts[path])}

    def check_filled(self, names: Iterable[str]) -> None:
        names = (name for name in names if name not in self.separated)
        if missing := [name for name in names if getattr(*owner_of(self.model, name)).is_meta]:
            came = f"the checkpoint has no weights for {', '.join(missing[:3])}"
            raise ValueError(came + f" and {len(missing) - 3} more" * (len(missing) > 3))

    def _fill(self, name: str, places: dict[str, Place]) -> bool:
        """False if it is of experts that have to stay apart."""
        place, path = places[name], name.rpartition(".")[0]
        if place.projections:
            stacks = self._separable(path, places)
            stored = [one for stack in stacks for one in stack.stored]
            kinds = {(one.inputs.format, one.inputs.scale is None) for one in stored if one.keys}
            if not stacks and any(one.permuted for one in place.stored):
                raise ValueError("its experts are in act-order: want experts that have no bias")
            if len(kinds) > 1 or any(one.permuted or one.inputs.zero for one in stored):
                return False
            try:
                self._stack(name, place)
            except chunks.UnlikeError:
                if not stacks:
                    raise
                return False
        elif place.converter is None:
            only, part = one_of(place.stored), self.parts.get(name)
            cover = part.cover(only) if part else self.cuts.get(name, WHOLE)
            self._put(name, only.read(cut=cover), only.inputs, cover)
        else:
            with naming("transformers could not convert it", RuntimeError):
                made = place.converted(name, self.model)
            inputs = max((one.inputs for one in place.stored), key=lambda one: one.scale or 0)
            for key in list(made):
                self._put(key, made.pop(key), inputs)
        return True

    def _inputs(self, stored: Inputs) -> Inputs:
        """Static scales suit only the format that they were found for."""
        return stored if self.activations in (None, stored.format) else Inputs(self.activations)

    def _own_experts(self, name: str, place: Place) -> list[tuple[Stored, ...]]:
        cut = self.cuts.get(name)
        groups = place.by_expert(cut.size if cut else len(self.model.get_parameter(name)))
        return groups[cut.start : cut.stop] if cut else groups

    def _read_expert(self, group: Sequence[Stored], name: str) -> list[Tensor]:
        layer, attribute = owner_of(self.model, name)
        like, matrices = getattr(layer, attribute), []
        _, rows, *cols = (like.mT if is_transposed(layer) and like.dim() == 3 else like).shape
        for one in group:
            with naming(one.name):
                matrices.append(fitted(one.read(), like, (rows // len(group), *cols)))
        return matrices

    def _stack(self, name: str, place: Place) -> None:
        layer, attribute = owner_of(self.model, name)
        groups, recipe = self._own_experts(name, place), self.recipes.get(name)
        woven = not getattr(layer, "is_concatenated", True)
        each = (_cooked(chunks.joined(self._read_expert(g, name), woven), recipe) for g in groups)
        stack, inputs = chunks.stacked(each, len(groups)), self._inputs(place.stored[0].inputs)
        turns = is_transposed(layer) and stack.dim() == 3 and not isinstance(stack, Quantized)
        self._set(name, stack.mT.contiguous() if turns else stack, Inputs(inputs.format))
        if inputs.scale is not None:  # Other ranks' experts count too, so that all round alike.
            every = zip(*(place.sources[pattern] for pattern in place.projections), strict=True)
            set_expert_scales(layer, attribute, [[x.inputs.scale or 0 for x in g] for g in every])

    def _put(self, name: str, t: Tensor, inputs: Inputs, cover: Cut = WHOLE) -> None:
        """`cover` says how much of the parameter `t` is."""
        layer, attribute = owner_of(self.model, name)
        like, recipe = getattr(layer, attribute), self.recipes.get(name)
        turned = is_transposed(layer) and (recipe is not None or isinstance(t, Quantized))
        t = fitted(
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
        self._set(name, t, self._inputs(inputs))

    def _set(self, name: str, t: Tensor, inputs: Inputs) -> None:
        """A `Quantized` comes as `[..., N, K]`, and stays one if `patch` takes its layer."""
        layer, attribute = owner_of(self.model, name)
        if isinstance(t, Quantized):
            runs = type(layer) in linear_classes() or name.rpartition(".")[0] in self.experts
            t = prepack(t) if runs else t.dequantize()
            t = t.mT if is_transposed(layer) else t
            if runs and attribute == "weight":
                set_inputs(layer, inputs)
            elif runs:
                layer.input_dtype = inputs.format
                if inputs.scale is not None and not inputs.zero:
                    set_expert_scales(layer, attribute, [[inputs.scale]])
        if isinstance(getattr(layer, attribute), torch.nn.Parameter):
            t = torch.nn.Parameter(t, t.is_floating_point() and not isinstance(t, Quantized))
        setattr(layer, attribute, t)

    def _separable(self, path: str, places: dict[str, Place]) -> list[Place]:
        """The places of a layer's two stacks, if `SeparateExperts` can stand for the layer."""
        layer = self.experts.get(path)
        if layer is None or layer.has_bias or layer.is_transposed or not layer.is_concatenated:
            return []
        own = [places.get(f"{path}.{name}", Place()) for name in weight_names(layer)]
        return own if all(place.projections for place in own) else []

    def _separate(self, path: str, places: dict[str, Place]) -> None:
        stock, experts = self.experts[path], dict[int, list[Any]]()
        for attribute in weight_names(stock):
            name, like = f"{path}.{attribute}", getattr(stock, attribute)
            empty = torch.empty(like.shape, dtype=like.dtype, device="meta")
            setattr(stock, attribute, torch.nn.Parameter(empty))  # It may have been stacked.
            for index, group in enumerate(self._own_experts(name, places[name])):
                for one, t in zip(group, self._read_expert(group, name), strict=True):
                    weight = prepack(_cooked(t, self.recipes.get(name)))
                    layer = linear_on(weight, self._inputs(one.inputs))
                    experts.setdefault(index, []).append(layer)
        self.model.set_submodule(path, apart := SeparateExperts(stock, [*experts.values()]).eval())
        apart.stacks()
        patch_routers(self.model, [path])
