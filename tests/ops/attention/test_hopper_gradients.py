"""The Hopper kernel's gradients. Without an H100, a stand-in works through the same items."""

import math
import random
from dataclasses import replace

import pytest
import torch
from attention_gradients import CAUSAL, Case, Scene, assert_same_bits
from compiling import needs_gluon
from conftest import GPU, HOPPER, TARGET, Backend, needs_hopper, seldom
from kvcache import BF16, F16, F32
from offline_backward import Shape, backward_of

from tilewright.ops.attention.backward.op import Backward
from tilewright.ops.attention.backward.plan import tilings
from tilewright.ops.attention.backward.plan.hopper import TILING, Item

pytestmark = [needs_gluon, pytest.mark.skipif(GPU and not HOPPER, reason="needs an H100, or none")]
LAUNCH = "tilewright.ops.attention.backward.launch.hopper"
D64, D128 = (64, 64), (128, 128)


class StandIn:
    """It reads only the tokens that an item names."""

    def __init__(self, problem, cfg, *rest):
        self.problem, self.cfg = problem, cfg

    def run(self, t, grads, item):
        cfg, scale, end = self.cfg, self.problem.softmax_scale, item.first + TILING.held
        held, streamed = torch.arange(end - item.rows, end), torch.arange(item.begin, item.stop)
        assert 0 <= item.blocks * TILING.block - len(streamed) < TILING.block
        ahead = streamed - (held - item.first + item.own)[:, None]
        queries, keys, ahead = (
            (streamed, held, -ahead.T) if cfg.of_keys else (held, streamed, ahead)
        )
        seen = (ahead >= -self.problem.options.reach[0]) & (ahead <= self.problem.options.reach[1])
        sums, outer = [0, 0], () if self.problem.packed else (item.batch,)
        for head in range(item.head * cfg.members, (item.head + 1) * cfg.members):
            q, dout, out = (x[*outer, queries, head].double() for x in (t.q, grads.out, t.out))
            k, v = (x[*outer, keys, head // cfg.group].double() for x in (t.k_cache, t.v_cache))
            numbers = (*outer, head, queries)
            if not cfg.of_keys:
                deltas = (dout * out).sum(1) - (0 if grads.lse is None else grads.lse[numbers])
                grads.deltas[numbers] = deltas.where(t.lse[numbers] != -math.inf, 0).float()
            probs = (q @ k.T * scale - t.lse[numbers][:, None]).exp().where(seen, 0)
            dscores = (probs * (dout @ v.T - grads.deltas[numbers][:, None])).where(seen, 0) * scale
            terms = (dscores.T @ q, probs.T @ dout) if cfg.of_keys else (dscores @ k, 0)
            sums = [total + term for total, term in zip(sums, terms, strict=True)]
        for gradient, total in zip(grads[1:3] if cfg.of_keys else grads[:1], sums, strict=False):
            gradient[*outer, held, item.head] = total.to(gradient.dtype)


def add_up(self, t, grads, queues, stream):
    for stand_in, queue in zip(self.sums, queues, strict=True):
        assert queue.ticket[0] == 0
        for fields in queue.items.view(-1, len(Item._fields)).tolist():
            if fields[0]:
                stand_in.run(t, grads, Item(*fields))


@pytest.fixture
def card(monkeypatch):
    """Gives the backend of a card with so many SMs. Only the backward pass sees it."""
    if not HOPPER:
        monkeypatch.setattr(f"{LAUNCH}.Summing", StandIn)
        monkeypatch.setattr(f"{LAUNCH}.HopperKernels.add_up", add_up)

    def with_sms(sms=3):
        monkeypatch.setattr(Backward, "target", replace(TARGET, arch=90, sms=sms))
        return Backend("hopper", "cuda" if GPU else "cpu")

    return with_sms


CASES = {
    "packed": Case([140, 0, 5, 3], [170, 9, 2, 0], dtype=BF16, extras=("sinks", "lse")),
    "causal": Case(200, 200, CAUSAL, (4, 2), D128, BF16, batch=2),
    "window": Case(130, 360, {"window_size": (70, 5)}, (1, 1), D64, F16, ("sinks",)),
    "more queries": Case(275, 9, CAUSAL, (3, 1), (96, 40), F16, ("lse",)),
    "more keys": Case(33, 197, {"softmax_scale": -0.3}, (1, 1), (24, 8), BF16, ("lse",)),
    "one query": Case(1, 40, CAUSAL, (4, 2), D64, BF16, ("sinks",)),
}


@pytest.mark.parametrize("name", CASES)
@pytest.mark.one_in(2)
def test_gradients_agree_with_float64(card, name):
    scene = Scene(card(), CASES[name])
    scene.check(scene.gradients())


@pytest.mark.parametrize("splits", [seldom(1), 2, seldom(4)])
def test_workers_may_share_a_kv_head(card, monkeypatch, splits):
    monkeypatch.setattr(tilings, "splits_of", lambda *_: splits)
    scene = Scene(card(), Case(70, 70, CAUSAL, (8, 2), D64, BF16))
    scene.check(scene.gradients())


def drawn(seed):
    rng = random.Random(seed)
    counts = [[rng.choice((0, 1, 63, 64, 65, 128, 200, 300)) for _ in range(5)] for _ in "qk"]
    # With one key in all, a gradient is a single difference, which the result's rounding swamps.
    queries, keys = counts if rng.random() < 0.5 else (max(one[0], 7) for one in counts)
    window = tuple(rng.choice((-1, -1, 0, 7, 64, 150)) for _ in "lr")
    options = {"causal": rng.random() < 0.5, "window_size": window}
    extras = rng.choice([(), ("sinks", "lse")])
    return Case(queries, keys, options, (4, 2), rng.choice((D64, D128)), BF16, extras, 2)


@pytest.mark.parametrize("seed", [seldom(seed) for seed in range(30)])
def test_any_call(card, seed):
    scene = Scene(card(1 + seed % 4), drawn(seed))
    scene.check(scene.gradients())


@needs_hopper
@pytest.mark.parametrize(
    "case",
    [
        Case(1000, 1000, CAUSAL, (32, 8), D128, BF16, batch=3),
        Case(2048, 2048, {"window_size": (127, 0)}, (16, 2), D64, BF16, ("sinks",)),
        Case([700, 1, 1300], [900, 64, 1300], CAUSAL, (14, 2), D128, F16, ("lse",)),
        Case([37, 90, 0] * 100, [37, 90, 3] * 100, CAUSAL, (4, 2), D64, BF16),
    ],
    ids=["llama", "gpt-oss", "packed", "many"],
)
def test_long_sequences_agree_and_repeat_their_bits(card, case):
    scene = Scene(card(TARGET.sms), case)
    scene.check(first := scene.gradients())
    for _ in range(5):
        assert_same_bits(scene.gradients(), first)


def test_views_of_one_projection_are_read_in_place(card):
    scene = Scene(card(), Case(9, 9, dtype=BF16, batch=2))
    arena = torch.full((9, 2, 4, 24), math.nan, dtype=BF16, device=scene.backend.device)
    views = arena[..., 8:].transpose(0, 1).split([2, 1, 1], 2)
    scene.leaves = [view.copy_(t) for view, t in zip(views, scene.leaves, strict=True)]
    scene.check(scene.gradients())


@needs_hopper
def test_a_token_times_its_stride_may_pass_32_bits(card, room_on):
    scene, room = Scene(card(), Case(5, 5, dtype=BF16)), room_on("cuda", BF16)
    scene.leaves = [
        room.as_strided(t.shape, (0, 2**30, 16, 1), 64 * i).copy_(t)
        for i, t in enumerate(scene.leaves)
    ]
    scene.check(scene.gradients())


@needs_hopper
def test_what_no_query_sees_reaches_no_gradient(card):
    case = Case([3, 4], [9, 2], {"window_size": (2, 0)}, dtype=BF16, extras=("lse",))
    scene = Scene(card(), case)
    expected = scene.gradients()
    scene.leaves[1][2:6] = scene.leaves[2][2:6] = scene.dlse[:, 5:7] = math.nan
    assert_same_bits(scene.gradients(), expected)


@pytest.mark.parametrize("name, starts", [("q", [2, 99, 5]), seldom("k", [-1, 4, 2**40])])
def test_bad_starts_spoil_every_gradient(card, name, starts):
    scene = Scene(card(), Case([3, 4], [9, 2], dtype=BF16, extras=("sinks",)))
    scene.options[f"cu_seqlens_{name}"] = torch.tensor(starts, device=scene.backend.device)
    assert all(grad.isnan().all() for grad in scene.gradients())


@pytest.mark.parametrize(
    "shape, taken",
    [
        (Shape(), True),
        (Shape(sizes=(80, 40), dtype=F16), True),
        (Shape(sizes=(192, 128)), False),
        (Shape(sizes=(20, 20)), False),
        (Shape(dtype=F32), False),
        (Shape(everything=True), False),
    ],
)
def test_it_takes_heads_of_whole_vectors_up_to_128_with_plain_logits(shape, taken):
    assert backward_of(shape, "h100").on_hopper == taken
