"""GPTQ: `qweight [K/8, N]` packed along K, `qzeros [G, N/8]` along N, and `scales [G, N]`."""

import re
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from tilewright.checkpoints import words
from tilewright.checkpoints.errors import naming
from tilewright.checkpoints.readers.settings import Settings
from tilewright.checkpoints.readers.stored import Aliases, Stored, column_order, integers
from tilewright.checkpoints.tensor_files import Shards
from tilewright.models.cuts import WHOLE, Cut

ONES = {4: 0x11111111, 8: 0x01010101}  # a word of them, by their bits


class Scheme(NamedTuple):
    bits: int
    group_size: int
    symmetric: bool
    act_order: bool
    zeros_less_one: bool  # as the first version stores them
    borrows: bool  # whether that one was taken from whole words, so that a 0 borrowed


def _scheme(settings: Settings) -> Scheme:
    settings.forbid("is_marlin_format", "rotation")
    return Scheme(
        settings.choice("bits w_bit wbits", tuple(ONES)),
        settings.group_size("group_size q_group_size groupsize"),
        settings.get("sym", bool, True),
        settings.get("desc_act", bool, False),
        settings.choice("checkpoint_format format", ("gptq", "gptq_v2"), "gptq") == "gptq",
        "gptqmodel" in str(settings.section("meta").fields.get("quantizer")).lower(),
    )


def _for_layer(settings: Settings, names: Sequence[str]) -> Settings:
    """The first pattern in `dynamic` that matches the layer overrides fields."""
    for pattern, fields in settings.get("dynamic", dict, {}).items():
        with naming(where := f"{settings.where}.dynamic[{pattern!r}]", re.error):
            compiled = re.compile(pattern.removeprefix("+:").removeprefix("-:"))
        # A layer that is excluded has no codes, so an exclusion was meant for another name.
        if not pattern.startswith("-:") and any(map(compiled.match, names)):
            return Settings(settings.fields | Settings(fields, where).fields, where)
    return settings


def _zeros(packed: Tensor, scheme: Scheme) -> Tensor:
    if scheme.zeros_less_one and scheme.borrows:
        return words.split(words.bytes_of(packed + ONES[scheme.bits]), scheme.bits)
    zeros = words.split(words.bytes_of(packed), scheme.bits)
    return (zeros + 1) & (2**scheme.bits - 1) if scheme.zeros_less_one else zeros


def _read(
    shards: Shards, layer: str, scheme: Scheme, order: Tensor | None, cut: Cut = WHOLE
) -> Tensor:
    block, word = (1, scheme.group_size), 32 // scheme.bits
    codes = shards.matrix(f"{layer}.qweight", torch.int32, cut=cut.per(1, word).turned)
    scale = shards.matrix(f"{layer}.scales", cut=cut.per(*block).turned).T
    zeros = shards.matrix(f"{layer}.qzeros", torch.int32, cut=cut.per(word, block[1]).turned)
    data = words.bytes_of(codes.T)
    zero = _zeros(zeros, scheme).T[: len(data)]
    centred = scheme.symmetric and bool((zero == 2 ** (scheme.bits - 1)).all())
    return integers(data, scheme.bits, scale, None if centred else zero, block, order)


def stored(settings: Settings, shards: Shards, layer: str) -> Stored:
    scheme, order = _scheme(settings), None
    if scheme.act_order or f"{layer}.g_idx" in shards.names:
        with naming(layer):
            order = column_order(shards.read(f"{layer}.g_idx"), scheme.group_size)
    keys = [f"{layer}.{part}" for part in ("qweight", "qzeros", "scales", "g_idx")]
    read, block = partial(_read, shards, layer, scheme, order), (1, scheme.group_size)
    return Stored(f"{layer}.weight", read, keys, permuted=order is not None, block=block)


def weights(settings: Settings, shards: Shards, aliases: Aliases) -> Iterator[Stored]:
    _scheme(settings)  # Another layout may have no `qweight` at all, and is to be named.
    for layer in shards.stems(".qweight"):
        own = _for_layer(settings, aliases(layer)) if "dynamic" in settings.fields else settings
        yield stored(own, shards, layer)
