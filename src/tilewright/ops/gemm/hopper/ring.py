"""The ring of stages in shared memory, which one warp fills and the warpgroups drain.

The ring starts where the compiler's own shared memory ends, and the launch says how long it is.
So the tile's width, the number of stages and the cluster's shape all vary without a new compile.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tilewright.device.hopper import ptx
from tilewright.ops.gemm.plan.hopper.tilings import BARRIER_BYTES, MAX_STAGES
from tilewright.runtime.triton.v3_8 import inline_asm

STAGES = gl.constexpr(MAX_STAGES)
# The barriers, by their number. They lie just before the stages.
FULL = gl.constexpr(0)  # one for each stage: its loads have landed
EMPTY = gl.constexpr(MAX_STAGES)  # one for each stage: every CTA that shares loads has read it
TURN = gl.constexpr(2 * MAX_STAGES)  # one for each group: the other has issued its tile's products
INBOX = gl.constexpr(2 * MAX_STAGES + 4)  # one for each group: the cluster's partials have landed
STAGED = gl.constexpr(2 * MAX_STAGES + 8)  # for each of three groups: its staged aux has landed
ENDED = gl.constexpr(2 * MAX_STAGES + 11)  # the kernel before has ended
EARLY = gl.constexpr(2 * MAX_STAGES + 12)  # one for each stage: its static weights have landed
WRITTEN, READ = EARLY, gl.constexpr(EARLY + 4)  # in their place, one of each for each scale buffer
BARRIERS = gl.constexpr(BARRIER_BYTES // 8)
NAMED_TURN = gl.constexpr(8)  # for each group, one of the hardware's own that Triton leaves free


class Shape(NamedTuple):
    """The launch's part of a tiling. The cluster's sides are given as their logarithms."""

    width: gl.tensor
    stages: gl.tensor
    stage_bytes: gl.tensor
    stage_vectors: gl.tensor  # of 16 bytes. Worked out here, it would hold a uniform register.
    m_bits: gl.tensor
    n_bits: gl.tensor
    k_bits: gl.tensor
    m_ctas: gl.tensor  # those with the first CTA's rows of MMA-M, as in `dense.Rows`
    n_ctas: gl.tensor
    last_ctas: gl.tensor  # how many of the CTAs along K have a part in the last step
    lead: gl.tensor  # steps that are still to be loaded when the next kernel may start
    prefetch_steps: gl.tensor  # of the weights, on their way while the kernel before ends
    prefetch_stride: gl.tensor
    burst: gl.tensor  # one less than the steps that are loaded at a time, which is a power of two
    evict_first: gl.tensor  # 1 or 0, as in `LoadPolicy`


class ClusterCoord(NamedTuple):
    """A CTA's place in its cluster. The CTAs with one `k` form a plane, and share loads."""

    mma_m: gl.tensor
    mma_n: gl.tensor
    k: gl.tensor
    plane: gl.tensor  # the rank of its first CTA


class Cursor(NamedTuple):
    stage: gl.tensor
    phase: gl.tensor


@gluon.jit
def worker_of(shape: Shape) -> gl.tensor:
    return gl.program_id(0) >> shape.m_bits + shape.n_bits + shape.k_bits


@gluon.jit
def with_width(shape: Shape, width: gl.tensor) -> Shape:
    return Shape(width, *shape[1:])


@gluon.jit
def cluster_coord(shape: Shape) -> ClusterCoord:
    rank, plane_bits = ptx.special("%cluster_ctarank"), shape.m_bits + shape.n_bits
    mma_m, mma_n = (
        rank & ((1 << shape.m_bits) - 1),
        rank >> shape.m_bits & ((1 << shape.n_bits) - 1),
    )
    return ClusterCoord(mma_m, mma_n, rank >> plane_bits, rank >> plane_bits << plane_bits)


@gluon.jit
def stage_at(shape: Shape, stage: gl.tensor, CFG: gl.constexpr) -> gl.tensor:
    return ptx.special("global_smem") + CFG.ring_offset + stage * shape.stage_bytes


@gluon.jit
def operands_at(shape: Shape, stage: gl.tensor, CFG: gl.constexpr) -> gl.tensor:
    """The stage's address as `wgmma` takes it: within this CTA, and in units of 16 bytes."""
    first = (ptx.special("global_smem") & 0x3FFFF) + CFG.ring_offset >> 4
    return first + stage * shape.stage_vectors


@gluon.jit
def barrier_at(number: gl.tensor, CFG: gl.constexpr) -> gl.tensor:
    return ptx.special("global_smem") + CFG.ring_offset + (number - BARRIERS) * 8


@gluon.jit
def advance(cursor: Cursor, shape: Shape) -> Cursor:
    wraps = cursor.stage + 1 == shape.stages
    return Cursor(gl.where(wraps, 0, cursor.stage + 1), cursor.phase ^ wraps.to(gl.int32))


@gluon.jit
def skip(cursor: Cursor, steps: gl.tensor, shape: Shape) -> Cursor:
    """At most one lap ahead."""
    stage = cursor.stage + steps
    wraps = stage >= shape.stages
    return Cursor(gl.where(wraps, stage - shape.stages, stage), cursor.phase ^ wraps.to(gl.int32))


@gluon.jit
def set_up(shape: Shape, CFG: gl.constexpr) -> None:
    """A warp initializes one barrier at a time, so the four take turns."""
    readers = (1 if CFG.tile.pingpong else CFG.tile.warpgroups) << shape.m_bits + shape.n_bits
    WRITERS: gl.constexpr = 1 + 128 * CFG.gathered
    warp, one = ptx.warp_in_group(), ptx.elected()
    for stage in range(warp, shape.stages, 4):
        ptx.barrier_init(barrier_at(FULL + stage, CFG), WRITERS, one)
        ptx.barrier_init(barrier_at(EMPTY + stage, CFG), readers, one)
        if CFG.static_weights:
            ptx.barrier_init(barrier_at(EARLY + stage, CFG), 1, one)
    for first in gl.static_range(TURN, EARLY + 8 * CFG.tile.smem_scales, 4):
        count = 4 if first == READ else 1  # the warps of a group
        ptx.barrier_init(barrier_at(first + warp, CFG), count, one)


@gluon.jit
def show_to_wgmma(CFG: gl.constexpr) -> None:
    """Once a stage is full. Gathered rows come through the generic proxy, and `wgmma` does not."""
    if CFG.gathered:
        inline_asm("fence.proxy.async.shared::cta;", "~{memory}")


@gluon.jit
def keep_order(CFG: gl.constexpr) -> None:
    """`ptxas` moves no work past a wait. Without ping-pong, this one returns at once."""
    ptx.barrier_wait(barrier_at(TURN, CFG), gl.to_tensor(1))


@gluon.jit
def take_turn(group: gl.tensor, really: gl.tensor) -> None:
    """Groups in step would all multiply at once, and then all leave the tensor cores idle."""
    inline_asm("@$1 bar.sync $0, 256;", "r,b,~{memory}", [NAMED_TURN + group, really])


@gluon.jit
def give_turn(group: gl.tensor, really: gl.tensor, CFG: gl.constexpr) -> None:
    following = NAMED_TURN + (group + 1) % CFG.tile.warpgroups
    inline_asm("@$1 bar.arrive $0, 256;", "r,b,~{memory}", [following, really])


@gluon.jit
def release(shape: Shape, stage: gl.tensor, really: gl.tensor, CFG: gl.constexpr) -> None:
    """Tell each CTA of the plane that this group has read `stage`. One thread tells one CTA."""
    thread = ptx.thread_in_group()
    peer = (thread & 31) * 4 + (thread >> 5)  # spread over the group's four warps
    tells = peer >> shape.m_bits + shape.n_bits == 0
    first = ptx.in_cta(
        barrier_at(EMPTY, CFG), cluster_coord(shape).plane + gl.where(tells, peer, 0)
    )
    ptx.barrier_arrive(first + stage * 8, tells & really)


@gluon.jit
def close(shape: Shape, cursor: Cursor, CFG: gl.constexpr) -> None:
    """For the loader. This CTA must outlive its copies, and the signals that others send it."""
    if CFG.gathered:
        inline_asm("cp.async.wait_all;")
    if shape.m_bits + shape.n_bits > 0:
        for _ in range(shape.stages):
            ptx.barrier_wait(barrier_at(EMPTY + cursor.stage, CFG), cursor.phase)
            cursor = advance(cursor, shape)
