"""AWQ: `qweight [K, N/8]` and `qzeros [G, N/8]`, both packed along N, and `scales [G, N]`."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from tilewright.checkpoints import words
from tilewright.checkpoints.files import Shards
from tilewright.checkpoints.readers.settings import Settings
from tilewright.checkpoints.readers.stored import Stored, integers


def _codes(shards: Shards, name: str) -> Tensor:
    """With N first. A word holds its four even columns, and then its four odd ones."""
    nibbles = words.split(words.bytes_of(shards.matrix(name, torch.int32)), 4)
    return nibbles.unflatten(1, (-1, 2, 4)).mT.flatten(1).T


def _read(shards: Shards, layer: str, group_size: int) -> Tensor:
    data = words.join(_codes(shards, f"{layer}.qweight"), 4)
    scale, zero = shards.matrix(f"{layer}.scales").T, _codes(shards, f"{layer}.qzeros")
    return integers(data, 4, scale, zero, (1, group_size))


def weights(settings: Settings, shards: Shards) -> Iterator[Stored]:
    settings.choice("bits w_bit wbits", (4,))
    settings.choice("version checkpoint_format format", ("gemm",), "gemm")
    settings.choice("backend", ("autoawq", "auto", "auto_trainable", "gemm"), "auto")
    group_size = settings.group_size("group_size q_group_size")
    layers = shards.stems(".qweight")
    for name in sorted({*shards.stems(".scales")} - {*layers}):
        if f"{name}.qzeros" not in shards.names:
            raise ValueError(f"{name}.scales rescales an activation: want AWQ on weights alone")
    for layer in layers:
        keys = [f"{layer}.{part}" for part in ("qweight", "qzeros", "scales")]
        yield Stored(f"{layer}.weight", partial(_read, shards, layer, group_size), keys)
