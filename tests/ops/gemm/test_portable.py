"""Each of the portable family's tile configs, and each of its ways to load codes and scales."""

import pytest
import torch
from codes import coded, values_of
from conftest import GPU, KERNELS, exact, plan_anew

import tilewright as tw
from tilewright.ops.gemm.plan.portable import choice, dequant, tilings
from tilewright.runtime.devices import target_of

pytestmark = pytest.mark.parametrize("kernels", KERNELS[:1], indirect=True)
HALF, FP8 = torch.bfloat16, ("fp8", (1, 128))
TABLES = [
    (tilings.DENSE_CONFIGS, HALF, HALF),
    (tilings.EIGHT_BIT_CONFIGS, FP8, ("fp8", (128, 128))),
    (tilings.NIBBLE_CONFIGS, HALF, ("int4", (1, 128))),
]


def ways_of(plan):
    launch = plan.work._launch
    return dequant.dequants(launch.problem, launch.tiling.shape, launch.target)


@pytest.fixture(autouse=True)
def as_on_a_gpu(monkeypatch):
    """The interpreter has fp8 too."""
    if not GPU:
        monkeypatch.setattr(dequant, "has_fp8", lambda target: True)
    plan_anew(monkeypatch)


@pytest.mark.parametrize(
    "place, a, b",
    [(i, a, b) for table, a, b in TABLES for i in range(len(table))],
    ids=str,
)
@pytest.mark.parametrize("gated", [False, True])
@pytest.mark.one_in(5)
def test_each_config(kernels, monkeypatch, place, a, b, gated):
    monkeypatch.setattr(tilings, "by_warpgroups", lambda target: True)
    monkeypatch.setattr(choice, "configs_for", lambda *x: [tilings.configs_for(*x)[place]])
    x, weight = coded(kernels, (70, 416), a), tw.prepack(coded(kernels, (264, 416), b))
    expected, options = exact(values_of(x), values_of(weight)), {"schedule": tw.DataParallel()}
    if gated:
        expected = torch.sub(*expected.chunk(2, -1))
        options = {"gate": torch.sub, "schedule": tw.StreamK(5)}
    if target_of(x.device).smem_bytes < 200_000:
        pytest.skip("some of them are too large for this card")
    assert torch.equal(kernels.linear(x, weight, **options), expected.to(HALF))


@pytest.mark.parametrize("k", [128, 416])
@pytest.mark.parametrize("a, b", [row[1:] for row in TABLES[1:]], ids=str)
@pytest.mark.parametrize("schedule", [tw.DataParallel(), tw.StreamK(5)], ids=str)
@pytest.mark.one_in(2)
def test_the_last_steps_sums_may_be_added_after_the_loop(kernels, monkeypatch, a, b, k, schedule):
    monkeypatch.setattr("tilewright.ops.gemm.launch.portable.overlaps", lambda *_: True)
    x, weight = coded(kernels, (70, k), a), tw.prepack(coded(kernels, (256, k), b))
    expected = torch.sub(*exact(values_of(x), values_of(weight)).chunk(2, -1))
    got = kernels.linear(x, weight, gate=torch.sub, schedule=schedule, tile=(64, 64, 128))
    assert torch.equal(got, expected.to(HALF))


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize(
    "dtype, kind, scales, rows",
    [
        (HALF, ("int4", (1, 128)), torch.float32, 50),
        (HALF, ("int4", (1, 64), torch.uint8), HALF, 52),
        (torch.float16, ("int4", (1, 32), torch.uint8), torch.float16, 50),
        (torch.float16, ("int4", (1, -1)), torch.float16, 51),
        (HALF, ("mxfp4", (1, 32)), torch.float8_e8m0fnu, 52),
        (torch.float16, ("mxfp4", (1, 32)), torch.float8_e8m0fnu, 50),
    ],
    ids=str,
)
def test_nibbles_in_words(kernels, dtype, kind, scales, rows, packed):
    x, weight = coded(kernels, (5, 352), dtype), coded(kernels, (rows, 352), kind)
    parts = {"block": kind[1], "format": kind[0], "zero": weight.zero, "dtype": dtype}
    weight = tw.Quantized(weight.qdata, weight.scale.to(scales), **parts)
    expected = exact(x, values_of(weight)).to(dtype)
    weight = tw.prepack(weight) if packed else weight
    how = ways_of(tw.plan(tw.linear, x, weight, pipeline="portable"))[1]
    in_words = packed and scales != torch.float32 and rows * scales.itemsize % 4 == 0
    assert (how.load, how.shuffled, how.scale_words) == ("words", packed, in_words)
    assert how.zero_words == (packed and len(kind) == 3 and rows % 4 == 0)
    assert torch.equal(kernels.linear(x, weight), expected)


@pytest.mark.parametrize(
    "rows, gate, scales",
    [(200, None, "tile"), (384, torch.sub, "tile"), (400, torch.sub, "step")],
)
def test_a_tile_within_a_block_has_one_scale(kernels, rows, gate, scales):
    x, weight = coded(kernels, (9, 256), FP8), coded(kernels, (rows, 256), ("fp8", (128, 128)))
    options = {"gate": gate, "tile": (16, 64, 128)}
    ways = ways_of(tw.plan(tw.linear, x, weight, pipeline="portable", **options))
    assert [how.scales for how in ways] == ["step", scales]
    expected = exact(values_of(x), values_of(weight))
    expected = gate(*expected.chunk(2, -1)) if gate else expected
    assert torch.equal(kernels.linear(x, weight, **options), expected.to(HALF))


@pytest.mark.parametrize("a, b", [(HALF, HALF), (HALF, ("int4", (1, 64)))], ids=str)
@pytest.mark.one_in(2)
def test_rows_that_the_tile_before_lends_reach_no_result(kernels, a, b):
    x, weight = coded(kernels, (70, 128), a), coded(kernels, (2 * 72, 128), b)
    expected = torch.sub(*exact(x, values_of(weight)).chunk(2, -1)).to(HALF)
    x[6:64] = expected[6:64] = torch.nan
    got = kernels.linear(x, weight, gate=torch.sub, tile=(64, 64, 64))
    torch.testing.assert_close(got, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [HALF, torch.float16], ids=str)
@pytest.mark.one_in(2)
def test_the_largest_tile_rounds_each_scaled_code_once(kernels, dtype):
    x = torch.eye(128, dtype=dtype, device=kernels.device)
    weight = tw.quantize(kernels.normal(64, 128, dtype=dtype), "int4", block=(1, 64))
    options = {"tile": (256, 64, 64), "out_dtype": torch.float32}
    assert (
        ways_of(tw.plan(tw.linear, x, weight, pipeline="portable", **options))[1].scales == "value"
    )
    assert torch.equal(kernels.linear(x, weight, **options), values_of(weight).T.to(dtype).float())
