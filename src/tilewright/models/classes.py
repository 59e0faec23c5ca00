"""The layers that `patch` takes by giving them a class of ours."""

import sys
from typing import Any

import torch

from tilewright.nn import Linear

STACKING = ("llama4", "jetmoe")  # the families of `stacks`


def linear_classes() -> dict[type, type]:
    """Ours, for each that it replaces and for itself. No model holds what was never imported."""
    classes: dict[type, type] = {torch.nn.Linear: Linear}
    if "transformers.pytorch_utils" in sys.modules:
        from tilewright.models.conv1d import Conv1D, StockConv1D

        classes[StockConv1D] = Conv1D
    if any(f"transformers.models.{name}.modeling_{name}" in sys.modules for name in STACKING):
        from tilewright.models.stacks import CLASSES

        classes |= CLASSES
    return classes | {ours: ours for ours in classes.values()}


def is_transposed(layer: Any) -> bool:
    """Whether its matrices are `[..., K, N]`."""
    return getattr(linear_classes().get(type(layer), layer), "is_transposed", False)


def recast(layer: Any, kind: type) -> None:
    """A wrapper on the instance, as accelerate's hooks are, holds the old class's `forward`."""
    before, layer.__class__ = type(layer).forward, kind
    for name in ("forward", "_old_forward"):
        if getattr(vars(layer).get(name), "__func__", None) is before:
            setattr(layer, name, kind.forward.__get__(layer))  # type: ignore[attr-defined]
