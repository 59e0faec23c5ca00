"""The arguments that both families' product kernels take."""

from typing import Any

import torch
import triton.language as tl

from tilewright.formats.numbers import kernel_dtype
from tilewright.kernels.epilogue import Result, Strides
from tilewright.kernels.groups import Groups
from tilewright.planning.plan import Launch
from tilewright.planning.product import VECTOR_BYTES, Matrix, Product
from tilewright.runtime.compiler import Pointer, hinted

WORKSPACE = (Pointer(torch.float32), Pointer(torch.int32))  # partials and counters


def pointer_to(matrix: Matrix) -> Pointer:
    dtype = kernel_dtype(matrix.dtype)
    return Pointer(dtype, matrix.offset_bytes % VECTOR_BYTES == 0)


def size_of(size: int, contiguous: list[Matrix]) -> int:
    """A size, hinted only if some matrices run along it, where it decides how wide loads can be."""
    if not contiguous:
        return size
    return hinted(size, VECTOR_BYTES // min(matrix.dtype.itemsize for matrix in contiguous))


def strides_of(matrix: Matrix, broadcast: int | None = 0) -> Strides:
    vector = VECTOR_BYTES // matrix.dtype.itemsize
    row, col = (
        tl.constexpr(1) if stride == 1 else hinted(stride, vector) if stride else broadcast
        for stride in (matrix.row_stride, matrix.col_stride)
    )
    return Strides(hinted(matrix.batch_stride, vector), row, col)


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
