"""Every Hopper tile config, at widths and in clusters that the cost model seldom picks."""

import random
from dataclasses import replace
from functools import partial
from itertools import pairwise

import pytest
import torch
from codes import coded, values_of
from conftest import TARGET, exact, plan_anew
from forcing import (
    SIZES,
    draws,
    force,  # noqa: F401
    name_of,
)
from mixtures import Mixture, by_token

import tilewright as tw
from tilewright.formats.numbers import FORMATS
from tilewright.ops.gemm.launch import geometries
from tilewright.ops.gemm.plan import grouped
from tilewright.ops.gemm.plan.hopper import candidates, choice, ragged
from tilewright.ops.grouped.products import weight_gradient
from tilewright.ops.grouped.reference import Rows
from tilewright.ops.moe.api import Options, run
from tilewright.ops.moe.checks import Tensors


@pytest.mark.parametrize("kernel", candidates.ALL_KERNELS, ids=name_of)
def test_widths_and_clusters(hopper, force, kernel):  # noqa: F811
    picks = force(kernel)
    for m, n, k in draws():
        x, weight = hopper.integers(m, k), hopper.integers(n, k)
        room = torch.zeros(m + 2, n + 16, dtype=x.dtype, device="cuda")
        hopper.linear(x, weight, out=room[1:-1, 8:-8])
        expected = torch.nn.functional.pad(exact(x, weight).bfloat16(), (8, 8, 1, 1))
        assert torch.equal(room, expected), (m, n, k, picks[-1])


@pytest.mark.parametrize("kernel", candidates.WHOLE_TILE_KERNELS, ids=name_of)
def test_gate_bias_and_residual(hopper, force, kernel):  # noqa: F811
    picks = force(kernel)
    for m, n, k in draws(SIZES[1:]):
        x, weight, bias = hopper.integers(m, k), hopper.integers(2 * n, k), hopper.integers(2 * n)
        out = hopper.integers(m, n)
        gate, up = (exact(x, weight) + bias).chunk(2, -1)
        expected = (gate - 2 * up + out).bfloat16()
        hopper.linear(x, weight, bias, gate=lambda g, u: g - 2 * u, out=out, accumulate=True)
        assert torch.equal(out, expected), (m, n, k, picks[-1])


@pytest.mark.parametrize("gated", [False, True])
def test_rows_that_a_stage_lacks_reach_no_result(hopper, force, gated):  # noqa: F811
    picks = force((candidates.FLAT, False))
    for m, n, k in draws([(1, 8, 8), (5, 200, 520), (16, 3000, 2312)]):
        x, weight = hopper.integers(m, k), hopper.integers(n * (1 + gated), k)
        room = hopper.integers(m + 64, n + 16)
        out, expected, product = room[:m, 8:-8], room.double(), exact(x, weight)
        expected[:m, 8:-8] += torch.sub(*product.chunk(2, -1)) if gated else product
        hopper.linear(x, weight, gate=torch.sub if gated else None, out=out, accumulate=True)
        assert torch.equal(room, expected.bfloat16()), (m, n, k, picks[-1])


@pytest.mark.parametrize("kernel", candidates.WHOLE_TILE_KERNELS, ids=name_of)
def test_outputs_that_tma_cannot_write(hopper, force, kernel):  # noqa: F811
    picks = force(kernel)
    for m, n, k in draws([(13, 201, 72), (333, 1001, 72)]):
        x, weight = hopper.integers(m, k), hopper.integers(n, k)
        room = torch.zeros(m + 2, n + 2, dtype=x.dtype, device="cuda")
        hopper.linear(x, weight, out=room[1:-1, 1:-1])
        expected = torch.nn.functional.pad(exact(x, weight).bfloat16(), (1, 1, 1, 1))
        assert torch.equal(room, expected), (m, n, k, picks[-1])


@pytest.mark.parametrize("kernel", candidates.WHOLE_TILE_KERNELS[:8], ids=name_of)
def test_batches_of_transposed_matrices(hopper, force, kernel):  # noqa: F811
    picks = force(kernel)
    for m, n, k in draws([(8, 200, 520), (328, 456, 200)]):
        a, b, r = (hopper.integers(3, *shape) for shape in ((k, m), (k, n), (n, m)))
        out = hopper.gemm(a.mT, b, epilogue=torch.add, aux=(r.mT,), out=torch.empty_like(r).mT)
        assert torch.equal(out, (exact(a.mT, b.mT) + r.mT).bfloat16()), (m, n, k, picks[-1])


@pytest.mark.parametrize(
    "kernel", [k for k in candidates.WHOLE_TILE_KERNELS if not k[0].pingpong], ids=name_of
)
def test_shared_tiles(hopper, force, kernel):  # noqa: F811
    picks, rng = force(kernel), random.Random(1)
    for m, n, k in draws(SIZES[2:4]):
        x, weight, r = hopper.integers(m, k), hopper.integers(n, k), hopper.integers(m, n)
        schedule = rng.choice([tw.SplitK(3), tw.StreamK(), tw.StreamK(7), tw.StreamK(300, False)])
        y = hopper.linear(x, weight, epilogue=torch.add, aux=(r,), schedule=schedule)
        assert torch.equal(y, (exact(x, weight) + r).bfloat16()), (m, n, k, schedule, picks[-1])


FP8_PAIRINGS = {
    "rows": (("fp8", (1, -1)), ("fp8", (1, -1))),
    "blocks": (("fp8", (1, 128)), ("fp8", (128, 128))),
    "groups": (("bf8", (-1, -1)), ("fp8", (1, 128))),
}


@pytest.mark.parametrize("pairing", FP8_PAIRINGS)
@pytest.mark.parametrize("kernel", candidates.FP8_KERNELS, ids=name_of)
@pytest.mark.parametrize("fused", [False, True])
def test_fp8(hopper, force, kernel, pairing, fused):  # noqa: F811
    picks, (a, b) = force(kernel), FP8_PAIRINGS[pairing]
    for m, n, k in draws([(3, 208, 144), (333, 1008, 1104)]):
        x, weight = coded(hopper, (m, k), a), coded(hopper, (n, k), b)
        expected, options = exact(values_of(x), values_of(weight)), {}
        if fused:
            options = {"gate": torch.sub, "schedule": tw.StreamK(11)}
            expected = torch.sub(*expected.chunk(2, -1))
        assert torch.equal(hopper.linear(x, weight, **options), expected.bfloat16()), picks[-1]


SMEM_SCALES = {  # both operands' blocks, their scales' dtype, and whether A's lie in columns
    "deepseek": ((1, 128), (128, 128), torch.float32, False),
    "columns": ((1, 256), (256, 128), torch.float8_e8m0fnu, True),
    "whole rows": ((1, -1), (384, 256), torch.bfloat16, False),
}


@pytest.mark.parametrize("scales", SMEM_SCALES)
@pytest.mark.parametrize(
    "config",
    [candidates.FP8_WIDE, candidates.FP8_WIDEST, candidates.FP8_TALL],
)
@pytest.mark.parametrize("smem_scales", [False, True])
def test_fp8_in_large_tiles(hopper, monkeypatch, config, scales, smem_scales):
    """Workers take several tiles, whose steps fill no whole number of sheets."""
    (*blocks, dtype, by_column), rng, every = SMEM_SCALES[scales], random.Random(0), choice.options

    def one_option(product, target, pins, _):
        found = [
            x
            for x in every(product, target, pins, True)
            if x.tiling.config.smem_scales == smem_scales
        ]
        sides = [(x.tiling.config.rows, x.tiling.config.widths[-1]) for x in found]
        wanted = (config.rows, config.widths[-1])
        return [rng.choice([x for x, own in zip(found, sides, strict=True) if own == wanted])]

    monkeypatch.setattr(choice, "options", one_option)
    plan_anew(monkeypatch)
    for batch, m, n, k in [(1, 3, 400, 272), (3, 333, 1008, 1104), (1, 2601, 4008, 2448)]:
        x, weight = (
            coded(hopper, (batch, rows, k), ("fp8", block), dtype)
            for rows, block in zip((m, n), blocks, strict=True)
        )
        if by_column:
            x = tw.Quantized(x.qdata, x.scale.mT.contiguous().mT, block=x.block)
        product = exact(values_of(x), values_of(weight))
        for accumulate in (False, True) * 3:
            room = hopper.integers(batch, m + 2, n + 16)
            expected, out = room.double(), room[:, 1:-1, 8:-8]
            expected[:, 1:-1, 8:-8] = product + out * accumulate
            hopper.gemm(x, weight.mT, out=out, accumulate=accumulate)
            assert torch.equal(room, expected.bfloat16()), (m, n, k)


@pytest.mark.parametrize("gate", [None, torch.sub])
@pytest.mark.parametrize(
    "config", [candidates.FP8_WIDE, candidates.FP8_WIDEST, candidates.FP8_TALL]
)
def test_fp8_with_a_slot_for_each_chunk(hopper, monkeypatch, config, gate):
    rng, every = random.Random(0), choice.options
    wanted = replace(config, slots=len(config.all_chunks))

    def one_option(product, target, pins, _):
        found = every(product, target, pins, True)
        return [rng.choice([x for x in found if x.tiling.config == wanted])]

    monkeypatch.setattr(choice, "options", one_option)
    plan_anew(monkeypatch)
    x, weight = (coded(hopper, (rows, 400), ("fp8", (1, -1))) for rows in (2601, 4016))
    expected = exact(values_of(x), values_of(weight))
    expected = gate(*expected.chunk(2, -1)) if gate else expected
    for _ in range(6):
        assert torch.equal(hopper.linear(x, weight, gate=gate), expected.bfloat16())


MIXED = {
    "int4": (torch.bfloat16, ("int4", (1, 128)), torch.float32),
    "int4 with zeros": (torch.float16, ("int4", (1, 64), torch.uint8), torch.float16),
    "mxfp4": (torch.bfloat16, ("mxfp4", (1, 32)), torch.float8_e8m0fnu),
    "int8": (torch.bfloat16, ("int8", (1, -1)), torch.float32),
    "fp8": (torch.float16, ("fp8", (128, 256)), torch.float32),
}


@pytest.mark.parametrize("pairing", MIXED)
@pytest.mark.parametrize("config", range(len(candidates.MIXED_CONFIGS)))
def test_quantized_weights(hopper, force, config, pairing):  # noqa: F811
    """The kinds of kernel take turns, so that each tile config and format meets them all."""
    (dtype, kind, scale_dtype), turn = MIXED[pairing], config + list(MIXED).index(pairing)
    bits = FORMATS[kind[0]].bits
    picks = force((replace(candidates.MIXED_CONFIGS[config], code_bits=bits), True))
    for m, n, k in draws([(3, 208, 96), (333, 1008, 2336)]):
        x, weight = hopper.integers(m, k, dtype=dtype), coded(hopper, (n, k), kind, scale_dtype)
        expected, options = exact(x, values_of(weight)), {}
        if turn % 3 == 2:
            options = {"gate": torch.sub, "schedule": tw.StreamK(11)}
            expected = torch.sub(*expected.chunk(2, -1))
        y = hopper.linear(x, tw.prepack(weight) if turn % 4 else weight, **options)
        assert torch.equal(y, expected.to(dtype)), (m, n, k, picks[-1])


OWN_LOOPS = [
    (kernel, a, b, width)
    for kernels, a, b in [
        (candidates.FP8_KERNELS, *FP8_PAIRINGS["rows"]),
        (candidates.FP8_KERNELS, *FP8_PAIRINGS["blocks"]),
        ([(replace(x, code_bits=4), True) for x in candidates.MIXED_CONFIGS], *MIXED["int4"][:2]),
    ]
    for kernel in kernels
    for width in kernel[0].own_loops[:-1]
]


@pytest.mark.parametrize("kernel, a, b, width", OWN_LOOPS)
def test_narrower_tiles_in_loops_of_their_own(hopper, force, kernel, a, b, width):  # noqa: F811
    picks = force(kernel, width)
    for _ in range(6):
        x, weight = coded(hopper, (333, 1280), a), tw.prepack(coded(hopper, (1008, 1280), b))
        expected = exact(values_of(x), values_of(weight)).bfloat16()
        assert torch.equal(hopper.linear(x, weight), expected), picks[-1]


@pytest.mark.parametrize("config", range(len(candidates.MIXED_CONFIGS)))
def test_mxfp4_takes_every_exponent(hopper, force, config):  # noqa: F811
    """Each row of `x` picks one weight, and every scale lies beside larger and smaller ones."""
    picks = force((replace(candidates.MIXED_CONFIGS[config], code_bits=4), True))
    x, codes = (
        torch.eye(512, device="cuda").bfloat16(),
        coded(hopper, (272, 512), MIXED["mxfp4"][1]),
    )
    exponents = torch.randint(8, 253, (272, 16), generator=hopper.generator).byte().cuda()
    exponents[64:192] = exponents[64:192].clamp(max=128)  # Some warps have none past 2.
    exponents[100, 3], exponents[5, 9] = 129, 255
    scale = exponents.view(torch.float8_e8m0fnu)
    weight = tw.Quantized(codes.qdata, scale, block=(1, 32), format="mxfp4")
    expected = values_of(weight).T.bfloat16()
    expected[:, 5] = torch.nan
    for one in (weight, tw.prepack(weight)) * 4:
        y = hopper.linear(x, one)
        torch.testing.assert_close(y, expected, rtol=0, atol=0, equal_nan=True, msg=str(picks[-1]))


@pytest.mark.parametrize("zero", [None, torch.uint8, torch.float32], ids=str)
@pytest.mark.parametrize("config", range(len(candidates.MIXED_CONFIGS)))
def test_int4_is_rounded_once_at_any_scale(hopper, force, config, zero):  # noqa: F811
    """Each row of `x` picks one weight. In bfloat16, its code is read as a subnormal number."""
    picks = force((replace(candidates.MIXED_CONFIGS[config], code_bits=4), True))
    dtype, reach = (torch.float16, 2) if (config + bool(zero)) % 3 == 0 else (torch.bfloat16, 100)
    draw = partial(torch.rand, 272, 4, generator=hopper.generator)
    scale = (2 ** (reach * (2 * draw() - 1))).cuda()
    zeros = zero and ((draw() * 16).floor() + 0.125 * zero.is_floating_point).to(zero).cuda()
    codes = coded(hopper, (272, 512), MIXED["int4"][1]).qdata
    weight = tw.Quantized(codes, scale, block=(1, 128), format="int4", zero=zeros)
    x, sizes = torch.eye(512, dtype=dtype, device="cuda"), scale.repeat_interleave(128, 1).T
    eps, expected = torch.finfo(dtype).eps, values_of(weight).T
    for _ in range(4):
        error = (hopper.linear(x, tw.prepack(weight)) - expected).abs()
        # A second term, and the rest of a zero point, are each rounded before they are added.
        assert (error <= eps / 2 * expected.abs() + eps / 4 * sizes).all(), picks[-1]


RIDERS = {
    "int4": (("int4", (1, 128)), torch.bfloat16),
    "int4 with zeros": (("int4", (1, 64), torch.uint8), torch.bfloat16),
    "mxfp4": (("mxfp4", (1, 32)), torch.float8_e8m0fnu),
    "nvfp4": (("nvfp4", (1, 16)), torch.float32),
}


@pytest.mark.parametrize("weights", RIDERS)
@pytest.mark.parametrize("tokens, interleaved", [(24, False), (24, True), (300, True)])
def test_scales_come_with_their_stage(hopper, monkeypatch, weights, tokens, interleaved):
    mixture, loaded = Mixture.on(hopper, monkeypatch), []
    monkeypatch.setattr(
        geometries, "_rider", lambda *a, real=geometries._rider: loaded.append(a) or real(*a)
    )
    arguments = mixture.arguments(tokens, 4, 2, 1184, 416)
    for name in ("gate_up", "down"):
        arguments[name] = tw.prepack(coded(hopper, arguments[name].shape, *RIDERS[weights]))
    activation = arguments["activation"] = lambda gate, up: (gate - up).clamp(-9, 9)
    values = values_of(arguments["gate_up"])
    values = torch.cat([values[:, ::2], values[:, 1::2]], 1) if interleaved else values
    expected = by_token(**arguments | {"gate_up": values}, rounding=torch.bfloat16).bfloat16()
    tensors = Tensors(**{name: t for name, t in arguments.items() if name in Tensors._fields})
    y = run(tensors, Options(activation, interleaved=interleaved))
    error = (y - expected).float().norm(dim=1)
    assert (error <= 2**-9 * expected.float().norm(dim=1)).all()
    assert hopper.ran == ["hopper"] * 2 and (loaded or tokens > 24)


@pytest.mark.parametrize("gathers", [(False, False), (True, False), (False, True)], ids=str)
@pytest.mark.parametrize("kernel", ragged.KERNELS, ids=lambda kernel: str(kernel[0].rows))
def test_sums_over_each_groups_rows(hopper, monkeypatch, kernel, gathers):
    """One group holds NaN, which must reach neither its neighbours nor the empty one after it."""
    ends = torch.tensor([0, 1, 70, 70, 134, 700, 705, 705, *range(710, 1000, 13)]).int().cuda()
    plan_anew(monkeypatch)
    rng, options, picks = random.Random(0), ragged.options, []
    monkeypatch.setattr(ragged, "KERNELS", (kernel,))
    monkeypatch.setattr(
        ragged, "options", lambda *a: picks.append(rng.choice(options(*a))) or picks[-1:]
    )
    for m, n in [(8, 8), (200, 72), (584, 840)] * 4:
        sides = [hopper.integers(1010, width) for width in (m, n)]
        for side in sides:
            side[1:70], side[int(ends[-1]) :] = torch.nan, torch.nan
        spans = pairwise([0, *ends.tolist()])
        expected = torch.stack([exact(*(x[a:b].T for x in sides)) for a, b in spans]).bfloat16()
        order = torch.randperm(1010, generator=hopper.generator).cuda()
        rows = [
            Rows(x[order.argsort()], order.int()) if gathered else Rows(x)
            for x, gathered in zip(sides, gathers, strict=True)
        ]
        got = weight_gradient(*rows, ends, torch.bfloat16)
        torch.testing.assert_close(
            got, expected, rtol=0, atol=0, equal_nan=True, msg=str(picks[-1])
        )
    assert hopper.ran == ["hopper"] * 12


EXPERTS = {
    "plain": (torch.bfloat16, None),
    "int4": (("int4", (1, 128)), None),
    "fp8 blocks": (("fp8", (128, 128)), "fp8"),
    "fp8 rows": (("fp8", (1, -1)), "fp8"),
}


@pytest.mark.parametrize("weights", EXPERTS)
@pytest.mark.parametrize("tokens", [1, 450])
@pytest.mark.parametrize("turn", range(len(candidates.MIXED_GROUPED_CONFIGS)))
def test_experts(hopper, monkeypatch, weights, tokens, turn):
    """Each turn takes another of the kernels, with all its clusters."""
    mixture, options, picks = Mixture.on(hopper, monkeypatch), grouped.hopper_options, []
    rng, (kind, input_dtype) = random.Random(turn), EXPERTS[weights]

    def one_option(*problem):
        found = {}
        for option in options(*problem):
            found.setdefault((option.tiling.config, option.tiling.swap_ab), []).append(option)
        if turn >= len(found):
            pytest.skip("every kernel has had its turn")
        picks.append(rng.choice(list(found.values())[turn]))
        return picks[-1:]

    monkeypatch.setattr(grouped, "hopper_options", one_option)
    monkeypatch.setattr(grouped.gemv_choice, "tiling_of", lambda *problem: None)
    arguments = mixture.arguments(tokens, 4, 2, 1168 if input_dtype else 1184, 384)
    arguments["topk_ids"] = arguments["topk_ids"] ** 2 % 6 - 1  # Two experts are idle.
    for name in ("gate_up", "down"):
        arguments[name] = tw.prepack(coded(hopper, arguments[name].shape, kind))
    if input_dtype:  # The scales of both inputs are powers of two, so that ties round alike.
        arguments["x"][:, ::128] = 7
        arguments["activation"] = lambda gate, up: (gate - up).clamp(-14, 14)
        arguments["input_dtype"] = input_dtype
    expected = by_token(**arguments, rounding=torch.bfloat16).bfloat16()
    for _ in range(4):
        error = (mixture.run(arguments) - expected).float().norm(dim=1)
        assert (error <= 2**-9 * expected.float().norm(dim=1)).all(), picks[-2:]


def test_plain_experts_in_every_tiling(hopper, monkeypatch):
    """The smallest leave the second CTA of a pair no rows, and the largest fills several bands."""
    counts = torch.tensor([1, 8, 9, 0, 161, 330, 385, 3000])
    mixture, options = Mixture.on(hopper, monkeypatch), grouped.hopper_options
    arguments = mixture.arguments(int(counts.sum()), len(counts), 1, 584, 392)
    order = torch.randperm(int(counts.sum()), generator=hopper.generator)
    arguments["topk_ids"] = torch.repeat_interleave(counts)[order, None].to(hopper.device)
    expected = by_token(**arguments, rounding=torch.bfloat16).bfloat16()
    found = []
    monkeypatch.setattr(
        grouped, "hopper_options", lambda *a: found.append(options(*a)) or found[-1]
    )
    mixture.run(arguments)
    assert any(option.tiling.cluster.mma_n > 1 for option in found[0])
    for turn in range(max(map(len, found))):  # The second product has more.
        monkeypatch.setattr(grouped, "hopper_options", lambda *a, i=turn: options(*a)[: i + 1][-1:])
        assert torch.equal(mixture.run(arguments), expected), turn


def test_the_plan_for_a_named_h100_is_the_real_one(hopper):
    x, weight = hopper.integers(300, 512), hopper.integers(1024, 512)
    if TARGET.sms != 132:
        pytest.skip("not an SXM card")
    assert tw.plan(tw.linear, x, weight) == tw.plan(tw.linear, x, weight, target="h100")
