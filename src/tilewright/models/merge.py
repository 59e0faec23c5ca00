"""Joins the Q, K and V projections of a model, and its gate and up projections."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tilewright.formats.quantized import Quantized
from tilewright.models.calibration import inputs_of
from tilewright.nn import Linear
from tilewright.nn.joint import Joint, Product
from tilewright.ops.quantize.api import prepack

QKV, GATE_UP = ("q_proj", "k_proj", "v_proj"), ("gate_proj", "up_proj")


def _obstacle(layers: Sequence[Any]) -> str | None:
    if any(type(layer) is not Linear for layer in layers):
        return "one is no plain linear layer"
    weights = [layer.weight for layer in layers]
    if len(set(map(id, weights))) < len(weights):
        return "they share a weight"
    if any(type(w) not in (torch.nn.Parameter, Quantized) or w.is_meta for w in weights):
        return "their weights are sharded, offloaded or in another library's format"
    kinds = {
        (type(w), w.dtype, w.device, w.shape[1], layer.bias is None, inputs_of(layer))
        for layer, w in zip(layers, weights, strict=True)
    }
    if len(kinds) > 1:
        return "they differ in format, device, input size, input scale or bias"
    if isinstance(weights[0], Quantized) and any(w.transposed or w.block[0] < 0 for w in weights):
        return "their codes are transposed, or one scale spans all rows"
    return None


def _lay_end_to_end(layers: Sequence[Any], name: str) -> None:
    pieces = [getattr(layer, name) for layer in layers]
    with torch.inference_mode(pieces[0].is_inference()), torch.no_grad():
        whole: Tensor = torch.cat(pieces)
        if isinstance(whole, Quantized):
            whole = prepack(whole)
        views = whole.split([piece.shape[0] for piece in pieces])
        for layer, piece, view in zip(layers, pieces, views, strict=True):
            if isinstance(piece, Quantized):
                setattr(layer, name, torch.nn.Parameter(view, requires_grad=False))
            else:
                piece.data = view  # It stays the same object, for ties and optimizers.


def _join(parent: torch.nn.Module, layers: Sequence[Any], contiguous: bool) -> str | None:
    if obstacle := _obstacle(layers):
        return obstacle
    if Product.of_all(layers) is None:
        try:
            _lay_end_to_end(layers, "weight")
        except ValueError as error:  # `Quantized` says which blocks or orders do not fit together.
            return str(error)
        if layers[0].bias is not None:
            _lay_end_to_end(layers, "bias")
    if layers[0].joint is None:
        Joint(parent, layers, contiguous)
    return None


def merge_projections(model: torch.nn.Module) -> dict[str, str]:
    """Returns the reason for each module whose projections stay apart."""
    left = {}
    for path, parent in model.named_modules():
        for names in (QKV, GATE_UP):
            layers = [getattr(parent, name, None) for name in names]
            found = all(isinstance(layer, torch.nn.Module) for layer in layers)
            if found and (reason := _join(parent, layers, names is QKV)):
                left[path] = f"{', '.join(names)} are not merged: {reason}"
    return left


def part_projections(model: torch.nn.Module) -> None:
    """Each plain parameter that was merged gets memory of its own, and stays the same object."""
    joints = {m.joint for m in model.modules() if isinstance(m, Linear) and m.joint is not None}
    for joint in joints:
        joint.dissolve()
        for piece in (p for layer in joint.layers for p in layer.parameters()):
            if not isinstance(piece, Quantized):
                with torch.inference_mode(piece.is_inference()):
                    piece.data = piece.data.clone()
