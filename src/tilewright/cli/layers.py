"""The linear layers that `bench` and `tune` make up, and the options that describe them."""

from typing import Annotated

import torch
import typer
from torch import Tensor

from tilewright.cli.timing import copies_for
from tilewright.formats.numbers import named_format
from tilewright.formats.quantized import Block
from tilewright.models.patch import DEFAULT_BLOCKS, patch
from tilewright.ops.quantize.api import prepack, quantize
from tilewright.planning.matrix import cdiv

Gate = Annotated[str | None, typer.Option(help="A gated activation to fuse, such as silu.")]


def stored_bytes(values: int, dtype: torch.dtype, weights: str | None) -> int:
    """Of so many weights as the kernel reads them, leaving out their scales."""
    bits = 8 * dtype.itemsize if weights is None else named_format("weights", weights).bits
    return cdiv(values * bits, 8)


def _patched(
    weight: Tensor, weights: str | None, activations: str | None, block: Block | None
) -> Tensor:
    layer = torch.nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
    layer.weight = torch.nn.Parameter(weight, requires_grad=False)
    return patch(layer, weights=weights, activations=activations, block=block).weight


def operands(
    shape: tuple[int, int, int],
    dtype: torch.dtype,
    device: torch.device,
    formats: tuple[str | None, str | None],
    block: Block | None = None,
    symmetric: bool = False,
) -> tuple[Tensor, tuple[Tensor, ...], list[Tensor]]:
    """`x`, enough weights to keep each cold, and those as `tw.patch` would leave them.

    With `symmetric` they are int4 without the zero points that `tw.patch` would add.
    """
    m, n, k = shape
    calls = copies_for(stored_bytes(n * k, dtype, formats[0]), device)
    x = torch.randn(m, k, dtype=dtype, device=device)
    weights = torch.empty(calls, n, k, dtype=dtype, device=device).normal_(0, k**-0.5).unbind()
    if symmetric:
        block = block or DEFAULT_BLOCKS["int4"]
        return x, weights, [prepack(quantize(weight, "int4", block=block)) for weight in weights]
    return x, weights, [_patched(weight, *formats, block) for weight in weights]
