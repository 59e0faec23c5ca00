"""Calls whose outputs share memory with their inputs."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor

from tilewright.core.layouts import Layout, bare_key
from tilewright.formats.quantized import Quantized


def overlap(first: Tensor, second: Tensor | None) -> bool:
    """Whether the stretches of memory that they lie in meet."""
    if isinstance(second, Quantized):
        return any(overlap(first, part) for part in second.parts[:3])
    if second is None or first.is_meta:
        return False
    if first.untyped_storage().data_ptr() != second.untyped_storage().data_ptr():
        return False
    (begin, end), (other_begin, other_end) = (
        (t.data_ptr(), t.data_ptr() + Layout.of(bare_key(t)).span_bytes) for t in (first, second)
    )
    return max(begin, other_begin) < min(end, other_end)


def apart_from(
    out: Tensor, operands: Iterable[Tensor], pointwise: Iterable[Tensor | None]
) -> list[Any]:
    """These tensors, with a copy of each that writing `out` might change before it is read.

    One that is read pointwise may be `out` itself: each element is read, and then written.
    """

    def is_out(tensor: Tensor) -> bool:
        return tensor.data_ptr() == out.data_ptr() and bare_key(tensor) == bare_key(out)

    return [t.clone() if overlap(out, t) else t for t in operands] + [
        t.clone() if t is not None and overlap(out, t) and not is_out(t) else t for t in pointwise
    ]
