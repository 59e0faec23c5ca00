"""The warpgroup that fills the rings. Two warps load keys and two values, each on its own.

The first of them also fetches the items and their queries.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tilewright.device.hopper import ptx
from tilewright.ops.attention.hopper import blocks, rings, warp
from tilewright.ops.attention.hopper.arguments import Facts, Source
from tilewright.ops.attention.plan.hopper.work import Lists
from tilewright.ops.attention.plan.problem import Tensors
from tilewright.runtime.triton.v3_8 import inline_asm

LEAD = gl.constexpr(2)  # blocks that an item has left to load when the next is fetched


@gluon.jit
def _post(lists: Lists, entry: gl.tensor, turn: gl.tensor, CFG: gl.constexpr) -> None:
    BYTES: gl.constexpr = CFG.item_ring.stage_bytes
    TEXT: gl.constexpr = """@$4 cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes
        [$0], [$1], $2, [$3];"""
    full, one = rings.full_at(CFG.item_ring, turn), ptx.elected()
    source = lists.items.to(gl.int64) + entry.to(gl.int64) * BYTES
    rings.await_empty(CFG.item_ring, turn)
    ptx.barrier_expect(full, BYTES, one)
    operands = [rings.stage_at(CFG.item_ring, turn), source, gl.to_tensor(BYTES), full, one]
    inline_asm(TEXT, "r,l,r,r,b", operands)


@gluon.jit
def _post_next(lists: Lists, turn: gl.tensor, CFG: gl.constexpr) -> None:
    TEXT: gl.constexpr = "@$3 atom.relaxed.gpu.global.add.s32 $0, [$2], 1;"
    entry = rings.item_at(turn, CFG).next
    draws = (entry == 0) & (warp.lane() == 0)
    entry = inline_asm(TEXT, "=r,0,l,b", [entry, lists.ticket.to(gl.int64), draws], gl.int32)
    _post(lists, ptx.uniform(entry), turn + 1, CFG)


@gluon.jit
def _load_queries(facts: Facts, turn: gl.tensor, STAGED: gl.constexpr, CFG: gl.constexpr) -> None:
    """Into their stage, or else as far as L2. Rows past the tile's own reach no result."""
    item, full = rings.item_at(turn, CFG), rings.full_at(CFG.q_ring, turn)
    corner: gl.tuple = [
        ptx.uniform(x) for x in (item.head, item.row, item.sequence * facts.q_batched)
    ]
    if STAGED:
        rings.await_empty(CFG.q_ring, turn)
        ptx.barrier_expect(full, facts.q_bytes, ptx.elected())
    for slab in range(CFG.k.slabs):
        if STAGED:
            into = rings.stage_at(CFG.q_ring, turn) + slab * (CFG.rows * 128)
            ptx.tma_load(warp.tensor_map_at(0), (slab * 64,) + corner, into, full, 0, 0)
        else:
            ptx.tma_prefetch(warp.tensor_map_at(0), (slab * 64,) + corner, 0)


@gluon.jit
def _load_side(
    at: Tensors,
    lists: Lists,
    facts: Facts,
    cache: gl.tensor,
    source: Source,
    part: gl.tensor,
    leads: gl.tensor,
    SIDE: gl.constexpr,
    CFG: gl.constexpr,
) -> None:
    turn, step = 0, 0
    item = rings.take_item(turn, CFG)
    while item.blocks > 0:
        first = item.block * CFG.keys + part * SIDE.rows
        pages = blocks.pages_of(at, facts, item, first, SIDE, CFG)
        if CFG.q_stages == 1 and not CFG.holds_all and leads and turn > 0:
            _load_queries(facts, turn, False, CFG)
        for i in range(item.blocks):
            offsets = blocks.offsets_of(facts, source, item, first, pages, SIDE, CFG)
            pages = blocks.pages_of(at, facts, item, first + CFG.keys, SIDE, CFG)
            if CFG.codes == "":
                whole = ptx.uniform(
                    ((first >= item.begin) & (first + SIDE.rows <= item.stop)).to(gl.int32)
                )
                blocks.load(cache, facts, source, offsets, whole != 0, step, part, SIDE)
            else:
                blocks.fetch_codes(cache, source, offsets, step, part, SIDE)
                if step > 0:
                    blocks.convert(step - 1, part, 1, SIDE)
            # The last item's keys must all be on their way first: its queries stay until then.
            if leads and i == 0:
                _load_queries(facts, turn, True, CFG)
            if leads and i == gl.maximum(item.blocks - 1 - LEAD, 0):
                _post_next(lists, turn, CFG)
            first, step = first + CFG.keys, step + 1
        rings.release_item(turn, CFG)
        turn += 1
        item = rings.take_item(turn, CFG)
    ptx.let_next_kernel_start(item.blocks == 0)
    if CFG.codes != "" and step > 0:
        blocks.convert(step - 1, part, 0, SIDE)


@gluon.jit
def produce(at: Tensors, lists: Lists, facts: Facts, CFG: gl.constexpr) -> None:
    part = ptx.warp_in_group()
    ptx.wait_for_previous_kernel()
    if part == 0:
        _post(lists, gl.program_id(0), gl.to_tensor(0), CFG)
    if CFG.latent or part < 2:
        _load_side(at, lists, facts, at.k_cache, facts.k, part, part == 0, CFG.k, CFG)
    else:
        _load_side(at, lists, facts, at.v_cache, facts.v, part - 2, False, CFG.v, CFG)
