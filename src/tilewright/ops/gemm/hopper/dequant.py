"""Codes in a stage, to the pairs of 16-bit values that `wgmma` takes from registers.

Of each 8 of K, a thread needs one pair in each of its two rows. A tensor of 64 rows holds those.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tilewright.device.codes import nearest_even
from tilewright.device.hopper import ptx
from tilewright.ops.gemm.hopper import wgmma
from tilewright.ops.gemm.plan.hopper.configs import Dequant, KernelConfig
from tilewright.ops.gemm.plan.hopper.pipelines import FP8_TYPES
from tilewright.runtime.triton.v3_8 import inline_asm

LOAD_ROWS = gl.constexpr("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {$0, $1}, [$2];")
HALF_TOP = gl.constexpr(1024.0 + 15)  # Less a code, it is what `_nibbles_text` makes of it.
FOLDED = gl.constexpr(128)  # the largest exponent that `of_exponents` takes whole


class Factors(NamedTuple):
    """What a row's codes need in one unit of K, as pairs of 16-bit numbers: see `factors_of`."""

    scale: gl.tensor
    zero: gl.tensor


@gluon.jit
def blank(CFG: gl.constexpr) -> gl.tensor:
    return gl.zeros([64], gl.int32, gl.SliceLayout(1, wgmma.zeros(CFG)[0].type.layout))


@gluon.jit
def swizzled(row: gl.tensor, byte: gl.tensor, BYTE: gl.constexpr, CFG: gl.constexpr) -> gl.tensor:
    """Where TMA has put `BYTE + byte` of a row. The two have no bit in common."""
    LINE: gl.constexpr = CFG.tile.line_bytes("m")
    turn = (row * LINE >> 3) & (LINE - 16)
    return BYTE // LINE * LINE * CFG.tile.rows + row * LINE + (BYTE % LINE ^ byte ^ turn)


@gluon.jit
def _mixed(inside: gl.tensor, outside: gl.tensor, MASK: gl.constexpr) -> gl.tensor:
    TEXT: gl.constexpr = "lop3.b32 $0, $1, $2, $3, 0xe4;"
    return gl.inline_asm_elementwise(TEXT, "=r,r,r,r", [inside, outside, MASK], gl.int32, True, 1)


@gluon.jit
def pairs_in(word: gl.tensor, CFG: gl.constexpr) -> gl.tuple:
    """Those of a shuffled word, which lie 8 apart along K.

    The last two pairs of int4 stay in the high nibbles. The fields of e2m1 move to where the 16-bit
    type has them, for two pairs at a time.
    """
    SIGNS: gl.constexpr = (0x88008800 if CFG.dequant.type == "bf16" else 0x80808080) - 2**32
    if CFG.dequant.format.lowest is not None:
        return (word, word >> 8) * 2
    elif CFG.dequant.type == "bf16":
        high, low = _mixed(word, word >> 6, SIGNS), _mixed(word << 8, word << 2, SIGNS)
        return low << 4, high << 4, low, high
    else:
        odd, even = _mixed(word, word >> 3, SIGNS), _mixed(word << 4, word << 1, SIGNS)
        return even << 8, even, odd << 8, odd


@gluon.jit
def load_run(stage: gl.tensor, top: gl.tensor, K: gl.constexpr, CFG: gl.constexpr) -> gl.tuple:
    """The codes of a run from `K` on, in the 64 rows from `top` on. A pair starts at bits 0 and 16.

    Those of 8 bits stay side by side.
    """
    lane, top = ptx.special("%laneid"), top + (ptx.thread_in_group() >> 5) * 16
    TYPE: gl.constexpr = blank(CFG).type
    BITS: gl.constexpr = CFG.tile.code_bits
    END: gl.constexpr = K + CFG.dequant.run
    pairs: gl.tuple = ()
    if CFG.dequant.shuffled:  # `prepack` has put a thread's codes for 32 of K into one word.
        for k in gl.static_range(K, END, 32):
            at = stage + swizzled(top + (lane & 15), 0, k // 2, CFG)
            pairs += pairs_in(inline_asm(LOAD_ROWS, "=r,=r,r,~{memory}", [at], TYPE), CFG)
    else:
        for k in gl.static_range(K, END, 8):
            at = stage + swizzled(top + (lane >> 2), (lane & 3) * (BITS // 4), k * BITS // 8, CFG)
            pair = inline_asm(_load_text(CFG), "=&r,=r,r,~{memory}", [at], TYPE)
            pairs += (pair * 0x1001 if BITS == 4 else pair,)
    return pairs


@gluon.constexpr_function
def _load_text(cfg: KernelConfig) -> str:
    load = f"ld.shared.u{2 * cfg.tile.code_bits}"
    return f"{load} $0, [$2]; {load} $1, [$2 + {8 * cfg.tile.line_bytes('m')}];"


@gluon.jit
def _pair(low: gl.tensor, high: gl.tensor, CFG: gl.constexpr) -> gl.tensor:
    TEXT: gl.constexpr = "cvt.rn." + CFG.dequant.type + "x2.f32 $0, $2, $1;"
    return gl.inline_asm_elementwise(TEXT, "=r,f,f", [low, high], gl.int32, True, 1)


@gluon.jit
def factors_of(scale: gl.tensor, zero: gl.tensor, CFG: gl.constexpr) -> Factors:
    """Two 16-bit terms stand for a float32 scale, unless it stays as it is.

    A zero point becomes a whole number for `_nibbles_text`, and the rest to add afterwards. One of
    a byte leaves no rest.
    """
    DTYPE: gl.constexpr = gl.bfloat16 if CFG.dequant.type == "bf16" else gl.float16
    if CFG.dequant.scaling == "float32" or CFG.dequant.scaling == "unit":
        scales = scale.to(gl.int32, bitcast=True)
    elif CFG.dequant.scaling == "one term":
        scales = _pair(scale, scale, CFG)
    else:
        scales = _pair(scale, scale - scale.to(DTYPE).to(gl.float32), CFG)
    if zero is None:
        return Factors(scales, gl.zeros_like(scales))
    else:
        BFLOAT16: gl.constexpr = CFG.dequant.type == "bf16"
        top = zero / -CFG.dequant.shrinkage if BFLOAT16 else HALF_TOP - zero
        if CFG.dequant.scaling == "unit":
            return Factors(scales, _pair(top, top, CFG))
        elif BFLOAT16:
            whole = (nearest_even(zero) / -CFG.dequant.shrinkage).to(DTYPE).to(gl.float32)
            return Factors(scales, _pair(whole, (top - whole) * scale, CFG))
        else:
            rest = HALF_TOP - top.to(DTYPE).to(gl.float32) - zero
            return Factors(scales, _pair(top, rest * scale, CFG))


@gluon.constexpr_function
def _nibbles_text(how: Dequant, high: bool) -> str:
    """For int4. `high` nibbles are taken where they are, which spares a shift for each pair.

    In float16, a code's complement is the end of 1,024 or of 64, and is taken from `top`.
    """
    mask = 0xF000F0 if high else 0xF000F
    if how.type == "bf16":  # 2^123 or 2^127 times the code's bits is a 64th of the code.
        top = "{top, top}" if how.zero else 0xBE00BE00
        factor = 0x7D007D00 if high else 0x7F007F00
        return f"""and.b32 x, $1, {mask}; mov.b32 y, {factor}; mov.b32 u, {top};
            fma.rn.bf16x2 x, x, y, u;"""
    base, seven = (0x54005400 if high else 0x64006400), mask & 0x770077
    top = "{top, top}" if how.zero else base + seven
    lower = f"mov.b32 u, {0x63806380}; sub.f16x2 y, y, u;" * (how.zero and high)  # by 960
    return f"""lop3.b32 x, $1, {mask}, {base + mask}, 0x6a; mov.b32 y, {top}; {lower}
        sub.f16x2 x, y, x;"""


@gluon.constexpr_function
def _exact_text(how: Dequant, high: bool) -> str:
    """From the codes in $1 to their exact values in `x`, but for the `shrinkage`."""
    kind, half = how.format.name, how.type
    base = (0x4300 if half == "bf16" else 0x6400) * 0x10001  # whose last place is worth 1
    if kind == "int4":
        return _nibbles_text(how, high)
    if kind == "int8":  # The sign bit counts against the other seven.
        return f"""prmt.b32 y, $1, 0, 0x4140; lop3.b32 x, y, 0x7f007f, {base}, 0xea;
            lop3.b32 y, y, 0x800080, {base}, 0xea; sub.{half}x2 x, x, y;"""
    if how.format.bits == 4:  # With its fields in place, e2m1 is off only by the biases.
        shift, biases = (6, 0x7E80) if half == "bf16" else (9, 0x7400)
        placed = f"and.b32 x, $1, {0x80008000 | 0x70007 << shift};"
        if not how.shuffled:
            placed = f"""shl.b32 x, $1, {shift}; and.b32 x, x, {0x70007 << shift};
                shl.b32 y, $1, 12; lop3.b32 x, y, 0x80008000, x, 0xea;"""
        if how.scaling == "exponent":
            return placed
        return f"{placed} mov.b32 y, {biases * 0x10001}; mul.{half}x2 x, x, y;"
    text = f"cvt.u16.u32 a, $1; cvt.rn.f16x2.{FP8_TYPES[how.format.storage]}x2 x, a;"
    return text + (_widen_text() + "prmt.b32 x, u, v, 0x7632;") * (half == "bf16")


@gluon.constexpr_function
def _widen_text() -> str:
    return "mov.b32 {a, b}, x; cvt.f32.f16 u, a; cvt.f32.f16 v, b;"


@gluon.constexpr_function
def _scale_text(how: Dequant) -> str:
    """From `x` to its scaled value, rounded once."""
    half, zero = how.type, how.zero
    first = f"mov.b32 u, {{rest, rest}}; fma.rn.{half}x2 y, x, y, u;"
    first = first if zero else f"mul.rn.{half}x2 y, x, y;"
    return {
        "sum": "mov.b32 $0, x;",
        "unit": "mov.b32 $0, x;",
        "one term": f"mov.b32 y, {{high, high}}; {first} mov.b32 $0, y;",
        "two terms": f"""mov.b32 y, {{low, low}}; {first}
            mov.b32 u, {{high, high}}; fma.rn.{half}x2 $0, x, u, y;""",
        "float32": f"""{_widen_text()} cvt.f32.f16 y, rest;
            fma.rn.f32 u, u, $2, y; fma.rn.f32 v, v, $2, y; cvt.rn.f16x2.f32 $0, v, u;""",
    }[how.scaling]


@gluon.constexpr_function
def _text(how: Dequant, high: bool) -> str:
    return f"""{{ .reg .b32 x, y, u, v; .reg .b16 a, b, high, low, top, rest;
        mov.b32 {{high, low}}, $2; mov.b32 {{top, rest}}, $3;
        {_exact_text(how, high)} {_scale_text(how)} }}"""


@gluon.jit
def _times(BEFORE: gl.constexpr, pairs: gl.tensor, factor: gl.tensor) -> gl.tensor:
    TEXT: gl.constexpr = (
        "{ .reg .b32 x, y; " + BEFORE + " mov.b32 y, {$2, $2}; mul.bf16x2 $0, x, y; }"
    )
    return gl.inline_asm_elementwise(TEXT, "=r,r,h", [pairs, factor], gl.int32, True, 1)


@gluon.jit
def values_of(pairs: gl.tensor, factors: Factors, K: gl.constexpr, CFG: gl.constexpr) -> gl.tensor:
    """Of the pairs that lie at `K`."""
    HIGH: gl.constexpr = CFG.dequant.shuffled and K % 32 >= 16
    if CFG.dequant.scaling == "exponent":
        return _times(_exact_text(CFG.dequant, HIGH), pairs, factors.scale)
    else:
        TEXT: gl.constexpr = _text(CFG.dequant, HIGH)
        operands = [pairs, factors.scale, factors.zero]
        return gl.inline_asm_elementwise(TEXT, "=r,r,r,r", operands, gl.int32, True, 1)


@gluon.jit
def of_exponents(stored: gl.tensor) -> Factors:
    """One bfloat16 makes up for e2m1's bias, and scales it by up to 2. `lifted` does the rest."""
    exponent = stored.to(gl.int32)
    return Factors((gl.minimum(exponent, FOLDED) + 126 << 7).to(gl.int16), exponent)


@gluon.jit
def lifted(values: gl.tensor, exponent: gl.tensor) -> gl.tensor:
    rest = gl.where(exponent == 255, 0x7FC0, gl.maximum(exponent, FOLDED) - 1 << 7)
    return _times("mov.b32 x, $1;", values, rest.to(gl.int16))
