"""How a kernel is told of a matrix."""

from typing import NamedTuple

import torch
import triton.language as tl

from tilewright.formats.numbers import kernel_dtype
from tilewright.planning.matrix import VECTOR_BYTES, Matrix
from tilewright.runtime.triton.compiler import Pointer, hinted


class Strides(NamedTuple):
    """In elements. A dimension that broadcasts has None, and is then read once."""

    batch: tl.tensor
    row: tl.tensor | None
    col: tl.tensor | None


WORKSPACE = (Pointer(torch.float32), Pointer(torch.int32))  # partials and counters


def pointer_to(matrix: Matrix) -> Pointer:
    dtype = kernel_dtype(matrix.dtype)
    return Pointer(dtype, matrix.offset_bytes % VECTOR_BYTES == 0)


def strides_of(matrix: Matrix, broadcast: int | None = 0) -> Strides:
    vector = VECTOR_BYTES // matrix.dtype.itemsize
    row, col = (
        tl.constexpr(1) if stride == 1 else hinted(stride, vector) if stride else broadcast
        for stride in (matrix.row_stride, matrix.col_stride)
    )
    return Strides(hinted(matrix.batch_stride, vector), row, col)


INTEGERS, FLOATS = Pointer(torch.int32), Pointer(torch.float32)


def unaligned(matrix: Matrix | None) -> Pointer | None:
    """For a small tensor, whose place in memory is not worth a compile."""
    return matrix and Pointer(matrix.dtype, aligned=False)


def unhinted(matrix: Matrix | None) -> Strides:
    return Strides(*matrix[1:4]) if matrix else Strides(0, 0, 0)
