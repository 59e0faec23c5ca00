"""The Hopper family. Without an H100, its schedule and its sums run around a stand-in."""

import math
from dataclasses import replace

import pytest
import torch
from compiling import needs_gluon
from conftest import GPU, HOPPER, TARGET, Backend, needs_hopper, plan_anew, seldom
from drawing import Draws, examples, guarded
from hopper_items import CASES, CAUSAL, D128, SHARED, WHOLE, StandIn
from hypothesis import note
from kvcache import BF8, BF16, F16, FP8, Case, Scene, call, family_of
from test_no_cache import assert_agrees, exact, starts_of

import tilewright as tw
from tilewright.planning.targets import TARGETS
from tilewright.runtime import devices

pytestmark = [needs_gluon, pytest.mark.skipif(GPU and not HOPPER, reason="needs an H100, or none")]
USUAL = CASES if GPU else ("a mixed batch", "a wave and a rest", "every option", "latent")


@pytest.fixture
def card(monkeypatch):
    """Gives the backend of a card with so many SMs."""
    if not HOPPER:
        monkeypatch.setattr("tilewright.ops.attention.launch.hopper.Attending", StandIn)

    def with_sms(sms):
        plan_anew(monkeypatch, lambda _: replace(TARGET, arch=90, sms=sms))
        return Backend("hopper", "cuda" if GPU else "cpu")

    return with_sms


def check(scene, kernels):
    with guarded():
        results = scene.attend(kernels)
    scene.check_caches()
    scene.check_attention(*results)
    return results


def launches_of(scene):
    options = scene.options | ({"k": scene.k, "v": scene.v} if any(scene.new) else {})
    options |= {"cu_seqlens_q": scene.integers(scene.starts)} if scene.packed else {}
    with family_of(scene.backend):
        plan = tw.plan(tw.attention_with_kvcache, scene.q, *scene.caches, **options)
    return "append " * bool(plan.note) + (SHARED if type(plan.schedule) is tw.StreamK else WHOLE)


@pytest.mark.parametrize("name", [(pytest.param if x in USUAL else seldom)(x) for x in CASES])
@pytest.mark.one_in(2)
def test_it_agrees_with_float64(card, name):
    sms, kernels, case, options = CASES[name]
    out, lse = check(Scene(card(sms), case, **options), kernels)
    if case.spare_tokens:
        assert not out[-case.spare_tokens :].any() and lse[-1, 0] == -math.inf


@pytest.mark.exhaustive
@examples(15)
def test_any_call_agrees_with_float64(card, rng):
    draws = Draws(rng, card(rng.choice([1, 2, 5, 8, 12, 132])))
    batch, kv_heads, latent = draws.size(6), draws.size(3), draws.pick(False, False, True)
    counts = [draws.size(70), *(draws.pick(1, draws.size(40, 0)) for _ in range(batch - 1))]
    extras = [x for x in ("leftpad", "sinks", "alibi", "mask") if draws.pick(True, False, False)]
    case = Case(
        [draws.pick(-1, 0, draws.size(300), *[draws.size(1500)] * 3) for _ in range(batch)],
        draws.pick(counts[0], counts, counts[::-1]),
        new=draws.pick(0, 0, None),
        heads=(kv_heads * draws.pick(1, 4, 7), kv_heads),
        sizes=(576, 512) if latent else (16 * draws.size(16), 16 * draws.size(16)),
        dtype=draws.pick(BF16, F16),
        cache_dtype=draws.pick(None, None, FP8, BF8),
        page=draws.pick(None, 1, 16, 24, 256),
        layout=draws.pick("plain", "slices", "head-major"),
        extras=(*extras, *["latent"] * latent),
    )
    window = draws.pick((-1, -1), (draws.size(900, -1), draws.size(9, -1)))
    options = {"causal": draws.flag(), "window_size": window, "max_seqlen_q": max(counts)}
    note(f"{case} with {options}")
    scene = Scene(draws.backend, case, **options)
    check(scene, launches_of(scene))


def test_packed_keys_need_no_cache(card):
    backend, queries, keys = card(4), [70, 1, 9], [70, 900, 0]
    q, (k, v) = backend.normal(80, 4, 128), backend.normal(2, 970, 1, 128)
    options = {
        "cu_seqlens_q": starts_of(backend, queries),
        "cu_seqlens_k": starts_of(backend, keys),
    }
    out, lse = call(
        backend, tw.attention, SHARED, q, k, v, causal=True, return_softmax_lse=True, **options
    )
    for own, seen in (
        (slice(70), slice(70)),
        (slice(70, 71), slice(70, None)),
        (slice(71, 80), []),
    ):
        assert_agrees(out[own], lse[:, own], exact(q[own], k[seen], v[seen], causal=True))


@pytest.mark.parametrize("fault", ["a page", "a length", "the starts"])
def test_a_fault_spoils_what_it_does_in_the_portable_kernels(card, fault):
    scene = Scene(card(8), Case([700, 40], [40, 3], **D128), **CAUSAL)
    if fault == "the starts":
        results = scene.attend(SHARED, cu_seqlens_q=scene.integers([0, 44, 43]))
        assert all(result.isnan().all() for result in results)
        return
    if fault == "a page":  # Most of the queries do not see it.
        scene.options["block_table"][0, 43] = -1
    else:
        scene.options["cache_seqlens"][0] = 2**31 - 1
    out, lse = scene.attend(SHARED)
    assert out[:40].isnan().all() and lse[:40].isnan().all()
    scene.check_attention(out, lse, [1])


@needs_hopper
def test_offsets_pass_32_bits(card, room_on):
    scene = Scene(card(2), Case([200], 20, **D128 | {"page": 256}), num_splits=1)
    arena, shape = room_on("cuda", BF16), (3, 256, 2, 128)
    k, v = (arena.as_strided(shape, (2**31, 256, 128, 1), at) for at in (0, 2**16))
    k[2], v[2] = (cache[scene.places[0][0][0]] for cache in scene.caches)
    scene.check_attention(
        *scene.attend(WHOLE, k_cache=k, v_cache=v, block_table=scene.integers([[2]]))
    )


def test_under_batch_invariant_it_takes_only_the_prompts(card):
    case = Case([300, 500, 40], [20, 2, 0], **D128 | {"new": None, "rotary_dim": 32})
    with tw.batch_invariant():
        check(Scene(card(4), case, **CAUSAL), "append decode " + WHOLE)


def planned(q, cache, value_size=None, target="h100", **options):
    q, cache = (torch.empty(x, dtype=options.get("dtype", BF16), device="meta") for x in (q, cache))
    options.pop("dtype", None)
    values = cache[..., :value_size] if value_size else torch.empty_like(cache)
    return tw.plan(tw.attention_with_kvcache, q, cache, values, target=target, **options)


def test_the_plan_names_the_family(monkeypatch):
    prompt, latent = (
        ((1, 4096, 32, 128), (1, 4096, 8, 128)),
        ((8, 1, 16, 576), (8, 4096, 1, 576), 512),
    )
    assert planned(*prompt, causal=True).name == "hopper_prompt_bfloat16_128x128x128"
    assert planned(*prompt, causal=True).schedule == tw.DataParallel(True)
    assert planned((1, 256, 32, 128), (1, 32768, 8, 128)).schedule == tw.StreamK(132)
    assert planned(*latent).name == "hopper_latent_bfloat16_64x64x576"
    assert planned(*latent, target="a100").name == "portable_decode_bfloat16_16x32x576"
    assert planned(*prompt, dtype=torch.float32).pipeline == "portable"
    assert planned((1, 4096, 32, 100), (1, 4096, 8, 100)).pipeline == "portable"
    monkeypatch.setitem(TARGETS, "h100", replace(TARGETS["h100"], hopper_veto="it is vetoed"))
    assert planned(*prompt).pipeline == planned(*latent).pipeline == "portable"


def test_a_failure_to_compile_costs_one_warning(monkeypatch):
    monkeypatch.setattr(devices, "CPU", replace(devices.CPU, arch=90))
    monkeypatch.setattr(devices, "_vetoes", [])
    monkeypatch.setattr(devices, "_vetoed", devices._vetoed.__wrapped__)
    monkeypatch.setattr("tilewright.ops.attention.launch.hopper.Attending", None)
    scene = Scene(Backend("hopper", "cuda" if GPU else "cpu"), Case([30], 20, **D128))
    with pytest.warns(UserWarning, match="portable kernels.*attention did not compile"):
        scene.check_attention(*scene.attend("prefill", num_splits=1))


@needs_hopper
@pytest.mark.parametrize("name", ["a mixed batch", "fp8", "latent"])
def test_every_replay_gives_the_same_bits(card, name):
    _, _, case, options = CASES[name]
    scene = Scene(card(TARGET.sms), case, **options)
    out = check(scene, launches_of(scene))[0].cuda()
    options = scene.options | {"return_softmax_lse": True}
    options |= {"cu_seqlens_q": scene.integers(scene.starts)} if scene.packed else {}
    other, graph = scene.backend.normal(*scene.q.shape), torch.cuda.CUDAGraph()
    with family_of(scene.backend), torch.cuda.graph(graph):
        # Other queries come between, so that a stale partial would show.
        queries = [other, scene.q] * 8
        results = [tw.attention_with_kvcache(q, *scene.caches, **options)[0] for q in queries]
    for _ in range(25):
        graph.replay()
        assert all(torch.equal(result, out) for result in results[1::2])
