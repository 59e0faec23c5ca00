"""Weights made a piece at a time, so that no large one is ever held twice."""

import math
from collections.abc import Iterable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from tilewright.formats.quantized import Block, Quantized, scale_shape
from tilewright.ops.quantize import prepack, quantize

PIECE_ELEMENTS = 2**17  # On the CPU, quantizing takes several float32 copies of its input.


def regridded(weight: Quantized, block: Block) -> Quantized:
    """The same value in smaller blocks, each of which lies inside one of the old."""
    parts = weight.parts
    counts = scale_shape(block, parts.shape)[-2:]
    rows, cols = (
        torch.arange(count, device=weight.device) * max(new, 0) // old
        for count, new, old in zip(counts, block, parts.sides, strict=True)
    )

    def repeated(t: Any) -> Any:
        return None if t is None else t.index_select(-2, rows).index_select(-1, cols)

    parts = parts._replace(scale=repeated(parts.scale), zero=repeated(parts.zero), block=block)
    return Quantized.of(parts, weight.dtype)


def joined(matrices: Sequence[Any]) -> Tensor:
    """One above the other. If a block would span a seam, blocks get fewer rows."""
    first = matrices[0]
    if len(matrices) == 1:
        return first
    if all(isinstance(matrix, Quantized) for matrix in matrices) and first.block[0] > 0:
        rows = math.gcd(first.block[0], len(first))
        if rows != first.block[0]:
            matrices = [regridded(matrix, (rows, matrix.block[1])) for matrix in matrices]
    return torch.cat(list(matrices))


def stacked(matrices: Iterable[Tensor], count: int) -> Tensor:
    stack: Any = None
    for index, matrix in enumerate(map(prepack, matrices)):
        if stack is None:
            stack = matrix.expand(count, *matrix.shape).clone()
        if matrix.shape != stack.shape[1:] or type(matrix) is not type(stack):
            raise ValueError(f"expert {index} is {_kind(matrix)}: want {_kind(stack[0])}, as is 0")
        stack[index].copy_(matrix)
    return stack


def _kind(matrix: Tensor) -> str:
    return f"{getattr(matrix, 'format', matrix.dtype)} {list(matrix.shape)}"


def quantized(weight: Tensor, format: str, block: Block, symmetric: bool) -> Tensor:
    """`tw.quantize`, with the same bits."""
    if weight.dim() == 3:
        return stacked((quantized(one, format, block, symmetric) for one in weight), len(weight))
    round_off = partial(quantize, format=format, block=block, symmetric=symmetric)
    if not weight.is_cpu or block[0] == -1:
        return round_off(weight)
    outline = prepack(round_off(weight.to("meta")))
    parts = outline.parts.each(lambda part: torch.empty_like(part, device="cpu"))
    whole = Quantized.of(parts, weight.dtype)
    rows = max(PIECE_ELEMENTS // (weight.shape[1] * block[0]), 1) * block[0]
    for target, piece in zip(whole.split(rows), weight.split(rows), strict=True):
        target.copy_(round_off(piece))
    return whole
