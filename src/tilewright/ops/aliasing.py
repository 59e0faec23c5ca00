"""Calls whose outputs share memory with their inputs."""

from collections.abc import Iterable

from torch import Tensor

from tilewright.ops.layouts import Layout, key_of


def overlap(first: Tensor, second: Tensor) -> bool:
    """Whether the stretches of memory that they lie in meet."""
    if first.untyped_storage().data_ptr() != second.untyped_storage().data_ptr():
        return False
    (begin, end), (other_begin, other_end) = (
        (t.data_ptr(), t.data_ptr() + Layout(*key_of("tensor", t)).span_bytes)
        for t in (first, second)
    )
    return max(begin, other_begin) < min(end, other_end)


def apart_from(out: Tensor, tensor: Tensor, *, pointwise: bool) -> Tensor:
    """`tensor`, or a copy if writing `out` might change it before it is read.

    A tensor that is read pointwise may be `out` itself: each element is read, then written.
    """
    if not overlap(out, tensor):
        return tensor
    same = key_of("out", out) == key_of("aux", tensor) and out.data_ptr() == tensor.data_ptr()
    return tensor if pointwise and same else tensor.clone()


def check_apart(workspace: Tensor, tensors: Iterable[Tensor | None]) -> None:
    if any(tensor is not None and overlap(workspace, tensor) for tensor in tensors):
        raise ValueError("workspace shares memory with another argument: want memory of its own")
