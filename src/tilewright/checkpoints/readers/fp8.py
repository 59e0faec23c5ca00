"""FP8: e4m3 weights, which their scales multiply, although those may be called inverse."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from tilewright.checkpoints.files import Shards
from tilewright.checkpoints.readers.settings import Settings
from tilewright.checkpoints.readers.stored import Stored, as_scale
from tilewright.formats.quantized import Block, Quantized
from tilewright.models.cuts import WHOLE, Cut

USUAL_BLOCK = (128, 128)


def _implied_block(shape: list[int], scale_shape: list[int]) -> Block:
    wholes = {(1, 1): (-1, -1), (*shape[-2:-1], 1): (1, -1)}
    return wholes.get(as_scale(torch.empty(scale_shape, device="meta")).shape[-2:], USUAL_BLOCK)


def _read(shards: Shards, name: str, scale_name: str, block: Block, cut: Cut = WHOLE) -> Tensor:
    data = shards.read(name, torch.float8_e4m3fn, cut=cut)
    scale = shards.read(scale_name, cut=cut.per(*block) if data.dim() == 2 else cut)
    return Quantized(data, as_scale(scale), block=block)


def weights(settings: Settings, shards: Shards) -> Iterator[Stored]:
    settings.choice("fmt", ("e4m3",), "e4m3")
    settings.choice("expert_dtype", ("fp8",), "fp8")
    settings.choice("activation_scheme", ("dynamic", "static"), "dynamic")
    given = settings.block("weight_block_size") if "weight_block_size" in settings.fields else None
    for suffix in ("_scale_inv", "_scale"):
        for name in shards.stems(suffix):
            if name.endswith(".weight") or (suffix == "_scale_inv" and name in shards.names):
                block = given or _implied_block(shards.shape(name), shards.shape(name + suffix))
                read = partial(_read, shards, name, name + suffix, block)
                yield Stored(name, read, [name, name + suffix], "fp8", block=block)
