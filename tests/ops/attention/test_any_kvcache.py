"""Appending and attention on drawn shapes, layouts and options."""

import torch
from drawing import FLOATS, Draws, examples, guarded
from hypothesis import note
from kvcache import BF8, FP8, Case, Scene, assert_stored, family_of

import tilewright as tw

LAYOUTS = ("plain", "slices", "misaligned", "head-major", "column-major")


def case_of(draws, extras, longest):
    batch, size = draws.size(3), draws.pick(draws.size(70), draws.size(256))
    counts = [longest, *(draws.size(longest, 0) for _ in range(batch - 1))]
    draws.rng.shuffle(counts)
    queries, cache_dtype = draws.pick(longest, counts), draws.pick(None, None, FP8, BF8)
    kv_heads, extras = draws.size(2), [extra for extra in extras if draws.pick(True, False, False)]
    case = Case(
        [draws.pick(-1, 0, *[draws.size(300)] * 5) for _ in range(batch)],
        queries,
        new=draws.pick(None, None, 0, draws.size(18) if queries == longest else None),
        heads=(kv_heads * draws.pick(1, 2, 3, 7, 16), kv_heads),
        sizes=(size, draws.pick(size, draws.size(70))),
        dtype=draws.pick(*FLOATS),
        cache_dtype=cache_dtype,
        page=draws.pick(None, None, 1, 5, 16, 48, 256),
        table_dtype=draws.pick(*FLOATS),
        layout=draws.pick(*LAYOUTS),
        extras=(*extras, *["scales"] * bool(cache_dtype)),
        spare_tokens=draws.pick(0, 2),
    )
    case.rotary_dim = 0 if case.new == 0 else 2 * draws.size(size // 2, 0)
    return case


def scene_of(draws, case, **options):
    options |= {"causal": draws.flag(), "rotary_interleaved": draws.flag()}
    note(f"{case} with {options}")
    scene = Scene(draws.backend, case, **options)
    scene.options = {
        k: draws.placed(x) if torch.is_tensor(x) else x for k, x in scene.options.items()
    }
    return scene


def kernels_of(scene):
    """As the plan names them."""
    options = scene.options | ({"k": scene.k, "v": scene.v} if any(scene.new) else {})
    options |= {"cu_seqlens_q": scene.integers(scene.starts)} if scene.packed else {}
    with family_of(scene.backend):
        plan = tw.plan(tw.attention_with_kvcache, scene.q, *scene.caches, **options)
    return "append " * bool(plan.note) + plan.name.split("_")[1].replace("prompt", "prefill")


@examples(15)
def test_any_attention_agrees_with_float64(portable, rng):
    draws = Draws(rng, portable)
    extras = ("leftpad", "sinks", draws.pick("alibi", "alibi per sequence"), "mask per sequence")
    longest = draws.pick(1, draws.size(5), draws.size(20))
    scene = scene_of(
        draws,
        case_of(draws, (*extras, "cache_batch_idx", "int64"), longest),
        window_size=draws.pick((-1, -1), (draws.size(130, -1), draws.size(9, -1))),
        softcap=draws.pick(0.0, 0.0, 3.0),
        num_splits=draws.pick(0, 1, 2, 7),
        max_seqlen_q=draws.pick(longest, None),
        **draws.pick({}, {}, {"softmax_scale": draws.pick(0.0, -0.1, 0.05)}),
    )
    with guarded():
        out, lse = scene.attend(kernels_of(scene))
    scene.check_caches()
    scene.check_attention(out, lse)


@examples(15)
def test_any_append_changes_only_its_rows(portable, rng):
    draws = Draws(rng, portable)
    case = case_of(draws, ("cache_batch_idx", "int64"), draws.size(5))
    case.new = case.new or None
    scene = scene_of(draws, case)
    with guarded():
        q = scene.append()
    scene.check_caches()
    for b, past in enumerate(case.past):
        for i in range(scene.queries[b] * (past >= 0)):
            exact = scene.rotated(scene.token(scene.q, b, i), past + i * scene.options["causal"])
            assert_stored(scene.token(q, b, i), exact)
