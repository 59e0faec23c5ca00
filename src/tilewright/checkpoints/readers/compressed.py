"""compressed-tensors: `weight` or `weight_packed`, with `weight_scale`, under groups of schemes."""

import re
from collections.abc import Iterator, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from tilewright.checkpoints import words
from tilewright.checkpoints.errors import naming
from tilewright.checkpoints.readers.settings import Settings
from tilewright.checkpoints.readers.stored import (
    Aliases,
    Stored,
    as_scale,
    column_order,
    inputs_of,
    integers,
    positive_scales,
)
from tilewright.checkpoints.tensor_files import Shards
from tilewright.formats.quantized import Block, Quantized
from tilewright.models.cuts import WHOLE, Cut

PACKED, MXFP4, MXFP8 = "pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized"
NVFP4 = "nvfp4-pack-quantized"
LAYOUTS = (PACKED, MXFP4, MXFP8, NVFP4, "int-quantized", "float-quantized", "naive-quantized")
PARTS = ("", "_packed", "_scale", "_zero_point", "_shape", "_g_idx")


class Scheme(NamedTuple):
    layout: str
    is_float: bool
    bits: int
    block: Block
    symmetric: bool | None  # if the config does not say, the tensors do
    activations: str | None
    static: bool | None  # whether those have a stored scale, likewise


def _block(weights: Settings) -> Block:
    implied = "group" if "group_size" in weights.fields else "tensor"
    strategies = ("tensor", "channel", "group", "tensor_group", "block")
    match weights.choice("strategy", strategies, implied):
        case "tensor":
            return -1, -1
        case "channel":
            return 1, -1
        case "group" | "tensor_group":
            return 1, weights.group_size("group_size")
    return weights.block("block_structure")


def _is_float(numbers: Settings) -> bool:
    return numbers.choice("type", ("int", "float"), "int") == "float"


def _scheme(settings: Settings, group: Settings) -> Scheme:
    layout = (group if "format" in group.fields else settings).choice("format", LAYOUTS)
    weights, inputs, activations = (
        group.section("weights"),
        group.section("input_activations"),
        None,
    )
    if layout == NVFP4 and inputs.fields.get("num_bits") == 4:  # Ours stay plain.
        inputs = Settings({}, inputs.where)
    if inputs.fields:
        inputs.choice("num_bits", (8,), 8)
        activations = "fp8" if _is_float(inputs) else "int8"
    is_float, bits = _is_float(weights), weights.choice("num_bits", (4, 8), 8)
    if (layout in (MXFP4, NVFP4)) != (is_float and bits == 4) or (layout == PACKED and is_float):
        weights.refuse("type", f"one that {layout} holds in {bits} bits")
    if weights.fields.get("strategy") == "tensor_group" and layout != NVFP4:
        weights.refuse("strategy", f"one that {layout} holds")
    symmetric = weights.get("symmetric", bool, is_float or None)
    dynamic = inputs.get("dynamic", bool, None)
    static = None if dynamic is None else not dynamic
    return Scheme(layout, is_float, bits, _block(weights), symmetric, activations, static)


def _schemes(settings: Settings) -> dict[str, Scheme]:
    """By target: a layer's name, "re:" and a pattern for it, or the name of its class."""
    settings.forbid("transform_config")
    settings.section("sparsity_config").choice("format", ("dense",), "dense")
    groups, schemes = settings.section("config_groups"), dict[str, Scheme]()
    for group in map(groups.section, groups.fields):
        if "weights" in group.fields:
            targets = map(str, group.get("targets", list))
            schemes |= dict.fromkeys(targets, _scheme(settings, group))
    return schemes


def _scheme_of(names: Sequence[str], schemes: dict[str, Scheme], patterns: list[str]) -> Scheme:
    """A name comes before a pattern, and that before a class."""
    for layer in names:
        if layer in schemes:
            return schemes[layer]
        for target in patterns:
            with naming(f"the target {target!r}", re.error):
                if re.match(target.removeprefix("re:"), layer):
                    return schemes[target]
    kind = "Embedding" if "embed_tokens" in layer else "Linear"
    if kind not in schemes and len({*schemes.values()}) != 1:
        came = f"{layer} has a weight_scale"
        raise ValueError(f"{came}: want weights for it among the targets of config_groups")
    return schemes.get(kind) or next(iter(schemes.values()))


def _read_packed(
    shards: Shards, name: str, scheme: Scheme, order: Tensor | None, cut: Cut
) -> Tensor:
    """Signed codes are stored plus 8, or plus 128. Zero points are packed along N."""
    bits, zero, groups = scheme.bits, None, cut.per(*scheme.block)
    data = words.bytes_of(shards.matrix(f"{name}_packed", torch.int32, cut=cut.per(1, 32 // bits)))
    rows, row_words = shards.shape(f"{name}_packed")
    shape = shards.read(f"{name}_shape", torch.int64, torch.int32).tolist()
    if not isinstance(shape, list) or len(shape) != 2 or -(-shape[1] * bits // 32) != row_words:
        came = f"{name}_shape is {shape}"
        raise ValueError(f"{came}: want that of {rows} rows of {row_words * 32 // bits} codes")
    if not scheme.symmetric:
        zero = shards.read(f"{name}_zero_point", torch.int32, torch.int8)
        if zero.dtype == torch.int32:
            zero = words.split(words.bytes_of(as_scale(zero).mT), bits).mT[:rows]
        else:
            zero = (as_scale(zero).int() + 2 ** (bits - 1)).to(torch.uint8)
        with naming(f"{name}_zero_point is too small", RuntimeError):
            zero = groups.of(zero).clone()
    scale = as_scale(shards.read(f"{name}_scale", cut=groups))
    return integers(
        data[:, : cut.shape(shape)[1] * bits // 8], bits, scale, zero, scheme.block, order
    )


def _read(
    shards: Shards, name: str, scheme: Scheme, order: Tensor | None, cut: Cut = WHOLE
) -> Tensor:
    if scheme.layout == PACKED:
        return _read_packed(shards, name, scheme, order, cut)
    groups = cut.per(*scheme.block)
    scale = as_scale(shards.read(f"{name}_scale", cut=groups))
    if scheme.layout in (MXFP4, NVFP4):
        data = shards.matrix(f"{name}_packed", torch.uint8, cut=cut.per(1, 2))
        if scheme.layout == MXFP4:
            return Quantized(data, scale, block=scheme.block, format="mxfp4")
        factor = positive_scales(shards, f"{name}_global_scale").reciprocal()  # Theirs divides.
        return Quantized(data, scale, block=scheme.block, format="nvfp4", global_scale=factor)
    data = shards.matrix(name, torch.float8_e4m3fn if scheme.is_float else torch.int8, cut=cut)
    zero = None if scheme.symmetric else as_scale(shards.read(f"{name}_zero_point", cut=groups))
    data = data if order is None else data.index_select(1, order)
    format = "mxfp8" if scheme.layout == MXFP8 else None
    return Quantized(data, scale, block=scheme.block, format=format, zero=zero, perm=order)


def _is_symmetric(shards: Shards, name: str, scheme: Scheme) -> bool:
    """Some writers store a symmetric weight's zero points too, which are then all 0."""
    if (key := f"{name}_zero_point") not in shards.names:
        return scheme.symmetric is not False
    if scheme.symmetric:
        zero = shards.read(key)
        packed = zero.dtype == torch.int32 and scheme.layout == PACKED
        middle = {4: 0x88, 8: 0x80}[scheme.bits]
        if (words.bytes_of(as_scale(zero)) != middle).any() if packed else zero.float().any():
            came = f"{key} is not all 0, and the config calls the weight symmetric"
            raise ValueError(f"{came}: want symmetric to be false, or no zero points")
    return bool(scheme.symmetric)


def weights(settings: Settings, shards: Shards, aliases: Aliases) -> Iterator[Stored]:
    schemes = _schemes(settings)
    patterns = sorted(target for target in schemes if target.startswith("re:"))
    for layer in shards.stems(".weight_scale"):
        name, scheme, order = f"{layer}.weight", _scheme_of(aliases(layer), schemes, patterns), None
        scheme = scheme._replace(symmetric=_is_symmetric(shards, name, scheme))
        if f"{name}_g_idx" in shards.names and (groups := shards.read(f"{name}_g_idx")).max() >= 0:
            with naming(layer):
                order = column_order(groups, scheme.block[1])
        read, keys = partial(_read, shards, name, scheme, order), [name + part for part in PARTS]
        keys += [f"{name}_global_scale"] * (scheme.layout == NVFP4)
        inputs = inputs_of(shards, name, scheme.activations, scheme.static)
        unread = f"{layer}.input_global_scale"
        yield Stored(name, read, keys, inputs, order is not None, scheme.block, unread)
