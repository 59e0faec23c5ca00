"""The rings of items, queries, keys and values. Each side counts the `turn`s that it has taken."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tilewright.device.hopper import ptx
from tilewright.ops.attention.hopper import warp
from tilewright.ops.attention.plan.hopper.work import Item
from tilewright.runtime.triton.v3_8 import inline_asm


@gluon.jit
def _stage_of(RING: gl.constexpr, turn: gl.tensor) -> gl.tensor:
    return (turn.to(gl.uint32) % RING.stages).to(gl.int32)


@gluon.jit
def _lap_of(RING: gl.constexpr, turn: gl.tensor) -> gl.tensor:
    return (turn.to(gl.uint32) // RING.stages).to(gl.int32) & 1


@gluon.jit
def stage_at(RING: gl.constexpr, turn: gl.tensor) -> gl.tensor:
    return ptx.special("global_smem") + RING.offset + _stage_of(RING, turn) * RING.stage_bytes


@gluon.jit
def operand_at(RING: gl.constexpr, turn: gl.tensor) -> gl.tensor:
    """The stage's address as `wgmma` takes it, in units of 16 bytes."""
    first = (ptx.special("global_smem") & 0x3FFFF) + RING.offset >> 4
    return first + _stage_of(RING, turn) * (RING.stage_bytes // 16)


@gluon.jit
def full_at(RING: gl.constexpr, turn: gl.tensor) -> gl.tensor:
    return ptx.special("global_smem") + RING.full + _stage_of(RING, turn) * 8


@gluon.jit
def _empty_at(RING: gl.constexpr, turn: gl.tensor) -> gl.tensor:
    return ptx.special("global_smem") + RING.empty + _stage_of(RING, turn) * 8


@gluon.jit
def set_up(CFG: gl.constexpr) -> None:
    """A warp initializes one barrier at a time, so four take a stage each."""
    stage, one = ptx.uniform(ptx.special("%tid.x") >> 5), ptx.elected()
    for i in gl.static_range(len(CFG.rings)):
        really = one & (stage < CFG.rings[i].stages)
        ptx.barrier_init(full_at(CFG.rings[i], stage), CFG.rings[i].writers, really)
        ptx.barrier_init(_empty_at(CFG.rings[i], stage), CFG.rings[i].readers, really)
    warp.show_to_wgmma()


@gluon.jit
def await_full(RING: gl.constexpr, turn: gl.tensor) -> None:
    ptx.barrier_wait(full_at(RING, turn), _lap_of(RING, turn))


@gluon.jit
def await_again(RING: gl.constexpr, turn: gl.tensor, number: gl.tensor) -> None:
    """For a stage that is full, and a `number` that is not negative, this returns at once.

    But `ptxas` must work out the number first, and lifts no wait for a product above the loop.
    """
    ptx.barrier_wait(full_at(RING, turn), _lap_of(RING, turn) ^ (number < 0).to(gl.int32))


@gluon.jit
def await_empty(RING: gl.constexpr, turn: gl.tensor) -> None:
    """In the first lap, every stage counts as read."""
    ptx.barrier_wait(_empty_at(RING, turn), _lap_of(RING, turn) ^ 1)


@gluon.jit
def arrive(barrier: gl.tensor, really: gl.tensor) -> None:
    """Once for the whole warp."""
    TEXT: gl.constexpr = "@$1 mbarrier.arrive.shared.b64 _, [$0];"
    inline_asm(TEXT, "r,b,~{memory}", [barrier, ptx.elected() & really])


@gluon.jit
def release(RING: gl.constexpr, turn: gl.tensor, really: gl.tensor) -> None:
    """This warp has read the stage."""
    arrive(_empty_at(RING, turn), really)


@gluon.jit
def words_at(RING: gl.constexpr, turn: gl.tensor) -> gl.tuple:
    """An item stays in its stage until it is released, so that it need not stay in registers."""
    BYTES: gl.constexpr = RING.stage_bytes
    address = stage_at(RING, turn)
    fields: gl.tuple = ()
    for i in gl.static_range(0, BYTES, 16):
        fields += warp.load_words(address + i, 4)
    return fields


@gluon.jit
def item_at(turn: gl.tensor, CFG: gl.constexpr) -> Item:
    return Item(*words_at(CFG.item_ring, turn))


@gluon.jit
def take_item(turn: gl.tensor, CFG: gl.constexpr) -> Item:
    await_full(CFG.item_ring, turn)
    item = item_at(turn, CFG)
    return Item(ptx.uniform(item.block), ptx.uniform(item.blocks), *item[2:])


@gluon.jit
def release_item(turn: gl.tensor, CFG: gl.constexpr) -> None:
    warp.sync()
    release(CFG.item_ring, turn, True)
