"""Planning, which needs no GPU."""

import os
import re
import subprocess
import sys
from collections import Counter

import numpy as np
import pytest
import torch
from conftest import ROOT
from hypothesis import given, settings
from hypothesis import strategies as st

import tilewright as tw
from tilewright.ops.gemm.plan import grouped
from tilewright.ops.gemm.plan.choice import choose
from tilewright.ops.gemm.plan.hopper import choice, ranking
from tilewright.ops.gemm.plan.hopper.configs import kernel_config
from tilewright.ops.gemm.plan.launches import Pins
from tilewright.planning.targets import TARGETS

seeded = settings(deadline=None, derandomize=True, max_examples=150, database=None)
schedules = st.one_of(
    st.none(),
    st.builds(tw.DataParallel, st.booleans()),
    st.builds(tw.SplitK, st.integers(1, 9)),
    st.builds(tw.StreamK, st.none() | st.integers(1, 200), st.booleans()),
)


def planned(m, n, k, target="h100", dtype=torch.bfloat16, **options):
    x, weight = (torch.empty(rows, k, dtype=dtype, device="meta") for rows in (m, n))
    return tw.plan(tw.linear, x, weight, target=target, **options)


def cdiv(a, b):
    return -(-a // b)


@seeded
@given(st.tuples(*[st.integers(1, 2000)] * 3), schedules, st.sampled_from(["h100", "mi300x"]))
def test_each_step_of_each_tile_is_done_once(size, schedule, target):
    plan = planned(*size, target, schedule=schedule)
    tiles_m, tiles_n, steps = map(cdiv, size, plan.tile)
    done = Counter(
        (t, k) for work in plan.work for t, begin, end in work for k in range(begin, end)
    )
    assert done == Counter((t, k) for t in range(tiles_m * tiles_n) for k in range(steps))
    assert len(plan.work) == plan.grid and all(plan.work)
    shared = any(end - begin < steps for work in plan.work for _, begin, end in work)
    assert plan.workspace_bytes > 0 or not shared


def test_stream_k_shares_the_last_two_waves():
    options = {"tile": (64, 64, 64), "pipeline": "portable"}
    shared = [[(3, 0, 5), (4, 0, 2)], [(4, 2, 5), (5, 0, 4)], [(5, 4, 5), (6, 0, 5)]]
    whole = [[(tile, 0, 5)] for tile in range(3)]
    persistent = planned(64, 7 * 64, 320, schedule=tw.StreamK(3), **options)
    assert persistent.work == [own + rest for own, rest in zip(whole, shared, strict=True)]
    assert planned(64, 7 * 64, 320, schedule=tw.StreamK(3, False), **options).work == whole + shared


def test_stream_k_numbers_tiles_along_n_first():
    plan = planned(4 * 64, 3 * 64, 64, schedule=tw.StreamK(4), tile=(64, 64, 64))
    assert [[tile for tile, _, _ in work] for work in plan.work[:2]] == [[0, 4, 8], [1, 5, 9]]


def test_stream_k_does_not_split_fewer_steps_than_workers():
    plan = planned(64, 128, 128, schedule=tw.StreamK(5), tile=(64, 64, 64))
    assert (plan.work, plan.workspace_bytes) == ([[(0, 0, 2)], [(1, 0, 2)]], 0)


def test_split_k_cuts_each_tile_evenly():
    plan = planned(64, 128, 320, schedule=tw.SplitK(2), tile=(64, 64, 64))
    assert plan.work == [[(0, 0, 3)], [(0, 3, 5)], [(1, 0, 3)], [(1, 3, 5)]]


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32])
def test_every_target_has_a_plan_that_fits(target, dtype):
    for size in [(1, 4096, 4096), (4096, 4096, 4096)]:
        plan = planned(*size, target, dtype)
        hopper = TARGETS[target].arch == 90 and dtype == torch.bfloat16
        assert plan.pipeline == ("hopper" if hopper else "portable")
        assert 0 < plan.smem_bytes <= TARGETS[target].smem_bytes
        assert plan.max_workers >= TARGETS[target].sms // 10


@seeded
@given(st.tuples(*[st.integers(1, 900).map(lambda size: 8 * size)] * 3))
def test_a_chosen_tile_can_be_pinned(size):
    tile = planned(*size).tile
    assert planned(*size, tile=tuple(tile), pipeline="hopper").tile == tile


@pytest.mark.parametrize("m", [1, 16])
@pytest.mark.parametrize("n", [4096, 6144, 28672])
def test_a_plan_for_few_rows_can_be_pinned_whole(m, n):
    plan = planned(m, n, 4096)
    assert planned(m, n, 4096, tile=tuple(plan.tile), pipeline="hopper").tile == plan.tile
    assert planned(m, n, 4096, tile=(16, 48, 256), schedule=tw.DataParallel()).pipeline == "hopper"


@pytest.mark.parametrize("tile", [(128, 256, 64), (128, 128, 128), (16, 64, 64), (136, 256, 64)])
@pytest.mark.parametrize("schedule", [None, tw.StreamK(), tw.SplitK(2), tw.DataParallel()], ids=str)
def test_hopper_takes_the_usual_tiles(tile, schedule):
    plan = planned(1000, 1000, 1000, tile=tile, schedule=schedule)
    assert (plan.pipeline, plan.tile) == ("hopper", tile)


def test_a_tile_picks_the_family_that_has_it():
    assert planned(1000, 1000, 1000, tile=(32, 32, 32)).pipeline == "portable"
    with pytest.raises(ValueError, match="for 'hopper', its tiles are"):
        planned(1000, 1000, 1000, tile=(32, 32, 32), pipeline="hopper")


def test_a_plan_says_why_and_prints_its_fields():
    assert "takes float16 and bfloat16" in planned(64, 64, 64, dtype=torch.float32).note
    plan = planned(4096, 4096, 4097)
    assert plan.note == "a is copied first, for TMA; b is copied first, for TMA"
    for name in ("tile", "grid", "threads", "max_workers", "smem_bytes", "workspace_bytes"):
        assert f"{name:16} {getattr(plan, name)}\n" in str(plan)


def test_importing_and_planning_need_no_triton():
    script = """if True:
        import sys, torch, tilewright as tw
        x = torch.ones(4, 8)
        assert tw.linear(x, x).sum() == 128 and tw.plan(tw.linear, x, x, target="h100").grid
        assert not {"triton", "transformers"} & set(sys.modules)
    """
    subprocess.run(
        [sys.executable, "-c", script], check=True, env=os.environ | {"TRITON_INTERPRET": "0"}
    )


@pytest.mark.parametrize("tile", [(256, 64, 128), (2048, 64, 128), (128, 192, 128)])
def test_block_scales_allow_these_pinned_tiles(tile):
    x = torch.empty(4096, 4096, device="meta")
    a, b = (tw.quantize(x, "fp8", block=(rows, 128)) for rows in (1, 128))
    plan = tw.plan(tw.linear, a, b, tile=tile, pipeline="hopper", target="h100")
    assert plan.tile == tile


@pytest.mark.parametrize(
    "tile, options",
    [
        ((16, 128, 2048), {}),
        ((16, 256, 1024), {}),
        ((16, 256, 256), {"schedule": tw.DataParallel()}),
        ((16, 128, 256), {"schedule": tw.StreamK(), "gate": "silu"}),
    ],
)
def test_zero_points_allow_the_pinned_tiles_of_symmetric_weights(tile, options):
    x, weight = (torch.empty(rows, 4096, dtype=torch.bfloat16, device="meta") for rows in (4, 8192))
    for symmetric in (True, False):
        codes = tw.prepack(tw.quantize(weight, "int4", block=(1, 128), symmetric=symmetric))
        plan = tw.plan(tw.linear, x, codes, tile=tile, pipeline="hopper", target="h100", **options)
        assert plan.tile == tile


def planned_experts(tokens, target="h100", format=None, inner=768, **options):
    x, gate_up, down = (
        torch.empty(shape, dtype=torch.bfloat16, device="meta")
        for shape in ((tokens, 2048), (128, 1536, 2048), (128, 2048, inner))
    )
    if format:
        gate_up, down = (tw.quantize(w, format, block=(1, 128)) for w in (gate_up, down))
    weights, ids = (x.new_empty(tokens, 8, dtype=dtype) for dtype in (torch.float32, torch.int32))
    return tw.plan(tw.fused_moe, x, gate_up, down, weights, ids, target=target, **options)


@pytest.mark.parametrize("target, pipeline", [("h100", "hopper"), ("mi300x", "portable")])
@pytest.mark.parametrize("format, inputs", [(None, None), ("int4", None), ("fp8", "fp8")])
@pytest.mark.parametrize("tokens", [0, 1, 4096])
def test_experts_have_a_plan_that_fits(target, pipeline, format, inputs, tokens):
    plan = planned_experts(tokens, target, format, input_dtype=inputs)
    assert plan.pipeline == pipeline and plan.name.startswith(f"moe_{pipeline}_")
    assert (format or "bfloat16") in plan.name and f"second product is {pipeline}" in plan.note
    assert ("not sorted" in plan.note) == (tokens <= 1)
    assert plan.grid > 0 and 0 < plan.smem_bytes <= TARGETS[target].smem_bytes
    assert plan.workspace_bytes <= max(tokens, 1) * 8 * (2048 + 768) * 2 // 4


@pytest.mark.parametrize("format, inputs", [(None, None), ("int4", None), ("fp8", "fp8")])
def test_an_experts_tile_has_every_width_and_room_for_its_loads(monkeypatch, format, inputs):
    found, options = [], grouped.hopper_options
    monkeypatch.setattr(grouped, "hopper_options", lambda *a: found.extend(options(*a)) or found)
    planned_experts(512, "h100", format, input_dtype=inputs)
    assert found
    for option in found:
        cfg = kernel_config(option.problem, option.tiling, False)
        assert cfg.lines(cfg.grouped) % cfg.strip == 0
        widths = range(cfg.widths.start, option.tiling.width + 1, cfg.widths.step)
        assert not cfg.swap_ab or set(widths) <= set(cfg.widths)


@pytest.mark.parametrize(
    "tokens, format, options, expected",
    [
        (1, None, {}, (True, True)),
        (5, None, {"weight_on_input": True}, (True, True)),
        (6, None, {}, (False, False)),
        (1, "int4", {}, (False, False)),
        (1, "fp8", {}, (True, True)),
        (1, "fp8", {"input_dtype": "fp8"}, (True, True)),
        (1, "fp8", {"input_dtype": "fp8", "weight_on_input": True}, (False, True)),
        (1, "fp8", {"input_dtype": "fp8", "hidden_scale": 2.0}, (True, False)),
        (3, "fp8", {"input_dtype": "fp8", "hidden_scale": 2.0}, (False, False)),
        (1, "fp8", {"input_dtype": "int8"}, (False, False)),
    ],
)
def test_which_products_of_experts_are_gemvs(tokens, format, options, expected):
    plan = planned_experts(tokens, "h100", format, **options)
    assert ("matvec" in plan.name, "matvec" in plan.note) == expected


def test_a_gemv_gives_way_to_tiles_where_its_instructions_are_the_limit():
    """Ten experts leave six of a program's sixteen slots idle."""
    x, gate_up, down = (
        torch.empty(shape, dtype=torch.bfloat16, device="meta")
        for shape in ((1, 2560), (80, 8192, 2560), (80, 2560, 4096))
    )
    weights = [tw.quantize(w, "fp8", block=(128, 128)) for w in (gate_up, down)]
    for top_k, expected in ((8, True), (10, False)):
        routing = x.new_empty(1, top_k), x.new_empty(1, top_k, dtype=torch.int32)
        plan = tw.plan(tw.fused_moe, x, *weights, *routing, input_dtype="fp8", target="h100")
        assert "matvec" in plan.name and ("matvec" in plan.note) == expected


def test_large_experts_get_four_stages_and_int4_ones_gather_at_most_128_rows():
    assert planned_experts(4096).name.endswith("stages4")
    assert planned_experts(5000, format="int4").tile.m == 128


def test_a_plan_of_experts_stops_growing_at_32768_tokens():
    assert planned_experts(10**6, "a100") == planned_experts(32768, "a100")
    assert planned_experts(16384, "a100").grid < planned_experts(32768, "a100").grid


def test_a_plan_of_experts_raises_what_the_call_would():
    with pytest.raises(ValueError, match=r"x is \[40000, 2048\].*down is \[128, 2048, 64\]"):
        planned_experts(40000, inner=64)
    with pytest.raises(ValueError, match="target is None and the tensors are on meta"):
        planned_experts(4, None)


@pytest.mark.parametrize("size", [(1, 8, 8), (130, 4104, 1000), (10**6, 2**20, 2**20)])
def test_the_network_only_reorders_the_formulas_favourites(monkeypatch, size):
    seen = []

    def spy(job, times):
        seen.append((times.total, ranking.refined(job, times)))
        return seen[-1][1]

    monkeypatch.setattr("tilewright.ops.gemm.plan.hopper.choice.refined", spy)
    planned(*size)
    before, after = seen[0]
    legal = np.isfinite(before)
    assert (np.isfinite(after) == legal).all() and before[after.argmin()] < 1.3 * before.min()
    factors = after[legal] / before[legal]
    assert 1 / 1.3 <= factors.min() <= factors.max() <= 1.3 + 1e-9
    seen.clear()
    planned(*size, schedule=tw.DataParallel())
    assert not seen


def test_the_network_was_trained_on_this_formula():
    """The file holds a few shapes that neither was fitted on, each with its timed tilings."""
    done = subprocess.run(
        [sys.executable, "tools/fit_cost_model.py", "tests/data/sweep.jsonl", "--no-fit"],
        cwd=ROOT,
        capture_output=True,
        text=True,
        check=True,
    )
    formula, planner = map(float, re.findall(r"takes ([\d.]+)x", done.stdout))
    assert planner < min(formula, 1.04)


@pytest.mark.parametrize("n, k", [(4096, 4096), (5120, 13824), (7168, 8192)])
def test_a_long_product_of_one_row_does_not_let_its_ctas_clump(n, k):
    plan = planned(1, n, k)
    assert plan.smem_bytes > TARGETS["h100"].smem_bytes / 2 or plan.grid > plan.max_workers / 2


def planned_int4(m, n, k):
    x, weight = (torch.empty(rows, k, dtype=torch.bfloat16, device="meta") for rows in (m, n))
    weight = tw.prepack(tw.quantize(weight, "int4", block=(1, 128)))
    return tw.plan(tw.linear, x, weight, target="h100")


@pytest.mark.parametrize("n, k, splits", [(4608, 3584, False), (3584, 18944, True)])
def test_int4_tiles_split_only_a_long_k(n, k, splits):
    plan = planned_int4(320, n, k)
    in_a_cluster = plan.work._launch.tiling.cluster.k > 1
    assert (isinstance(plan.schedule, tw.StreamK) or in_a_cluster) == splits


@pytest.mark.parametrize("m, n, k, busy", [(640, 3584, 18944, 0.97), (896, 4608, 3584, 0.88)])
def test_int4_leaves_few_sms_idle_between_round_sizes(m, n, k, busy):
    plan = planned_int4(m, n, k)
    steps = [sum(end - begin for _, begin, end in items) for items in plan.work]
    filled = m / (-(-m // plan.tile[0]) * plan.tile[0])
    assert filled * sum(steps) / max(steps) / plan.max_workers > busy


def test_a_run_is_deferred_only_where_a_stage_is_left_to_load_ahead():
    problem = planned_int4(512, 4608, 3584).work._launch.problem
    tilings = (option.tiling for option in choice.options(problem, TARGETS["h100"], Pins(), True))
    wide = [x for x in tilings if x.config.warpgroups == 2 and x.width > 128]
    found = {(min(x.stages, 3), kernel_config(problem, x, False).defers_run) for x in wide}
    assert found == {(2, False), (3, True)}


def test_portable_tiles_load_less_where_rows_straddle_sectors():
    aligned, odd = (planned(4216, 144, k, pipeline="portable").tile for k in (9600, 9592))
    assert odd[0] * odd[1] > aligned[0] * aligned[1]


def fp8(rows, k, block, scale_stride=None):
    data = torch.empty(rows, k, dtype=torch.float8_e4m3fn, device="meta")
    shape = (-(-rows // block[0]), k // block[1])
    scale = torch.empty_strided(shape, (scale_stride or shape[1], 1), device="meta")
    return tw.Quantized(data, scale, block=block)


@pytest.mark.parametrize(
    "of_x, block, options, smem_scales",
    [
        (((1, 128),), (128, 128), {}, True),
        (((1, 256),), (256, 256), {}, True),
        (((1, 128), 2**20), (128, 128), {}, False),
        (((128, 128),), (128, 128), {}, False),
        (((1, 128),), (64, 128), {}, False),
        (((1, 128),), (128, 128), {"gate": "silu"}, False),
        (((1, 128),), (128, 128), {"schedule": tw.StreamK()}, False),
    ],
)
def test_large_fp8_tiles_take_smem_scales_only_where_those_are_right(
    of_x, block, options, smem_scales
):
    x, weight = fp8(5000, 4096, *of_x), fp8(6144, 4096, block)
    assert ("sheets" in tw.plan(tw.linear, x, weight, target="h100", **options).name) == smem_scales


@pytest.mark.parametrize(
    "m, k, slotted", [(5000, 2048, True), (5000, 8192, False), (500, 2048, False)]
)
def test_fp8_has_a_slot_for_each_chunk_where_short_tiles_follow_each_other(m, k, slotted):
    plan = tw.plan(tw.linear, fp8(m, k, (1, k)), fp8(6144, k, (1, k)), target="h100")
    assert plan.work._launch.tiling.config.slot_for_each == slotted


def test_a_saved_plan_without_smem_scales_is_still_open():
    product = tw.plan(
        tw.linear, fp8(5000, 4096, (1, 128)), fp8(6144, 4096, (128, 128)), target="h100"
    ).work._launch.problem
    pick = "hopper_512x128x128_groups2_cluster2x1x1_stages4_smem232448_dataparallel"
    assert choose(product, TARGETS["h100"], Pins(pick=pick))[1].note == "tuned"


def test_the_hopper_family_takes_no_format_that_it_cannot_decode(monkeypatch):
    x = torch.ones(16, 256, dtype=torch.bfloat16)
    weight = tw.quantize(x, "bf8", block=(1, -1))
    assert tw.plan(tw.linear, x, weight, target="h100").pipeline == "hopper"
    monkeypatch.setattr("tilewright.ops.gemm.plan.hopper.pipelines.DECODED", ("fp8",))
    plan = tw.plan(tw.linear, x, weight, target="h100")
    assert plan.pipeline == "portable" and "it does not decode bf8" in plan.note
