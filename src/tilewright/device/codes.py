"""Device code for the number formats. It is plain arithmetic, so any card can run any format."""

import triton
import triton.language as tl

from tilewright.runtime.triton.interpreter import fma16, widen

MAGIC = tl.constexpr(12582912.0)  # 1.5 * 2^23: adding it leaves no bits below the point


@triton.jit
def nearest_even(x: tl.tensor) -> tl.tensor:
    return x + MAGIC - MAGIC


@triton.jit
def decode(codes: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """Codes, each in a byte of its own, as float16, which holds every format exactly."""
    if FORMAT.lowest is not None:
        values = codes.to(tl.float16)
    else:
        # With its fields moved into a float16's, the number is off only by the biases.
        SIGN: tl.constexpr = 1 << (FORMAT.bits - 1)
        size, sign = (codes & (SIGN - 1)).to(tl.uint16), (codes & SIGN).to(tl.uint16)
        bits = size << (10 - FORMAT.mantissa_bits) | sign << (16 - FORMAT.bits)
        if FORMAT.mantissa_bits == 3:  # e4m3
            bits = tl.where(size == 0x7F, 0x7E00, bits)
        values = bits.to(tl.uint16).to(tl.float16, bitcast=True) * (1 << (15 - FORMAT.bias))
    return values


@triton.constexpr_function
def fields_of(dtype: tl.dtype) -> tuple[int, int]:
    """A float's mantissa bits, and its exponent's bias."""
    return dtype.fp_mantissa_width, dtype.exponent_bias


@triton.jit
def decode_pair(words: tl.tensor, FORMAT: tl.constexpr, DTYPE: tl.constexpr) -> tl.tensor:
    """The lowest nibble in each half of `words`, in a last dimension of two.

    An integer fills the last bits of a power of two, and a float is off only by the biases.
    """
    MANTISSA: tl.constexpr = fields_of(DTYPE)[0]
    if FORMAT.lowest is not None:
        bits = words & 0x000F000F | (fields_of(DTYPE)[1] + MANTISSA << MANTISSA) * 0x10001
    else:
        bits = (words & 0x00070007) << MANTISSA - 1 | (words & 0x00080008) << 12
    return tl.join(bits.to(tl.uint16), (bits >> 16).to(tl.uint16)).to(DTYPE, bitcast=True)


@triton.jit
def decode_words(
    words: tl.tensor,
    zero: tl.tensor,
    FORMAT: tl.constexpr,
    DTYPE: tl.constexpr,
    SHUFFLED: tl.constexpr,
) -> tl.tensor:
    """Rows of eight nibbles to a word, less their `zero` points if any, in 16 bits. It is exact."""
    ROWS: tl.constexpr = words.shape[0]
    K: tl.constexpr = words.shape[1] * 8
    low = tl.join(decode_pair(words, FORMAT, DTYPE), decode_pair(words >> 4, FORMAT, DTYPE))
    high = tl.join(decode_pair(words >> 8, FORMAT, DTYPE), decode_pair(words >> 12, FORMAT, DTYPE))
    values = tl.join(low, high)  # by word, half, nibble and byte
    if SHUFFLED:
        values = values.reshape(ROWS, K // 32, 4, 2, 2, 2).permute(0, 1, 4, 5, 2, 3)
    else:
        values = values.permute(0, 1, 2, 4, 3)
    values = values.reshape(ROWS, K)
    POWER: tl.constexpr = 2.0 ** fields_of(DTYPE)[0]
    if FORMAT.lowest is None:
        return fma16(values, 2.0 ** (fields_of(DTYPE)[1] - FORMAT.bias), 0.0)
    elif zero is None:
        return fma16(values, 1.0, -POWER - FORMAT.zero)
    else:
        return fma16(fma16(values, 1.0, -POWER), 1.0, -zero.to(tl.float32))


@triton.jit
def halved_fnuz(codes: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """The FNUZ codes of half the values of OCP codes. An infinity becomes NaN.

    FNUZ has a bias of one more, no infinities, and its one NaN where OCP has minus zero.
    """
    FIRST_SPECIAL: tl.constexpr = 0x7F if FORMAT.name == "fp8" else 0x7C
    size = codes & 0x7F
    return tl.where(size >= FIRST_SPECIAL, 0x80, tl.where(size == 0, size, codes)).to(tl.uint8)


@triton.jit
def encode(values: tl.tensor, zero: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """The nearest codes, ties to even, in the low bits of int32. Values past the range saturate."""
    known = tl.where(values == values, values, 0.0)
    if FORMAT.lowest is not None:
        codes = nearest_even(tl.minimum(tl.maximum(known, -512.0), 512.0)) + zero
        codes = tl.minimum(tl.maximum(codes, FORMAT.lowest), FORMAT.lowest + (1 << FORMAT.bits) - 1)
        codes = codes.to(tl.int32) & 255
    else:
        size = tl.minimum(tl.abs(known), FORMAT.largest)
        exponent = tl.maximum((size.to(tl.int32, bitcast=True) >> 23) - 127, 1 - FORMAT.bias)
        per_step = ((127 + FORMAT.mantissa_bits - exponent) << 23).to(tl.float32, bitcast=True)
        codes = nearest_even(size * per_step).to(tl.int32)
        codes += (exponent + FORMAT.bias - 1) << FORMAT.mantissa_bits
        codes |= (known < 0).to(tl.int32) << (FORMAT.bits - 1)
        if FORMAT.has_nan:
            codes = tl.where(values == values, codes, 0x7F)
    return codes


@triton.jit
def widen_scale(stored: tl.tensor, FORMAT: tl.constexpr) -> tl.tensor:
    """A scale as float32. One of 8 bits comes as uint8, in `FORMAT` or else as an exponent."""
    if stored.dtype != tl.uint8:
        scale = widen(stored)
    elif FORMAT is not None:
        scale = decode(stored, FORMAT).to(tl.float32)
    else:
        bits = tl.where(stored == 0, 1 << 22, stored.to(tl.int32) << 23)
        scale = tl.where(stored == 255, 0x7FC00000, bits).to(tl.float32, bitcast=True)
    return scale
