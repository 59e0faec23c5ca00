"""Launches the portable GEMM."""

from collections.abc import Sequence
from typing import Any, cast

import torch
import triton.language as tl

from tilewright.device.arguments import pointer_to, strides_of
from tilewright.device.functions import device_function
from tilewright.device.groups import Groups
from tilewright.device.partition import work_of
from tilewright.ops.gemm.launch import arguments
from tilewright.ops.gemm.plan.launches import Launch
from tilewright.ops.gemm.plan.portable.dequant import dequants, overlaps, sums_in_int32
from tilewright.ops.gemm.plan.portable.tilings import Tiling
from tilewright.ops.gemm.plan.problem import GemmProblem
from tilewright.ops.gemm.portable import dense, quantized
from tilewright.ops.gemm.portable.kernel import tilewright_portable_gemm
from tilewright.planning.matrix import Matrix, QuantLayout
from tilewright.planning.targets import Target
from tilewright.runtime.triton.compiler import folded, hinted
from tilewright.runtime.triton.program import Program

TRITON_TYPES = {torch.float16: tl.float16, torch.bfloat16: tl.bfloat16, torch.float32: tl.float32}


def _precision(problem: GemmProblem, target: Target) -> str:
    """NVIDIA's tensor cores take float32 as three bfloat16 parts, which hold all its 24 bits."""
    if problem.tf32 and (target.backend != "hip" or target.arch == "gfx942"):
        return "tf32"
    return "bf16x6" if problem.dtype.itemsize == 4 and target.backend == "cuda" else "ieee"


def _wraps(problem: GemmProblem, tiling: Tiling) -> tuple[bool, bool]:
    """For `sides.Lines`. Columns would lose their vectors, and thin tiles have few loads."""
    sizes = (0 if problem.grouping else problem.m, problem.n)
    sides = zip((problem.a, problem.b), tiling.shape, sizes, strict=False)
    a, b = (x.row_major and 32 < side <= size for x, side, size in sides)
    return a, b


def _run(tiling: Tiling, target: Target) -> int:
    """Of gate or up rows. It keeps a result's two sums in one thread, and AMD's from spilling."""
    return 8 if tiling.swap_ab else min(tiling.shape.n, 32 if target.backend == "hip" else 256)


def _lets_next_start_early(launch: Launch) -> bool:
    """Not in a lone wave that crowds SMs, whose gaps would make the next kernel's workers clump."""
    target = launch.target
    return not target.sms < launch.partition.workers <= launch.tiling.max_workers(target)


def _dense_operands(problem: GemmProblem, tiling: Tiling, target: Target) -> dense.Operands:
    k = arguments.size_of(problem.k, [x for x in (problem.a, problem.b) if x.row_major])
    ways = (_precision(problem, target), problem.interleaved, tiling.swap_ab)
    constants = map(tl.constexpr, (*ways, *_wraps(problem, tiling), _run(tiling, target)))
    return dense.Operands(k, strides_of(problem.a), strides_of(problem.b), *constants)


def _matrices(matrix: Matrix, quant: QuantLayout | None) -> tuple[Matrix | None, ...]:
    return (matrix, quant.scale, quant.zero) if quant else (matrix, None, None)


def _quantized_operands(problem: GemmProblem, tiling: Tiling, target: Target) -> quantized.Operands:
    hows, operands = dequants(problem, tiling.shape, target), []
    for matrix, quant, how in zip((problem.a, problem.b), problem.quants, hows, strict=True):
        data, scale, zero = (x and strides_of(x) for x in _matrices(matrix, quant))
        rows, k = (quant.block_rows, quant.block_k) if quant else (1, 1)
        block = (folded(rows), tl.constexpr(k) if k == tiling.shape.k else k)
        operands.append(quantized.Operand(cast(Any, data), scale, zero, *block, tl.constexpr(how)))
    integer = problem.dtype == torch.int8
    dtype = None if integer or hows[0].eight_bit else TRITON_TYPES[problem.dtype]
    in_int32 = integer or sums_in_int32(problem, hows)
    # Hopper's fp8 sums are short, so they are promoted even where no step has a scale.
    promotes = not in_int32 and (dtype is None or any(how.scales_steps for how in hows))
    overlapping = promotes and overlaps(problem, hows[1], tiling.shape, target)
    numbers = (dtype, _precision(problem, target), in_int32, integer, promotes, overlapping)
    ways = (problem.interleaved, tiling.swap_ab, tiling.stages, *_wraps(problem, tiling))
    constants = map(tl.constexpr, (*numbers, *ways, _run(tiling, target)))
    return quantized.Operands(hinted(problem.k, 32), operands[0], operands[1], *constants)


class PortableKernel:
    def __init__(self, launch: Launch, gpu: int | None) -> None:
        problem, tiling, target = launch.problem, cast(Tiling, launch.tiling), launch.target
        self.dense, self.aux_end = problem.dense, 3 + len(problem.aux)
        self.group_sizes = arguments.group_sizes(problem)
        pointers: tuple[Any, ...] = (pointer_to(problem.a), pointer_to(problem.b))
        if self.dense:
            pipeline, operands = dense.multiply, cast(Any, _dense_operands(problem, tiling, target))
        else:
            pipeline = quantized.multiply
            operands = _quantized_operands(problem, tiling, target)
            pairs = zip((problem.a, problem.b), problem.quants, strict=True)
            pointers = tuple(tuple(x and pointer_to(x) for x in _matrices(*pair)) for pair in pairs)
        parts = (*tiling.shape, tiling.num_accs, pipeline, device_function(problem.epilogue))
        constants = (*map(tl.constexpr, parts), problem.rounding and tl.constexpr(problem.rounding))
        hoists = target.backend != "hip"  # There they would spill beside the largest tiles' sums.
        work = work_of(launch.grid, launch.partition, not problem.grouping)
        early = int(_lets_next_start_early(launch))
        self.program = Program(
            tilewright_portable_gemm,
            (pointers, *arguments.stand_ins(launch)),
            (operands, arguments.result_of(problem), work, early, *constants, tl.constexpr(hoists)),
            launch.partition.workers,
            target,
            gpu,
            num_warps=tiling.warps,
            num_stages=tiling.stages,
        )
        self.compiled = self.program.compiled

    def __call__(
        self,
        tensors: Sequence[Any],
        numbers: tuple[float, ...],
        workspace: tuple[Any, Any],
        stream: int,
    ) -> None:
        """`tensors`, or on a GPU their addresses, are in the order that `GemmProblem` gives."""
        a, b, out, end, groups = tensors[0], tensors[1], tensors[2], self.aux_end, None
        if not self.dense:
            a, b = (a, tensors[-4], tensors[-3]), (b, tensors[-2], tensors[-1])
        if self.group_sizes:
            groups = Groups(tensors[end], tensors[end + 1], *self.group_sizes)
        aux = tuple(tensors[3:end])
        self.program.launch(((a, b), out, aux, numbers, workspace, groups), stream)
