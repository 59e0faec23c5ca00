"""A decoder that shares nothing with the package: it works from each format's definition."""

import math

import torch

import tilewright as tw

FORMATS = ("fp8", "bf8", "int8", "int4", "mxfp4")
MICROSCALED = {"nvfp4": (1, 16), "mxfp8": (1, 32)}  # further formats, each with its usual block
STORAGE = {"fp8": torch.float8_e4m3fn, "bf8": torch.float8_e5m2, "int8": torch.int8}


def minifloat(code, exponent_bits, mantissa_bits):
    sign = -1 if code >> (exponent_bits + mantissa_bits) else 1
    exponent, mantissa = divmod(code % 2 ** (exponent_bits + mantissa_bits), 2**mantissa_bits)
    if (exponent_bits, exponent, mantissa) == (4, 15, 7):
        return math.nan
    if (exponent_bits, exponent) == (5, 31):
        return math.nan if mantissa else sign * math.inf
    bias = 2 ** (exponent_bits - 1) - 1
    return sign * ((exponent > 0) + mantissa / 2**mantissa_bits) * 2.0 ** (max(exponent, 1) - bias)


TABLES = {
    "fp8": [minifloat(code, 4, 3) for code in range(256)],
    "bf8": [minifloat(code, 5, 2) for code in range(256)],
    "int8": [code - 256 * (code > 127) for code in range(256)],
    "int4": list(range(16)),
    "mxfp4": [minifloat(code, 2, 1) for code in range(16)],
}


TABLES |= {"nvfp4": TABLES["mxfp4"], "mxfp8": TABLES["fp8"]}


def values_of(q):
    """In float64. A plain tensor is its own value."""
    if not isinstance(q, tw.Quantized):
        return q.double()
    if q.transposed:
        return values_of(q.mT).mT
    codes = q.qdata.view(torch.uint8).long()
    if len(TABLES[q.format]) == 16:
        codes = torch.stack([codes % 16, codes // 16], -1).flatten(-2)
    rows, cols = (
        torch.arange(size, device=q.device) // (size if side == -1 else side)
        for side, size in zip(q.block, q.shape[-2:], strict=True)
    )
    at = (..., rows[:, None], cols)
    zero = 8 * (q.format == "int4") if q.zero is None else q.zero.double()[at]
    table = torch.tensor(TABLES[q.format], dtype=torch.float64, device=q.device)
    stored = (table[codes] - zero) * q.scale.float().double()[at]
    if q.format == "nvfp4":
        stored = stored * q.global_scale.double().expand(q.scale.shape)[at]
    return stored if q.perm is None else torch.empty_like(stored).index_copy(-1, q.perm, stored)


def all_codes(format, device):
    """`[codes, 2]`, with each code twice in its row."""
    codes = torch.arange(len(TABLES[format]), dtype=torch.uint8, device=device)[:, None]
    data = codes.repeat(1, 2).view(STORAGE[format]) if format in STORAGE else codes * 17
    return tw.Quantized(data, torch.ones(1, 1, device=device), block=(-1, -1), format=format)


def coded(backend, shape, kind, scale_dtype=torch.float32):
    """`kind` is a dtype, or a format, a block and maybe the dtype of its zero points."""
    if isinstance(kind, torch.dtype):
        return backend.integers(*shape, dtype=kind)
    format, block, *zero_dtype = kind
    if len(TABLES[format]) == 256:
        data = backend.integers(*shape, dtype=STORAGE[format.removeprefix("mx")])
    else:
        sizes = (*shape[:-1], shape[-1] // 2)
        data = torch.randint(256, sizes, generator=backend.generator).to(
            backend.device, torch.uint8
        )
    blocks = [
        1 if side == -1 else -(-size // side) for side, size in zip(block, shape[-2:], strict=True)
    ]
    scale = (2 ** (backend.integers(*shape[:-2], *blocks, dtype=torch.float32) // 3)).to(
        scale_dtype
    )
    if format == "nvfp4":
        factor = 2 ** backend.integers(*shape[:-2], 1, 1, dtype=torch.float32)
        scale = scale.to(torch.float8_e4m3fn)
        return tw.Quantized(data, scale, block=block, format=format, global_scale=factor)
    scale = scale.to(torch.float8_e8m0fnu) if format == "mxfp8" else scale
    zero = backend.integers(*scale.shape).abs().to(*zero_dtype) if zero_dtype else None
    return tw.Quantized(data, scale, block=block, format=format, zero=zero)
