"""Quantized matrices as compressed-tensors stores and describes them."""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewright.checkpoints import words
from tilewright.checkpoints.chunks import regridded
from tilewright.checkpoints.readers.compressed import MXFP4, MXFP8, NVFP4, PACKED
from tilewright.formats.numbers import FORMATS
from tilewright.formats.quantized import Block, Quantized
from tilewright.models.calibration import CacheScales, Inputs

SMALLEST_GROUP = 16


class Scheme(NamedTuple):
    format: str
    block: Block
    symmetric: bool
    activations: str | None
    static: bool = False  # whether those have a stored scale
    shifted: bool = False  # and a zero point
    exponents: bool = False  # whether the weight's scales are e8m0, one for each 32 of a row

    @property
    def layout(self) -> str:
        if self.format == self.activations == "int8" and self.symmetric and self.block[1] == -1:
            return "int-quantized"
        floats = MXFP8 if self.exponents else "float-quantized"
        return {"fp8": floats, "mxfp4": MXFP4, "nvfp4": NVFP4}.get(self.format, PACKED)


def global_scale_in(weight: Quantized) -> Tensor:
    """Of a matrix that has one."""
    assert weight.global_scale is not None
    return weight.global_scale[0, 0]


def _check(weight: Quantized) -> None:
    format, zero = weight.parts.format, weight.zero
    if weight.format == "bf8":
        raise ValueError("it is bf8: want int4, int8, fp8, mxfp4, nvfp4 or mxfp8")
    if weight.perm is not None:
        raise ValueError("it has a perm (act-order): want columns in their own order")
    if weight.transposed:
        raise ValueError("it is stored as [K, N]: want the weight of a torch.nn.Linear")
    if weight.format == "mxfp4" and (
        (weight.block, weight.scale.dtype, weight.shape[1] % 32)
        != ((1, 32), torch.float8_e8m0fnu, 0)
    ):
        came = f"it is {weight!r}, with scales of {weight.scale.dtype}"
        raise ValueError(f"{came}: want whole blocks of (1, 32), with e8m0 scales")
    if weight.global_scale is not None:
        if weight.block != (1, 16) or weight.shape[1] % 16:
            raise ValueError(f"it is {weight!r}: want whole blocks of (1, 16)")
        if (weight.global_scale != global_scale_in(weight)).any() or global_scale_in(weight) <= 0:
            raise ValueError("its global scales differ, or are not positive: want one that is")
    if not weight.parts.full_scale.isfinite().all():
        raise ValueError("its scales hold NaN or infinity: want a weight of finite values")
    if format.codes.name == "fp8" and (weight.qdata.view(torch.uint8) & 127).max() == 127:
        raise ValueError("its codes hold NaN: want a weight of finite values")
    if zero is not None and format.lowest is None:
        raise ValueError(f"it is {format.name} with zero points: want them only for integers")
    if zero is not None and format.lowest is not None:
        lowest, highest = format.lowest, format.lowest + 2**format.bits - 1
        if not torch.equal(zero.float(), zero.float().round().clamp(lowest, highest)):
            raise ValueError(f"its zero points are not all integers from {lowest} to {highest}")


def scheme_of(weight: Quantized, inputs: Inputs, of_expert: bool) -> Scheme:
    """Engines read 2-D blocks only of fp8, so other scales are repeated for each row."""
    _check(weight)
    (rows, cols), length = weight.block, weight.shape[1]
    format, static = weight.parts.format.codes.name, inputs.scale is not None
    # Experts may have one scale for a matrix only if they have one for its inputs too.
    lone = cols == -1 and weight.scale.numel() == 1 and (static or not of_expert)
    if format == "fp8" and lone:
        block = (-1, -1)
    elif format == "fp8" and rows > 1 and cols != -1:
        block = (rows, cols)
    else:
        block = (1, cols if cols == -1 else math.gcd(cols, length))
        if length <= cols and length < SMALLEST_GROUP:
            block = (1, -1)
        elif block[1] != cols and block[1] < SMALLEST_GROUP:
            came = f"it has {length} columns in groups of {cols}"
            raise ValueError(f"{came}: want both to be multiples of {SMALLEST_GROUP}")
    exponents = weight.scale.dtype == torch.float8_e8m0fnu and block == weight.block == (1, 32)
    rest = (static, bool(inputs.zero), exponents and format in ("fp8", "mxfp4"))
    return Scheme(format, block, weight.zero is None, inputs.format, *rest)


def harmonized(schemes: dict[str, Scheme], weights: dict[str, Any]) -> dict[str, Scheme]:
    """Groups must divide a row. Those that had one size get one again, for engines that fuse."""
    sizes: dict[Block, int] = {}
    grouped = {name: s for name, s in schemes.items() if s.block[0] == 1 and s.block[1] != -1}
    grouped = {name: scheme for name, scheme in grouped.items() if not scheme.exponents}
    for name, scheme in grouped.items():
        sizes[weights[name].block] = math.gcd(sizes.get(weights[name].block, 0), scheme.block[1])
    return schemes | {
        name: scheme._replace(block=(1, sizes[weights[name].block]))
        for name, scheme in grouped.items()
        if sizes[weights[name].block] >= SMALLEST_GROUP
    }


def tensors_of(name: str, weight: Quantized, scheme: Scheme) -> dict[str, Tensor]:
    if scheme.exponents:
        codes = f"{name}_packed" if scheme.format == "mxfp4" else name
        return {codes: weight.qdata, f"{name}_scale": weight.scale.view(torch.uint8)}
    if scheme.layout == NVFP4:
        divisor = global_scale_in(weight).reciprocal()[None]
        parts = {"_packed": weight.qdata, "_scale": weight.scale, "_global_scale": divisor}
        return {name + suffix: part for suffix, part in parts.items()}
    format, scale = FORMATS[scheme.format], weight.scale
    scale = scale if scale.dtype.itemsize in (2, 4) else scale.float()
    weight = regridded(Quantized.of(weight.parts._replace(scale=scale), weight.dtype), scheme.block)
    zero = None if weight.zero is None else weight.zero.to(format.storage)
    parts = {"_scale": weight.scale.flatten() if scheme.block == (-1, -1) else weight.scale}
    if scheme.layout == PACKED:
        parts["_packed"] = words.words_of(words.to_unsigned(weight.qdata, format.bits))
        parts["_shape"] = torch.tensor(weight.shape)
        if zero is not None:
            zero = words.words_of(words.join(words.to_unsigned(zero, format.bits).T, format.bits)).T
    else:
        parts[""] = weight.qdata
    if zero is not None:
        parts["_zero_point"] = zero
    return {name + suffix: part for suffix, part in parts.items()}


def input_tensors_of(layer: str, inputs: Inputs) -> dict[str, Tensor]:
    found = {} if inputs.scale is None else {"scale": torch.tensor([inputs.scale])}
    found |= {"zero_point": torch.tensor([inputs.zero], dtype=torch.int8)} if inputs.zero else {}
    return {f"{layer}.input_{name}": t for name, t in found.items()}


def cache_tensors_of(layer: str, scales: CacheScales) -> dict[str, Tensor]:
    pair = torch.broadcast_tensors(scales.k, scales.v)
    shape = (-1, 1, 1) if len(pair[0]) > 1 else (1,)
    return {f"{layer}.{x}_scale": t.reshape(shape) for x, t in zip("kv", pair, strict=True)}


def _numbers(format: str, symmetric: bool, dynamic: bool) -> dict[str, Any]:
    kind = "float" if FORMATS[format].lowest is None else "int"
    fields = {"num_bits": FORMATS[format].bits, "type": kind}
    return fields | {"symmetric": symmetric, "dynamic": dynamic}


def _group(scheme: Scheme, targets: list[str]) -> dict[str, Any]:
    rows, cols = scheme.block
    by_group = {"strategy": "group", "group_size": cols}
    weights, inputs = _numbers(scheme.format, scheme.symmetric, False), None
    if cols == -1:
        weights["strategy"] = "tensor" if rows == -1 else "channel"
    else:
        weights |= by_group if rows == 1 else {"strategy": "block", "block_structure": [rows, cols]}
    if scheme.exponents:
        weights["scale_dtype"] = str(torch.uint8)
    if scheme.layout == NVFP4:
        weights |= {"strategy": "tensor_group", "scale_dtype": str(torch.float8_e4m3fn)}
    if scheme.activations is not None:
        inputs = _numbers(scheme.activations, not scheme.shifted, not scheme.static)
        dynamic = {"strategy": "token"} if cols == -1 else by_group
        inputs |= {"strategy": "tensor"} if scheme.static else dynamic
    described = {"weights": weights, "input_activations": inputs, "format": scheme.layout}
    return {"targets": targets} | described


def _cache_scheme(caches: Iterable[CacheScales]) -> dict[str, Any] | None:
    kinds = {(one.format, max(len(one.k), len(one.v)) > 1) for one in caches}
    if len(kinds) > 1:
        raise ValueError("the layers' caches differ in format or in their number of scales")
    for format, by_head in kinds:
        return _numbers(format, True, False) | {"strategy": "attn_head" if by_head else "tensor"}
    return None


def config_of(
    layers: dict[str, Scheme], ignored: Iterable[str], caches: Iterable[CacheScales]
) -> dict[str, Any]:
    """The `quantization_config`. transformers takes the first group for the experts'."""
    targets: dict[Scheme, list[str]] = {}
    for layer in sorted(layers, key=lambda layer: ".experts." not in layer):
        targets.setdefault(layers[layer], []).append(layer)
    layouts, cache = {scheme.layout for scheme in targets} or {"dense"}, _cache_scheme(caches)
    return {
        "quant_method": "compressed-tensors",
        "quantization_status": "compressed",
        "format": layouts.pop() if len(layouts) == 1 else "mixed-precision",
        "config_groups": {
            f"group_{number}": _group(scheme, names if len(targets) > 1 else ["Linear"])
            for number, (scheme, names) in enumerate(targets.items())
        },
        "ignore": sorted(ignored),
    } | ({"kv_cache_scheme": cache} if cache else {})
