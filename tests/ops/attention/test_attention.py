import math
import random

import pytest
import torch
from conftest import needs_gpu, seldom
from kvcache import BF8, BF16, F16, F32, FP8, Case, Scene, call, family_of

import tilewright as tw
from tilewright.ops.attention.op import Attention
from tilewright.ops.attention.plan import launches, tilings

HALF = {"rotary_interleaved": False}
CAUSAL = {"causal": True}
PAGED = {"page": 16, "rotary_dim": 32}


def check(backend, kernels, case, **options):
    scene = Scene(backend, case, **options)
    out, lse = scene.attend(kernels)
    scene.check_caches()
    scene.check_attention(out, lse)
    return scene, out, lse


@pytest.mark.parametrize("splits", [0, 7])
@pytest.mark.parametrize("past", [[0], [700], [0, 15, 16, -1, 63, 64, 400]], ids=str)
@pytest.mark.one_in(2)
def test_decoding_is_one_launch_however_it_is_split(portable, past, splits):
    check(portable, "decode", Case(past, **PAGED), num_splits=splits, **CAUSAL, **HALF)


@pytest.fixture
def replanned(monkeypatch):
    """Changes the planner for one test."""
    Attention.of.cache_clear()
    yield monkeypatch.setattr
    Attention.of.cache_clear()


def test_a_batch_may_be_larger_than_one_scan(portable, replanned):
    replanned(launches, "SCANS", (2,))
    check(portable, "decode", Case([70, 3, 130, 0, 200], heads=(1, 1)), num_splits=2)


@pytest.mark.parametrize("page, keys", [(None, 128), (16, 64)])
def test_the_largest_tiles_of_a_prompt(portable, replanned, page, keys):
    replanned(tilings, "prefill_tiling", lambda *_: tilings.Tiling(128, keys, 8, 3))
    case = Case([400, 0, 50], 70, new=0, heads=(2, 1), page=page)
    for window in ((-1, 0), (130, 3)):
        check(portable, "prefill", case, window_size=window, num_splits=1)


def test_partials_take_several_rounds_to_merge(portable):
    case = Case([900], 4, heads=(8, 1), sizes=(32, 128), extras=("sinks",))
    check(portable, "decode", case, num_splits=9, **CAUSAL)


@pytest.mark.parametrize(
    "kernels, case, options",
    [
        ("decode", Case([61, 126], 5, heads=(7, 1), page=5, rotary_dim=2), CAUSAL),
        ("decode", Case([62, 3], 6, heads=(16, 1), page=48, rotary_dim=32), {"num_splits": 2}),
        ("decode", Case([90, 9], sizes=(96, 96), rotary_dim=32, page=1, dtype=F16), HALF),
        ("decode", Case([90, 0], sizes=(80, 48), rotary_dim=20, layout="misaligned"), HALF),
        ("decode", Case([70], heads=(2, 2), sizes=(256, 256), layout="head-major"), {}),
        ("decode", Case([70, 5], 2, dtype=F32, rotary_dim=16, layout="column-major"), CAUSAL),
        ("decode", Case([0, 2, 99], 3, new=0, extras=("cache_batch_idx", "int64")), CAUSAL),
        ("decode", Case([60, 0], 1, new=9, page=16, rotary_dim=8), {"window_size": (2, 0)}),
        ("decode", Case([250, 7], 2, extras=("leftpad", "alibi")), {"softcap": 2.0}),
        ("decode", Case([150, 7], cache_dtype=FP8, extras=("scales",), **PAGED), {}),
        ("decode", Case([80], cache_dtype=BF8, dtype=F16), {"k_scale": 0.5, "v_scale": 3.0}),
        ("decode", Case([70, 5, -1, 0], [1, 0, 2, 3], **PAGED), {"max_seqlen_q": 3, **CAUSAL}),
        ("append decode", Case([400], 20, heads=(2, 1), **PAGED), CAUSAL),
        ("append prefill", Case([70, -1], **PAGED), {"num_splits": 1}),
        ("append prefill", Case([0, 100], 36, heads=(4, 1), **PAGED), CAUSAL | HALF),
        ("append prefill", Case([9, 0, -1, 30], [45, 1, 3, 0], heads=(3, 1), **PAGED), CAUSAL),
        ("append prefill", Case([3, 40], 17, dtype=F32, rotary_dim=8, layout="slices"), {}),
        ("append prefill", Case([50], 20, cache_dtype=FP8, extras=("scales", "sinks")), CAUSAL),
        ("prefill", Case([10, 90], 40, new=0, extras=("alibi per sequence", "leftpad")), CAUSAL),
        ("prefill", Case([30], 20, new=0, sizes=(192, 128)), {"softmax_scale": -0.1}),
    ],
)
@pytest.mark.one_in(2)
def test_options_agree_with_float64(portable, kernels, case, options):
    check(portable, kernels, case, **options)


@pytest.mark.parametrize(
    "kernels, case, options",
    [
        ("decode", Case([61, 0, -1], 5, extras=("mask",), **PAGED), {"num_splits": 3}),
        ("decode", Case([3, 90], 6, new=0, extras=("mask per sequence", "sinks")), CAUSAL),
        ("decode", Case([63, 5], [2, 4], extras=("mask per sequence",)), {"window_size": (9, 1)}),
        ("append prefill", Case([50, 0], [70, 3], heads=(1, 1), extras=("mask",)), {}),
    ],
)
def test_a_mask_takes_the_place_of_causal(portable, kernels, case, options):
    check(portable, kernels, case, **options)


LATENT = {"heads": (3, 1), "sizes": (576, 512), "extras": ("latent",)}


@pytest.mark.parametrize(
    "kernels, case, options",
    [
        ("decode", Case([100, 0], 2, page=16, **LATENT), {"num_splits": 2, **CAUSAL}),
        ("append prefill", Case([20], 7, rotary_dim=64, **LATENT), {"num_splits": 1, **HALF}),
        ("decode", Case([40], sizes=(320, 256), cache_dtype=FP8, extras=("latent",)), {}),
        ("decode", Case([40], heads=(1, 1), sizes=(576, 40), extras=("latent",)), {}),
        ("decode", Case([40], heads=(2, 1), sizes=(328, 512), rotary_dim=300, dtype=F16), HALF),
        seldom("decode", Case([40], heads=(2, 1), sizes=(520, 8), rotary_dim=520), {}),
        seldom("prefill", Case([40], 20, 0, (1, 1), (512, 512), F32), {}),
    ],
)
def test_wide_heads_agree_with_float64(portable, kernels, case, options):
    check(portable, kernels, case, **options)


@pytest.mark.parametrize("window", [(0, 0), (63, 0), (64, 5), (200, -1), (-1, 9)], ids=str)
@pytest.mark.parametrize("kernels, queries", [("decode", 3), ("prefill", 150)])
@pytest.mark.one_in(2)
def test_windows_keep_both_edges_and_count_the_sink_once(portable, kernels, queries, window):
    appends = PAGED if kernels == "decode" else {"new": 0}
    case = Case([410, -1], queries, heads=(1, 1), extras=("sinks",), **appends)
    check(portable, kernels, case, window_size=window, num_splits=5)


@pytest.mark.parametrize("seed", range(12))
@pytest.mark.one_in(2)
def test_a_seeded_sweep_agrees_with_float64(portable, seed):
    draw = random.Random(seed)
    batch, longest = draw.randint(1, 3), draw.choice([1, 4, 18])
    counts = [longest, *(draw.randint(0, longest) for _ in range(batch - 1))]
    size, cache_dtype = draw.choice([16, 40, 64]), draw.choice([None, None, FP8, BF8])
    extras = draw.sample(["leftpad", "sinks", "alibi", "cache_batch_idx", "int64"], 2)
    case = Case(
        [draw.choice([-1, 0, draw.randint(1, 200), draw.randint(1, 200)]) for _ in range(batch)],
        draw.choice([longest, counts]),
        heads=draw.choice([(2, 2), (6, 2), (5, 1)]),
        sizes=(size, draw.choice([size, 24])),
        dtype=draw.choice([BF16, F16, F16, F32]),
        cache_dtype=cache_dtype,
        page=draw.choice([None, 3, 16, 256]),
        rotary_dim=draw.choice([0, 6, size]),
        table_dtype=draw.choice([F32, BF16]),
        layout=draw.choice(["plain", "slices", "head-major"]),
        extras=(*extras, *["scales"] * bool(cache_dtype)),
    )
    options = {
        "causal": draw.random() < 0.5,
        "rotary_interleaved": draw.random() < 0.5,
        "window_size": draw.choice([(-1, -1), (draw.randint(0, 90), draw.randint(-1, 3))]),
        "softcap": draw.choice([0.0, 30.0]),
        "num_splits": 1 if longest > 16 else draw.choice([0, 3]),
        "max_seqlen_q": longest,
    }
    check(portable, "append prefill" if longest > 16 else "decode", case, **options)


@pytest.mark.parametrize(
    "kernels, queries, rotary_dim",
    [
        ("prefill", 17, 0),
        ("prefill", [17, 0, 5], 0),
        ("append prefill", [17, 0, 5], 32),
        ("decode", 3, 32),
    ],
)
@pytest.mark.one_in(2)
def test_without_caches_only_the_new_keys_count(portable, kernels, queries, rotary_dim):
    scene, _, _ = check(
        portable,
        "append prefill",
        Case([0] * 3, queries, rotary_dim=rotary_dim),
        num_splits=1,
        **CAUSAL,
    )
    k = scene.k.clone()
    results = scene.attend(kernels, k_cache=None, v_cache=None, cache_seqlens=None, num_splits=0)
    scene.check_attention(*results)
    assert torch.equal(scene.k, k)


@pytest.mark.parametrize("kernels, queries", [("decode", [1, 2]), ("append prefill", [20, 2])])
def test_tokens_after_the_last_sequence_are_padding(portable, kernels, queries):
    case = Case([5, 9], queries, spare_tokens=11, **PAGED)
    _, out, lse = check(portable, kernels, case, max_seqlen_q=max(queries))
    assert not out[-11:].any() and (lse[-11:] == -math.inf).all()


def test_lengths_may_be_one_number_or_the_whole_cache(portable):
    scene = Scene(portable, Case([40, 40], new=0))
    scene.check_attention(*scene.attend("decode", cache_seqlens=40))
    k_cache, v_cache = (cache[:, :40] for cache in scene.caches)
    scene.check_attention(
        *scene.attend("decode", k_cache=k_cache, v_cache=v_cache, cache_seqlens=None)
    )


def test_empty_calls_give_empty_results_or_zeros(portable):
    q, cache = portable.normal(2, 1, 4, 32), portable.normal(2, 0, 2, 32)
    out = call(portable, tw.attention_with_kvcache, "decode", q, cache, cache)
    assert out.shape == q.shape and not out.any()
    for empty in (q[:0], q[:, :0]):
        assert (
            call(portable, tw.attention_with_kvcache, "", empty, cache, cache).shape == empty.shape
        )


@pytest.mark.parametrize("kernels, queries", [("decode", 1), ("append prefill", 20)])
def test_offsets_pass_32_bits(portable, kernels, queries, room_on):
    scene = Scene(portable, Case([9], queries, heads=(2, 1), page=32, cache_dtype=FP8))
    arena = room_on(portable.device, FP8)
    k, v = (arena.as_strided((3, 32, 1, 32), (2**30, 32, 32, 1), at) for at in (0, 2**10))
    page = scene.places[0][0][0]
    k[2], v[2] = (cache[page] for cache in scene.caches)
    far = scene.attend(kernels, k_cache=k, v_cache=v, block_table=scene.integers([[2]]))
    assert torch.equal(far[0], scene.attend(kernels)[0])
    scene.check_attention(*far)


def test_torch_compile_takes_it_whole(portable):
    scene = Scene(portable, Case([20, 3], **PAGED), **HALF)

    def step(q):
        turned = tw.append_kv(*scene.caches, scene.k, scene.v, q=q, **scene.options)
        return turned + tw.attention_with_kvcache(
            q, *scene.caches, scene.k, scene.v, **scene.options
        )

    compiled = torch.compile(step, fullgraph=True, backend="eager")(scene.q)
    scene.check_attention(*scene.attend("decode"))
    assert torch.equal(compiled, step(scene.q))


@needs_gpu
@pytest.mark.parametrize("portable", ["portable"], indirect=True)
@pytest.mark.parametrize(
    "kernels, past, queries",
    [
        ("decode", [5000], 1),
        ("decode", [1500, 1, 700, 64, 1023] * 4, 1),
        ("append prefill", [0, 900], 130),
    ],
)
def test_a_real_layer_gives_the_same_bits_on_every_replay(portable, kernels, past, queries):
    case = Case(past, queries, heads=(32, 8), sizes=(128, 128), page=16, rotary_dim=128)
    scene, out, _ = check(portable, kernels, case, **CAUSAL, **HALF)
    others = [
        (
            portable.normal(*scene.q.shape),
            portable.normal(*scene.k.shape),
            portable.normal(*scene.v.shape),
        )
    ]
    graph, results = torch.cuda.CUDAGraph(), []
    with family_of(portable), torch.cuda.graph(graph):
        # Other tokens come between, so that a stale key or partial would show.
        for q, k, v in [*others, (scene.q, scene.k, scene.v)] * 8:
            results.append(
                tw.attention_with_kvcache(
                    q, *scene.caches, k, v, return_softmax_lse=True, **scene.options
                )[0]
            )
    for _ in range(25):
        graph.replay()
        assert all(torch.equal(result, out.cuda()) for result in results[1::2])
