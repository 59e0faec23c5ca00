"""Where the pairs are not sorted, a grouped GEMM may run as GEMVs."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import ClassVar, cast

import torch

from tilewright.formats.numbers import FORMATS, SCALE_FORMATS, Format
from tilewright.ops.gemm.plan.hopper.configs import Dequant, scale_use, scaling_of
from tilewright.ops.gemm.plan.hopper.pipelines import PTX_TYPES
from tilewright.ops.gemm.plan.hopper.tilings import SM_REGISTERS
from tilewright.ops.gemm.plan.problem import GemmProblem, Grouping
from tilewright.planning.matrix import VECTOR_BYTES, Tile, power_of_two
from tilewright.planning.targets import Target

MAX_SLOTS = 16
MAX_THREADS = 512
INPUT_BLOCK = 128  # the one length in which the kernel quantizes `a`


@dataclass(frozen=True)
class Gemv:
    """A program's loads in one step. All are powers of two."""

    slots: int
    rows: int  # of the weights, for each sum
    vectors: int  # along K, a thread for each
    vector: int  # its elements
    registers: int  # of a thread, at most

    family: ClassVar = "hopper"
    label: ClassVar = "matvec"
    parts: ClassVar = 1
    partial_floats: ClassVar = 0
    one_tile_each: ClassVar = True

    @property
    def k(self) -> int:
        return self.vectors * self.vector

    @property
    def threads(self) -> int:
        return self.slots * self.vectors

    @property
    def loading(self) -> tuple[int, ...]:
        """The threads along slots, rows and vectors."""
        return self.slots, 1, self.vectors

    @property
    def finishing(self) -> tuple[int, ...]:
        """Likewise, once they have traded their partial sums."""
        rows = min(self.rows, self.vectors)
        return self.slots, rows, self.vectors // rows

    @property
    def smem_bytes(self) -> int:
        return self.threads * self.rows * 4

    def tile(self, num_accs: int) -> Tile:
        return Tile(1, self.rows, self.k)

    def max_workers(self, target: Target) -> int:
        return target.sms * min(SM_REGISTERS // (self.threads * self.registers), 32)


@dataclass(frozen=True)
class KernelConfig:
    """What the kernel is compiled for, beside its epilogue and the types of its arguments."""

    tiling: Gemv
    all_accs: tuple[int, ...]
    all_aux: tuple[int, ...]
    settled: bool
    interleaved: bool
    input_format: Format | None
    scale_format: Format | None  # of scales that are fp8 themselves
    scaled_rows: int  # 1 if the rows share their scales
    dequant: Dequant | None  # of 4-bit weights


def _scales_rows(problem: GemmProblem) -> bool:
    """Whether a program's rows may differ in their scales."""
    quant = problem.quants[1]
    return quant is not None and scale_use(problem, quant) != "chunk"


def has_nibbles(problem: GemmProblem) -> bool:
    quant = problem.quants[1]
    return quant is not None and quant.format.bits == 4


def dequant_of(problem: GemmProblem) -> Dequant | None:
    """Four lanes add up their products, so only a block that spans them all can scale the sum."""
    quant = problem.quants[1]
    if quant is None or not has_nibbles(problem):
        return None
    exact = quant.zero is None or quant.zero.dtype == torch.uint8
    scaling = (
        "unit" if exact and quant.block_k >= min(problem.k, 128) else scaling_of(problem, quant)
    )
    return Dequant(quant.format, True, PTX_TYPES[problem.dtype], scaling, bool(quant.zero), 1, 32)


def kernel_config(problem: GemmProblem, tiling: Gemv) -> KernelConfig:
    how, quant = cast(Grouping, problem.grouping), problem.quants[1]
    return KernelConfig(
        tiling,
        all_accs=tuple(range(problem.epilogue.num_accs)),
        all_aux=tuple(range(len(problem.aux))),
        settled=how.settled,
        interleaved=problem.interleaved,
        input_format=how.quantizes[0] if how.quantizes else None,
        scale_format=SCALE_FORMATS.get(quant.scale.dtype) if quant else None,
        scaled_rows=tiling.rows if _scales_rows(problem) else 1,
        dequant=dequant_of(problem),
    )


def suits(problem: GemmProblem) -> bool:
    """Given that the Hopper family can run it. Of the formats, the card itself decodes fp8."""
    how, (of_a, of_b), fp8 = cast(Grouping, problem.grouping), problem.quants, FORMATS["fp8"]
    if of_b and of_b.format.bits == 4:
        by_vector = of_b.block_rows == 1 and of_b.block_k >= 32 and not of_b.global_scale
        known = of_b.shuffled and by_vector and problem.n % 16 == 0 and not how.quantizes
    else:
        known = (of_b is None or of_b.format == fp8) and how.quantizes in (None, (fp8, INPUT_BLOCK))
    return (
        known
        and not (how.sorted or of_a)
        and how.summed <= MAX_SLOTS
        and problem.b.row_major
        and problem.k * problem.b.dtype.itemsize % VECTOR_BYTES == 0
    )


def _loads(problem: GemmProblem, settled: bool, one_step: bool) -> tuple[int, ...]:
    """Of a thread. With fp8, four would leave too much to do, and a loop has no room for 16."""
    if problem.dense or has_nibbles(problem):
        return 4, 8
    return (8, 16) if one_step and settled and not _scales_rows(problem) else (8,)


def _registers(problem: GemmProblem, settled: bool, one_step: bool, loads: int) -> int:
    """The fewest that seldom spill."""
    registers = 32 + (6 if settled else 4) * loads
    if has_nibbles(problem):
        return min(48 + 6 * loads + 8 * (not one_step), 128) // 8 * 8
    if problem.dense:
        return registers - 8 if one_step and loads == 4 else registers
    return min(registers + (32 if _scales_rows(problem) else 16), 128)


def tilings(problem: GemmProblem) -> Iterator[Gemv]:
    how = cast(Grouping, problem.grouping)
    slots = power_of_two(how.summed)
    vector = VECTOR_BYTES // problem.b.dtype.itemsize * (1 + has_nibbles(problem))
    least = max(INPUT_BLOCK // VECTOR_BYTES, 32 // slots)  # for a block of `a`, and for a warp
    most = max(min(power_of_two(problem.k // vector), MAX_THREADS // slots), least)
    for bits in range(least.bit_length() - 1, most.bit_length()):
        one_step = vector << bits >= problem.k
        for loads in _loads(problem, how.settled, one_step):
            registers = _registers(problem, how.settled, one_step, loads)
            yield Gemv(slots, loads // problem.epilogue.num_accs, 1 << bits, vector, registers)
