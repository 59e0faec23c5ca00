"""A matrix product, described without its data."""

from typing import NamedTuple

import torch

from tilewright.formats.numbers import Format
from tilewright.pointwise.expression import Epilogue

VECTOR_BYTES = 16  # the widest load of a thread, and the alignment that TMA asks for
LINE_BYTES = 128  # a cache line


def cdiv(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, b: int) -> int:
    return cdiv(a, b) * b


def power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()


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


class Coding(NamedTuple):
    """How a quantized operand's bytes make up its values. Blocks are `[rows, k]`."""

    format: Format
    nibbles: str  # whether they pair along "k" or "rows", or "" for 8 bits
    block_rows: int
    block_k: int
    scale: Matrix
    zero: Matrix | None
    shuffled: bool = False  # whether the nibbles are in the order of `formats.numbers.shuffle`


class Grouping(NamedTuple):
    """Each row of `a` and `out` meets one matrix of `b`'s batch, and only the device knows which.

    With `ids`, row `r` is a tile of its own, and meets matrix `ids[r]`. Otherwise the rows are
    sorted, and a table lists the tiles: see `kernels/groups.py`.
    """

    ids: torch.dtype | None
    a_rows: int  # fewer than the product's where rows are gathered, several from each of these
    gathers: bool
    settled: bool  # whether the ids or the table are older than the kernel just before
    # Only `planning/hopper/matvec.py` takes these two.
    summed: int = 1  # rows in a run that are rounded, and then added up into one row of `out`
    quantizes: tuple[Format, int] | None = None  # a plain `a`, to this format in blocks so long

    @property
    def sorted(self) -> bool:
        return self.ids is None

    @property
    def scattered(self) -> bool:
        """Whether the rows of `a` lie scattered, where the sort's list of tokens says."""
        return self.sorted and self.gathers


class Product(NamedTuple):
    """`out[batch, m, n] = epilogue(a[batch, m, k] @ b[batch, n, k].T, *aux)`.

    With a gate, `b` has `2 * n` rows, the gate's first. A kernel takes `a`, `b`, `out` and `aux`,
    with a `grouping` its two tensors, and unless it is `dense`, the scales and zero points of `a`
    and then of `b`.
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
    codings: tuple[Coding | None, Coding | None] = (None, None)
    value_dtype: torch.dtype | None = None  # that quantized operands are decoded to
    grouping: Grouping | None = None
    interleaved: bool = False  # whether gate rows and up rows alternate instead
    resting: bool = False  # whether `b` may be read while the kernel before still runs

    @property
    def dtype(self) -> torch.dtype:
        return self.value_dtype or self.a.dtype

    @property
    def gains_by_resting(self) -> bool:
        """Where memory is the only limit. Scales would queue behind quantized weights."""
        return self.dense and self.m <= 16

    @property
    def dense(self) -> bool:
        """Whether both operands are plain floats."""
        return not any(self.codings) and self.dtype.is_floating_point
