"""ModelOpt: `weight` and `weight_scale`, and in NVFP4 a `weight_scale_2` that multiplies them."""

from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from tilewright.checkpoints.readers import fp8
from tilewright.checkpoints.readers.settings import Settings
from tilewright.checkpoints.readers.stored import Aliases, Stored, as_scale, positive_scales
from tilewright.checkpoints.tensor_files import Shards
from tilewright.formats.quantized import Quantized
from tilewright.models.calibration import Inputs
from tilewright.models.cuts import WHOLE, Cut

NVFP4_BLOCK, MXFP8_BLOCK = (1, 16), (1, 32)
ALGORITHMS = ("fp8", "fp8_per_channel_per_token", "nvfp4", "w4a16_nvfp4", "mxfp8")


def _read_nvfp4(shards: Shards, name: str, cut: Cut = WHOLE) -> Tensor:
    data = shards.matrix(name, torch.uint8, cut=cut.per(1, 2))
    scale = shards.read(f"{name}_scale", cut=cut.per(*NVFP4_BLOCK))
    global_scale = positive_scales(shards, f"{name}_scale_2")
    return Quantized(data, scale, block=NVFP4_BLOCK, format="nvfp4", global_scale=global_scale)


def _read_mxfp8(shards: Shards, name: str, cut: Cut = WHOLE) -> Tensor:
    data = shards.matrix(name, torch.float8_e4m3fn, cut=cut)
    scale = as_scale(shards.read(f"{name}_scale", cut=cut.per(*MXFP8_BLOCK)))
    return Quantized(data, scale, block=MXFP8_BLOCK, format="mxfp8")


def _microscaled(shards: Shards, algorithm: str) -> Iterator[Stored]:
    for layer in shards.stems(".weight_scale"):
        name = f"{layer}.weight"
        keys = [name, f"{name}_scale"]
        if algorithm == "mxfp8":
            read = partial(_read_mxfp8, shards, name)
            yield Stored(name, read, keys, Inputs("fp8"), block=MXFP8_BLOCK)
        else:
            read, keys = partial(_read_nvfp4, shards, name), [*keys, f"{name}_scale_2"]
            yield Stored(name, read, keys, block=NVFP4_BLOCK, unread=f"{layer}.input_scale")


def weights(settings: Settings, shards: Shards, aliases: Aliases) -> Iterator[Stored]:
    """Older releases keep the fields in a section."""
    settings = settings if "quant_algo" in settings.fields else settings.section("quantization")
    algorithm = settings.choice("quant_algo", ALGORITHMS)
    if algorithm.startswith("fp8"):
        return fp8.stored(shards, None, False, "fp8", algorithm == "fp8")
    size = (MXFP8_BLOCK if algorithm == "mxfp8" else NVFP4_BLOCK)[1]
    settings.choice("group_size", (size,), size)
    return _microscaled(shards, algorithm)
