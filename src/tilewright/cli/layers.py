"""The linear layers that `bench` and `tune` make up, and the options that describe them."""

from typing import Annotated

import torch
import typer
from torch import Tensor

from tilewright.cli.timing import copies_for
from tilewright.models.patch import patch

Gate = Annotated[str | None, typer.Option(help="A gated activation to fuse, such as silu.")]


def _patched(weight: Tensor, weights: str | None, activations: str | None) -> Tensor:
    layer = torch.nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
    layer.weight = torch.nn.Parameter(weight, requires_grad=False)
    return patch(layer, weights=weights, activations=activations).weight


def operands(
    shape: tuple[int, int, int],
    dtype: torch.dtype,
    device: torch.device,
    formats: tuple[str | None, str | None],
) -> tuple[Tensor, tuple[Tensor, ...], list[Tensor]]:
    """`x`, enough weights to keep each cold, and those as `tw.patch` would leave them."""
    m, n, k = shape
    calls = copies_for(n * k * dtype.itemsize, device)
    x = torch.randn(m, k, dtype=dtype, device=device)
    weights = torch.empty(calls, n, k, dtype=dtype, device=device).normal_(0, k**-0.5).unbind()
    return x, weights, [_patched(weight, *formats) for weight in weights]
