"""Where a group's chunks of sums lie in the result."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tilewright.device.epilogue import Block
from tilewright.device.groups import Span
from tilewright.device.hopper import ptx
from tilewright.ops.gemm.hopper import wgmma


class Corner(NamedTuple):
    """Where a CTA's or a group's part of a tile starts. `span` has the rows of the result."""

    batch: gl.tensor
    mma_m: gl.tensor
    mma_n: gl.tensor
    span: Span


class Region(NamedTuple):
    """A group's part of the result, from `(mma_m, mma_n)` on and cut off at `(m_end, n_end)`."""

    batch: gl.tensor
    mma_m: gl.tensor
    mma_n: gl.tensor
    m_end: gl.tensor
    n_end: gl.tensor


@gluon.jit
def unzip(chunk: gl.tensor, CFG: gl.constexpr) -> gl.tuple:
    """A chunk's gate sums and up sums. They alternate in eights, so a thread holds whole pairs."""
    WIDTH: gl.constexpr = CFG.tile.chunk
    if CFG.gated == "m":
        return gl.split(chunk.reshape(4, 2, 8, WIDTH).permute(0, 2, 3, 1).reshape(32, WIDTH, 2))
    elif CFG.gated == "n":
        pairs = chunk.reshape(64, WIDTH // 16, 2, 8).permute(0, 1, 3, 2)
        return gl.split(pairs.reshape(64, WIDTH // 2, 2))
    else:
        return (chunk,)


@gluon.jit
def blank(CFG: gl.constexpr) -> gl.tensor:
    """A tensor with the shape and layout of one chunk's results."""
    return unzip(wgmma.zeros(CFG)[0], CFG)[0]


@gluon.jit
def corner(region: Region, CHUNK: gl.constexpr, CFG: gl.constexpr) -> gl.tuple:
    return (
        region.mma_m + CHUNK // CFG.tile.chunks * CFG.out_rows,
        region.mma_n + CHUNK % CFG.tile.chunks * CFG.out_cols,
    )


@gluon.jit
def live_chunks(region: Region, CFG: gl.constexpr) -> gl.tuple:
    """Whether each chunk holds any result."""
    CHUNKS: gl.constexpr = CFG.tile.all_chunks
    corners = [corner(region, chunk, CFG) for chunk in CHUNKS]
    return [(at[0] < region.m_end) & (at[1] < region.n_end) for at in corners]


@gluon.jit
def block_of(region: Region, CHUNK: gl.constexpr, LAYOUT: gl.constexpr, CFG: gl.constexpr) -> Block:
    mma_m, mma_n = corner(region, CHUNK, CFG)
    ms = gl.arange(0, CFG.out_rows, gl.SliceLayout(1, LAYOUT))[:, None]
    ns = gl.arange(0, CFG.out_cols, gl.SliceLayout(0, LAYOUT))[None, :]
    if CFG.swap_ab:
        return Block(region.batch, mma_n, mma_m, ns, ms, region.n_end, region.m_end)
    else:
        return Block(region.batch, mma_m, mma_n, ms, ns, region.m_end, region.n_end)


@gluon.jit
def box_of(region: Region, CHUNK: gl.constexpr, CFG: gl.constexpr) -> gl.tuple:
    """A chunk's coordinates for TMA.

    A chunk may reach into the next tile. So the map finds MMA-N by an end, and by a place in the
    window of one chunk that ends there. TMA leaves out what lies past the window. An expert's rows
    along MMA-M are found in the same way.
    """
    mma_m, mma_n = corner(region, CHUNK, CFG)
    end = gl.minimum(mma_n + CFG.out_cols, region.n_end)
    place = CFG.out_cols - (end - mma_n)
    batch = region.batch if CFG.grouped == "" else 0
    if CFG.grouped == "m":
        m_end = gl.minimum(mma_m + CFG.out_rows, region.m_end)
        return place, end >> 3, CFG.out_rows - (m_end - mma_m), m_end
    elif CFG.store == "along_n":
        return place, end >> 3, mma_m, batch
    else:
        return mma_m, place, end, batch


@gluon.jit
def tensor_map_at(NUMBER: gl.constexpr) -> gl.tensor:
    return ptx.map_at("tilewright_hopper_gemm", NUMBER)
