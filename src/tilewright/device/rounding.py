"""A kernel's own results as 8-bit codes, with the bits that `tilewright_quantize` would give."""

import triton
import triton.language as tl

from tilewright.device.codes import encode
from tilewright.device.scales import FLOAT32_MAX, divided


@triton.jit
def finite_sizes(values: tl.tensor) -> tl.tensor:
    return tl.where(tl.abs(values) <= FLOAT32_MAX, tl.abs(values), 0.0)


@triton.jit
def codes_of(values: tl.tensor, scale: tl.tensor, ROUNDING: tl.constexpr) -> tl.tensor:
    FORMAT: tl.constexpr = ROUNDING.format
    if ROUNDING.converts:
        codes = divided(values, scale).to(tl.float8e4nv).to(tl.uint8, bitcast=True)
    else:
        codes = encode(divided(values, scale), 0, FORMAT).to(tl.uint8)
    return codes
