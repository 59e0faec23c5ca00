"""Weights made a piece at a time, so that no large one is ever held twice."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from tilewright.formats.quantized import Block, Quantized, scale_shape
from tilewright.formats.ranges import global_scale_of
from tilewright.models.weights import Recipe
from tilewright.ops.quantize.api import prepack

PIECE_ELEMENTS = 2**17  # On the CPU, quantizing takes several float32 copies of its input.


def regridded(weight: Quantized, block: Block) -> Quantized:
    """The same value in smaller blocks, each of which lies inside one of the old."""
    parts = weight.parts
    counts = scale_shape(block, parts.shape)[-2:]
    rows, cols = (
        torch.arange(count, device=weight.device) * max(new, 0) // old
        for count, new, old in zip(counts, block, parts.sides, strict=True)
    )

    def repeated(t: Tensor) -> Tensor:
        return t.index_select(-2, rows).index_select(-1, cols)

    extra = parts.global_scale if parts.zero is None else repeated(parts.zero)
    if parts.global_scale is not None and parts.global_scale.shape[-2] > 1:
        extra = parts.global_scale.index_select(-2, rows)
    parts = parts._replace(scale=repeated(parts.scale), extra=extra, block=block)
    return Quantized.of(parts, weight.dtype)


class UnlikeError(ValueError):
    """Matrices that are to be one tensor differ in how they are quantized."""


def kind_of(t: Any) -> str:
    if not isinstance(t, Quantized):
        return f"{t.dtype} {list(t.shape)}"
    zero = None if t.zero is None else t.zero.dtype
    return f"{t.format} {list(t.shape)} by {t.block} (scale {t.scale.dtype}, zero {zero})"


def _check_alike(t: Tensor, like: Tensor) -> None:
    if kind_of(t) != kind_of(like):
        raise UnlikeError(f"an expert has {kind_of(t)}: want {kind_of(like)}, as another has")


def joined(matrices: Sequence[Any], interleaved: bool = False) -> Tensor:
    """One above the other, or row by row. If a block would span a seam, blocks get fewer rows."""
    first = matrices[0]
    if len(matrices) == 1:
        return first
    for matrix in matrices:
        _check_alike(matrix, first)
    if isinstance(first, Quantized) and (interleaved or first.block[0] > 0):
        rows = 1 if interleaved else math.gcd(first.block[0], len(first))
        if rows != first.block[0]:
            matrices = [regridded(matrix, (rows, matrix.block[1])) for matrix in matrices]
    whole = torch.cat(list(matrices))

    def woven(t: Tensor) -> Tensor:
        return t.unflatten(0, (len(matrices), -1)).transpose(0, 1).flatten(0, 1)

    if interleaved and isinstance(whole, Quantized):
        return Quantized.of(whole.parts.each(woven), whole.dtype)
    return woven(whole) if interleaved else whole


def stacked(matrices: Iterable[Tensor], count: int) -> Tensor:
    stack: Any = None
    for index, matrix in enumerate(matrices):
        matrix = prepack(matrix) if matrix.dim() > 1 else matrix
        if stack is None:
            stack = matrix.expand(count, *matrix.shape).clone()
        _check_alike(matrix, stack[0])
        stack[index].copy_(matrix)
    return stack


def quantized(weight: Tensor, recipe: Recipe) -> Tensor:
    """`recipe.rounded`, with the same bits."""
    if weight.dim() == 3:
        return stacked((quantized(one, recipe) for one in weight), len(weight))
    if not weight.is_cpu or (side := recipe.block[0]) == -1:
        return recipe.rounded(weight)
    if recipe.has_global_scale and recipe.global_scale is None:
        recipe = recipe._replace(global_scale=float(global_scale_of(weight)))
    outline = prepack(recipe.rounded(weight.to("meta")))
    parts = outline.parts.each(lambda part: torch.empty_like(part, device="cpu"))
    whole = Quantized.of(parts, weight.dtype)
    rows = max(PIECE_ELEMENTS // (weight.shape[1] * side), 1) * side
    for target, piece in zip(whole.split(rows), weight.split(rows), strict=True):
        # What the pieces share is a global scale, which each sets to the same.
        Quantized.of(target.parts._replace(borrowed=False), whole.dtype).copy_(
            recipe.rounded(piece)
        )
    return whole
