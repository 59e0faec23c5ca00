"""The matrices of a model that can be quantized, and how each is to be."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewright.formats.numbers import FORMATS
from tilewright.formats.quantized import VALUE_DTYPES, Block, Quantized
from tilewright.formats.ranges import global_scale_of
from tilewright.models.classes import linear_classes
from tilewright.nn import MoE
from tilewright.ops.quantize.api import prepack, quantize

# Engines run each of these as one product, which in NVFP4 has one global scale.
JOINED = (
    ("q_proj", "k_proj", "v_proj"),
    ("gate_proj", "up_proj"),
    ("w1", "w3"),
    ("q_a_proj", "kv_a_proj_with_mqa"),
    ("in_proj_qkv", "in_proj_z"),
    ("in_proj_b", "in_proj_a"),
)


def product_of(path: str) -> tuple[str, ...]:
    """It is the same for the linear layers that are `JOINED`."""
    parent, _, own = path.rpartition(".")
    return next(((parent, *names) for names in JOINED if own in names), (path,))


def shared_global_scales(own: Mapping[str, float]) -> dict[str, float]:
    """By layer: the greatest in its product."""
    most: dict[tuple[str, ...], float] = {}
    for path, scale in own.items():
        most[product_of(path)] = max(most.get(product_of(path), 0), scale)
    return {path: most[product_of(path)] for path in own}


class Recipe(NamedTuple):
    """For a plain weight `[..., N, K]`."""

    format: str
    block: Block
    symmetric: bool
    static_inputs: bool = True  # whether calibration may give its inputs a static scale
    global_scale: float | None = None  # if it is not the matrix's own

    @property
    def searches(self) -> bool:
        return FORMATS[self.format].bits == 4

    @property
    def has_global_scale(self) -> bool:
        return FORMATS[self.format].has_global_scale

    def rounded(self, weight: Tensor) -> Quantized:
        options: dict[str, Any] = {"search": self.searches, "global_scale": self.global_scale}
        return quantize(weight, self.format, block=self.block, symmetric=self.symmetric, **options)


class Weights(NamedTuple):
    """The matrices of a layer."""

    layer: Any
    names: Sequence[str]
    transposed: bool = False  # whether they are `[..., K, N]`

    def along_k(self, name: str) -> Tensor:
        weight = getattr(self.layer, name)
        return weight.mT if self.transposed else weight

    @property
    def first(self) -> Tensor:
        """The one that meets the layer's input."""
        return self.along_k(self.names[0])

    def check(self, path: str, recipe: Recipe, offloads: bool) -> None:
        """A dry run, so that a layer that cannot be quantized leaves the whole model as it was."""
        for weight in map(self.along_k, self.names):
            if isinstance(weight, Quantized) or weight.dtype not in VALUE_DTYPES:
                came = f"{path} is {weight!r:.60}"
                raise ValueError(f"{came}: want a plain float weight, or it in skip")
            if offloads and weight.is_meta:
                came = f"{path} is offloaded, so its weight is not here to be quantized"
                wanted = f"it in skip, or tw.load(..., weights={recipe.format!r})"
                raise ValueError(f"{came}: want {wanted}")
            try:
                recipe.rounded(torch.empty_like(weight, device="meta"))
            except ValueError as error:
                came = f"{path} cannot be quantized"
                raise ValueError(f"{came}, so put it in skip: {error}") from None

    def put(self, name: str, codes: Tensor) -> None:
        """They come as `[..., N, K]`."""
        packed = prepack(codes).mT if self.transposed else prepack(codes)
        setattr(self.layer, name, torch.nn.Parameter(packed, requires_grad=False))


class Job(NamedTuple):
    """A layer that is to be quantized."""

    weights: Weights
    recipe: Recipe

    def round(self) -> None:
        """With no data."""
        for name in self.weights.names:
            self.weights.put(name, self.recipe.rounded(self.weights.along_k(name)))


def with_global_scales(jobs: Mapping[str, Job]) -> dict[str, Job]:
    """By path, as they came."""
    own = {
        path: float(global_scale_of(weights.first))
        for path, (weights, recipe) in jobs.items()
        if recipe.has_global_scale and weights.first.dim() == 2 and not weights.first.is_meta
    }
    shared = shared_global_scales(own)
    return {
        path: Job(weights, recipe._replace(global_scale=shared.get(path)))
        for path, (weights, recipe) in jobs.items()
    }


def weights_in(model: torch.nn.Module) -> dict[str, Weights]:
    """Of each layer that `patch` takes, by its path."""
    classes, found = linear_classes(), {}
    for path, module in model.named_modules():
        if ours := classes.get(type(module)):
            names = getattr(ours, "matrices", ["weight"])
            found[path] = Weights(module, names, getattr(ours, "is_transposed", False))
        elif type(module) is MoE:
            found[path] = Weights(module, ["gate_up", "down"])
    if "transformers.integrations.moe" in sys.modules:  # or else no model can hold its experts
        from tilewright.models import experts

        for path, module in experts.fusable_layers(model).items():
            found[path] = Weights(module, experts.weight_names(module), module.is_transposed)
    return found
