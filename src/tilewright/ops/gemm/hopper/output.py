"""The epilogue on Hopper: a group's sums leave chunk by chunk, by TMA or straight from registers.

A load costs about a microsecond for each chunk that waits for one. So what the epilogue reads is
fetched before the main loop, in the way that `KernelConfig.aux` names for each tensor.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, tma

from tilewright.device.epilogue import Output, finish, load_aux, store
from tilewright.device.hopper import ptx
from tilewright.device.rounding import codes_of
from tilewright.ops.gemm.hopper import wgmma
from tilewright.ops.gemm.hopper.block_scales import find_scales
from tilewright.ops.gemm.hopper.regions import Region, blank, block_of, box_of, tensor_map_at, unzip
from tilewright.runtime.triton.interpreter import widen

OUT_MAP, AUX_MAP = gl.constexpr(4), gl.constexpr(5)  # among the kernel's TMA descriptors


class Outlet(NamedTuple):
    """Where a group's results go."""

    output: Output
    staging: gl.shared_memory_descriptor  # None where results go straight from registers
    first_slot: gl.tensor  # of the group's own


@gluon.jit
def allocate_staging(output: Output, CFG: gl.constexpr) -> gl.shared_memory_descriptor | None:
    """All groups' slots for chunks on their way out, in the output's own order."""
    if CFG.store == "direct":
        return None
    else:
        DTYPE: gl.constexpr = output.pointer.dtype.element_ty
        LINES: gl.constexpr = CFG.out_rows if CFG.store == "along_n" else CFG.out_cols
        SHAPE: gl.constexpr = [LINES, CFG.out_rows * CFG.out_cols // LINES]
        LAYOUT: gl.constexpr = gl.NVMMASharedLayout.get_default_for(SHAPE, DTYPE)
        SLOTS: gl.constexpr = CFG.tile.warpgroups * CFG.tile.slots
        return gl.allocate_shared_memory(DTYPE, [SLOTS, SHAPE[0], SHAPE[1]], LAYOUT)


@gluon.jit
def slot_address(outlet: Outlet, slot: gl.tensor, CFG: gl.constexpr) -> gl.tensor:
    """Triton 3.8 tells no buffer's address, but the largest comes first, and that is the staging.

    TMA faults without the CTA's rank in an address.
    """
    first = ptx.in_cta(ptx.special("global_smem"), ptx.special("%cluster_ctarank"))
    return first + (outlet.first_slot + slot) * CFG.slot_bytes


@gluon.jit
def chunk_in(outlet: Outlet, slot: gl.tensor, CFG: gl.constexpr) -> gl.shared_memory_descriptor:
    buffer = outlet.staging.index(outlet.first_slot + slot)
    return buffer if CFG.store == "along_n" else buffer.permute((1, 0))


@gluon.jit
def fetch_staged(
    outlet: Outlet, region: Region, live: gl.tuple, barrier: gl.tensor, CFG: gl.constexpr
) -> None:
    """Start to load the staged aux. Each chunk goes to the slot that its results will replace."""
    tma.store_wait(0)
    gl.barrier()  # The last tile has left the slots, and every warp has seen its phase end.
    if ptx.warp_in_group() == 0:
        chunks = 0
        for i in gl.static_range(len(live)):
            if live[i]:
                into = slot_address(outlet, i, CFG)
                ptx.tma_load(tensor_map_at(AUX_MAP), box_of(region, i, CFG), into, barrier, 0, 0)
                chunks += 1
        ptx.barrier_expect(barrier, chunks * CFG.slot_bytes, ptx.elected())


@gluon.jit
def fetch_early(output: Output, region: Region, AUX: gl.constexpr, CFG: gl.constexpr) -> gl.tuple:
    """The loads of one tensor that wait in registers while the main loop runs."""
    CHUNKS: gl.constexpr = CFG.tile.all_chunks
    LAYOUT: gl.constexpr = blank(CFG).type.layout
    if CFG.aux[AUX] == "along_n":  # Each warp spreads a copy over its lanes, to spare registers.
        WIDE: gl.constexpr = min(32, CFG.out_cols // 2)
        SPREAD: gl.constexpr = gl.BlockedLayout([1, 2], [32 // WIDE, WIDE], [4, 1], [1, 0])
        blocks = [block_of(region, chunk, SPREAD, CFG) for chunk in CHUNKS[: CFG.tile.chunks]]
    elif CFG.aux[AUX] == "along_m":
        blocks = [block_of(region, chunk, LAYOUT, CFG) for chunk in CHUNKS[:: CFG.tile.chunks]]
    elif CFG.aux[AUX] == "early":
        blocks = [block_of(region, chunk, LAYOUT, CFG) for chunk in CHUNKS]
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
    CFG: gl.constexpr,
) -> gl.tensor:
    LAYOUT: gl.constexpr = blank(CFG).type.layout
    if CFG.aux[AUX] == "along_n":
        return gl.convert_layout(widen(early[CHUNK % CFG.tile.chunks]), LAYOUT)
    elif CFG.aux[AUX] == "along_m":
        return early[CHUNK // CFG.tile.chunks]
    elif CFG.aux[AUX] == "early":
        return early[CHUNK]
    elif CFG.aux[AUX] == "staged":
        return chunk_in(outlet, CHUNK, CFG).load(LAYOUT)
    else:
        return load_aux(outlet.output, AUX, block_of(region, CHUNK, LAYOUT, CFG))


@gluon.jit
def store_staged(
    outlet: Outlet, values: gl.tensor, slot: gl.tensor, at: gl.tuple, CFG: gl.constexpr
) -> None:
    chunk_in(outlet, slot, CFG).store(values)
    fence_async_shared()
    gl.barrier()  # The whole chunk is in the slot.
    if ptx.warp_in_group() == 0:
        ptx.tma_store(tensor_map_at(OUT_MAP), at, slot_address(outlet, slot, CFG))


@gluon.jit
def store_in_lines(
    outlet: Outlet, values: gl.tensor, region: Region, CHUNK: gl.constexpr, CFG: gl.constexpr
) -> None:
    """For an output that TMA cannot write. A slot turns the chunk, so that stores coalesce."""
    RUN: gl.constexpr = 1 if CFG.rounding is None else min(values.numel // 128, 16)
    LANES: gl.constexpr = min(32, (CFG.out_cols if CFG.store == "along_n" else CFG.out_rows) // RUN)
    ALONG_N: gl.constexpr = gl.BlockedLayout([1, RUN], [32 // LANES, LANES], [4, 1], [1, 0])
    ALONG_M: gl.constexpr = gl.BlockedLayout([RUN, 1], [LANES, 32 // LANES], [1, 4], [0, 1])
    LAYOUT: gl.constexpr = ALONG_N if CFG.store == "along_n" else ALONG_M
    buffer = chunk_in(outlet, CHUNK % CFG.tile.slots, CFG)
    buffer.store(values)
    store(outlet.output, block_of(region, CHUNK, LAYOUT, CFG), buffer.load(LAYOUT))


@gluon.jit
def results_of(
    acc: wgmma.Acc,
    early: gl.tuple,
    outlet: Outlet,
    region: Region,
    CHUNK: gl.constexpr,
    EPILOGUE: gl.constexpr,
    CFG: gl.constexpr,
) -> gl.tensor:
    """As they are stored, or in float32 if their scales have yet to be found."""
    AUX: gl.constexpr = CFG.all_aux
    sums = unzip(acc[CHUNK], CFG)
    aux = [aux_of(outlet, early[j], region, j, CHUNK, CFG) for j in AUX]
    if CFG.rounding is None:
        return finish(sums, aux, outlet.output, EPILOGUE)
    elif CFG.rounding.static:
        return codes_of(EPILOGUE(sums, aux, outlet.output.numbers), aux[-1], CFG.rounding)
    else:
        return EPILOGUE(sums, aux, outlet.output.numbers)


@gluon.jit
def write_in_blocks(
    acc: wgmma.Acc,
    early: gl.tuple,
    live: gl.tuple,
    outlet: Outlet,
    region: Region,
    trade: gl.tuple,
    EPILOGUE: gl.constexpr,
    CFG: gl.constexpr,
) -> None:
    """Finish all the chunks, find their blocks' scales, and store the live ones' codes."""
    CHUNKS: gl.constexpr = CFG.tile.all_chunks
    values = [results_of(acc, early, outlet, region, i, EPILOGUE, CFG) for i in CHUNKS]
    scales = find_scales(values, outlet.output, region, *trade, CFG)
    for i in gl.static_range(len(acc)):
        if live[i]:
            store_in_lines(outlet, codes_of(values[i], scales[i], CFG.rounding), region, i, CFG)


@gluon.jit
def write_results(
    acc: wgmma.Acc,
    early: gl.tuple,
    live: gl.tuple,
    outlet: Outlet,
    slot: gl.tensor,
    region: Region,
    EPILOGUE: gl.constexpr,
    CFG: gl.constexpr,
) -> gl.tensor:
    """Finish the live chunks. Returns the next staging slot."""
    if CFG.by_tma and CFG.tile.slot_for_each and not CFG.stages_aux:
        tma.store_wait(0)
        gl.barrier()  # The last tile has left the slots.
    for i in gl.static_range(len(acc)):
        if live[i]:
            values = results_of(acc, early, outlet, region, i, EPILOGUE, CFG)
            if CFG.store == "direct":
                store(outlet.output, block_of(region, i, values.type.layout, CFG), values)
            elif not CFG.by_tma:
                store_in_lines(outlet, values, region, i, CFG)
            elif CFG.tile.slot_for_each:
                store_staged(outlet, values, i, box_of(region, i, CFG), CFG)
            else:
                tma.store_wait(CFG.tile.slots - 1)
                gl.barrier()  # The store that last used this slot has read it.
                store_staged(outlet, values, slot, box_of(region, i, CFG), CFG)
                slot = gl.where(slot + 1 == CFG.tile.slots, 0, slot + 1)
    return slot
