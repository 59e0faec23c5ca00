"""What a reader finds in a checkpoint."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from tilewright.checkpoints import words
from tilewright.formats.quantized import Block, Quantized
from tilewright.models.cuts import WHOLE, Cut


class Read(Protocol):
    def __call__(self, *, cut: Cut = WHOLE) -> Tensor:
        """A cut of a quantized matrix is at the borders of its blocks and of its words."""


class Stored(NamedTuple):
    """A weight that has not been read yet. A `Quantized` one is always `[..., N, K]`."""

    name: str  # that it would have in a plain checkpoint
    read: Read
    keys: Sequence[str] = ()  # the tensors that a quantized one may be stored in
    activations: str | None = None  # the format that its layer's input is quantized to
    permuted: bool = False
    block: Block = (1, 1)  # of a quantized one


def column_order(groups: Tensor, size: int) -> Tensor | None:
    """From each column's group, the order that makes groups consecutive. None if they are."""
    columns = torch.arange(groups.numel(), device=groups.device)
    ordered, order = groups.flatten().long().sort(stable=True)
    if not torch.equal(ordered, columns // size if size > 0 else columns * 0):
        came = f"g_idx has groups {int(ordered[0])} to {int(ordered[-1])} in {len(order)} columns"
        raise ValueError(f"{came}: want a group_size of {size} columns in each")
    return None if torch.equal(order, columns) else order


def integers(
    data: Tensor,
    bits: int,
    scale: Tensor,
    zero: Tensor | None,
    block: Block,
    order: Tensor | None = None,
) -> Quantized:
    """From the bytes of unsigned codes `[N, K]`, and a byte for each unsigned zero point."""
    if order is not None:
        if len(order) != (columns := data.shape[1] * 8 // bits):
            raise ValueError(f"g_idx has {len(order)} entries: want {columns}, one for each column")
        data = words.join(words.split(data, bits).index_select(1, order), bits)
    zero = None if zero is None else words.from_unsigned(zero, bits)
    data = words.from_unsigned(data, bits)
    return Quantized(data, scale, block=block, format=f"int{bits}", zero=zero, perm=order)


def as_scale(scale: Tensor) -> Tensor:
    """Bytes are biased exponents, and a lone scale is saved in any number of dimensions."""
    scale = scale.view(torch.float8_e8m0fnu) if scale.dtype == torch.uint8 else scale
    return scale.reshape(-1, 1) if scale.dim() < 2 else scale
