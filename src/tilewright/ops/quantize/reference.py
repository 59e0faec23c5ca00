"""Quantizing in plain PyTorch. The kernel gives the same bits."""

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewright.formats.numbers import Format, encode, nearest
from tilewright.formats.quantized import Parts, spread
from tilewright.formats.ranges import ERROR_LIMIT, Search, candidate

CACHED_ELEMENTS = 2**16  # that a CPU searches at a time, since it reads them again and again


def _padded(values: Tensor, parts: Parts) -> Tensor:
    """`[..., down, rows, across, cols]`, with zeros past the edges."""
    (rows, cols), (*batch, down, across) = parts.sides, parts.scale.shape
    padding = (0, across * cols - values.shape[-1], 0, down * rows - values.shape[-2])
    return F.pad(values, padding).reshape(*batch, down, rows, across, cols)


def _blockwise_max(values: Tensor, parts: Parts) -> Tensor:
    """Of values that are not negative."""
    return _padded(values, parts).amax((-3, -1))


def _exponents(largest: Tensor, format: Format) -> Tensor:
    """In mxfp4 the largest value's exponent is the codes' largest. In mxfp8 nothing saturates."""
    bits = largest.view(torch.int32) + (0 if format.bits == 4 else 0x1FFFFF)
    exponent = (bits >> 23 & 255).clamp(max=254) - (int(format.largest).bit_length() - 1)
    return exponent.clamp(min=1)


def _fit_extremes(finite: Tensor, parts: Parts) -> None:
    format = parts.format
    above, below = (_blockwise_max(side.clamp(min=0), parts) for side in (finite, -finite))
    if format.has_exponent_scales:
        parts.scale.view(torch.uint8).copy_(_exponents(torch.maximum(above, below), format))
        return
    if parts.zero is None:
        scale = torch.maximum(above, below) / format.largest
    else:
        scale = above / (2**format.bits - 1) + below / (2**format.bits - 1)
    scale = torch.where(scale == 0, 1, scale.clamp(min=torch.finfo(scale.dtype).tiny))
    if parts.global_scale is not None:
        scale = candidate(scale / parts.global_scale, 0, format)
    parts.scale.copy_(scale)
    if parts.zero is not None and format.lowest is not None:
        parts.zero.copy_((below / parts.scale).round() + format.lowest)


def _search(finite: Tensor, parts: Parts, search: Search, importance: Tensor | None) -> None:
    def by_block(t: Tensor) -> Tensor:
        return _padded(t.expand(finite.shape), parts).transpose(-3, -2).reshape(len(scale), -1)

    def column(t: Tensor | None) -> Tensor | None:
        return None if t is None else t.float().expand(parts.scale.shape).reshape(-1, 1)

    format, scale = parts.format, parts.scale.float().reshape(-1, 1)
    blocks, zero, global_scale = by_block(finite), column(parts.zero), column(parts.global_scale)
    weights = None if importance is None else by_block(importance)
    most = max(CACHED_ELEMENTS // blocks.shape[1], 1) if blocks.is_cpu else len(blocks)
    runs = [slice(start, start + most) for start in range(0, len(blocks), most)]
    steps = sorted(range(search.first, search.first + search.count), key=bool)
    found = []
    for run in runs:
        others = torch.stack([candidate(scale[run], x, format, search.shrink) for x in steps])
        totals = []
        for other in others if global_scale is None else others * global_scale[run]:
            scaled = blocks[run] / other
            errors = nearest(scaled, format, None if zero is None else zero[run]).sub_(scaled)
            if weights is None:
                errors = errors.square_().mul_(search.units).clamp_max_(ERROR_LIMIT).int()
            else:
                errors = errors.square_().mul_(weights[run])
            totals.append(errors.sum(1, keepdim=True))
        ratios = others / scale[run]
        found.append(others.gather(0, (torch.stack(totals) * ratios * ratios).min(0, True).indices))
    parts.scale.copy_(torch.cat(found, 1).view(parts.scale.shape))


def choose_scales(
    values: Tensor, parts: Parts, search: Search | None, importance: Tensor | None = None
) -> None:
    """Fill the scales and zero points. `importance` weighs the errors that a search compares."""
    finite = values.nan_to_num(0, 0, 0)
    _fit_extremes(finite, parts)
    if search:
        _search(finite, parts, search, importance)


def quantize(t: Tensor, parts: Parts, dynamic: bool, search: Search | None = None) -> None:
    """Fill `parts`. Its scales are read rather than written unless `dynamic`."""
    values, format = t.float(), parts.format
    if dynamic:
        choose_scales(values, parts, search)
    scaled = values / spread(parts.full_scale, parts.sides, parts.shape)
    scaled = torch.where(values == 0, 0, scaled)
    if format.lowest is not None:
        zero = format.zero if parts.zero is None else spread(parts.zero, parts.sides, parts.shape)
        scaled = scaled.round() + zero
    parts.data.copy_(encode(scaled, format))
    if not format.has_nan:
        spoiled = _blockwise_max(values.isnan().float(), parts) > 0
        parts.scale.copy_(torch.where(spoiled, torch.nan, parts.scale.float()))
