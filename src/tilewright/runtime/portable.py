"""Launches the portable product, on a GPU or in Triton's interpreter."""

import threading
from collections.abc import Sequence
from typing import cast

import numpy as np
import triton.language as tl
from torch import Tensor

from tilewright.kernels.functions import device_function
from tilewright.kernels.partition import Work
from tilewright.kernels.portable import dense
from tilewright.kernels.portable.skeleton import tilewright_portable_product
from tilewright.planning.plan import Launch
from tilewright.planning.portable import Tiling
from tilewright.planning.product import Product
from tilewright.planning.targets import Target
from tilewright.runtime import arguments
from tilewright.runtime.compiler import compile_kernel

_interpreter = threading.Lock()  # It keeps the running program's number in a global.


def _precision(product: Product, target: Target) -> str:
    """NVIDIA's tensor cores take float32 as three bfloat16 parts, which hold all its 24 bits."""
    if product.tf32 and target.arch != "gfx950":
        return "tf32"
    return "bf16x6" if product.a.dtype.itemsize == 4 and target.backend == "cuda" else "ieee"


class PortableKernel:
    def __init__(self, launch: Launch, device: int | None) -> None:
        product, tiling, target = launch.product, cast(Tiling, launch.tiling), launch.target
        a, b = product.a, product.b
        k = arguments.size_of(product.k, [x for x in (a, b) if x.row_major])
        precision = tl.constexpr(_precision(product, target))
        parts = (*tiling.shape, tiling.sums, dense.multiply, device_function(product.epilogue))
        self.grid = (launch.partition.workers, 1, 1)
        self.kept = (
            dense.Operands(k, arguments.strides_of(a), arguments.strides_of(b), precision),
            arguments.result_of(product),
            Work(launch.grid, launch.partition),
            *map(tl.constexpr, parts),
        )
        self.compiled = None
        if target.backend != "cpu":
            operands = (arguments.pointer_to(a), arguments.pointer_to(b))
            self.compiled = compile_kernel(
                tilewright_portable_product,
                (operands, *arguments.stand_ins(launch), *self.kept),
                target,
                device,
                num_warps=tiling.warps,
                num_stages=tiling.stages,
            )

    def __call__(
        self,
        tensors: Sequence[Tensor],
        numbers: tuple[float, ...],
        workspace: tuple[Tensor | None, Tensor | None],
        stream: int,
    ) -> None:
        """`tensors` are `a`, `b`, the output, and those of the epilogue."""
        fresh = (tuple(tensors[:2]), tensors[2], tuple(tensors[3:]), numbers, workspace)
        if self.compiled is not None:
            self.compiled[self.grid](*fresh, *self.kept, stream=stream)
            return
        with _interpreter, np.errstate(all="ignore"):
            tilewright_portable_product[self.grid](*fresh, *self.kept)
