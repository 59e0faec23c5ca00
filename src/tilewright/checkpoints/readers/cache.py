"""The static scales of a KV cache, which every method stores beside the attention's layers."""

import re

from tilewright.checkpoints.readers.settings import Settings
from tilewright.checkpoints.readers.stored import positive_scales
from tilewright.checkpoints.tensor_files import Shards
from tilewright.models.calibration import CacheScales

SCALE = re.compile(r"(.+?)(?:\.(?:k|v|qkv)_proj|\.attn(?<=attn\.attn))?\.(k|v|kv)_scale")


def _format(settings: Settings) -> str:
    if not isinstance(settings.fields.get("kv_cache_scheme"), dict):
        return "fp8"
    scheme = settings.section("kv_cache_scheme")
    scheme.choice("num_bits", (8,), 8)
    scheme.choice("symmetric", (True,), True)
    scheme.choice("strategy", ("tensor", "attn_head"), "tensor")
    return "fp8" if scheme.choice("type", ("float", "int"), "float") == "float" else "int8"


def cache_scales(settings: Settings, shards: Shards, names: list[str]) -> dict[str, CacheScales]:
    """From those of `names` that are such scales, by attention layer as the files name it."""
    found: dict[str, dict[str, str]] = {}
    for name in names:
        if match := SCALE.fullmatch(name):
            found.setdefault(match[1], {}).update(dict.fromkeys(match[2], name))
    return {
        layer: CacheScales(
            _format(settings),
            *(positive_scales(shards, keys.get(x, f"{layer}.{x}_scale")) for x in "kv"),
        )
        for layer, keys in found.items()
    }
