"""AWQ: `qweight [K, N/8]` and `qzeros [G, N/8]`, both packed along N, and `scales [G, N]`."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from tilewright.checkpoints import words
from tilewright.checkpoints.readers.settings import Settings
from tilewright.checkpoints.readers.stored import Aliases, Stored, integers
from tilewright.checkpoints.tensor_files import Shards
from tilewright.formats.quantized import Block
from tilewright.models.cuts import WHOLE, Cut


def _codes(shards: Shards, name: str, cut: Cut) -> Tensor:
    """With N first. A word holds its four even columns, and then its four odd ones."""
    packed = shards.matrix(name, torch.int32, cut=cut.per(8, 1).turned)
    nibbles = words.split(words.bytes_of(packed), 4)
    return nibbles.unflatten(1, (-1, 2, 4)).mT.flatten(1).T


def _read(shards: Shards, layer: str, block: Block, cut: Cut = WHOLE) -> Tensor:
    data, groups = words.join(_codes(shards, f"{layer}.qweight", cut), 4), cut.per(*block)
    scale = shards.matrix(f"{layer}.scales", cut=groups.turned).T
    return integers(data, 4, scale, _codes(shards, f"{layer}.qzeros", groups), block)


def _block(settings: Settings) -> Block:
    settings.choice("bits w_bit wbits", (4,))
    settings.choice("version checkpoint_format format", ("gemm",), "gemm")
    if settings.get("backend", str, "").lower() == "llm-awq":  # The others only name a kernel.
        settings.refuse("backend", "one that reads AutoAWQ's layout")
    return 1, settings.group_size("group_size q_group_size")


def stored(settings: Settings, shards: Shards, layer: str) -> Stored:
    block, keys = _block(settings), [f"{layer}.{part}" for part in ("qweight", "qzeros", "scales")]
    return Stored(f"{layer}.weight", partial(_read, shards, layer, block), keys, block=block)


def weights(settings: Settings, shards: Shards, aliases: Aliases) -> Iterator[Stored]:
    _block(settings)
    layers = shards.stems(".qweight")
    for name in sorted({*shards.stems(".scales")} - {*layers}):
        if f"{name}.qzeros" not in shards.names:
            raise ValueError(f"{name}.scales rescales an activation: want AWQ on weights alone")
    return (stored(settings, shards, layer) for layer in layers)
