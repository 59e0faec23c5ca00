"""A rank's part of a weight, with the values that it has in the whole.

A cut may fall inside a block of scales or a word of codes. So a cover of it is read, and trimmed.
"""

import math

import torch
from torch import Tensor

from tilewright.checkpoints import chunks
from tilewright.checkpoints.encoding import SMALLEST_GROUP
from tilewright.checkpoints.readers.stored import Stored
from tilewright.formats.numbers import FORMATS
from tilewright.formats.quantized import Block, Quantized
from tilewright.models.cuts import WHOLE, Cut
from tilewright.models.weights import Recipe
from tilewright.nn.ranks import Ranks

WORD = 8  # the most codes that are packed together


class Part:
    """Of a linear layer's weight `[N, K]`."""

    def __init__(self, cut: Cut, ranks: Ranks, recipe: Recipe | None) -> None:
        self.cut, self.ranks, self.recipe = cut, ranks, recipe

    def cover(self, stored: Stored) -> Cut:
        dim = self.cut.dim
        if stored.permuted and dim == 1:  # Each group has columns all over the row.
            return WHOLE
        if stored.keys:
            return self.cut.widened(math.lcm(stored.block[dim], WORD))
        if self.recipe and self.recipe.searches and self.recipe.block[dim] == -1:
            return WHOLE  # A search looks at every value of a block.
        return self.cut.widened(max(self.recipe.block[dim], 1)) if self.recipe else self.cut

    def trimmed(self, t: Tensor, cover: Cut) -> tuple[Tensor, Tensor | None]:
        """From what `cover` holds. If it is in act-order, then come the inputs that it takes."""
        cut, columns = self.cut, None
        if self.recipe is not None:
            self._block_for(self.recipe.block, self.recipe.format)  # It refuses bad sizes first.
            shares_scales = self.recipe.block[cut.dim] == -1 and not cover.is_whole
            t = chunks.quantized(self._with_extremes(t) if shares_scales else t, self.recipe)
        if isinstance(t, Quantized):
            if t.perm is not None and cut.dim == 1:
                columns = t.perm[cut.start : cut.stop].clone()
                t = Quantized.of(t.parts._replace(perm=None), t.dtype)
            if (block := self._block_for(t.block, t.format)) != t.block:
                t = chunks.regridded(t, block)
        if t.shape[cut.dim] > cut.length:
            t = t.narrow(cut.dim, cut.start - cover.start, cut.length).clone()
        return t, columns

    def _with_extremes(self, t: Tensor) -> Tensor:
        """Scales come from the least and the greatest finite value, so all ranks' are appended."""
        dim = self.cut.dim
        least, greatest = t.nan_to_num(0, 0, 0).aminmax(dim=dim, keepdim=True)
        below, above = self.ranks.max(torch.stack([-least, greatest]))
        return torch.cat([t, -below, above], dim)

    def _block_for(self, block: Block, format: str) -> Block:
        """Where the ranks' borders fall inside blocks, smaller ones repeat their scales."""
        (rows, cols), (dim, _, _, size), each = block, self.cut, self.cut.length
        if each == size:
            return block
        if dim == 0:
            return (rows if rows == -1 else math.gcd(rows, each)), cols
        came = f"it has {size} inputs, so {each} on each of {self.ranks.count} ranks"
        if FORMATS[format].bits == 4 and each % 2:
            raise ValueError(f"{came}: want an even number, since {format} packs pairs of them")
        if cols == -1 or cols >= size:
            return rows, -1
        if (common := math.gcd(cols, each)) < min(cols, SMALLEST_GROUP):
            wanted = f"whole groups of {cols}, or both to be multiples of {SMALLEST_GROUP}"
            raise ValueError(f"{came}: want {wanted}")
        return rows, common
