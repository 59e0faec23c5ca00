"""The epilogue on Hopper: a group's sums leave chunk by chunk, by TMA or straight from registers."""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma

from tilewright.kernels.epilogue import Block, Output, finish, load_aux, store
from tilewright.kernels.hopper import ptx, wgmma


class Region(NamedTuple):
    """A group's part of the result: `[p, ...)` by `[q, q_end)`, cut off at the result's edges."""

    batch: gl.tensor
    p: gl.tensor
    q: gl.tensor
    p_end: gl.tensor
    q_end: gl.tensor


class Outlet(NamedTuple):
    """Where a group's results go."""

    output: Output
    tensor_map: tma.tensor_descriptor | None
    staging: gl.shared_memory_descriptor | None


@gluon.jit
def unzip(chunk: gl.tensor, V: gl.constexpr) -> tuple[gl.tensor, ...]:
    """A chunk's gate sums and up sums. They alternate in eights, so a thread holds both of a pair."""
    WIDTH: gl.constexpr = V.frame.chunk
    if V.gated == "p":
        return gl.split(chunk.reshape(4, 2, 8, WIDTH).permute(0, 2, 3, 1).reshape(32, WIDTH, 2))
    elif V.gated == "q":
        pairs = chunk.reshape(64, WIDTH // 16, 2, 8).permute(0, 1, 3, 2)
        return gl.split(pairs.reshape(64, WIDTH // 2, 2))
    else:
        return (chunk,)


@gluon.jit
def corner(region: Region, INDEX: gl.constexpr, V: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    return (
        region.p + INDEX // V.frame.chunks * V.out_rows,
        region.q + INDEX % V.frame.chunks * V.out_cols,
    )


@gluon.jit
def live_chunks(region: Region, V: gl.constexpr) -> tuple[gl.tensor, ...]:
    """Whether each chunk holds any result."""
    live = ()
    CHUNKS: gl.constexpr = V.frame.blocks * V.frame.chunks
    for i in gl.static_range(CHUNKS):
        p, q = corner(region, i, V)
        live += ((p < region.p_end) & (q < region.q_end),)
    return live


@gluon.jit
def block_of(region: Region, INDEX: gl.constexpr, V: gl.constexpr) -> Block:
    LAYOUT: gl.constexpr = unzip(wgmma.zeros(V)[0], V)[0].type.layout
    p, q = corner(region, INDEX, V)
    ps = gl.arange(0, V.out_rows, gl.SliceLayout(1, LAYOUT))[:, None]
    qs = gl.arange(0, V.out_cols, gl.SliceLayout(0, LAYOUT))[None, :]
    if V.swap:
        return Block(region.batch, q, p, qs, ps, region.q_end, region.p_end)
    else:
        return Block(region.batch, p, q, ps, qs, region.p_end, region.q_end)


@gluon.jit
def allocate_staging(output: Output, V: gl.constexpr) -> gl.shared_memory_descriptor | None:
    """One group's buffers for results on their way out, in the output's own order."""
    if V.store == "direct":
        return None
    else:
        DTYPE: gl.constexpr = output.pointer.dtype.element_ty
        LINES: gl.constexpr = V.out_rows if V.store == "along_q" else V.out_cols
        SHAPE: gl.constexpr = [LINES, V.out_rows * V.out_cols // LINES]
        LAYOUT: gl.constexpr = gl.NVMMASharedLayout.get_default_for(SHAPE, DTYPE)
        return gl.allocate_shared_memory(DTYPE, [V.frame.slots, SHAPE[0], SHAPE[1]], LAYOUT)


@gluon.jit
def store_staged(
    outlet: Outlet,
    values: gl.tensor,
    slot: gl.tensor,
    region: Region,
    INDEX: gl.constexpr,
    V: gl.constexpr,
) -> None:
    buffer = outlet.staging.index(slot)
    tma.store_wait(V.frame.slots - 1)
    gl.barrier()  # The store that last used this slot has read it.
    (buffer if V.store == "along_q" else buffer.permute((1, 0))).store(values)
    fence_async_shared()
    gl.barrier()  # The whole chunk is in the slot.
    # A chunk may reach into the next tile. So the map finds Q by an end, and a place in the window
    # of one chunk that ends there. TMA drops what lies past the window.
    p, q = corner(region, INDEX, V)
    end = gl.minimum(q + V.out_cols, region.q_end)
    place = V.out_cols - (end - q)
    at = (place, end >> 3, p, region.batch) if V.store == "along_q" else (p, place, end, region.batch)
    if ptx.warp_in_group() == 0:
        ptx.tma_store(ptx.address_of(outlet.tensor_map), at, buffer)


@gluon.jit
def write_results(
    sums: wgmma.Sums,
    aux: gl.tuple,
    live: gl.tuple,
    outlet: Outlet,
    slot: gl.tensor,
    region: Region,
    EPILOGUE: gl.constexpr,
    V: gl.constexpr,
) -> gl.tensor:
    """Finish the live chunks, given the first one's `aux`. Returns the next staging slot."""
    for i in gl.static_range(len(sums)):
        current = aux
        if i + 1 < len(sums):
            aux = load_aux(outlet.output, block_of(region, i + 1, V))
        if live[i]:
            values = finish(unzip(sums[i], V), current, outlet.output, EPILOGUE)
            if V.store == "direct":
                store(outlet.output, block_of(region, i, V), values)
            else:
                store_staged(outlet, values, slot, region, i, V)
                slot = (slot + 1) & (V.frame.slots - 1)
    return slot
