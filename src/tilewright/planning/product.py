"""A matrix product, described without its data."""

from typing import NamedTuple

import torch

from tilewright.pointwise.expression import Epilogue

VECTOR_BYTES = 16  # the widest load of a thread, and the alignment that TMA asks for
LINE_BYTES = 128  # a cache line


def cdiv(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, b: int) -> int:
    return cdiv(a, b) * b


class Tile(NamedTuple):
    m: int
    n: int
    k: int

    def __str__(self) -> str:
        return f"{self.m}x{self.n}x{self.k}"


class Matrix(NamedTuple):
    """How a batch of matrices lies in memory. Strides count elements, and 0 broadcasts."""

    dtype: torch.dtype
    batch_stride: int
    row_stride: int
    col_stride: int
    offset_bytes: int = 0  # of its first element, from the start of a cache line

    @property
    def row_major(self) -> bool:
        return self.col_stride == 1

    @property
    def line_stride(self) -> int:
        """The step from one contiguous run of elements to the next."""
        return self.row_stride if self.row_major else self.col_stride

    @property
    def alignment_bytes(self) -> int:
        """The largest power of two, up to a cache line, at which every contiguous run starts."""
        if 1 not in (self.row_stride, self.col_stride):
            return self.dtype.itemsize
        strides = (self.batch_stride | self.line_stride) * self.dtype.itemsize
        bits = strides | self.offset_bytes | LINE_BYTES
        return bits & -bits


class Product(NamedTuple):
    """`out[batch, m, n] = epilogue(a[batch, m, k] @ b[batch, n, k].T, *aux)`.

    With a gate, `b` has `2 * n` rows, the gate's first.
    """

    batch: int
    m: int
    n: int
    k: int
    a: Matrix
    b: Matrix
    out: Matrix
    aux: tuple[Matrix, ...] = ()  # all the tensors that the epilogue reads
    epilogue: Epilogue = Epilogue()
    tf32: bool = False
