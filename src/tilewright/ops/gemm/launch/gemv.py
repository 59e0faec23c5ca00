"""Launches the Hopper GEMV."""

from typing import Any, cast

import triton.language as tl

from tilewright.device.arguments import Strides, pointer_to, strides_of
from tilewright.device.functions import device_function
from tilewright.ops.gemm.hopper.gemv import Blocks, Sizes, tilewright_hopper_gemv
from tilewright.ops.gemm.launch import arguments
from tilewright.ops.gemm.plan.hopper.gemv import Gemv, kernel_config
from tilewright.ops.gemm.plan.launches import Launch
from tilewright.ops.gemm.plan.problem import Grouping
from tilewright.runtime.triton.compiler import folded, hinted
from tilewright.runtime.triton.program import Program


class GemvKernel:
    def __init__(self, launch: Launch, gpu: int | None) -> None:
        problem, tiling = launch.problem, cast(Gemv, launch.tiling)
        a, b, quant, blocks = problem.a, problem.b, problem.quants[1], None
        self.aux_end, self.group_sizes = 3 + len(problem.aux), arguments.group_sizes(problem)
        self.coded, slots = bool(quant), cast(Grouping, problem.grouping).summed
        steps, a_stride = folded(launch.grid.steps), hinted(a.row_stride, 8)
        if quant:
            k_bits = (quant.block_k - 1).bit_length()
            blocks = Blocks(Strides(*quant.scale[1:4]), quant.block_rows, k_bits)
        out, aux, numbers, _, groups = arguments.stand_ins(launch)
        pointers = (pointer_to(a), pointer_to(b), quant and pointer_to(quant.scale), out)
        sizes = Sizes(launch.grid.tiles_m, problem.k, steps, slots, a_stride, strides_of(b))
        constants = (device_function(problem.epilogue), kernel_config(problem, tiling))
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
        scales = addresses[-2] if self.coded else None
        groups = (addresses[end], None, *self.group_sizes)
        self.program.launch((a, b, scales, out, addresses[3:end], numbers, groups), stream)
