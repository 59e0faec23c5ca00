"""The epilogue on Hopper: a group's sums leave chunk by chunk, by TMA or straight from registers.

A load costs about a microsecond for each chunk that waits for one. So what the epilogue reads is
fetched before the main loop, in the way that `Variant.aux` names for each tensor.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma

from tilewright.device.epilogue import Output, finish, load_aux, store
from tilewright.device.hopper import ptx
from tilewright.ops.gemm.hopper import wgmma
from tilewright.ops.gemm.hopper.regions import Region, blank, block_of, box_of, tensor_map_at, unzip
from tilewright.runtime.triton.interpreter import widen

OUT_MAP, AUX_MAP = gl.constexpr(4), gl.constexpr(5)  # among the kernel's TMA descriptors


class Outlet(NamedTuple):
    """Where a group's results go."""

    output: Output
    staging: gl.shared_memory_descriptor  # None where results go straight from registers
    first_slot: gl.tensor  # of the group's own


@gluon.jit
def allocate_staging(output: Output, V: gl.constexpr) -> gl.shared_memory_descriptor | None:
    """All groups' slots for chunks on their way out, in the output's own order."""
    if V.store == "direct":
        return None
    else:
        DTYPE: gl.constexpr = output.pointer.dtype.element_ty
        LINES: gl.constexpr = V.out_rows if V.store == "along_q" else V.out_cols
        SHAPE: gl.constexpr = [LINES, V.out_rows * V.out_cols // LINES]
        LAYOUT: gl.constexpr = gl.NVMMASharedLayout.get_default_for(SHAPE, DTYPE)
        SLOTS: gl.constexpr = V.frame.groups * V.frame.slots
        return gl.allocate_shared_memory(DTYPE, [SLOTS, SHAPE[0], SHAPE[1]], LAYOUT)


@gluon.jit
def slot_address(outlet: Outlet, slot: gl.tensor, V: gl.constexpr) -> gl.tensor:
    """Triton 3.8 tells no buffer's address, but the largest comes first, and that is the staging.

    TMA faults without the CTA's rank in an address.
    """
    first = ptx.in_cta(ptx.special("global_smem"), ptx.special("%cluster_ctarank"))
    return first + (outlet.first_slot + slot) * V.slot_bytes


@gluon.jit
def chunk_in(outlet: Outlet, slot: gl.tensor, V: gl.constexpr) -> gl.shared_memory_descriptor:
    buffer = outlet.staging.index(outlet.first_slot + slot)
    return buffer if V.store == "along_q" else buffer.permute((1, 0))


@gluon.jit
def fetch_staged(
    outlet: Outlet, region: Region, live: gl.tuple, barrier: gl.tensor, V: gl.constexpr
) -> None:
    """Start to load the staged aux. Each chunk goes to the slot that its results will replace."""
    tma.store_wait(0)
    gl.barrier()  # The last tile has left the slots, and every warp has seen its phase end.
    if ptx.warp_in_group() == 0:
        chunks = 0
        for i in gl.static_range(len(live)):
            if live[i]:
                into = slot_address(outlet, i, V)
                ptx.tma_load(tensor_map_at(AUX_MAP), box_of(region, i, V), into, barrier, 0, 0)
                chunks += 1
        ptx.barrier_expect(barrier, chunks * V.slot_bytes, ptx.elected())


@gluon.jit
def fetch_early(output: Output, region: Region, AUX: gl.constexpr, V: gl.constexpr) -> gl.tuple:
    """The loads of one tensor that wait in registers while the main loop runs."""
    CHUNKS: gl.constexpr = V.frame.all_chunks
    LAYOUT: gl.constexpr = blank(V).type.layout
    if V.aux[AUX] == "along_q":  # Each warp spreads a copy over its lanes, to spare registers.
        WIDE: gl.constexpr = min(32, V.out_cols // 2)
        SPREAD: gl.constexpr = gl.BlockedLayout([1, 2], [32 // WIDE, WIDE], [4, 1], [1, 0])
        blocks = [block_of(region, chunk, SPREAD, V) for chunk in CHUNKS[: V.frame.chunks]]
    elif V.aux[AUX] == "along_p":
        blocks = [block_of(region, chunk, LAYOUT, V) for chunk in CHUNKS[:: V.frame.chunks]]
    elif V.aux[AUX] == "early":
        blocks = [block_of(region, chunk, LAYOUT, V) for chunk in CHUNKS]
    else:
        blocks = []
    return [load_aux(output, AUX, block) for block in blocks]


@gluon.jit
def aux_of(
    outlet: Outlet,
    early: gl.tuple,
    region: Region,
    AUX: gl.constexpr,
    CHUNK: gl.constexpr,
    V: gl.constexpr,
) -> gl.tensor:
    LAYOUT: gl.constexpr = blank(V).type.layout
    if V.aux[AUX] == "along_q":
        return gl.convert_layout(widen(early[CHUNK % V.frame.chunks]), LAYOUT)
    elif V.aux[AUX] == "along_p":
        return early[CHUNK // V.frame.chunks]
    elif V.aux[AUX] == "early":
        return early[CHUNK]
    elif V.aux[AUX] == "staged":
        return chunk_in(outlet, CHUNK, V).load(LAYOUT)
    else:
        return load_aux(outlet.output, AUX, block_of(region, CHUNK, LAYOUT, V))


@gluon.jit
def store_staged(
    outlet: Outlet, values: gl.tensor, slot: gl.tensor, at: gl.tuple, V: gl.constexpr
) -> None:
    chunk_in(outlet, slot, V).store(values)
    fence_async_shared()
    gl.barrier()  # The whole chunk is in the slot.
    if ptx.warp_in_group() == 0:
        ptx.tma_store(tensor_map_at(OUT_MAP), at, slot_address(outlet, slot, V))


@gluon.jit
def store_in_lines(
    outlet: Outlet, values: gl.tensor, region: Region, CHUNK: gl.constexpr, V: gl.constexpr
) -> None:
    """For an output that TMA cannot write. A slot turns the chunk, so that stores coalesce."""
    LANES: gl.constexpr = min(32, V.out_cols)
    ALONG_Q: gl.constexpr = gl.BlockedLayout([1, 1], [32 // LANES, LANES], [4, 1], [1, 0])
    ALONG_P: gl.constexpr = gl.BlockedLayout([1, 1], [32, 1], [1, 4], [0, 1])
    LAYOUT: gl.constexpr = ALONG_Q if V.store == "along_q" else ALONG_P
    buffer = chunk_in(outlet, CHUNK % V.frame.slots, V)
    buffer.store(values)
    store(outlet.output, block_of(region, CHUNK, LAYOUT, V), buffer.load(LAYOUT))


@gluon.jit
def write_results(
    sums: wgmma.Sums,
    early: gl.tuple,
    live: gl.tuple,
    outlet: Outlet,
    slot: gl.tensor,
    region: Region,
    EPILOGUE: gl.constexpr,
    V: gl.constexpr,
) -> gl.tensor:
    """Finish the live chunks. Returns the next staging slot."""
    AUX: gl.constexpr = V.all_aux
    if V.by_tma and V.frame.slot_for_each and not V.stages_aux:
        tma.store_wait(0)
        gl.barrier()  # The last tile has left the slots.
    for i in gl.static_range(len(sums)):
        if live[i]:
            aux = [aux_of(outlet, early[j], region, j, i, V) for j in AUX]
            values = finish(unzip(sums[i], V), aux, outlet.output, EPILOGUE)
            if V.store == "direct":
                store(outlet.output, block_of(region, i, values.type.layout, V), values)
            elif not V.by_tma:
                store_in_lines(outlet, values, region, i, V)
            elif V.frame.slot_for_each:
                store_staged(outlet, values, i, box_of(region, i, V), V)
            else:
                tma.store_wait(V.frame.slots - 1)
                gl.barrier()  # The store that last used this slot has read it.
                store_staged(outlet, values, slot, box_of(region, i, V), V)
                slot = gl.where(slot + 1 == V.frame.slots, 0, slot + 1)
    return slot
