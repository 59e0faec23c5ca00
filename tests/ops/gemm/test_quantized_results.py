"""`linear(out_format=...)`. Sums are exact, so the codes and scales are known from float64."""

import random

import pytest
import torch
from codes import FORMATS, coded, values_of
from conftest import exact, plan_anew
from drawing import guarded

import tilewright as tw
from tilewright.ops.gemm import to_codes
from tilewright.ops.gemm.plan.hopper import choice

APART = "quantizing the result is a launch of its own"
PAIRINGS = {
    "plain": (torch.bfloat16, torch.bfloat16),
    "fp8 blocks": (("fp8", (1, 128)), ("fp8", (128, 128))),
    "int8": (("int8", (1, -1)), ("int8", (1, -1))),
    "int4": (torch.bfloat16, ("int4", (1, 128))),
}


def assert_codes(got, sums, format, block, scale=None):
    """By the formats' definitions, for fp8 and bf8 in blocks of one row."""
    storage = {"fp8": torch.float8_e4m3fn, "bf8": torch.float8_e5m2}[format]
    largest, pieces = (
        torch.finfo(storage).max,
        sums.split(block if block > 0 else sums.shape[-1], -1),
    )
    sizes = torch.stack([piece.nan_to_num(0, 0, 0).abs().amax(-1) for piece in pieces], -1)
    scales = (sizes / largest).float().where(sizes > 0, 1).double()
    scales = scales if scale is None else torch.full_like(scales, scale)
    scaled = torch.cat([piece / scales[..., i, None] for i, piece in enumerate(pieces)], -1)
    codes = scaled.float().clamp(-largest, largest).to(storage)
    assert got.format == format and got.shape == sums.shape and got.dtype == torch.bfloat16
    assert torch.equal(got.scale.double().expand(scales.shape), scales)
    torch.testing.assert_close(got.qdata.float(), codes.float(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("pairing", ["plain", "fp8 blocks"])
@pytest.mark.parametrize(
    "format, block, gated, scale",
    [
        ("fp8", 128, True, None),
        ("bf8", 32, False, None),
        ("fp8", -1, False, None),
        ("fp8", -1, True, 0.75),
    ],
)
def test_the_epilogue_quantizes(portable, pairing, format, block, gated, scale):
    x, weight = (
        coded(portable, shape, kind)
        for shape, kind in zip(
            [(2, 9, 160), (168 * (1 + gated), 160)], PAIRINGS[pairing], strict=True
        )
    )
    bias, r = portable.integers(len(weight)), portable.integers(2, 9, 168)
    r[0, 0, 3], r[0, 1, 130] = torch.nan, torch.inf
    sums = exact(values_of(x), values_of(weight)) + bias
    sums = (torch.sub(*sums.chunk(2, -1)) if gated else sums) + r
    options = {"out_format": format, "out_block": None if scale else (1, block), "out_scale": scale}
    options |= {"gate": torch.sub if gated else None, "epilogue": torch.add, "aux": (r,)}
    options["schedule"] = tw.StreamK(3)
    assert APART not in tw.plan(tw.linear, x, weight, bias, pipeline="portable", **options).note
    with guarded():
        assert_codes(portable.linear(x, weight, bias, **options), sums, format, block, scale)


@pytest.mark.parametrize(
    "format, block", [("fp8", (1, -1)), ("bf8", (4, 48)), *((x, (1, 32)) for x in FORMATS[2:])]
)
def test_any_other_result_takes_a_second_launch(backend, format, block):
    x, weight = backend.integers(5, 64), backend.integers(288, 64)
    block = (1, 16) if format == "nvfp4" else block
    got = backend.linear(x, weight, out_format=format, out_block=block)
    expected = tw.quantize(exact(x, weight).float(), format, block=block)
    assert (got.format, got.block, got.dtype) == (format, block, torch.bfloat16)
    assert torch.equal(values_of(got), values_of(expected))


def test_an_mlp_hands_its_codes_on(backend):
    x, gate_up = backend.integers(7, 256), coded(backend, (512, 256), ("fp8", (128, 128)))
    down, x[:, ::128] = coded(backend, (40, 256), ("fp8", (128, 128))), 7
    options = {"gate": torch.sub, "input_dtype": "fp8", "out_format": "fp8", "out_block": (1, 128)}
    hidden = backend.linear(x, gate_up, **options)
    assert_codes(hidden, torch.sub(*exact(x, values_of(gate_up)).chunk(2, -1)), "fp8", 128)
    expected = exact(values_of(hidden), values_of(down))
    assert (backend.linear(hidden, down) - expected).norm() < 2**-8 * expected.norm()


@pytest.mark.parametrize("options", [{"out_block": (1, 32)}, {"out_scale": 0.5}], ids=str)
def test_it_compiles_whole(backend, options):
    def product(x, weight):
        return tw.linear(x, weight, out_format="fp8", **options)

    x, weight = backend.integers(5, 64), backend.integers(64, 64)
    got = torch.compile(product, fullgraph=True, backend="aot_eager")(x, weight)
    assert_codes(
        got, exact(x, weight), "fp8", options.get("out_block", (1, -1))[1], options.get("out_scale")
    )


def test_no_rows_give_no_codes(backend):
    got = backend.linear(backend.integers(0, 64), backend.integers(32, 64), out_format="fp8")
    assert got.shape == (0, 32) and got.scale.shape == (0, 1)


@pytest.mark.parametrize("pairing", PAIRINGS)
@pytest.mark.parametrize("block, gated", [(128, True), (128, False), (32, True), (-1, True)])
@pytest.mark.parametrize("turn", range(len(choice.tables.WHOLE_TILE_KERNELS)))
def test_every_hopper_kernel(hopper, monkeypatch, pairing, block, gated, turn):
    """A block of -1 has a static scale. Workers take several tiles, and the last are ragged."""
    every, rng, picks = choice.options, random.Random(turn), []

    def one_option(problem, target, pins, _):
        if not problem.rounding:
            return every(problem, target, pins)
        found = {}
        for option in every(problem, target, pins, True):
            found.setdefault((option.tiling.config, option.tiling.swap_ab), []).append(option)
        if turn >= len(found) or (block < 0 and turn % 3):
            pytest.skip("every kernel has had its turn")
        picks.append(rng.choice(list(found.values())[turn]))
        return picks[-1:]

    monkeypatch.setattr(choice, "options", one_option)
    monkeypatch.setattr(to_codes, "LAUNCH_US", 1e9)
    plan_anew(monkeypatch)
    scale = 0.75 if block < 0 else None
    for m, n, k in [(3, 176, 288), (333, 1024, 1056), (2601, 4112, 288)] * 2:
        shapes = [(m, k), (n * (1 + gated), k)]
        x, weight = (coded(hopper, *one) for one in zip(shapes, PAIRINGS[pairing], strict=True))
        sums = exact(values_of(x), values_of(weight))
        options = {"out_format": "fp8", "out_block": (1, block), "out_scale": scale}
        with guarded():
            got = tw.linear(x, weight, gate=torch.sub if gated else None, **options)
        assert hopper.ran[-1] == "hopper"
        assert_codes(got, torch.sub(*sums.chunk(2, -1)) if gated else sums, "fp8", block, scale)


@pytest.mark.parametrize("results", [{"out_block": (1, 128)}, {"out_scale": 0.5}], ids=str)
@pytest.mark.parametrize("tokens", [1, 128])
def test_a_gate_in_fp8_needs_no_second_launch(results, tokens):
    x = torch.empty(tokens, 4096, dtype=torch.bfloat16, device="meta")
    weight = tw.quantize(x.new_empty(28672, 4096), "fp8", block=(128, 128))
    options = {"gate": "silu", "input_dtype": "fp8", "out_format": "fp8", "target": "h100"}
    plan = tw.plan(tw.linear, x, weight, **options, **results)
    assert plan.pipeline == "hopper" and APART not in plan.note
    assert APART in tw.plan(tw.linear, x, weight, **options).note


@pytest.mark.parametrize(
    "changes, error, message",
    [
        ({"out_format": "fp7"}, ValueError, "out_format must be one of"),
        ({"out_format": None, "out_block": (1, 8)}, ValueError, "out_block needs an out_format"),
        ({"out_block": 128}, TypeError, "block must be two ints"),
        ({"out_scale": -1.0}, ValueError, "out_scale must be positive"),
        ({"out_scale": torch.ones(2)}, ValueError, r"out_scale is \[2\]: want one element"),
        ({"out": torch.ones(2, 4)}, ValueError, "out is given with out_format"),
        ({"out_dtype": torch.int8}, TypeError, "out_dtype is torch.int8"),
        ({"accumulate": True}, ValueError, "accumulate=True needs an out"),
        ({"x": torch.ones(8)}, ValueError, r"x is \[8\]: with out_format"),
        ({"bias": torch.ones(4, requires_grad=True)}, ValueError, "bias requires grad"),
    ],
)
def test_bad_arguments_are_refused(changes, error, message):
    with pytest.raises(error, match=message):
        tw.linear(
            **{"x": torch.ones(2, 8), "weight": torch.ones(4, 8), "out_format": "fp8"} | changes
        )
