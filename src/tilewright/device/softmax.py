"""Numbers and functions that every attention kernel shares. Logits are in base 2 there."""

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)
# Stands for the maximum of no logits. It is finite, so that a difference of maxima is never NaN.
NO_MAX = tl.constexpr(-1e37)


@triton.jit
def inverse(row_sum: tl.tensor) -> tl.tensor:
    """A row that saw no key gives zeros."""
    return tl.where(row_sum == 0, 0.0, 1 / row_sum)


@triton.jit
def tanh(x: tl.tensor) -> tl.tensor:
    """Near zero the exponential cancels, and a large cap would magnify that."""
    square = x * x
    series = x + x * square * (
        -1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835)))
    )
    return tl.where(square < 0.0625, series, 1 - 2 / (tl.exp2(x * (2 * LOG2_E)) + 1))
