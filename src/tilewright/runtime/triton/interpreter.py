"""Stand-ins for what Triton's interpreter gets wrong. On a GPU they are the plain operations."""

import triton
import triton.language as tl

INTERPRETED = tl.constexpr(triton.knobs.runtime.interpret)


@triton.jit
def bound(x: tl.tensor) -> tl.tensor:
    """`x`, for a `range`. Under NumPy 2.4, Triton 3.6's interpreter cannot make it an index."""
    return x.handle.data.item() if INTERPRETED else x


@triton.jit
def widen(x: tl.tensor) -> tl.tensor:
    """`x` as float32. The interpreter's own cast loses bfloat16's subnormal numbers."""
    if INTERPRETED and x.dtype == tl.bfloat16:
        wide = (x.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    else:
        wide = x.to(tl.float32)
    return wide


@triton.jit
def narrow(x: tl.tensor, DTYPE: tl.constexpr) -> tl.tensor:
    """Float32 `x` rounded to nearest even. The interpreter's own cast to bfloat16 truncates."""
    if INTERPRETED and tl.bfloat16 == DTYPE:
        bits = x.to(tl.uint32, bitcast=True)
        rounded = tl.where(x == x, (bits + 0x7FFF + (bits >> 16 & 1)) >> 16, 0x7FC0)
        result = rounded.to(tl.uint16).to(tl.bfloat16, bitcast=True)
    else:
        result = x.to(DTYPE)
    return result


@triton.jit
def fma(a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tensor:
    """The interpreter would round the product."""
    if INTERPRETED:
        result = (a.to(tl.float64) * b.to(tl.float64) + c.to(tl.float64)).to(tl.float32)
    else:
        result = tl.fma(a, b, c)
    return result


@triton.jit
def fma16(a: tl.tensor, b: tl.tensor, c: tl.tensor) -> tl.tensor:
    """In `a`'s 16 bits, which hold `b` and `c` exactly. The interpreter has no bfloat16 sums."""
    if INTERPRETED:
        result = narrow(widen(a) * b + c, a.dtype)
    else:
        result = tl.fma(a, tl.cast(b, a.dtype), tl.cast(c, a.dtype))
    return result


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, total: tl.tensor, PRECISION: tl.constexpr) -> tl.tensor:
    """`total + a @ b`. The interpreter would multiply the bits of bfloat16 as integers."""
    if INTERPRETED:
        total = tl.dot(widen(a), widen(b), total, input_precision="ieee")
    elif PRECISION == "bf16x6":
        # Tensor cores truncate as they add. This fma rounds, and is not folded into the dot.
        total = tl.fma(tl.dot(a, b, input_precision=PRECISION), 1.0, total)
    else:
        total = tl.dot(a, b, total, input_precision=PRECISION)
    return total
