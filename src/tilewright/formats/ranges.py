"""The ranges that quantizing may give a block, and how they are compared.

A search tries scales around the one that the largest value gives, and keeps the zero point. It
counts each element's squared error as an integer, so that no order of the sum changes the winner.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from tilewright.formats.numbers import FORMATS, Format

ERROR_LIMIT = 2.0**30  # of one element, in units
LEAST_GLOBAL_SCALE = 2.0**-117  # Times the least e4m3, it is still a normal number.


@dataclass(frozen=True)
class Search:
    """It tries `count` steps from `first` on. Step 0 is the usual scale, which wins a tie."""

    first: int
    count: int
    shrink: float  # of a float32 scale, in each step. Its multiples are exact.
    units: float  # to the square of an error of 1, in the codes' own numbers


def search_for(format: Format, symmetric: bool) -> Search:
    """An 8-bit scale steps from code to code. A symmetric range has more room to shrink."""
    first, last = (-1, 1) if format.has_exponent_scales else (-19, 0)
    if format.has_global_scale:  # The largest value may also fall on the code for 4.
        first, last = -2, 6
    span = 2 << int(format.largest).bit_length()
    return Search(first, last - first + 1, 3 / 128 if symmetric else 1 / 64, ERROR_LIMIT / span**2)


def _e4m3_codes(scale: Tensor) -> Tensor:
    held = scale.clamp(2.0**-9, FORMATS["fp8"].largest)
    return held.to(torch.float8_e4m3fn).view(torch.uint8).int()


def candidate(scale: Tensor, step: int, format: Format, shrink: float = 0) -> Tensor:
    """In float32, a scale that the format can store, and that makes no code infinite."""
    if format.has_exponent_scales:
        highest = 255 - int(format.largest).bit_length()
        return (((scale.view(torch.int32) >> 23) + step).clamp(1, highest) << 23).view(scale.dtype)
    if format.has_global_scale:
        codes = (_e4m3_codes(scale) + step).clamp(1, 0x7E)
        return codes.to(torch.uint8).view(torch.float8_e4m3fn).float()
    return (scale * (1 + step * shrink)).clamp(min=torch.finfo(scale.dtype).tiny)


def global_scale_of(t: Tensor) -> Tensor:
    """`[..., 1, 1]`. With it, a matrix's largest finite value takes the largest code and scale."""
    if not t.numel():
        return t.new_ones((*t.shape[:-2], 1, 1), dtype=torch.float32)
    largest = t.detach().nan_to_num(0, 0, 0).abs_().amax((-2, -1), keepdim=True).float()
    # A GPU would not divide by a Python number, but multiply by its rounded reciprocal.
    reach = torch.full_like(largest, FORMATS["nvfp4"].largest * FORMATS["fp8"].largest)
    # compressed-tensors stores its reciprocal, from which only a reciprocal comes back exactly.
    return (largest / reach).clamp(min=LEAST_GLOBAL_SCALE).reciprocal().reciprocal().contiguous()
