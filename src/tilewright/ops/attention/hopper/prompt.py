"""The pipeline for heads of up to 256. Each group takes 64 rows of a tile through its blocks.

A step scores one block and weighs the values of the block before, so that its softmax runs beside
that second product. The groups take turns to start theirs, so it also runs beside the others'.
Steps go on from one item into the next without a gap:

    scores    a0  a1  a2  b0  b1  -
    values    -   a0  a1  a2  b0  b1

The products marked `-` read whatever is there, and nothing uses their sums.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tilewright.device.hopper import ptx
from tilewright.ops.attention.hopper import rings, softmax, warp, wgmma
from tilewright.ops.attention.hopper.arguments import Facts
from tilewright.ops.attention.hopper.output import finish
from tilewright.ops.attention.hopper.softmax import Scene, Tally
from tilewright.ops.attention.hopper.wgmma import Matrix
from tilewright.ops.attention.plan.hopper.work import Lists
from tilewright.ops.attention.plan.problem import Tensors

TURNS = gl.constexpr(8)  # named barriers, one for each group: the one before has started its step


class Queries(NamedTuple):
    group: gl.tensor
    operand: gl.tensor
    held: gl.tuple


class Sums(NamedTuple):
    acc: Matrix
    begun: gl.tensor  # 0 while `acc` is still that of the item before
    probs: Matrix  # of the last block, which `acc` still lacks
    tally: Tally


@gluon.jit
def _step(
    at: Tensors,
    facts: Facts,
    scene: Scene,
    q: Queries,
    sums: Sums,
    step: gl.tensor,
    block: gl.tensor,
    real: gl.tuple,
    frees_queries: gl.tensor,
    CFG: gl.constexpr,
) -> tuple[Sums, gl.tuple]:
    """`real` says so of each product. The factors that it returns are not yet applied to `acc`."""
    ALTERNATES: gl.constexpr = CFG.pingpong and CFG.warpgroups > 1
    acc, probs = wgmma.pinned(sums.acc), wgmma.pinned(sums.probs)
    if real[0]:
        rings.await_full(CFG.k.ring, step)
    if real[1]:
        rings.await_full(CFG.v.ring, step - 1)
    keys, values = rings.operand_at(CFG.k.ring, step), rings.operand_at(CFG.v.ring, step - 1)
    if ALTERNATES:
        warp.meet(TURNS, q.group)
    scores = wgmma.start_scoring(q.operand, q.held, keys, CFG.scoring)
    acc = wgmma.start_weighing(acc, sums.begun, probs, values, CFG.weighing)
    if ALTERNATES:
        warp.come_by(TURNS, gl.where(q.group == CFG.warpgroups - 1, 0, q.group + 1))
    scores = wgmma.drain(scores, 1)
    rings.release(CFG.k.ring, step, real[0])
    rings.release(CFG.q_ring, scene.turn, frees_queries)
    probs, tally, factors = softmax.absorb(at, facts, scene, sums.tally, scores, block, CFG)
    if CFG.overlaps and real[1]:
        rings.await_again(CFG.v.ring, step - 1, tally.sums[0] + tally.sums[1])
    acc = wgmma.drain(acc, 0)
    rings.release(CFG.v.ring, step - 1, real[1])
    words = [warp.packed(row, CFG.v.dtype) for row in wgmma.pinned(probs)]
    return Sums(acc, gl.to_tensor(1), words, tally), factors


@gluon.jit
def attend(at: Tensors, lists: Lists, facts: Facts, GROUP: gl.constexpr, CFG: gl.constexpr) -> None:
    """The first two groups run one copy of this, whose `GROUP` is 0."""
    ALTERNATES: gl.constexpr = CFG.pingpong and CFG.warpgroups > 1
    group = ptx.uniform(ptx.special("%tid.x") >> 7) if GROUP == 0 else gl.to_tensor(GROUP)
    row = group * 64 + warp.upper_row()
    if ALTERNATES and group == CFG.warpgroups - 1:
        warp.come_by(TURNS, group * 0)
    nothing = [warp.packed(zeros, CFG.v.dtype) for zeros in wgmma.zeros(CFG.keys)]
    pair = (gl.to_tensor(0.0),) * 2
    sums = Sums(wgmma.zeros(CFG.width), gl.to_tensor(0), nothing, Tally(pair, pair))
    turn, step, going = 0, 0, True
    ptx.wait_for_previous_kernel()
    while going:
        item = rings.take_item(turn, CFG)
        scene, going = softmax.scene_of(at, facts, item, turn, row, CFG), item.blocks > 0
        ended, sums = sums.tally, Sums(*sums[:3], softmax.fresh(lists, item))
        if going:
            rings.await_full(CFG.q_ring, turn)
        held = wgmma.hold(rings.stage_at(CFG.q_ring, turn) + group * 64 * 128, CFG.scoring)
        q = Queries(group, rings.operand_at(CFG.q_ring, turn) + group * 64 * 8, held)
        frees = going if CFG.holds_all else item.blocks == 1
        sums = _step(at, facts, scene, q, sums, step, item.block, (going, turn > 0), frees, CFG)[0]
        if turn > 0:
            finish(at, lists, facts, turn - 1, row, sums.acc, ended, 0, CFG)
        sums = Sums(sums.acc, gl.to_tensor(0), *sums[2:])
        for i in range(1, item.blocks):
            frees = gl.to_tensor(False) if CFG.holds_all else i == item.blocks - 1
            sums, factors = _step(
                at, facts, scene, q, sums, step + i, item.block + i, (True, True), frees, CFG
            )
            sums = Sums(softmax.rescaled(sums.acc, factors), *sums[1:])
        turn, step = turn + 1, step + item.blocks
    if ALTERNATES and group == 0:  # The last group has come by once more.
        warp.meet(TURNS, group)
