"""Grouped products in plain PyTorch, one group at a time."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewright.ops.gemm import reference
from tilewright.pointwise.expression import Epilogue


class Rows(NamedTuple):
    """Rows in the order of their groups."""

    matrix: Tensor
    tokens: Tensor | None = None  # for each, the row of the matrix, unless those are in order

    def at(self, span: slice) -> Tensor:
        return self.matrix[span if self.tokens is None else self.tokens[span]]


def ends_of(offsets: Tensor, rows: int) -> Tensor:
    """Where the groups really end: within the rows, and none before the one ahead of it."""
    return offsets.clamp(0, rows).cummax(0).values.int()


def _spans(ends: Tensor) -> list[slice]:
    return [slice(*pair) for pair in pairwise([0, *ends.tolist()])]


def product(
    rows: Rows,
    weight: Tensor,
    offsets: Tensor,
    biases: Sequence[Tensor],
    aux: Sequence[Tensor],
    out: Tensor,
    epilogue: Epilogue,
    numbers: Sequence[float],
    invariant: bool,
) -> None:
    gemm: Any = reference.gemm_by_rows if invariant else reference.gemm
    spans = _spans(ends_of(offsets, len(out)))
    for group, span in enumerate(spans):
        if span.stop > span.start:
            tensors = [bias[group] for bias in biases] + [t.expand(out.shape)[span] for t in aux]
            gemm(rows.at(span), weight[group].mT, out[span], epilogue, tensors, numbers)
    out[spans[-1].stop :] = 0


def weight_gradient(left: Rows, right: Rows, ends: Tensor, out: Tensor) -> Tensor:
    for group, span in enumerate(_spans(ends)):
        reference.gemm(left.at(span).T, right.at(span), out[group], Epilogue(), (), ())
    return out


def bias_gradient(rows: Rows, factors: Tensor | None, ends: Tensor, out: Tensor) -> Tensor:
    for group, span in enumerate(_spans(ends)):
        weighted = rows.at(span) if factors is None else rows.at(span) * factors[span, None]
        out[group] = weighted.sum(0, dtype=torch.float32)
    return out
