"""How quantized operands reach the tensor cores."""

from dataclasses import dataclass
from math import gcd

from tilewright.formats.numbers import FORMATS, Format
from tilewright.ops.gemm.plan.problem import Product
from tilewright.planning.matrix import Coding
from tilewright.planning.targets import Target

PROMOTE_EVERY = 128  # terms, at most, before Hopper's short fp8 sums move to float32
SHORTEST_STEP = 32
AMD_FP8 = ("gfx942", "gfx950")
SCALE_FORMATS = {format.storage: format for format in FORMATS.values() if format.has_nan}


@dataclass(frozen=True)
class Decoding:
    """`scales` says what is scaled: each "element", each "step"'s sum, or the whole "sum"."""

    format: Format | None = None
    nibbles: str = ""  # whether they pair along "k" or "rows"
    scales: str = ""
    scale_format: Format | None = None  # of scales that are fp8 themselves
    eight_bit: str = ""  # the format in which it meets 8-bit tensor cores, if it does
    shuffled: bool = False
    fnuz: bool = False  # whether those tensor cores take AMD's FNUZ floats, and not the OCP ones


def has_fp8(target: Target) -> bool:
    return target.arch >= 89 if isinstance(target.arch, int) else target.arch in AMD_FP8


def _scales(coding: Coding | None, k: int, step: int) -> str:
    if coding is None:
        return ""
    # Codes less a byte-sized zero point are small integers, which every dtype holds exactly.
    if coding.zero is not None and coding.zero.dtype != coding.format.storage:
        return "element"
    whole = 0 < k <= coding.block_k  # With no K there may be no scale to read.
    return "sum" if whole else "element" if coding.block_k % step else "step"


def _eight_bit(codings: tuple[Coding | None, Coding | None], target: Target) -> list[str]:
    """An operand of 8 bits goes as it is, and one of 4 bits becomes the other's kind."""
    known = [coding for coding in codings if coding]
    wide = [coding for coding in known if coding.format.bits == 8]
    if len(known) < 2 or not wide or any(coding.zero for coding in wide):
        return ["", ""]
    names = {coding.format.name for coding in known}
    if names <= {"int8", "int4"} and not any(coding.zero for coding in known):
        return ["int8", "int8"]
    if "int8" in names or not has_fp8(target) or any(coding.zero for coding in known):
        return ["", ""]
    return [coding.format.name if coding in wide else "fp8" for coding in known]


def step_for(product: Product, longest: int) -> int:
    """The longest K step that lies within the operands' blocks, if that is not too short."""
    step = min(longest, PROMOTE_EVERY)
    for coding in product.codings:
        if coding and coding.block_k < product.k and gcd(step, coding.block_k) >= SHORTEST_STEP:
            step = gcd(step, coding.block_k)
    return step


def decodings(product: Product, step: int, target: Target) -> tuple[Decoding, ...]:
    scales = [_scales(coding, product.k, step) for coding in product.codings]
    eight_bit = _eight_bit(product.codings, target)
    if "element" in scales or not SHORTEST_STEP <= step <= PROMOTE_EVERY:
        eight_bit = ["", ""]
    fnuz = target.arch == "gfx942" and eight_bit[0] in ("fp8", "bf8")
    return tuple(
        Decoding(
            x.format, x.nibbles, how, SCALE_FORMATS.get(x.scale.dtype), eight, x.shuffled, fnuz
        )
        if x
        else Decoding()
        for x, how, eight in zip(product.codings, scales, eight_bit, strict=True)
    )
