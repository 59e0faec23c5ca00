import pytest
import torch
from kvcache import BF8, BF16, F16, F32, FP8, Case, Scene, assert_stored, call

import tilewright as tw

HALF = {"rotary_interleaved": False}


def check_queries(scene, rotated, step=1):
    assert rotated.shape == scene.q.shape
    for b, past in enumerate(scene.case.past):
        for i in range(scene.queries[b]):
            exact = scene.rotated(scene.token(scene.q, b, i), max(past, 0) + i * step)
            assert_stored(scene.token(rotated, b, i), exact * (past >= 0))


@pytest.mark.parametrize(
    "case, options",
    [
        (
            Case(
                [0, 14, -1],
                4,
                heads=(32, 8),
                sizes=(128, 128),
                page=16,
                rotary_dim=128,
                table_dtype=BF16,
            ),
            HALF,
        ),
        (Case([0, 7], 3, heads=(21, 3), sizes=(96, 64), page=5, rotary_dim=32, dtype=F16), HALF),
        (Case([4, 2], 2, sizes=(80, 80), rotary_dim=2, layout="misaligned", dtype=F32), {}),
        (Case([4, 2], 2, sizes=(7, 3), rotary_dim=6, layout="column-major", page=1), HALF),
        (Case([4, 2], 5, new=2, rotary_dim=32, extras=("cache_batch_idx", "int64")), {}),
        (Case([4, 2], 1, new=3, rotary_dim=24, layout="head-major"), {}),
        (Case([4, 2], 3, rotary_dim=16, layout="slices"), {"causal": False}),
        (Case([3, -1, 0, 6], [2, 1, 0, 5], page=4, rotary_dim=32, spare_tokens=2), {}),
        (Case([3], 2, cache_dtype=FP8, rotary_dim=32, extras=("scales",)), HALF),
        (Case([3], 2, cache_dtype=FP8, rotary_dim=32), {"k_scale": 0.003, "v_scale": 70.0}),
        (Case([3], 2, cache_dtype=BF8, rotary_dim=32, dtype=F16), {}),
    ],
)
def test_only_the_new_rows_change(portable, case, options):
    scene = Scene(portable, case, **options)
    q = scene.q.clone()
    rotated = scene.append()
    scene.check_caches()
    check_queries(scene, rotated, options.get("causal", True))
    assert torch.equal(scene.q, q)


def test_without_tables_nothing_is_rotated(portable):
    scene = Scene(portable, Case([5, 5], 2))
    assert scene.append(cache_seqlens=5) is scene.q
    scene.check_caches()
    assert scene.append(q=None) is None


def test_slots_and_positions_place_each_token(portable):
    scene = Scene(portable, Case([6, -1, 0], [3, 1, 2], page=4, rotary_dim=16))
    positions = [6, 7, 8, -1, 0, 1]
    places = [*scene.places[0][6:9], (-1, 3), *scene.places[2][:2]]
    slots = torch.tensor([4 * page + row for page, row in places], device=portable.device)
    unused = dict.fromkeys(("cache_seqlens", "block_table", "cu_seqlens"))
    rotated = scene.append(slot_mapping=slots, positions=scene.integers(positions), **unused)
    scene.check_caches()
    check_queries(scene, rotated)


def test_packed_sequences_may_outnumber_one_scan(portable):
    counts = [1] + [0] * 128 + [2, 0, 1]
    scene = Scene(portable, Case([3] * len(counts), counts, page=4, rotary_dim=32))
    check_queries(scene, scene.append())
    scene.check_caches()


def test_positions_may_differ_from_places(portable):
    scene = Scene(portable, Case([6, 1], 2, rotary_dim=32))
    positions = [[3, 0], [9, 9]]
    rotated = scene.append(positions=scene.integers(positions))
    for b, i in ((0, 0), (0, 1), (1, 1)):
        stored = scene.caches[0][b, scene.case.past[b] + i]
        assert_stored(stored, scene.rotated(scene.k[b, i], positions[b][i]))
        assert_stored(rotated[b, i], scene.rotated(scene.q[b, i], positions[b][i]))


def test_no_tokens_launch_nothing(portable):
    cache, k = portable.normal(2, 8, 2, 32), portable.normal(2, 0, 2, 32)
    before = cache.clone()
    call(portable, tw.append_kv, "", cache, cache, k, k, 3)
    assert torch.equal(cache, before)
