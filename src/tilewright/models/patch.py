"""Moves a model's linear layers onto our kernels."""

import sys
from collections.abc import Sequence
from typing import Any, TypeVar

import torch

from tilewright.formats.numbers import INPUT_FORMATS, named_format
from tilewright.formats.quantized import VALUE_DTYPES, Block, Quantized, check_block
from tilewright.nn import Linear
from tilewright.ops.quantize import prepack, quantize

Model = TypeVar("Model", bound=torch.nn.Module)

DEFAULT_BLOCKS = {
    "int4": (1, 128),
    "mxfp4": (1, 32),
    "int8": (1, -1),
    "fp8": (1, -1),
    "bf8": (1, -1),
}
ROUTERS = ("gate", "router")  # Rounding would change which experts they choose.


def _skipped(name: str, skip: Sequence[str]) -> bool:
    return name.rpartition(".")[2] in ROUTERS or any(f".{part}." in f".{name}." for part in skip)


def _quantize_layer(layer: Any, weights: str, block: Block) -> None:
    is_linear = isinstance(layer, torch.nn.Linear)
    weight = layer.weight if is_linear else layer.weight.T
    packed = prepack(quantize(weight, weights, block=block, symmetric=weights != "int4"))
    layer.weight = torch.nn.Parameter(packed if is_linear else packed.T, requires_grad=False)


def _check_layer(name: str, layer: Any, weights: str, block: Block) -> None:
    """A dry run, so that a layer that cannot be quantized leaves the whole model as it was."""
    weight = layer.weight if isinstance(layer, torch.nn.Linear) else layer.weight.T
    if isinstance(weight, Quantized) or weight.dtype not in VALUE_DTYPES:
        raise ValueError(f"{name} is {weight!r:.60}: want a plain float weight, or it in skip")
    try:
        quantize(torch.empty_like(weight, device="meta"), weights, block=block)
    except ValueError as error:
        raise ValueError(f"{name} cannot be quantized, so put it in skip: {error}") from None


def patch(
    model: Model,
    *,
    weights: str | None = None,
    activations: str | None = None,
    block: Block | None = None,
    skip: Sequence[str] = ("lm_head",),
) -> Model:
    """Run each linear layer of `model` on `tw.linear`, in place.

    Only the layers' classes change, so names, hooks and unquantized parameters stay. A subclass of
    `torch.nn.Linear` is left alone, since its `forward` may do more than multiply.

    Args:
        weights: The format to quantize weights to. "int4" gets zero points.
        activations: "fp8" or "int8", to quantize those layers' inputs on each call.
        block: The `(rows, cols)` of a weight that share a scale. By default that is 128 of a row
            for int4, 32 for mxfp4, and otherwise a whole row.
        skip: Modules, by any run of their dotted names, whose layers stay unquantized.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"model must be a torch.nn.Module, got {type(model).__name__}")
    if weights is None and (activations is not None or block is not None):
        raise ValueError("activations and block need a format in weights, got weights=None")
    if activations is not None:
        named_format("activations", activations, INPUT_FORMATS)
    classes: dict[type, type] = {torch.nn.Linear: Linear, Linear: Linear}
    if "transformers.pytorch_utils" in sys.modules:  # or else no model can hold its Conv1D
        from tilewright.models.conv1d import Conv1D, StockConv1D

        classes |= {StockConv1D: Conv1D, Conv1D: Conv1D}
    layers = {name: module for name, module in model.named_modules() if type(module) in classes}
    if weights is not None:
        named_format("weights", weights)
        block = check_block(block or DEFAULT_BLOCKS[weights])
        skip = [skip] if isinstance(skip, str) else skip
        chosen = {name: layer for name, layer in layers.items() if not _skipped(name, skip)}
        for name, layer in chosen.items():
            _check_layer(name, layer, weights, block)
        for layer in chosen.values():
            _quantize_layer(layer, weights, block)
            layer.input_dtype = activations
    for layer in layers.values():
        layer.__class__ = classes[type(layer)]
    return model
