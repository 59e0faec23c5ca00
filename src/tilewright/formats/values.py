"""`Quantized.dequantize` in float32, to the bit, in the steps that a CPU is quickest at.

The reference decodes a weight on every call, so this is most of a quantized model's time there.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from tilewright.formats.numbers import decode
from tilewright.formats.quantized import Parts, Quantized, spread

MOST_KEPT_BYTES = 2**31

# For each open `keeping_weights`: by where a weight lies, the weight itself and its values.
_kept: list[dict[object, tuple[Quantized, Tensor]]] = []


def _nibbles(parts: Parts) -> Tensor:
    """A byte for each shuffled code. One nibble of eight 16-bit words is a run of eight codes."""
    words = parts.data.view(torch.int16)
    runs = [((words >> 4 * i) & 15).to(torch.uint8).view(torch.int64) for i in (0, 2, 1, 3)]
    return torch.stack(runs, -1).flatten(-2).view(torch.uint8)


def _as_half(signed: Tensor, shift: int, mask: int, bias: int) -> Tensor:
    """Small floats at the top of their bytes, whose bits move to where float16 has them."""
    bits = signed.to(torch.int16).bitwise_left_shift_(shift).bitwise_and_(mask - 2**15)
    return bits.view(torch.float16).float().mul_(2.0 ** (15 - bias))


def _codes(parts: Parts) -> Tensor:
    data, format = parts.data, parts.format.codes
    if parts.shuffled and data.is_contiguous() and data.storage_offset() % 2 == 0:
        if format.name == "int4":
            return _nibbles(parts).float()
        return _as_half((_nibbles(parts) << 4).view(torch.int8), 5, 0x0E00, format.bias)
    if format.name == "fp8" and (data.view(torch.uint8) & 127).max() < 127:  # There is no NaN.
        return _as_half(data.view(torch.int8), 7, 0x3F80, format.bias)
    return decode(parts.ordered(False).data, format)


def values_of(t: Quantized) -> Tensor:
    parts = t.parts
    if parts.perm is not None or not t.numel():
        return t.dequantize(torch.float32)
    values, (rows, cols) = _codes(parts), parts.sides

    def by_row(blocks: Tensor) -> Tensor:
        each = blocks.float() if rows == 1 else blocks.float().repeat_interleave(rows, -2)
        return each[..., : values.shape[-2], :, None]

    whole, scale = values.shape[-1] // cols, by_row(parts.scale)
    zero = None if parts.zero is None else by_row(parts.zero)
    even, ragged = values[..., : whole * cols], values[..., None, whole * cols :]
    for groups, own in (
        (even.unflatten(-1, (whole, cols)), slice(whole)),
        (ragged, slice(-1, None)),
    ):
        if zero is not None or parts.format.zero:
            groups.sub_(parts.format.zero if zero is None else zero[..., own, :])
        groups.mul_(scale[..., own, :])
    if parts.global_scale is not None:
        values.mul_(spread(parts.global_scale, parts.sides, parts.shape))
    return values.mT if t.transposed else values


@contextmanager
def keeping_weights() -> Iterator[None]:
    """Within it no weight may change, and the first 2 GiB of them are decoded only once."""
    _kept.append({})
    try:
        yield
    finally:
        _kept.pop()


def weight_values_of(t: Quantized) -> Tensor:
    if not _kept:
        return values_of(t)
    stored = [x for x in t.parts[:4] if isinstance(x, Tensor)]
    kept, key = _kept[-1], (t.transposed, *((x.data_ptr(), x.shape, x.stride()) for x in stored))
    if key in kept:
        return kept[key][1]
    values = values_of(t)
    if values.nbytes + sum(held.nbytes for _, held in kept.values()) <= MOST_KEPT_BYTES:
        kept[key] = t, values  # While the weight is held, nothing else comes to lie there.
    return values
