"""Moves a model's linear layers onto our kernels."""

import sys
from typing import TypeVar

import torch

from tilewright.nn import Linear

Model = TypeVar("Model", bound=torch.nn.Module)


def patch(model: Model) -> Model:
    """Run each linear layer of `model` on `tw.linear`, in place.

    Only the layers' classes change, so names, parameters, ties and hooks all stay. A subclass of
    `torch.nn.Linear` is left alone, since its `forward` may do more than multiply.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    classes: dict[type, type] = {torch.nn.Linear: Linear}
    if "transformers.pytorch_utils" in sys.modules:  # or else no model can hold its Conv1D
        from tilewright.models.conv1d import Conv1D, StockConv1D

        classes[StockConv1D] = Conv1D
    for module in model.modules():
        if type(module) in classes:
            module.__class__ = classes[type(module)]
    return model
