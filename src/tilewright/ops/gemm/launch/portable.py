"""Launches the portable product."""

from collections.abc import Sequence
from typing import Any, cast

import torch
import triton.language as tl

from tilewright.device.arguments import pointer_to, strides_of
from tilewright.device.functions import device_function
from tilewright.device.groups import Groups
from tilewright.device.partition import Work
from tilewright.ops.gemm.launch import arguments
from tilewright.ops.gemm.plan.dequant import decodings
from tilewright.ops.gemm.plan.launches import Launch
from tilewright.ops.gemm.plan.portable import Tiling
from tilewright.ops.gemm.plan.problem import Product
from tilewright.ops.gemm.portable import dense, quantized
from tilewright.ops.gemm.portable.kernel import tilewright_portable_product
from tilewright.planning.matrix import Coding, Matrix
from tilewright.planning.targets import Target
from tilewright.runtime.triton.compiler import hinted
from tilewright.runtime.triton.program import Program

TRITON_TYPES = {torch.float16: tl.float16, torch.bfloat16: tl.bfloat16, torch.float32: tl.float32}


def _precision(product: Product, target: Target) -> str:
    """NVIDIA's tensor cores take float32 as three bfloat16 parts, which hold all its 24 bits."""
    if product.tf32 and (target.backend != "hip" or target.arch == "gfx942"):
        return "tf32"
    return "bf16x6" if product.dtype.itemsize == 4 and target.backend == "cuda" else "ieee"


def _dense_operands(product: Product, target: Target) -> dense.Operands:
    k = arguments.size_of(product.k, [x for x in (product.a, product.b) if x.row_major])
    constants = map(tl.constexpr, (_precision(product, target), product.interleaved))
    return dense.Operands(k, strides_of(product.a), strides_of(product.b), *constants)


def _matrices(matrix: Matrix, coding: Coding | None) -> tuple[Matrix | None, ...]:
    return (matrix, coding.scale, coding.zero) if coding else (matrix, None, None)


def _quantized_operands(product: Product, step: int, target: Target) -> quantized.Operands:
    hows, operands = decodings(product, step, target), []
    for matrix, coding, how in zip((product.a, product.b), product.codings, hows, strict=True):
        data, scale, zero = (x and strides_of(x) for x in _matrices(matrix, coding))
        block = (coding.block_rows, coding.block_k) if coding else (1, 1)
        operands.append(quantized.Operand(cast(Any, data), scale, zero, *block, tl.constexpr(how)))
    integer = product.dtype == torch.int8
    dtype = None if integer or hows[0].eight_bit else TRITON_TYPES[product.dtype]
    constants = map(
        tl.constexpr, (dtype, _precision(product, target), integer, product.interleaved)
    )
    return quantized.Operands(hinted(product.k, 32), operands[0], operands[1], *constants)


class PortableKernel:
    def __init__(self, launch: Launch, device: int | None) -> None:
        product, tiling, target = launch.product, cast(Tiling, launch.tiling), launch.target
        self.dense, self.aux_end = product.dense, 3 + len(product.aux)
        self.group_sizes = arguments.group_sizes(product)
        pointers: tuple[Any, ...] = (pointer_to(product.a), pointer_to(product.b))
        if self.dense:
            pipeline, operands = dense.multiply, cast(Any, _dense_operands(product, target))
        else:
            pipeline, operands = (
                quantized.multiply,
                _quantized_operands(product, tiling.shape.k, target),
            )
            pairs = zip((product.a, product.b), product.codings, strict=True)
            pointers = tuple(tuple(x and pointer_to(x) for x in _matrices(*pair)) for pair in pairs)
        parts = (*tiling.shape, tiling.sums, pipeline, device_function(product.epilogue))
        work = Work(launch.grid, launch.partition)
        self.program = Program(
            tilewright_portable_product,
            (pointers, *arguments.stand_ins(launch)),
            (operands, arguments.result_of(product), work, *map(tl.constexpr, parts)),
            launch.partition.workers,
            target,
            device,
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
        """`tensors`, or on a GPU their addresses, are in the order that `Product` gives."""
        a, b, out, end, groups = tensors[0], tensors[1], tensors[2], self.aux_end, None
        if not self.dense:
            a, b = (a, tensors[-4], tensors[-3]), (b, tensors[-2], tensors[-1])
        if self.group_sizes:
            groups = Groups(tensors[end], tensors[end + 1], *self.group_sizes)
        aux = tuple(tensors[3:end])
        self.program.launch(((a, b), out, aux, numbers, workspace, groups), stream)
