"""What the Hopper kernel knows of a call, beside its items and the addresses of its `Tensors`."""

from typing import NamedTuple

from triton.experimental.gluon import language as gl

from tilewright.ops.attention.plan.problem import Tensors


class Source(NamedTuple):
    """A cache's strides, in units."""

    unit_bytes: gl.tensor
    page: gl.tensor
    row: gl.tensor
    head: gl.tensor


class Facts(NamedTuple):
    strides: Tensors
    k: Source
    v: Source
    pages: gl.tensor
    q_bytes: gl.tensor  # that TMA brings for a tile
    q_batched: gl.tensor  # 0 if the queries are packed
    evict_first: gl.tensor  # 1 if each key is read once
    scale: gl.tensor
    cap: gl.tensor | None
    k_scale: gl.tensor  # these multiply the tensors of the same names
    v_scale: gl.tensor
    left: gl.tensor  # how far a query sees
    right: gl.tensor
