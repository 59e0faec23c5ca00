"""The arguments that both families' product kernels take."""

from typing import Any

import torch

from tilewright.device.arguments import WORKSPACE, pointer_to, strides_of
from tilewright.device.epilogue import Result
from tilewright.device.groups import Groups
from tilewright.ops.gemm.plan.launches import Launch
from tilewright.ops.gemm.plan.problem import Product
from tilewright.planning.matrix import VECTOR_BYTES, Matrix
from tilewright.runtime.triton.compiler import Pointer, hinted


def size_of(size: int, contiguous: list[Matrix]) -> int:
    """A size, hinted only if some matrices run along it, where it decides how wide loads can be."""
    if not contiguous:
        return size
    return hinted(size, VECTOR_BYTES // min(matrix.dtype.itemsize for matrix in contiguous))


def result_of(product: Product) -> Result:
    blocks = [product.out, *product.aux]
    along_m = [x for x in (product.a, *blocks) if x.row_stride == 1 and not x.row_major]
    along_n = [x for x in blocks if x.row_major] + [product.b] * (not product.b.row_major)
    return Result(
        size_of(product.m, along_m),
        size_of(product.n, along_n),
        strides_of(product.out),
        tuple(strides_of(matrix, broadcast=None) for matrix in product.aux),
    )


def group_sizes(product: Product) -> tuple[Any, ...]:
    """The fields of `Groups` that follow its two tensors, or nothing without a grouping."""
    how = product.grouping
    return (None if how.sorted else product.batch, product.m // how.a_rows) if how else ()


def stand_ins(launch: Launch) -> tuple[Any, ...]:
    """For the output, the epilogue's tensors, its numbers, the workspace and the groups."""
    product, workspace = launch.product, WORKSPACE if launch.counters else (None, None)
    aux = tuple(pointer_to(matrix) for matrix in product.aux)
    numbers, groups = (0.0,) * product.epilogue.numbers, None
    if how := product.grouping:
        table = Pointer(how.ids or torch.int32, aligned=how.sorted)
        tokens = Pointer(torch.int32) if how.scattered else None
        groups = Groups(table, tokens, *group_sizes(product))
    return pointer_to(product.out), aux, numbers, workspace, groups
