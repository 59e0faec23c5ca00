"""Launches the Hopper product of matrices and vectors."""

from typing import Any, cast

import triton.language as tl

from tilewright.device.arguments import Strides, pointer_to, strides_of
from tilewright.device.functions import device_function
from tilewright.ops.gemm.hopper.gemv import Blocks, Sizes, tilewright_hopper_matvec
from tilewright.ops.gemm.launch import arguments
from tilewright.ops.gemm.plan.hopper.gemv import Matvec, variant_of
from tilewright.ops.gemm.plan.launches import Launch
from tilewright.ops.gemm.plan.problem import Grouping
from tilewright.runtime.triton.compiler import folded, hinted
from tilewright.runtime.triton.program import Program


class MatvecKernel:
    def __init__(self, launch: Launch, device: int | None) -> None:
        product, tiling = launch.product, cast(Matvec, launch.tiling)
        a, b, coding, blocks = product.a, product.b, product.codings[1], None
        self.aux_end, self.group_sizes = 3 + len(product.aux), arguments.group_sizes(product)
        self.coded, slots = bool(coding), cast(Grouping, product.grouping).summed
        steps, a_stride = folded(launch.grid.steps), hinted(a.row_stride, 8)
        if coding:
            k_bits = (coding.block_k - 1).bit_length()
            blocks = Blocks(Strides(*coding.scale[1:4]), coding.block_rows, k_bits)
        out, aux, numbers, _, groups = arguments.stand_ins(launch)
        pointers = (pointer_to(a), pointer_to(b), coding and pointer_to(coding.scale), out)
        sizes = Sizes(launch.grid.tiles_m, product.k, steps, slots, a_stride, strides_of(b))
        constants = (device_function(product.epilogue), variant_of(product, tiling))
        self.program = Program(
            tilewright_hopper_matvec,
            (*pointers, aux, numbers, groups),
            (sizes, blocks, arguments.result_of(product), *map(tl.constexpr, constants)),
            launch.partition.workers,
            launch.target,
            device,
            num_warps=tiling.threads // 32,
            maxnreg=tiling.registers,
        )
        self.compiled = self.program.compiled

    def __call__(
        self, addresses: tuple[Any, ...], numbers: tuple[float, ...], workspace: object, stream: int
    ) -> None:
        """`addresses` are in the order that `Product` gives."""
        (a, b, out), end = addresses[:3], self.aux_end
        scales = addresses[-2] if self.coded else None
        groups = (addresses[end], None, *self.group_sizes)
        self.program.launch((a, b, scales, out, addresses[3:end], numbers, groups), stream)
