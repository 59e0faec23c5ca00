"""FP8: e4m3 weights, which their scales multiply, although those may be called inverse."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from tilewright.checkpoints.files import Shards
from tilewright.checkpoints.readers.settings import Settings
from tilewright.checkpoints.readers.stored import Stored, as_scale
from tilewright.formats.quantized import Block, Quantized

USUAL_BLOCK = (128, 128)


def _read(shards: Shards, name: str, scale_name: str, block: Block | None) -> Tensor:
    data, scale = shards.read(name, torch.float8_e4m3fn), as_scale(shards.read(scale_name))
    if block is None:
        wholes = {(1, 1): (-1, -1), (*data.shape[-2:-1], 1): (1, -1)}
        block = wholes.get(scale.shape[-2:], USUAL_BLOCK)
    return Quantized(data, scale, block=block)


def weights(settings: Settings, shards: Shards) -> Iterator[Stored]:
    settings.choice("fmt", ("e4m3",), "e4m3")
    settings.choice("expert_dtype", ("fp8",), "fp8")
    settings.choice("activation_scheme", ("dynamic", "static"), "dynamic")
    block = settings.block("weight_block_size") if "weight_block_size" in settings.fields else None
    for suffix in ("_scale_inv", "_scale"):
        for name in shards.stems(suffix):
            if name.endswith(".weight") or (suffix == "_scale_inv" and name in shards.names):
                read = partial(_read, shards, name, name + suffix, block)
                yield Stored(name, read, [name, name + suffix], "fp8")
