"""The part of a tensor that one rank holds."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor


class Cut(NamedTuple):
    """A run along a dimension of `size`, which is a matrix's N or K, or a stack's experts."""

    dim: int
    start: int
    stop: int
    size: int

    @property
    def length(self) -> int:
        return self.stop - self.start

    @property
    def is_whole(self) -> bool:
        return self.length == self.size

    @property
    def turned(self) -> "Cut":
        """Of the transposed matrix."""
        return self._replace(dim=1 - self.dim)

    def shape(self, whole: Sequence[int]) -> list[int]:
        cuts = not self.is_whole
        return [self.length if cuts and dim == self.dim else n for dim, n in enumerate(whole)]

    def of(self, t: Tensor) -> Tensor:
        return t if self.is_whole else t.narrow(self.dim, self.start, self.length)

    def per(self, *sides: int) -> "Cut":
        """Of a tensor with an element for each block of these sides, as scales and words are."""
        if (side := sides[self.dim]) == -1:
            return WHOLE
        return Cut(self.dim, self.start // side, -(-self.stop // side), -(-self.size // side))

    def widened(self, step: int) -> "Cut":
        """The least that covers it, with borders at multiples of `step`."""
        stop = min(-(-self.stop // step) * step, self.size)
        return self._replace(start=self.start // step * step, stop=stop)


WHOLE = Cut(0, 0, 0, 0)  # of any tensor
