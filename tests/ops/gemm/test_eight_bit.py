"""The Hopper pipelines for int8, for 4 bits by 8, and for scales in small groups."""

import random

import pytest
import torch
from codes import coded, values_of
from conftest import exact
from forcing import force  # noqa: F401
from mixtures import Mixture, by_token

import tilewright as tw
from tilewright.ops.gemm.plan import grouped
from tilewright.ops.gemm.plan.hopper import candidates

F32, E8M0 = torch.float32, torch.float8_e8m0fnu
FP8_ROWS, INT8_ROWS = ("fp8", (1, -1)), ("int8", (1, -1))
PAIRINGS = {  # the input, the weight and the dtype of its scales
    "int8": (INT8_ROWS, INT8_ROWS, F32),
    "int8 groups": (("int8", (1, 128)), ("int8", (128, 128)), F32),
    "int4 by fp8": (FP8_ROWS, ("int4", (1, 128)), torch.bfloat16),
    "int4 with zeros by fp8": (("fp8", (1, 128)), ("int4", (1, 128), torch.uint8), F32),
    "int4 with zeros by int8": (INT8_ROWS, ("int4", (1, 64), torch.uint8), torch.float16),
    "int4 rows by int8": (("int8", (1, 256)), ("int4", (1, -1)), F32),
    "mxfp4 by bf8": (("bf8", (-1, -1)), ("mxfp4", (1, 32)), E8M0),
    "mxfp4 by fp8 groups": (("fp8", (1, 32)), ("mxfp4", (1, 32)), E8M0),
    "fp8 groups": (("fp8", (1, 64)), ("bf8", (1, 32)), E8M0),
}
TURNS = range(max(len(candidates.WHOLE_TILE_KERNELS), len(candidates.GROUPWISE_CONFIGS)))


def operands(backend, pairing, m, n, k):
    a, b, scale_dtype = PAIRINGS[pairing]
    return coded(backend, (m, k), a), coded(backend, (n, k), b, scale_dtype)


@pytest.mark.parametrize("pairing", PAIRINGS)
@pytest.mark.parametrize("target, pipeline", [("h100", "hopper"), ("a100", "portable")])
def test_each_is_planned_for_hopper(portable, pairing, target, pipeline):
    x, weight = operands(portable, pairing, 8, 64, 512)
    assert tw.plan(tw.linear, x, weight, target=target).pipeline == pipeline


@pytest.mark.parametrize("pairing", PAIRINGS)
@pytest.mark.parametrize("turn", TURNS)
def test_every_kernel(hopper, force, pairing, turn):  # noqa: F811
    """The kinds of kernel take turns, so that each tile config and pairing meets them all."""
    plan = tw.plan(tw.linear, *operands(hopper, pairing, 8, 64, 512))
    kernels = candidates.quantized_kernels(plan.work._launch.problem)[0]
    if turn >= len(kernels):
        pytest.skip("every kernel has had its turn")
    picks, kind = force(kernels[turn]), turn + list(PAIRINGS).index(pairing)
    for m, n, k in [(3, 208, 288), (333, 1008, 2336), (1100, 4208, 544)] * 3:
        x, weight = operands(hopper, pairing, m, n, k)
        expected, options = exact(values_of(x), values_of(weight)), {}
        if kind % 3 == 1:
            options = {"epilogue": torch.add, "aux": (hopper.integers(m, n),)}
            expected = expected + options["aux"][0]
        if kind % 3 == 2 and not kernels[turn][0].pingpong:
            options = {"gate": torch.sub, "schedule": tw.StreamK(11)}
            expected = torch.sub(*expected.chunk(2, -1))
        y = hopper.linear(x, tw.prepack(weight) if kind % 4 else weight, **options)
        assert torch.equal(y, expected.bfloat16()), (m, n, k, picks[-1])


def test_a_first_operand_of_4_bits(hopper):
    b, a = operands(hopper, "int4 with zeros by fp8", 72, 200, 640)
    assert torch.equal(
        hopper.gemm(tw.prepack(a), b.mT), exact(values_of(a), values_of(b)).bfloat16()
    )


@pytest.mark.parametrize("input, format", [("fp8", "int4"), ("int8", "int4"), ("fp8", "mxfp4")])
@pytest.mark.parametrize("zeros", [False, True])
def test_every_code_and_zero_point_reaches_the_product(kernels, input, format, zeros):
    """Row `i` holds the byte `i`, and its first group has the zero point `i` too."""
    bytes_ = torch.arange(256, dtype=torch.uint8, device=kernels.device)[:, None]
    zero = torch.cat([bytes_, bytes_ % 17], 1) if zeros else None
    scale = torch.ones(256, 2, device=kernels.device)
    if zeros and format == "mxfp4":
        pytest.skip("the Hopper kernels leave that to the others")
    weight = tw.Quantized(bytes_.repeat(1, 128), scale, block=(1, 128), format=format, zero=zero)
    x = coded(kernels, (5, 256), (input, (1, -1)))
    y = kernels.linear(x, tw.prepack(weight), out_dtype=F32)
    assert torch.equal(y.double(), exact(values_of(x), values_of(weight)))


def test_mxfp4_keeps_exponents_that_lie_far_apart(hopper):
    """Each input picks one weight. Only one over 26 binades below its neighbours is lost."""
    exponents = torch.tensor(
        [[127, 101, 126, 100], [3, 0, 1, 2], [240, 235, 220, 239], [9, 255, 9, 9]]
    )
    weight = coded(hopper, (4, 128), ("mxfp4", (1, 32)), E8M0)
    weight.scale.view(torch.uint8).copy_(exponents)
    eye = torch.eye(128, device="cuda").to(torch.float8_e4m3fn)
    x = tw.Quantized(eye, torch.ones(1, 1, device="cuda"), block=(-1, -1))
    expected = values_of(weight)
    expected[0, 96:], expected[3] = 0, torch.nan
    y = hopper.linear(x, tw.prepack(weight), out_dtype=F32)
    torch.testing.assert_close(y.double(), expected.T, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("k", [2**17 - 16, 2**17 + 16])
def test_int8_sums_never_overflow(hopper, k):
    data = torch.full((8, k), -128, dtype=torch.int8, device="cuda")
    x = tw.Quantized(data, torch.ones(8, 1, device="cuda"), block=(1, -1))
    assert (hopper.linear(x, x, out_dtype=F32, schedule=tw.DataParallel()) == 2**14 * k).all()


@pytest.mark.parametrize(
    "pairing", ["int8", "int4 with zeros by fp8", "mxfp4 by bf8", "fp8 groups"]
)
@pytest.mark.parametrize("tokens", [1, 450])
@pytest.mark.parametrize("turn", range(len(candidates.GROUPWISE_CONFIGS)))
def test_experts(hopper, monkeypatch, pairing, tokens, turn):
    """Each turn takes another of the kernels. Hidden values and their scales are exact."""
    mixture, options, picks = Mixture.on(hopper, monkeypatch), grouped.hopper_options, []
    rng, (a, b, scale_dtype) = random.Random(turn), PAIRINGS[pairing]

    def one_option(*problem):
        found = {}
        for option in options(*problem):
            found.setdefault((option.tiling.config, option.tiling.swap_ab), []).append(option)
        if turn >= len(found):
            pytest.skip("every kernel has had its turn")
        picks.append(rng.choice(list(found.values())[turn]))
        return picks[-1:]

    monkeypatch.setattr(grouped, "hopper_options", one_option)
    given = mixture.arguments(tokens, 4, 2, 1184, 384)
    given["topk_ids"] = given["topk_ids"] ** 2 % 6 - 1  # Two experts are idle.
    given["x"] = coded(hopper, (tokens, 1184), a)
    for name in ("gate_up", "down"):
        given[name] = tw.prepack(coded(hopper, given[name].shape, b, scale_dtype))
    largest = 127 if a[0] == "int8" else 7
    given["activation"] = lambda gate, up: (gate - up).sign() * largest
    given |= {"input_dtype": a[0], "hidden_scale": 1.0 if pairing == "mxfp4 by bf8" else None}
    expected = by_token(**given, rounding=torch.bfloat16).bfloat16()
    for _ in range(3):
        assert torch.equal(mixture.run(given), expected), picks[-2:]
