"""Choosing a block's scale and dividing by it, for every kernel that quantizes."""

import triton
import triton.language as tl

from tilewright.device.codes import decode, encode, nearest_even
from tilewright.formats.ranges import ERROR_LIMIT
from tilewright.runtime.triton.interpreter import fma

FLOAT32_MAX = tl.constexpr(3.4028234663852886e38)
FLOAT32_TINY = tl.constexpr(1.1754943508222875e-38)
MOST_ERROR = tl.constexpr(ERROR_LIMIT)


@triton.jit
def choose_scales(
    size: tl.tensor, below: tl.tensor | None, FORMAT: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The scales and zero points for values that reach `size`, or as far as `below` under 0."""
    ZEROS: tl.constexpr = below is not None
    zero = size * 0.0 + FORMAT.zero
    if FORMAT.name == "mxfp4":
        exponent = tl.maximum((size.to(tl.int32, bitcast=True) >> 23 & 255) - 2, 1)
        scale = (exponent << 23).to(tl.float32, bitcast=True)
    elif FORMAT.name == "mxfp8":  # The sum carries if the size would be past 448.
        exponent = tl.minimum((size.to(tl.int32, bitcast=True) + 0x1FFFFF) >> 23 & 255, 254)
        scale = (tl.maximum(exponent - 8, 1) << 23).to(tl.float32, bitcast=True)
    else:
        STEPS: tl.constexpr = (1 << FORMAT.bits) - 1.0 if ZEROS else FORMAT.largest
        steps = size * 0.0 + STEPS
        scale = tl.div_rn(size, steps)
        if ZEROS:
            scale += tl.div_rn(below, steps)
        scale = tl.where(scale == 0, 1.0, tl.maximum(scale, FLOAT32_TINY))
        if ZEROS:
            zero = nearest_even(tl.div_rn(below, scale)) + FORMAT.lowest
    return scale, zero


@triton.jit
def divided(values: tl.tensor, scale: tl.tensor) -> tl.tensor:
    """As `tl.div_rn` rounds them, for a column of the scales that `choose_scales` gives.

    Each row has one reciprocal, and each quotient is corrected by its remainder. That would
    underflow unless a tiny scale is raised first, and an infinity's would be NaN.
    """
    up = tl.where(scale < 2.0**-64, 2.0**64, 1.0)
    values, scale = values * up, scale * up
    inverse = tl.div_rn(1.0, scale)
    rough = values * inverse
    exact = fma(fma(-scale, rough, values), inverse, rough)
    return tl.where(tl.abs(rough) < 2.0**32, exact, rough)


@triton.jit
def stored_scale(scale: tl.tensor, step: tl.tensor, SCALE_FORMAT: tl.constexpr) -> tl.tensor:
    """The nearest positive number of that format, or the one so many codes further."""
    code = tl.maximum(encode(scale, 0.0, SCALE_FORMAT), 1) + step
    return decode(tl.minimum(tl.maximum(code, 1), 0x7E), SCALE_FORMAT).to(tl.float32)


@triton.jit
def candidate(
    scale: tl.tensor,
    step: tl.tensor,
    SHRINK: tl.constexpr,
    FORMAT: tl.constexpr,
    SCALE_FORMAT: tl.constexpr,
) -> tl.tensor:
    """As in `formats.ranges`."""
    if FORMAT.has_exponent_scales:
        HIGHEST: tl.constexpr = 252 if FORMAT.bits == 4 else 246
        exponent = (scale.to(tl.int32, bitcast=True) >> 23) + step
        other = (tl.minimum(tl.maximum(exponent, 1), HIGHEST) << 23).to(tl.float32, bitcast=True)
    elif FORMAT.has_global_scale:
        other = stored_scale(scale, step, SCALE_FORMAT)
    else:
        other = tl.maximum(scale * (step * SHRINK + 1.0), FLOAT32_TINY)
    return other


@triton.jit
def squared_errors(
    scaled: tl.tensor, zero: tl.tensor, UNITS: tl.constexpr, FORMAT: tl.constexpr
) -> tl.tensor:
    """Of rounding, as the integers of `formats.ranges`. No product is added, so none is fused."""
    if FORMAT.lowest is not None:
        lowest = FORMAT.lowest - zero
        rounded = tl.maximum(nearest_even(scaled), lowest)
        rounded = tl.minimum(rounded, lowest + ((1 << FORMAT.bits) - 1))
    else:
        rounded = decode(encode(scaled, zero, FORMAT), FORMAT).to(tl.float32)
    error = rounded - scaled
    return tl.minimum(error * error * UNITS, MOST_ERROR).to(tl.int32)
