"""Matrices and tiles, described without their data."""

from typing import NamedTuple

import torch

from tilewright.formats.numbers import Format

VECTOR_BYTES = 16  # the widest load of a thread, and the alignment that TMA asks for
LINE_BYTES = 128  # a cache line


def cdiv(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, b: int) -> int:
    return cdiv(a, b) * b


def power_of_two(at_least: int) -> int:
    return 1 << max(at_least - 1, 0).bit_length()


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
    def varies_both_ways(self) -> bool:
        """As a residual does, and a bias does not."""
        return bool(self.row_stride and self.col_stride)

    @property
    def alignment_bytes(self) -> int:
        """The largest power of two, up to a cache line, at which every contiguous run starts."""
        if 1 not in (self.row_stride, self.col_stride):
            return self.dtype.itemsize
        strides = (self.batch_stride | self.line_stride) * self.dtype.itemsize
        bits = strides | self.offset_bytes | LINE_BYTES
        return bits & -bits


MAX_COUNT = 2**31 - 2**20  # of sizes and of steps, which the kernels count in 32 bits

MAX_EXPERTS = 1024


class QuantLayout(NamedTuple):
    """How a quantized operand's bytes make up its values. Blocks are `[rows, k]`."""

    format: Format
    nibbles: str  # whether they pair along "k" or "rows", or "" for 8 bits
    block_rows: int
    block_k: int
    scale: Matrix
    zero: Matrix | None
    shuffled: bool = False  # whether the nibbles are in the order of `formats.numbers.shuffle`
    global_scale: str = ""  # If `zero` holds those instead: whether they differ by "rows" or "k".

    @property
    def zero_points(self) -> Matrix | None:
        return None if self.global_scale else self.zero
