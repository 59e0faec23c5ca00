"""Where a group's chunks of sums lie in the result."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tilewright.device.epilogue import Block
from tilewright.device.groups import Span
from tilewright.ops.gemm.hopper import wgmma
from tilewright.runtime.triton.v3_8 import inline_asm


class Corner(NamedTuple):
    """Where a CTA's or a group's part of a tile starts. `span` has the rows of the result."""

    batch: gl.tensor
    p: gl.tensor
    q: gl.tensor
    span: Span


class Region(NamedTuple):
    """A group's part of the result, from `(p, q)` on and cut off at `(p_end, q_end)`."""

    batch: gl.tensor
    p: gl.tensor
    q: gl.tensor
    p_end: gl.tensor
    q_end: gl.tensor


@gluon.jit
def unzip(chunk: gl.tensor, V: gl.constexpr) -> gl.tuple:
    """A chunk's gate sums and up sums. They alternate in eights, so a thread holds whole pairs."""
    WIDTH: gl.constexpr = V.frame.chunk
    if V.gated == "p":
        return gl.split(chunk.reshape(4, 2, 8, WIDTH).permute(0, 2, 3, 1).reshape(32, WIDTH, 2))
    elif V.gated == "q":
        pairs = chunk.reshape(64, WIDTH // 16, 2, 8).permute(0, 1, 3, 2)
        return gl.split(pairs.reshape(64, WIDTH // 2, 2))
    else:
        return (chunk,)


@gluon.jit
def blank(V: gl.constexpr) -> gl.tensor:
    """A tensor with the shape and layout of one chunk's results."""
    return unzip(wgmma.zeros(V)[0], V)[0]


@gluon.jit
def corner(region: Region, CHUNK: gl.constexpr, V: gl.constexpr) -> gl.tuple:
    return (
        region.p + CHUNK // V.frame.chunks * V.out_rows,
        region.q + CHUNK % V.frame.chunks * V.out_cols,
    )


@gluon.jit
def live_chunks(region: Region, V: gl.constexpr) -> gl.tuple:
    """Whether each chunk holds any result."""
    CHUNKS: gl.constexpr = V.frame.all_chunks
    corners = [corner(region, chunk, V) for chunk in CHUNKS]
    return [(at[0] < region.p_end) & (at[1] < region.q_end) for at in corners]


@gluon.jit
def block_of(region: Region, CHUNK: gl.constexpr, LAYOUT: gl.constexpr, V: gl.constexpr) -> Block:
    p, q = corner(region, CHUNK, V)
    ps = gl.arange(0, V.out_rows, gl.SliceLayout(1, LAYOUT))[:, None]
    qs = gl.arange(0, V.out_cols, gl.SliceLayout(0, LAYOUT))[None, :]
    if V.swap:
        return Block(region.batch, q, p, qs, ps, region.q_end, region.p_end)
    else:
        return Block(region.batch, p, q, ps, qs, region.p_end, region.q_end)


@gluon.jit
def box_of(region: Region, CHUNK: gl.constexpr, V: gl.constexpr) -> gl.tuple:
    """A chunk's coordinates for TMA.

    A chunk may reach into the next tile. So the map finds Q by an end, and by a place in the window
    of one chunk that ends there. TMA leaves out what lies past the window. An expert's rows along P
    are found in the same way.
    """
    p, q = corner(region, CHUNK, V)
    end = gl.minimum(q + V.out_cols, region.q_end)
    place = V.out_cols - (end - q)
    batch = region.batch if V.grouped == "" else 0
    if V.grouped == "p":
        p_end = gl.minimum(p + V.out_rows, region.p_end)
        return place, end >> 3, V.out_rows - (p_end - p), p_end
    elif V.store == "along_q":
        return place, end >> 3, p, batch
    else:
        return p, place, end, batch


MAP_BYTES = gl.constexpr(192)  # among the parameters: 128, a size and a stride, aligned to 64


@gluon.jit
def tensor_map_at(NUMBER: gl.constexpr) -> gl.tensor:
    """Where one of the TMA descriptors lies, which are the kernel's first parameters.

    Gluon would hold its box to a type, with sides that are powers of two. Through its address, the
    box is whatever the host has put there.
    """
    TEXT: gl.constexpr = "cvta.param.u64 $0, tilewright_hopper_product_param_0;"
    return inline_asm(TEXT, "=l", [], gl.int64, is_pure=True) + NUMBER * MAP_BYTES
