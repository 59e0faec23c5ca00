"""What a reader finds in a checkpoint."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from tilewright.checkpoints import words
from tilewright.checkpoints.tensor_files import Shards
from tilewright.formats.quantized import Block, Quantized
from tilewright.models.calibration import Inputs
from tilewright.models.cuts import WHOLE, Cut


class Read(Protocol):
    def __call__(self, *, cut: Cut = WHOLE) -> Tensor:
        """A cut of a quantized matrix is at the borders of its blocks and of its words."""


# For a layer as the files name it, the names that a config may use for it. The model's is first.
Aliases = Callable[[str], Sequence[str]]


class Stored(NamedTuple):
    """A weight that has not been read yet. A `Quantized` one is always `[..., N, K]`."""

    name: str  # that it would have in a plain checkpoint
    read: Read
    keys: Sequence[str] = ()  # the tensors that a quantized one may be stored in
    inputs: Inputs = Inputs()  # how its layer's input is quantized
    permuted: bool = False
    block: Block = (1, 1)  # of a quantized one
    unread: str = ""  # the name that a scale for inputs of 4 bits would have, since ours stay plain


def positive_scales(shards: Shards, name: str) -> Tensor:
    scales = as_scale(shards.read(name)).flatten().float()
    if not len(scales) or not (scales.isfinite() & (scales > 0)).all():
        raise ValueError(f"{name} is {scales.tolist()!r:.60}: want positive, finite scales")
    return scales


def inputs_of(shards: Shards, weight: str, format: str | None, static: bool | None) -> Inputs:
    """`static` is what the config says. If it says nothing, the tensors do."""
    stem = weight.removesuffix("weight") if weight.endswith(".weight") else f"{weight}_"
    names = [stem + end for end in ("input_scale", "activation_scale")]
    name = next((name for name in names if name in shards.names), names[0])
    if format is None or static is False or (static is None and name not in shards.names):
        return Inputs(format)
    zero = shards.read(key) if (key := f"{stem}input_zero_point") in shards.names else None
    shift = int(zero.flatten()[0]) if zero is not None and format == "int8" else 0
    return Inputs(format, float(positive_scales(shards, name).max()), shift)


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
