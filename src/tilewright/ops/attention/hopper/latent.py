"""The pipeline for latent attention, whose values are the first channels of its keys.

The sums of 64 rows of 512 channels are half of all registers, so two groups take half of the
channels each. The first scores a block, and hands its probabilities and maxima to the second,
thread to thread. Only two blocks fit shared memory, so each is finished before the next is begun.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tilewright.device.hopper import ptx
from tilewright.device.softmax import NO_MAX
from tilewright.ops.attention.hopper import rings, softmax, warp, wgmma
from tilewright.ops.attention.hopper.arguments import Facts
from tilewright.ops.attention.hopper.output import finish
from tilewright.ops.attention.hopper.softmax import Tally
from tilewright.ops.attention.hopper.wgmma import Matrix
from tilewright.ops.attention.plan.hopper.work import Lists
from tilewright.ops.attention.plan.problem import Tensors

SENT, READ = gl.constexpr(8), gl.constexpr(9)  # named barriers, about the mail


@gluon.jit
def _send(pair: gl.tuple, words: gl.tuple, CFG: gl.constexpr) -> None:
    mail, thread = ptx.special("global_smem") + CFG.mail_offset, ptx.thread_in_group()
    warp.meet(READ, gl.to_tensor(0))
    warp.store_words(mail + thread * 8, [x.to(gl.int32, bitcast=True) for x in pair])
    for i in gl.static_range(0, len(words), 4):
        warp.store_words(mail + 1024 + i * 512 + thread * 16, words[i : i + 4])
    warp.come_by(SENT, gl.to_tensor(0))


@gluon.jit
def _receive(WORDS: gl.constexpr, CFG: gl.constexpr) -> gl.tuple:
    mail, thread = ptx.special("global_smem") + CFG.mail_offset, ptx.thread_in_group()
    warp.meet(SENT, gl.to_tensor(0))
    pair, words = warp.load_words(mail + thread * 8, 2), ()
    for i in gl.static_range(0, WORDS, 4):
        words += warp.load_words(mail + 1024 + i * 512 + thread * 16, 4)
    warp.come_by(READ, gl.to_tensor(0))
    return [x.to(gl.float32, bitcast=True) for x in pair], words


@gluon.jit
def _weigh(
    acc: Matrix,
    factors: gl.tuple,
    probs: Matrix,
    step: gl.tensor,
    FIRST: gl.constexpr,
    CFG: gl.constexpr,
) -> Matrix:
    """Adds a block's channels from `FIRST` on, and releases it."""
    acc, probs = wgmma.pinned(softmax.rescaled(acc, factors)), wgmma.pinned(probs)
    values = rings.operand_at(CFG.k.ring, step) + FIRST // 64 * (1024 // 16)
    acc = wgmma.drain(wgmma.start_weighing(acc, gl.to_tensor(1), probs, values, CFG.weighing), 0)
    rings.release(CFG.k.ring, step, True)
    return acc


@gluon.jit
def lead(at: Tensors, lists: Lists, facts: Facts, CFG: gl.constexpr) -> None:
    turn, step, row = 0, 0, warp.upper_row()
    ptx.wait_for_previous_kernel()
    item = rings.take_item(turn, CFG)
    while item.blocks > 0:
        scene = softmax.scene_of(at, facts, item, turn, row, CFG)
        acc, tally = wgmma.zeros(CFG.width), softmax.fresh(lists, item)
        rings.await_full(CFG.q_ring, turn)
        held = wgmma.hold(rings.stage_at(CFG.q_ring, turn), CFG.scoring)
        for i in range(item.blocks):
            rings.await_full(CFG.k.ring, step + i)
            q, keys = rings.operand_at(CFG.q_ring, turn), rings.operand_at(CFG.k.ring, step + i)
            scores = wgmma.drain(wgmma.start_scoring(q, held, keys, CFG.scoring), 0)
            rings.release(CFG.q_ring, turn, i == item.blocks - 1)
            probs, tally, factors = softmax.absorb(
                at, facts, scene, tally, scores, item.block + i, CFG
            )
            words = [warp.packed(one, CFG.dtype) for one in probs]
            _send(tally.maxes, words[0] + words[1], CFG)
            acc = _weigh(acc, factors, words, step + i, 0, CFG)
        _send(tally.sums, (), CFG)
        finish(at, lists, facts, turn, row, acc, tally, 0, CFG)
        turn, step = turn + 1, step + item.blocks
        item = rings.take_item(turn, CFG)
    warp.meet(READ, gl.to_tensor(0))  # The second group has come by once more.


@gluon.jit
def follow(at: Tensors, lists: Lists, facts: Facts, CFG: gl.constexpr) -> None:
    turn, step = 0, 0
    warp.come_by(READ, gl.to_tensor(0))
    ptx.wait_for_previous_kernel()
    blocks = rings.take_item(turn, CFG).blocks
    while blocks > 0:
        acc, maxes = wgmma.zeros(CFG.width), (gl.to_tensor(NO_MAX),) * 2
        for i in range(blocks):
            rings.await_full(CFG.k.ring, step + i)
            tops, words = _receive(CFG.keys // 4, CFG)
            factors, maxes = [warp.exp2(maxes[row] - tops[row]) for row in (0, 1)], tops
            probs = (words[: CFG.keys // 8], words[CFG.keys // 8 :])
            acc = _weigh(acc, factors, probs, step + i, CFG.width, CFG)
        tally = Tally(maxes, _receive(0, CFG)[0])
        finish(at, lists, facts, turn, warp.upper_row(), acc, tally, CFG.width, CFG)
        turn, step = turn + 1, step + blocks
        blocks = rings.take_item(turn, CFG).blocks
