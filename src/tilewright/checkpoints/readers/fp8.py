"""FP8: e4m3 weights and their scales, as transformers, GPTQModel and ModelOpt write them.

A scale multiplies even if it is called inverse, unless the config says that it divides.
"""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from tilewright.checkpoints.readers.settings import Settings
from tilewright.checkpoints.readers.stored import Aliases, Stored, as_scale, inputs_of
from tilewright.checkpoints.tensor_files import Shards
from tilewright.formats.quantized import Block, Quantized
from tilewright.models.cuts import WHOLE, Cut

USUAL_BLOCK = (128, 128)


def _implied_block(shape: list[int], scale_shape: list[int]) -> Block:
    wholes = {(1, 1): (-1, -1), (*shape[-2:-1], 1): (1, -1)}
    return wholes.get(as_scale(torch.empty(scale_shape, device="meta")).shape[-2:], USUAL_BLOCK)


def _read(
    shards: Shards, name: str, scale_name: str, block: Block, divides: bool, cut: Cut = WHOLE
) -> Tensor:
    data = shards.read(name, torch.float8_e4m3fn, cut=cut)
    scale = as_scale(shards.read(scale_name, cut=cut.per(*block) if data.dim() == 2 else cut))
    return Quantized(data, 1 / scale.float() if divides else scale, block=block)


def _scales(shards: Shards) -> dict[str, str]:
    """By weight. Under the last two names, only one beside a weight's codes is its scale."""
    found = {}
    for suffix in ("_scale", "_scale_inv"):
        for name in shards.stems(suffix):
            if name.endswith(".weight") or (suffix == "_scale_inv" and name in shards.names):
                found[name] = name + suffix
    for suffix in (".scale", ".qscale_weight"):
        for layer in shards.stems(suffix):
            if len(shards.shape(f"{layer}.weight")) > 1:
                found.setdefault(f"{layer}.weight", layer + suffix)
    return found


def stored(
    shards: Shards, given: Block | None, divides: bool, inputs: str | None, static: bool | None
) -> Iterator[Stored]:
    for name, scale in _scales(shards).items():
        block = given or _implied_block(shards.shape(name), shards.shape(scale))
        read = partial(_read, shards, name, scale, block, divides)
        yield Stored(
            name, read, [name, scale], inputs_of(shards, name, inputs, static), block=block
        )


def weights(settings: Settings, shards: Shards, aliases: Aliases) -> Iterator[Stored]:
    settings.choice("fmt", ("e4m3",), "e4m3")
    settings.choice("expert_dtype", ("fp8",), "fp8")
    scheme = settings.choice("activation_scheme", ("dynamic", "static", None), None)
    meaning = settings.choice("weight_scale_semantics", ("inverse", "multiplier", None), None)
    if meaning is None and "weight_scale_method" in settings.fields:  # GPTQModel has written both.
        settings.refuse("weight_scale_semantics", "'inverse' or 'multiplier'")
    given = settings.block("weight_block_size") if "weight_block_size" in settings.fields else None
    inputs = "fp8" if scheme or not meaning else None  # GPTQModel's is for weights alone.
    return stored(shards, given, meaning == "inverse", inputs, scheme and scheme == "static")
