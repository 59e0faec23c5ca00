"""Codes in a stage, to the fours of 8-bit values that `wgmma` takes from registers.

Of each 16 of K, a thread needs four in each of its two rows. A tensor of 64 rows holds those.
No value is rounded on the way.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tilewright.device.codes import widen_scale
from tilewright.device.hopper import ptx
from tilewright.ops.gemm.hopper.dequant import LOAD_ROWS, Factors, blank, swizzled
from tilewright.ops.gemm.hopper.scales import largest_of_four
from tilewright.ops.gemm.plan.hopper.configs import Dequant, KernelConfig
from tilewright.runtime.triton.v3_8 import inline_asm

EACH_BYTE = gl.constexpr(0x01010101)
LARGEST_ZERO = gl.constexpr(16)  # e4m3's codes from 0 to 16 are that many times 2^-9
# e2m1's last four sizes times 2^13, as e5m2, and how far below those the first four are.
TABLE, TABLE_STEP = gl.constexpr(0x7A787674), gl.constexpr(0x08080A00)
BINADES = gl.constexpr(26)  # by which the table can be lowered


@gluon.constexpr_function
def _load_text(cfg: KernelConfig) -> str:
    """For both rows: the bytes of 32 codes that hold a thread's eight, or else four of those."""
    below = 8 * cfg.tile.line_bytes("m")
    if cfg.dequant and cfg.dequant.shuffled:
        each = "ld.shared.v2.b32 {{a, b}}, [$2 + {}]; prmt.b32 ${}, a, b, $3;"
    else:
        each = "ld.shared.u16 a, [$2 + {}]; shr.b32 b, a, 4; prmt.b32 ${}, a, b, $3;"
    return f"{{ .reg .b32 a, b; {each.format(0, 0)} {each.format(below, 1)} }}"


@gluon.jit
def load_run(stage: gl.tensor, top: gl.tensor, K: gl.constexpr, CFG: gl.constexpr) -> gl.tuple:
    """The codes of a run from the word `K` on, in the 64 rows from `top` on. Each ends a byte."""
    lane, top = ptx.special("%laneid"), top + (ptx.thread_in_group() >> 5) * 16
    TYPE: gl.constexpr = blank(CFG).type
    KINDS: gl.constexpr = "=&r,=r,r,r,~{memory}"
    fours: gl.tuple = ()
    for k in gl.static_range(K, K + CFG.unpacked_run, 8):
        if CFG.tile.code_bits == 8:
            at = stage + swizzled(top + (lane & 15), 0, 2 * k, CFG)
            fours += (inline_asm(LOAD_ROWS, "=r,=r,r,~{memory}", [at], TYPE),)
        elif not CFG.dequant.shuffled:
            at = stage + swizzled(top + (lane >> 2), (lane & 3) * 2, k, CFG)
            fours += (inline_asm(_load_text(CFG), KINDS, [at, 0x5140], TYPE),)
        elif k % 16 == 0:  # `prepack` has put codes that are 16 apart into one byte.
            at = stage + swizzled(top + (lane >> 2), (lane & 1) * 8, k, CFG)
            both = inline_asm(_load_text(CFG), KINDS, [at, 0x6420 + (lane >> 1 & 1) * 0x1111], TYPE)
            fours += (both, both >> 4)
    return fours


@gluon.jit
def factors_of(four: gl.tuple, BLOCK: gl.constexpr, CFG: gl.constexpr) -> Factors:
    """The float32 factor of a unit's sums, and its zero point or its table of e2m1's sizes.

    Exponents go into the tables, as far below the largest among four units as they are. So those
    four are one sum. A unit that is lower still than e5m2 reaches counts as zeros.
    """
    stored = four[0].stored[BLOCK]
    if CFG.dequant.scaling == "exponent":
        own = stored.to(gl.int32)
        top = largest_of_four(own)
        table = gl.where(top - own > BINADES, 0, TABLE - (top - own) * (4 * EACH_BYTE))
        return Factors(widen_scale(top.to(gl.uint8), None) * 2.0**-13, table)
    else:
        scale = widen_scale(stored, CFG.scale_formats[0])
        if CFG.dequant.format.name == "mxfp4":
            return Factors(scale * 2.0**-13, blank(CFG) + TABLE)
        else:
            if CFG.dequant.format.name == "int4" and not CFG.integer:
                scale *= 2.0**9
            zero = four[1].stored[BLOCK].to(gl.int32) if CFG.dequant.zero else blank(CFG) + 8
            return Factors(scale, zero)


@gluon.jit
def in_turn(factors: Factors, turn: gl.tensor) -> Factors:
    """Turn 0 takes off as much of a zero point as 8 bits hold. Turn 1 scales -1s by the rest."""
    near = gl.minimum(factors.zero, LARGEST_ZERO)
    rest = factors.scale * (factors.zero - near).to(gl.float32)
    return Factors(gl.where(turn == 0, factors.scale, rest), gl.where(turn == 0, near, 1))


@gluon.constexpr_function
def _text(how: Dequant) -> str:
    """From the codes in $1, their zero point or the table's halves in $2 and $3, and a mask."""
    if how.format.name == "mxfp4":
        text = """and.b32 x, $1, 0x07070707; mul.lo.u32 x, x, 0x110; prmt.b32 x, x, 0, 0x31;
            prmt.b32 x, $3, $2, x; shl.b32 y, $1, 4; lop3.b32 $0, y, 0x80808080, x, 0xea;"""
    elif how.type == "s8":  # With each byte's top bit set, no borrow crosses bytes.
        text = """and.b32 x, $1, $3; sub.u32 y, 0x80808080, $2; add.u32 x, x, y;
            xor.b32 $0, x, 0x80808080;"""
    else:  # The size is its own code, and the sign is a carry.
        text = """and.b32 x, $1, $3; add.u32 y, $2, 0x7f7f7f7f; sub.u32 y, y, x;
            mov.b32 z, $2; vabsdiff4.u32.u32.u32 x, x, z, z; lop3.b32 $0, y, 0x80808080, x, 0xea;"""
    return f"{{ .reg .b32 x, y, z; {text} }}"


@gluon.jit
def values_of(fours: gl.tensor, zero: gl.tensor, turn: gl.tensor, CFG: gl.constexpr) -> gl.tensor:
    if CFG.tile.code_bits == 8:
        return fours
    else:
        if CFG.dequant.format.name == "mxfp4":
            operands = [fours, zero, gl.maximum(zero - TABLE_STEP, 0) & -256]
        else:
            operands = [fours, zero * EACH_BYTE, gl.where(turn == 0, 15 * EACH_BYTE, 0)]
        TEXT: gl.constexpr = _text(CFG.dequant)
        return gl.inline_asm_elementwise(TEXT, "=r,r,r,r", operands, gl.int32, True, 1)
