"""What the Hopper kernel is compiled for, beside its epilogue and the types of its arguments."""

from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Any

import torch

from tilewright.formats.numbers import SCALE_FORMATS, Format
from tilewright.ops.gemm.plan.hopper.pipelines import FP8_TYPES, PTX_TYPES, addressable, decoded
from tilewright.ops.gemm.plan.hopper.tilings import RIDER_BYTES, TileConfig, Tiling, width_unit
from tilewright.ops.gemm.plan.problem import GemmProblem
from tilewright.planning.matrix import LINE_BYTES, VECTOR_BYTES, Matrix, QuantLayout, round_up
from tilewright.planning.rounding import Rounding

BOX_BYTES = 512  # the longest line of one of TMA's boxes
BYTE_TYPES = FP8_TYPES | {torch.int8: "s8"}


@dataclass(frozen=True)
class Dequant:
    """How the codes of MMA-M become values of MMA-N's size, in registers.

    A scale is applied to the "sum", to each "unit"'s sum, or to each value: as "one term" or
    "two terms" of the values' own type, in "float32", or to its "exponent". Each way rounds once.
    """

    format: Format
    shuffled: bool
    type: str  # of the values, as PTX names it
    scaling: str
    zero: bool
    units: int  # in a step. A unit is a stretch of K that lies within one block.
    run: int  # how much of K is decoded at a time; for 8-bit values, the span of one sum
    global_scale: bool = False  # whether there is one, where zero points would be
    riders: tuple[int, ...] = ()  # the itemsizes of scales and zero points that come with a stage

    @property
    def shrinkage(self) -> float:
        """How many times too small the values are, which their sums must make up for.

        In bfloat16, an int4 code is read as a subnormal number, and no factor raises that further.
        """
        return 64.0 if (self.format.name, self.type) == ("int4", "bf16") else 1.0


@dataclass(frozen=True)
class KernelConfig:
    """`aux` says how each tensor that the epilogue reads is fetched.

    "along_m" and "along_n" are vectors, and "early" is a small tile: these wait in registers.
    One "staged" tile comes by TMA into the output's slots. A "late" one is loaded on demand.
    """

    tile: TileConfig
    swap_ab: bool
    types: str  # of MMA-M and MMA-N, as `wgmma` names them
    m_along_k: bool  # whether the operand is contiguous along K, rather than along its rows
    n_along_k: bool
    gated: str  # the side whose rows alternate between gate and up, or ""
    store: str  # "direct", or staged for an output that is contiguous "along_m" or "along_n"
    by_tma: bool  # whether TMA empties the slots, rather than the threads
    aux: tuple[str, ...]
    scales: tuple[str, ...]  # for 8-bit products, the `scale_use` of MMA-M's and of MMA-N's
    scale_formats: tuple[Format | None, ...]  # of scales that are fp8 themselves
    dequant: Dequant | None
    defers_run: bool  # whether a step leaves its last decoded values for the next to multiply
    grouped: str  # the side whose rows are an expert's, or ""
    gathered: bool  # whether threads gather those rows, rather than TMA loading them
    settled: bool  # as in `Grouping`, and true without one
    ragged: bool  # whether there is a `RaggedK`
    static_weights: bool  # as in `GemmProblem`
    strip: int  # how many of those rows TMA loads at a time
    interleaved: bool
    rounding: Rounding | None
    sharing: bool  # whether workers hand partial tiles over
    ring_offset: int  # a field, so that Triton's cache key holds it
    role_registers: tuple[int, ...]  # likewise

    @property
    def splits_k(self) -> bool:
        return self.tile.cluster_split_k and not self.sharing

    @property
    def meets_late(self) -> bool:
        """Whether the loading warp finds its first tile while others set the barriers up."""
        return not (self.grouped or self.ragged or self.static_weights or self.sharing)

    @property
    def widths(self) -> range:
        widths = self.tile.widths
        step = max(widths.step, width_unit(self.n_along_k, self.gated))
        return range(round_up(widths.start, step), widths.stop, step)

    @property
    def loops(self) -> tuple["KernelConfig", ...]:
        """One for each main loop. The last serves all the widths that those before do not."""
        own = [x for x in self.tile.own_loops[-1 if self.grouped else 0 :] if x in self.widths]
        found = [replace(self, tile=replace(self.tile, widths=range(x, x + 1, 8))) for x in own]
        return (*found[::-1], self)[: len(self.widths)]

    def along_k(self, side: str) -> bool:
        return self.m_along_k if side == "m" else self.n_along_k

    @property
    def integer(self) -> bool:
        return self.types == "s8.s8"

    @property
    def sets_of_parts(self) -> int:
        """Of registers, for the sums of single spans."""
        few = self.tile.acc_registers <= 32 and self.span < self.tile.k
        return 2 if few or self.tile.passes > 1 else 1

    @property
    def scales_units(self) -> bool:
        return self.dequant is not None and self.dequant.scaling == "unit"

    @property
    def takes_turns(self) -> bool:
        """Whether its groups do so at the tensor cores, a span each."""
        suits = self.span == 64 if self.tile.staged_units else self.scales_units
        return suits and self.tile.wide_pair

    @property
    def span(self) -> int:
        return self.dequant.run if self.dequant else self.tile.k

    @property
    def unpacked_run(self) -> int:
        """Words that are unpacked at a time. With several widths, each run would cost a jump."""
        halves = self.tile.acc_registers > 32 and len(self.widths) == 1
        return min(self.span, 32) if halves and self.tile.passes == 1 else self.span

    @property
    def scales_steps(self) -> bool:
        return any(use != "sum" for use in self.scales)

    @property
    def chunk_scales(self) -> tuple[int, ...]:
        """The numbers of MMA-N's scales in a step: one for a chunk, or for its gate and up each."""
        return tuple(range(self.tile.chunks * (1 + (self.gated == "n"))))

    @property
    def spans_steps(self) -> bool:
        """Whether a step's last products run while the next step's first values are decoded."""
        return self.defers_run or (self.tile.warpgroups == 1 and not self.scales_units)

    @property
    def weight_halves(self) -> int:
        """Two where all gate rows lie before all up rows."""
        return 2 if self.gated and not self.interleaved else 1

    @property
    def rider_bytes(self) -> tuple[int, ...]:
        """Of each, in a stage."""
        how = self.dequant
        return tuple(size * self.tile.rows * how.units for size in how.riders) if how else ()

    @property
    def rider_offsets(self) -> tuple[int, ...]:
        """From a stage's end."""
        return tuple(accumulate(-round_up(size, LINE_BYTES) for size in self.rider_bytes))

    @property
    def riding_bytes(self) -> int:
        return sum(self.rider_bytes)

    @property
    def first_rider_map(self) -> int:
        return 4 + self.by_tma + self.stages_aux

    def lines(self, side: str) -> int:
        """The most rows that a tile has."""
        return self.tile.rows if side == "m" else self.tile.widths[-1]

    @property
    def gathered_lines(self) -> tuple[int, ...]:
        """Those that the first thread copies."""
        return tuple(range(0, self.tile.k if self.ragged else self.lines(self.grouped), 16))

    @property
    def a_side(self) -> str:
        return "n" if self.swap_ab else "m"

    @property
    def b_side(self) -> str:
        return "m" if self.swap_ab else "n"

    @property
    def out_rows(self) -> int:
        """The results of one chunk, along MMA-M."""
        return 32 if self.gated == "m" else 64

    @property
    def out_cols(self) -> int:
        return self.tile.chunk // (2 if self.gated == "n" else 1)

    @property
    def slot_bytes(self) -> int:
        return self.out_rows * self.out_cols * 2

    @property
    def scaled_chunks(self) -> int:
        """How many in a row share a scale of the result; 0 unless the kernel finds those."""
        block = self.rounding.block if self.rounding else 0
        return min(block // self.out_cols, self.tile.chunks)

    @property
    def scaled_firsts(self) -> tuple[int, ...]:
        return self.tile.all_chunks[:: self.scaled_chunks]

    @property
    def trades(self) -> bool:
        """Whether such a block lies in two CTAs."""
        return self.rounding is not None and self.rounding.block > self.out_cols * self.tile.chunks

    @property
    def all_aux(self) -> tuple[int, ...]:
        return tuple(range(len(self.aux)))

    @property
    def stages_aux(self) -> bool:
        return "staged" in self.aux


def writable(problem: GemmProblem) -> bool:
    """Whether TMA can write the output. It would spill past a line that ends inside a vector."""
    line = problem.n if problem.out.row_major else problem.m
    return addressable(problem.out) and problem.out.dtype.itemsize == 2 and line % 8 == 0


def stageable_aux(problem: GemmProblem) -> int | None:
    """The first of the epilogue's tensors that is laid out like the output, such as a residual."""
    out = problem.out
    for index, matrix in enumerate(problem.aux if writable(problem) else ()):
        alike = (matrix.dtype, matrix.row_major) == (out.dtype, out.row_major)
        if alike and addressable(matrix) and (matrix.batch_stride or problem.batch == 1):
            return index
    return None


def scale_use(problem: GemmProblem, quant: QuantLayout) -> str:
    """A scale serves the whole "sum", or one step of a "row", or of a "chunk" of rows."""
    if quant.block_k >= problem.k:
        return "sum"
    halves = problem.epilogue.gate and not problem.interleaved and quant is problem.quants[1]
    up_rows = problem.n if halves else 0
    return "row" if quant.block_rows % 64 or up_rows % 32 else "chunk"


def unit_of(problem: GemmProblem, step: int) -> int:
    """The most of a step that lies within one block of each operand."""
    blocks = (x.block_k for x in problem.quants if x and x.block_k < problem.k)
    return min(step, 128, *blocks)


def _has_exponents(quant: QuantLayout) -> bool:
    return quant.format.name == "mxfp4" and quant.scale.dtype == torch.float8_e8m0fnu


def span_of(problem: GemmProblem, step: int) -> int:
    """The terms of one sum of 8-bit values. With MXFP4's exponents in those, it is longer."""
    quant, unit = decoded(problem), unit_of(problem, step)
    others = [x.block_k for x in problem.quants if x and x is not quant]
    exponents = quant and _has_exponents(quant)
    return 128 if exponents and unit == 32 and min(others) >= min(problem.k, 128) else unit


def scales_units(problem: GemmProblem, quant: QuantLayout, tile: Any, widest: Any) -> Any:
    """Whether a unit's sums are quicker to scale than its values, in a `TileConfig` or `Columns`.

    A group waits for those sums. That pays if they are few, or if each value would take two terms
    and another group multiplies meanwhile. A code less any other zero point than an unsigned byte
    might be rounded once more.
    """
    unit = min(quant.block_k, 128) if quant.block_k < problem.k else 128
    whole = quant.zero_points is None or quant.zero_points.dtype == torch.uint8
    cheap = scaling_of(problem, quant) == "one term"
    few = (unit >= (64 if cheap else 32)) & (2 * widest <= unit) & (unit < tile.k)
    hidden = (tile.warpgroups == 2) & (tile.blocks == 1) & (widest <= unit) & (unit <= tile.k)
    return whole & (few | (not cheap) & hidden)


def scaling_of(problem: GemmProblem, quant: QuantLayout) -> str:
    """For 16-bit values that are each scaled."""
    bfloat16, scale = problem.dtype == torch.bfloat16, quant.scale.dtype
    if scale == problem.dtype or (bfloat16 and scale.itemsize == 1) or quant.global_scale:
        return "one term"
    return "two terms" if bfloat16 else "float32"  # A second float16 would underflow.


def _riders(problem: GemmProblem, quant: QuantLayout, config: TileConfig) -> tuple[int, ...]:
    """Those of prepacked weights, if each unit has a line of them that TMA can load.

    A wider tile takes long enough over a step to load its own, and is quicker that way.
    """
    found = [x for x in (quant.scale, quant.zero_points) if x]
    by_unit = quant.block_rows == 1 and problem.k > quant.block_k == unit_of(problem, config.step)
    fits = all(
        x.row_stride == 1
        and not x.row_major
        and addressable(x)
        and problem.n * x.dtype.itemsize % VECTOR_BYTES == 0
        and config.rows * x.dtype.itemsize <= BOX_BYTES
        for x in found
    )
    few = (
        sum(x.dtype.itemsize for x in found) * config.rows * config.k <= RIDER_BYTES * quant.block_k
    )
    rides = quant is problem.quants[1] and by_unit and fits and few and config.widths[-1] <= 64
    return tuple(x.dtype.itemsize for x in found if rides)


def _dequant(problem: GemmProblem, quant: QuantLayout, config: TileConfig) -> Dequant:
    unit, run = unit_of(problem, config.step), min(config.k // 2, 64 // config.blocks)
    run = 32 if config.warpgroups > 2 else run  # Three groups have fewer registers.
    if quant.block_k >= problem.k and not quant.zero_points:
        scaling = "sum"
    elif scales_units(problem, quant, config, config.widths[-1]):
        scaling, run = "unit", unit
    else:
        scaling = scaling_of(problem, quant)
        scaling = "exponent" if _has_exponents(quant) and scaling == "one term" else scaling
    values = (PTX_TYPES[problem.dtype], scaling, bool(quant.zero_points))
    sizes = (config.k // unit, run)
    sources = (bool(quant.global_scale), _riders(problem, quant, config))
    return Dequant(quant.format, quant.shuffled, *values, *sizes, *sources)


def _unpacking(problem: GemmProblem, quant: QuantLayout, config: TileConfig, other: str) -> Dequant:
    """`other` is the type of MMA-N."""
    unit, span = unit_of(problem, config.step), span_of(problem, config.step)
    nibbles = "e5m2" if quant.format.name == "mxfp4" else "s8" if other == "s8" else "e4m3"
    values = (BYTE_TYPES.get(quant.format.storage, nibbles), "exponent" if span > unit else "unit")
    sizes = (2 * config.k // unit, span // 2)
    return Dequant(quant.format, quant.shuffled, *values, bool(quant.zero), *sizes)


def in_words(problem: GemmProblem) -> GemmProblem:
    """The GEMM as TMA sees it, with each pair of bytes as one element. K is that of MMA-N."""
    a, b = (
        Matrix(torch.float16, x.batch_stride // 2, x.row_stride // 2, 1, x.offset_bytes)
        if x.dtype.itemsize == 1
        else x
        for x in (problem.a, problem.b)
    )
    return problem._replace(k=problem.k // (1 + all(problem.quants)), a=a, b=b)


def _grouping(
    problem: GemmProblem, config: TileConfig, swap_ab: bool
) -> tuple[str, bool, bool, int]:
    if problem.ragged:
        return "", problem.ragged.gathers, False, 0
    if (how := problem.grouping) is None:
        return "", False, True, 0
    strip = 1 if not how.sorted else 8 if swap_ab and config.widths[-1] <= 32 else 32
    return "n" if swap_ab else "m", how.scattered, how.settled, strip


def kernel_config(problem: GemmProblem, tiling: Tiling, sharing: bool) -> KernelConfig:
    config, swap_ab = tiling.config, tiling.swap_ab
    mma_m, mma_n = (problem.b, problem.a) if swap_ab else (problem.a, problem.b)
    gated = "" if problem.epilogue.gate is None else "m" if swap_ab else "n"
    store = "direct"
    if config.slots and problem.out.dtype.itemsize <= 2:
        store = "along_n" if problem.out.row_major != swap_ab else "along_m"
    by_tma = store != "direct" and writable(problem)
    staged = stageable_aux(problem) if config.slot_for_each else None

    def fetch(index: int, matrix: Matrix) -> str:
        along_m, along_n = (matrix.row_stride, matrix.col_stride)[:: -1 if swap_ab else 1]
        if not along_n or not along_m:
            return "along_n" if along_n else "along_m"
        return "staged" if index == staged else "early" if config.acc_registers <= 32 else "late"

    aux = tuple(fetch(*numbered) for numbered in enumerate(problem.read_aux))
    names, dequant = PTX_TYPES | BYTE_TYPES, None
    if quant := decoded(problem):
        if config.itemsize == 2:
            dequant = _dequant(problem, quant, config)
        else:
            dequant = _unpacking(problem, quant, config, names[mma_n.dtype])
    types = f"{dequant.type if dequant else names[mma_m.dtype]}.{names[mma_n.dtype]}"
    layouts = (types, mma_m.row_major, mma_n.row_major)
    quants = [quant for quant in problem.quants[:: -1 if swap_ab else 1] if quant]
    scales = (
        tuple(scale_use(problem, quant) for quant in quants),
        tuple(SCALE_FORMATS.get(quant.scale.dtype) for quant in quants),
    )
    grouped, gathered, settled, strip = _grouping(problem, config, swap_ab)
    scales_values = dequant is not None and config.itemsize == 2 and dequant.scaling != "unit"
    return KernelConfig(
        *(config, swap_ab, *layouts, gated, store, by_tma, aux, *scales, dequant),
        # That holds a stage for longer, and of two, none would be left to load ahead.
        defers_run=scales_values and config.wide_pair and tiling.stages > 2,
        grouped=grouped,
        gathered=gathered,
        settled=settled,
        ragged=problem.ragged is not None,
        static_weights=problem.static_weights,
        strip=strip,
        interleaved=problem.interleaved,
        rounding=problem.rounding,
        sharing=sharing,
        ring_offset=config.ring_offset,
        role_registers=config.role_registers(gathered),
    )
