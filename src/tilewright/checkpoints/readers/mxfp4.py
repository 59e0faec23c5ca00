"""MXFP4 as gpt-oss has it: `_blocks [E, N, K/32, 16]` and `_scales [E, N, K/32]`, both bytes."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from tilewright.checkpoints.readers.settings import Settings
from tilewright.checkpoints.readers.stored import Aliases, Stored, as_scale
from tilewright.checkpoints.tensor_files import Shards
from tilewright.formats.quantized import Quantized
from tilewright.models.cuts import WHOLE, Cut

BLOCK = (1, 32)


def _read(shards: Shards, name: str, cut: Cut = WHOLE) -> Tensor:
    read = partial(shards.read, cut=cut.per(*BLOCK))
    blocks, scale = (read(f"{name}_{part}", torch.uint8) for part in ("blocks", "scales"))
    if blocks.dim() < 3 or blocks.shape[-1] != 16:
        raise ValueError(f"{name}_blocks is {list(blocks.shape)}: want [..., N, K / 32, 16]")
    return Quantized(blocks.flatten(-2), as_scale(scale), block=BLOCK, format="mxfp4")


def weights(settings: Settings, shards: Shards, aliases: Aliases) -> Iterator[Stored]:
    for name in shards.stems("_blocks"):
        keys = [f"{name}_blocks", f"{name}_scales"]
        yield Stored(name, partial(_read, shards, name), keys, block=BLOCK)
