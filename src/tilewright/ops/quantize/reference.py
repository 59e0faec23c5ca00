"""Quantizing in plain PyTorch. The kernel gives the same bits."""

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewright.formats.numbers import encode
from tilewright.formats.quantized import Parts, spread


def _blockwise_max(values: Tensor, parts: Parts) -> Tensor:
    """Of values that are not negative."""
    (rows, cols), (*batch, down, across) = parts.sides, parts.scale.shape
    padding = (0, across * cols - values.shape[-1], 0, down * rows - values.shape[-2])
    return F.pad(values, padding).reshape(*batch, down, rows, across, cols).amax((-3, -1))


def _choose_scales(values: Tensor, parts: Parts) -> None:
    format, finite = parts.format, values.nan_to_num(0, 0, 0)
    above, below = (_blockwise_max(side.clamp(min=0), parts) for side in (finite, -finite))
    if parts.scale.dtype == torch.float8_e8m0fnu:  # The largest value's exponent is e2m1's largest.
        exponent = torch.maximum(above, below).view(torch.int32) >> 23 & 255
        parts.scale.view(torch.uint8).copy_((exponent - 2).clamp(min=1))
        return
    if parts.zero is None:
        scale = torch.maximum(above, below) / format.largest
    else:
        scale = above / (2**format.bits - 1) + below / (2**format.bits - 1)
    parts.scale.copy_(torch.where(scale == 0, 1, scale.clamp(min=torch.finfo(scale.dtype).tiny)))
    if parts.zero is not None and format.lowest is not None:
        parts.zero.copy_((below / parts.scale).round() + format.lowest)


def quantize(t: Tensor, parts: Parts, dynamic: bool) -> None:
    """Fill `parts`. Its scales are read rather than written unless `dynamic`."""
    values, format = t.float(), parts.format
    if dynamic:
        _choose_scales(values, parts)
    scaled = values / spread(parts.scale, parts.sides, parts.shape)
    scaled = torch.where(values == 0, 0, scaled)
    if format.lowest is not None:
        zero = format.zero if parts.zero is None else spread(parts.zero, parts.sides, parts.shape)
        scaled = scaled.round() + zero
    parts.data.copy_(encode(scaled, format))
    if not format.has_nan:
        spoiled = _blockwise_max(values.isnan().float(), parts) > 0
        parts.scale.copy_(torch.where(spoiled, torch.nan, parts.scale.float()))
