"""Choosing a block's scale and dividing by it, for every kernel that quantizes."""

import triton
import triton.language as tl

from tilewright.device.codes import nearest_even
from tilewright.runtime.triton.interpreter import fma

FLOAT32_MAX = tl.constexpr(3.4028234663852886e38)
FLOAT32_TINY = tl.constexpr(1.1754943508222875e-38)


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
