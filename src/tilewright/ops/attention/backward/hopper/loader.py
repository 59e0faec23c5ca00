"""The warpgroup that fills the rings. One warp draws items and loads their tiles, and one streams.

Rows outside a sequence may hold NaN, so they must not be read. Each map therefore finds a row by a
token and a place after it, and TMA gives zeros for the places before 0.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tilewright.device.hopper import ptx
from tilewright.ops.attention.backward.hopper import items
from tilewright.ops.attention.backward.hopper.items import BLOCK, HELD, Facts
from tilewright.ops.attention.backward.plan.hopper import Item
from tilewright.ops.attention.backward.plan.tilings import Gradients
from tilewright.ops.attention.hopper import rings, warp
from tilewright.runtime.triton.v3_8 import inline_asm

LEAD = gl.constexpr(2)  # steps that an item has left to load when the next is drawn


@gluon.jit
def tensor_map_at(NUMBER: gl.constexpr) -> gl.tensor:
    """Those of a block's parts come first, and then those of a tile's."""
    return ptx.map_at("tilewright_hopper_attention_backward", NUMBER)


@gluon.jit
def _corner(first: gl.tensor, lowest: gl.tensor, head: gl.tensor, item: Item) -> gl.tuple:
    """For 64 tokens from `first` on, with zeros in place of those before `lowest`."""
    token = gl.maximum(first, lowest)
    return first - token, token, head, item.batch


@gluon.jit
def _load_tile(item: Item, turn: gl.tensor, STAGED: gl.constexpr, CFG: gl.constexpr) -> None:
    """Into its stage, or else as far as L2."""
    PARTS: gl.constexpr = len(CFG.held_parts)
    head = item.head * CFG.members // CFG.group if CFG.of_keys else item.head
    full = rings.full_at(CFG.tile_ring, turn)
    if STAGED:
        rings.await_empty(CFG.tile_ring, turn)
        ptx.barrier_expect(full, CFG.tile_ring.stage_bytes, ptx.elected())
    for row in range(0, HELD, BLOCK):
        corner = _corner(item.first + row, item.first + HELD - item.rows, head, item)
        for part in gl.static_range(PARTS):
            for slab in range(CFG.slabs[part]):
                at = (slab * 64,) + corner
                if STAGED:
                    into = rings.stage_at(CFG.tile_ring, turn) + CFG.offset(part, HELD)
                    into += (slab * HELD + row) * 128
                    ptx.tma_load(tensor_map_at(2 + part), at, into, full, 0, 0)
                else:
                    ptx.tma_prefetch(tensor_map_at(2 + part), at, 0)


@gluon.jit
def _deal(queue: gl.tuple, facts: Facts, CFG: gl.constexpr) -> None:
    DRAW: gl.constexpr = "@$3 atom.relaxed.gpu.global.add.s32 $0, [$2], 1;"
    WORDS: gl.constexpr = CFG.item_ring.stage_bytes // 4
    word = warp.lane() & WORDS - 1
    ticket, turn, going = gl.program_id(0), 0, True
    while going:
        going = ticket < facts.items
        field = gl.load(queue[0] + ticket.to(gl.int64) * WORDS + word, going, 0)
        if (ptx.uniform(field) > 0) | (not going):
            rings.await_empty(CFG.item_ring, turn)
            place = rings.stage_at(CFG.item_ring, turn) + word * 4
            inline_asm("st.shared.b32 [$0], $1;", "r,r,~{memory}", [place, field])
            warp.sync()
            rings.arrive(rings.full_at(CFG.item_ring, turn), True)
            if going:
                item = items.uniform(items.item_at(turn, CFG))
                if not CFG.holds and turn > 0:
                    _load_tile(item, turn, False, CFG)
                _load_tile(item, turn, True, CFG)
                turn += 1
                rings.await_empty(CFG.pace_ring, turn)
        operands = [ticket, queue[1].to(gl.int64), going & (warp.lane() == 0)]
        ticket = ptx.uniform(inline_asm(DRAW, "=r,0,l,b", operands, gl.int32)) + gl.num_programs(0)


@gluon.jit
def _copy_numbers(
    grads: Gradients,
    head: gl.tensor,
    first: gl.tensor,
    item: Item,
    step: gl.tensor,
    CFG: gl.constexpr,
) -> None:
    """Of each 16 queries, a thread finds its four in one vector."""
    COPY: gl.constexpr = "cp.async.ca.shared.global [$0], [$1], 4, $2;"
    lane = warp.lane()
    place = (lane & 17) + (lane & 6) * 2 + (lane >> 2 & 2)
    into = rings.stage_at(CFG.number_ring, step) + place * 4
    for column in gl.static_range(0, BLOCK, 32):
        token = first + column + lane
        offset, nbytes = head + gl.maximum(token, item.begin), gl.where(token < item.begin, 0, 4)
        for i in gl.static_range(2):
            source = (grads.deltas if i else grads.shifts) + offset
            operands = [into + (i * BLOCK + column) * 4, source.to(gl.int64), nbytes]
            inline_asm(COPY, "r,l,r,~{memory}", operands)
    full = rings.full_at(CFG.block_ring, step)
    inline_asm("cp.async.mbarrier.arrive.shared.b64 [$0];", "r,~{memory}", [full])
    warp.sync()


@gluon.jit
def _stream(grads: Gradients, facts: Facts, CFG: gl.constexpr) -> None:
    """A step is one block of one head."""
    turn, step = 0, 0
    item = items.take_item(turn, CFG)
    while item.rows > 0:
        rings.release_item(turn, CFG)
        steps = item.blocks * CFG.members
        rings.release(CFG.pace_ring, turn, steps <= LEAD)
        for i in range(steps):
            first = item.stop + (i // CFG.members - item.blocks) * BLOCK
            head = (
                item.head * CFG.members + i % CFG.members if CFG.of_keys else item.head // CFG.group
            )
            corner, full = (
                _corner(first, item.begin, head, item),
                rings.full_at(CFG.block_ring, step),
            )
            rings.await_empty(CFG.block_ring, step)
            if CFG.of_keys:
                _copy_numbers(grads, items.first_number(facts, item, head), first, item, step, CFG)
            ptx.barrier_expect(full, CFG.block_ring.stage_bytes, ptx.elected())
            for part in gl.static_range(2):
                for slab in range(CFG.slabs[part]):
                    into = rings.stage_at(CFG.block_ring, step) + CFG.offset(part, BLOCK)
                    into += slab * BLOCK * 128
                    ptx.tma_load(tensor_map_at(part), (slab * 64,) + corner, into, full, 0, 0)
            rings.release(CFG.pace_ring, turn, i == steps - 1 - LEAD)
            step += 1
        turn += 1
        item = items.take_item(turn, CFG)
    ptx.let_next_kernel_start(item.rows == 0)
    inline_asm("cp.async.wait_all;")


@gluon.jit
def produce(grads: Gradients, queue: gl.tuple, facts: Facts, CFG: gl.constexpr) -> None:
    role = ptx.warp_in_group()
    ptx.wait_for_previous_kernel()
    if role == 0:
        _deal(queue, facts, CFG)
    elif role == 1:
        _stream(grads, facts, CFG)
