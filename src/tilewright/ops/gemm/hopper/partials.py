"""Partial sums on their way to another CTA, through the workspace or within a cluster.

They travel in register order, 16 bytes a thread at a time, so no layout is converted.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tilewright.device.hopper import ptx
from tilewright.ops.gemm.hopper import ring
from tilewright.ops.gemm.hopper.ring import Shape
from tilewright.ops.gemm.hopper.wgmma import Acc
from tilewright.runtime.triton.v3_8 import inline_asm


@gluon.constexpr_function
def _by_fours(instruction: str, registers: int) -> str:
    """`instruction` for each four registers, with their names for DATA and their place for AT."""
    return "\n".join(
        [
            instruction.replace("DATA", f"{{${i}, ${i + 1}, ${i + 2}, ${i + 3}}}")
            .replace("AT", f"[${registers} + {i * 4 * 128}]")
            .replace("EXTRA", f"${registers + 1}")
            for i in range(0, registers, 4)
        ]
    )


@gluon.jit
def put(chunk: gl.tensor, TEXT: gl.constexpr, KINDS: gl.constexpr, operands: gl.tuple) -> None:
    REGISTERS: gl.constexpr = chunk.numel // 128
    inline_asm(_by_fours(TEXT, REGISTERS), "f," * REGISTERS + KINDS, (chunk,) + operands)


@gluon.jit
def get(like: gl.tensor, TEXT: gl.constexpr, KINDS: gl.constexpr, operands: gl.tuple) -> gl.tensor:
    REGISTERS: gl.constexpr = like.numel // 128
    return inline_asm(_by_fours(TEXT, REGISTERS), "=&f," * REGISTERS + KINDS, operands, like.type)


@gluon.jit
def save(acc: Acc, slot: gl.tensor, live: gl.tuple) -> None:
    STORE: gl.constexpr = "{ .reg .pred p; setp.ne.b32 p, EXTRA, 0; @p st.global.v4.f32 AT, DATA; }"
    for i in gl.static_range(len(acc)):
        at = slot + i * acc[i].numel + ptx.thread_in_group() * 4
        put(acc[i], STORE, "l,r", (at, live[i].to(gl.int32)))


@gluon.jit
def add_saved(acc: Acc, slot: gl.tensor, live: gl.tuple) -> Acc:
    added: gl.tuple = ()
    for i in gl.static_range(len(acc)):
        # A chunk past the tile's edge reads the first one again, so that no branch parts the loads.
        at = slot + gl.where(live[i], i * acc[i].numel, 0) + ptx.thread_in_group() * 4
        added += (acc[i] + get(acc[i], "ld.global.cg.v4.f32 DATA, AT;", "l", (at,)),)
    return added


@gluon.jit
def inbox_at(
    shape: Shape, group: gl.tensor, chunk: gl.tensor, sender: gl.tensor, CFG: gl.constexpr
) -> gl.tensor:
    """Where this thread's part of a chunk lands at its owner, from the CTA `sender` ranks on."""
    letter = (
        (chunk >> shape.k_bits) * ((1 << shape.k_bits) - 1) + sender - 1
    ) * CFG.tile.warpgroups
    start = ring.stage_at(shape, shape.stages, CFG) + (letter + group) * (64 * CFG.tile.chunk * 4)
    return start + ptx.thread_in_group() * 16


@gluon.jit
def reduce_in_cluster(
    acc: Acc, live: gl.tuple, shape: Shape, group: gl.tensor, CFG: gl.constexpr
) -> tuple[Acc, tuple[gl.tensor, ...]]:
    """Add up a tile whose K a cluster has split: the sums, and the chunks that this CTA finishes.

    The chunks are dealt out to the CTAs. These may wait for each other, since a cluster runs as a
    whole. It does one tile only, so the inbox is never reused.
    """
    SEND: gl.constexpr = (
        "st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.v4.f32 AT, DATA, [EXTRA];"
    )
    me, others = ring.cluster_coord(shape).k, (1 << shape.k_bits) - 1
    mine: gl.tuple = ()
    for i in gl.static_range(len(acc)):
        mine += (live[i] & ((i & others) == me),)
    if others > 0:
        barrier, expected = ring.barrier_at(ring.INBOX + group, CFG), 0
        for i in gl.static_range(len(acc)):
            expected += gl.where(mine[i], others * acc[i].numel * 4, 0)
            if live[i] & (not mine[i]):
                ranks = (i & others) - me
                rank = ptx.special("%cluster_ctarank") + (ranks << (shape.m_bits + shape.n_bits))
                at = inbox_at(shape, group, i, -ranks & others, CFG)
                put(acc[i], SEND, "r,r", (ptx.in_cta(at, rank), ptx.in_cta(barrier, rank)))
        ptx.barrier_expect(barrier, expected, ptx.thread_in_group() == 0)
        ptx.barrier_wait(barrier, 0)
        added: gl.tuple = ()
        for i in gl.static_range(len(acc)):
            total = acc[i]
            for sender in range(1, gl.where(mine[i], others + 1, 0)):
                at = inbox_at(shape, group, i, sender, CFG)
                total += get(total, "ld.shared.v4.f32 DATA, AT;", "r", (at,))
            added += (total,)
        acc = added
    return acc, mine
