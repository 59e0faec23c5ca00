"""A GEMM, described without its data."""

from typing import NamedTuple

import torch

from tilewright.formats.numbers import Format
from tilewright.planning.matrix import Matrix, QuantLayout
from tilewright.planning.rounding import Rounding
from tilewright.pointwise.expression import Epilogue

LONGEST_INT32_SUM = 2**17 - 1  # of products of two bytes


class Grouping(NamedTuple):
    """Each row of `a` and `out` meets one matrix of `b`'s batch, and only the device knows which.

    With `ids`, row `r` is a tile of its own, and meets matrix `ids[r]`. Otherwise the rows are
    sorted, and a table lists the tiles: see `device/groups.py`.
    """

    ids: torch.dtype | None
    a_rows: int  # fewer than the GEMM's where rows are gathered, several from each of these
    gathers: bool
    settled: bool  # whether the ids or the table are older than the kernel just before
    # Only `hopper/gemv.py` takes these two.
    summed: int = 1  # rows in a run that are rounded, and then added up into one row of `out`
    quantizes: tuple[Format, int] | None = None  # a plain `a`, to this format in blocks so long

    @property
    def sorted(self) -> bool:
        return self.ids is None

    @property
    def scattered(self) -> bool:
        """Whether the rows of `a` lie scattered, where the sort's list of tokens says."""
        return self.sorted and self.gathers


class RaggedK(NamedTuple):
    """`a` and `b` are one matrix each, and each matrix of `out` sums over its own part of their K.

    The device has a list of those parts' ends. Only the Hopper family takes this.
    """

    gathers: bool  # whether `a`'s columns lie where a list of tokens says


class GemmProblem(NamedTuple):
    """`out[batch, m, n] = epilogue(a[batch, m, k] @ b[batch, n, k].T, *aux)`.

    With a gate, `b` has `2 * n` rows, the gate's first. A kernel takes `a`, `b`, `out` and `aux`,
    with a `grouping` or `ragged` its two tensors, and unless it is `dense`, the scales and zero
    points of `a` and then of `b`.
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
    quants: tuple[QuantLayout | None, QuantLayout | None] = (None, None)
    value_dtype: torch.dtype | None = None  # that quantized operands are decoded to
    grouping: Grouping | None = None
    interleaved: bool = False  # whether gate rows and up rows alternate instead
    static_weights: bool = False  # whether `b` may be read while the kernel before still runs
    rounding: Rounding | None = None  # if `out` takes codes. Their scales are the last of `aux`.
    ragged: RaggedK | None = None

    @property
    def read_aux(self) -> tuple[Matrix, ...]:
        """Without the scales that the kernel writes."""
        return self.aux[:-1] if self.out_block else self.aux

    @property
    def out_block(self) -> int:
        """The columns whose scale the kernel finds, so that it must have them together; or 0."""
        return self.rounding.block if self.rounding else 0

    @property
    def dtype(self) -> torch.dtype:
        return self.value_dtype or self.a.dtype

    @property
    def gains_by_static_weights(self) -> bool:
        """Where memory is the only limit. Scales would queue behind quantized weights."""
        return self.dense and self.m <= 16

    @property
    def dense(self) -> bool:
        """Whether both operands are plain floats."""
        return not any(self.quants) and self.dtype.is_floating_point
