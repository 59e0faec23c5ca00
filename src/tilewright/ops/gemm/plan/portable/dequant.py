"""How quantized operands reach the tensor cores."""

from dataclasses import dataclass, replace
from math import gcd

from tilewright.formats.numbers import SCALE_FORMATS, Format
from tilewright.ops.gemm.plan.problem import LONGEST_INT32_SUM, GemmProblem
from tilewright.planning.matrix import VECTOR_BYTES, Matrix, QuantLayout, Tile
from tilewright.planning.targets import Target

PROMOTE_EVERY = 128  # terms, at most, before Hopper's short fp8 sums move to float32
SHORTEST_STEP = 32
SCALED_ROWS = 256  # of a tile that has no registers for a step's sums beside its own
AMD_FP8 = ("gfx942", "gfx950")


@dataclass(frozen=True)
class Dequant:
    """`scales` says what is scaled: each "element", each "step"'s sum, or the whole "sum".

    "tile" is "step" where all of a tile's rows have one scale, and "value" is "element" where all
    of a row's step has.
    """

    format: Format | None = None
    nibbles: str = ""  # whether they pair along "k" or "rows"
    scales: str = ""
    scale_format: Format | None = None  # of scales that are fp8 themselves
    eight_bit: str = ""  # the format in which it meets 8-bit tensor cores, if it does
    shuffled: bool = False
    fnuz: bool = False  # whether those tensor cores take AMD's FNUZ floats, and not the OCP ones
    global_scales: str = ""  # likewise "element" or "sum", if they take the zero points' place
    load: str = ""  # "direct" to the tensor cores, in "words" of eight nibbles, or else by bytes
    scale_words: bool = False  # whether a step's scales are read in words of several rows'
    zero_words: bool = False

    @property
    def scales_steps(self) -> bool:
        return self.scales in ("step", "tile")


def has_fp8(target: Target) -> bool:
    return target.arch >= 89 if isinstance(target.arch, int) else target.arch in AMD_FP8


def _global_scales(quant: QuantLayout, k: int) -> str:
    """An e2m1 code times an e4m3 scale is exact in any dtype, so this one waits if it can."""
    return quant.global_scale and ("sum" if k and quant.global_scale == "rows" else "element")


def _scales(quant: QuantLayout | None, k: int, step: int) -> str:
    if quant is None:
        return ""
    if _global_scales(quant, k) == "element":
        return "element"
    # Codes less a byte-sized zero point are small integers, which every dtype holds exactly.
    if quant.zero and not quant.global_scale and quant.zero.dtype != quant.format.storage:
        return "element"
    whole = 0 < k <= quant.block_k  # With no K there may be no scale to read.
    return "sum" if whole else "element" if quant.block_k % step else "step"


def _eight_bit(quants: tuple[QuantLayout | None, QuantLayout | None], target: Target) -> list[str]:
    """An operand of 8 bits goes as it is, and one of 4 bits becomes the other's kind."""
    known = [quant for quant in quants if quant]
    wide = [quant for quant in known if quant.format.bits == 8]
    if len(known) < 2 or not wide or any(quant.zero for quant in wide):
        return ["", ""]
    names = {quant.format.name for quant in known}
    if names <= {"int8", "int4"} and not any(quant.zero for quant in known):
        return ["int8", "int8"]
    if "int8" in names or not has_fp8(target) or any(quant.zero for quant in known):
        return ["", ""]
    return [quant.format.name if quant in wide else "fp8" for quant in known]


def _stages_wide_scales(quant: QuantLayout, k: int) -> bool:
    """Triton keeps each element's float32 in shared memory, where long steps of them do not fit."""
    loaded = (quant.scale, None if quant.global_scale == "rows" else quant.zero)
    return quant.block_k < min(SHORTEST_STEP, k) and any(
        x and x.dtype.itemsize >= 4 for x in loaded
    )


def step_for(problem: GemmProblem, longest: int) -> int:
    """The longest K step that lies within the operands' blocks, if that is not too short."""
    step = min(longest, PROMOTE_EVERY)
    if any(quant and _stages_wide_scales(quant, problem.k) for quant in problem.quants):
        return SHORTEST_STEP
    for quant in problem.quants:
        if quant and quant.block_k < problem.k and gcd(step, quant.block_k) >= SHORTEST_STEP:
            step = gcd(step, quant.block_k)
    return step


def _one_scale(problem: GemmProblem, quant: QuantLayout, tile: Tile) -> bool:
    """Whether each tile's rows of `b`, and its up rows, lie within one block."""
    if problem.interleaved:
        return quant.block_rows % (2 * tile.n) == 0
    return quant.block_rows % tile.n == 0 and (not problem.epilogue.gate or problem.n % tile.n == 0)


def _in_words(problem: GemmProblem, how: Dequant, data: Matrix, step: int) -> bool:
    """Only beside a plain operand, whose zeros cancel what lies past the end of K."""
    whole = data.row_major and data.alignment_bytes >= VECTOR_BYTES and problem.k % 32 == 0
    halves = problem.dtype.itemsize == 2 and not all(problem.quants) and how.scales != "element"
    return how.nibbles == "k" and step >= SHORTEST_STEP and whole and halves


def _side_in_words(problem: GemmProblem, quant: QuantLayout, side: Matrix | None) -> bool:
    """Triton loads nothing ahead that is shorter than a word."""
    if side is None or side.dtype.itemsize >= 4 or quant.block_rows > 1 or side.row_stride != 1:
        return False
    sizes = problem.n * problem.epilogue.num_accs | side.col_stride | side.batch_stride
    return (sizes * side.dtype.itemsize | side.offset_bytes) % 4 == 0


def dequants(problem: GemmProblem, tile: Tile, target: Target) -> tuple[Dequant, Dequant]:
    scales = [_scales(quant, problem.k, tile.k) for quant in problem.quants]
    eight_bit = _eight_bit(problem.quants, target)
    if "element" in scales or not SHORTEST_STEP <= tile.k <= PROMOTE_EVERY:
        eight_bit = ["", ""]
    fnuz = target.arch == "gfx942" and eight_bit[0] in ("fp8", "bf8")
    if (quant := problem.quants[1]) and scales[1] == "step" and _one_scale(problem, quant, tile):
        scales[1] = "tile"

    def of(x: QuantLayout | None, data: Matrix, scales: str, eight: str) -> Dequant:
        if x is None:
            return Dequant()
        kinds = (x.format, x.nibbles, scales, SCALE_FORMATS.get(x.scale.dtype), eight)
        how = Dequant(*kinds, x.shuffled, fnuz, _global_scales(x, problem.k))
        if eight and not x.nibbles and not fnuz:
            return replace(how, load="direct")
        return replace(how, load="words") if _in_words(problem, how, data, tile.k) else how

    a, b = map(of, problem.quants, (problem.a, problem.b), scales, eight_bit)
    if quant and b.scales == "step":
        scale, zero = (_side_in_words(problem, quant, x) for x in (quant.scale, quant.zero_points))
        b = replace(b, scale_words=scale, zero_words=zero)
        if b.load == "words" and tile.m >= SCALED_ROWS:
            b = replace(b, scales="value")
    return a, b


def sums_in_int32(problem: GemmProblem, hows: tuple[Dequant, Dequant]) -> bool:
    """Whether scaled integers need no conversion until the end."""
    whole = all((how.eight_bit, how.scales) == ("int8", "sum") for how in hows)
    return whole and problem.k <= LONGEST_INT32_SUM


def overlaps(problem: GemmProblem, b: Dequant, tile: Tile, target: Target) -> bool:
    """Whether `wgmma` is to run on while the next loads start. Thin 4-bit tiles would lose."""
    long_enough = b.eight_bit in ("fp8", "bf8") or (b.load == "words" and tile.m >= 64)
    return target.arch == 90 and problem.k > 0 and long_enough
