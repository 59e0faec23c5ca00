"""Launches the Hopper GEMV."""

from typing import Any, cast

import triton.language as tl

from tilewright.device.arguments import pointer_to, strides_of, unhinted
from tilewright.device.functions import device_function
from tilewright.ops.gemm.hopper import gemv, gemv_nibbles
from tilewright.ops.gemm.hopper.gemv import Blocks, Sizes, tilewright_hopper_gemv
from tilewright.ops.gemm.launch import arguments
from tilewright.ops.gemm.plan.hopper.gemv import Gemv, kernel_config
from tilewright.ops.gemm.plan.launches import Launch
from tilewright.ops.gemm.plan.problem import Grouping
from tilewright.planning.matrix import Matrix, QuantLayout
from tilewright.runtime.triton.compiler import folded, hinted
from tilewright.runtime.triton.program import Program


def _blocks(quant: QuantLayout, matrix: Matrix) -> Blocks:
    """Only those of 4-bit weights are read in vectors."""
    strides = strides_of(matrix) if quant.format.bits == 4 else unhinted(matrix)
    return Blocks(strides, quant.block_rows, (quant.block_k - 1).bit_length())


class GemvKernel:
    def __init__(self, launch: Launch, gpu: int | None) -> None:
        problem, tiling = launch.problem, cast(Gemv, launch.tiling)
        a, b, quant, cfg = problem.a, problem.b, problem.quants[1], kernel_config(problem, tiling)
        self.aux_end, self.group_sizes = 3 + len(problem.aux), arguments.group_sizes(problem)
        steps, a_stride = folded(launch.grid.steps), hinted(a.row_stride, 8)
        sources = [x for x in (quant.scale, quant.zero) if x] if quant else []
        blocks = tuple(_blocks(quant, matrix) for matrix in sources if quant)
        self.sources, slots = len(sources), cast(Grouping, problem.grouping).summed
        out, aux, numbers, _, groups = arguments.stand_ins(launch)
        pointers = (pointer_to(a), pointer_to(b), tuple(map(pointer_to, sources)), out)
        sizes = Sizes(launch.grid.tiles_m, problem.k, steps, slots, a_stride, strides_of(b))
        pipeline = gemv_nibbles if cfg.dequant else gemv
        constants = (pipeline.multiply, device_function(problem.epilogue), cfg)
        self.program = Program(
            tilewright_hopper_gemv,
            (*pointers, aux, numbers, groups),
            (sizes, blocks, arguments.result_of(problem), *map(tl.constexpr, constants)),
            launch.partition.workers,
            launch.target,
            gpu,
            num_warps=tiling.threads // 32,
            maxnreg=tiling.registers,
        )
        self.compiled = self.program.compiled

    def __call__(
        self, addresses: tuple[Any, ...], numbers: tuple[float, ...], workspace: object, stream: int
    ) -> None:
        """`addresses` are in the order that `GemmProblem` gives."""
        (a, b, out), end = addresses[:3], self.aux_end
        scales = addresses[-2:][: self.sources]
        groups = (addresses[end], None, *self.group_sizes)
        self.program.launch((a, b, scales, out, addresses[3:end], numbers, groups), stream)
