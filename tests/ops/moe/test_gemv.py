"""Experts whose pairs are not sorted, as Hopper's matrices times vectors."""

import math
from functools import partial

import pytest
import torch
from codes import coded
from drawing import FLOATS, Draws, examples, guarded, poisoned
from hypothesis import note
from mixtures import Mixture, by_token, ids_among, options_for

import tilewright as tw
from tilewright.ops.gemm.plan import grouped
from tilewright.ops.gemm.plan.hopper import gemv_choice
from tilewright.ops.moe.api import Options, Tensors, run
from tilewright.runtime.triton.program import Program


@pytest.fixture
def mixture(hopper, monkeypatch):
    monkeypatch.setattr(gemv_choice, "SPARE_US", math.inf)
    return Mixture.on(hopper, monkeypatch)


@pytest.fixture
def launched(monkeypatch):
    """The names of the kernels that have run, apart from those with tiles."""
    names, launch = [], Program.launch

    def spy(self, *args):
        names.append(self.kernel.fn.__name__.split("_")[-1])
        launch(self, *args)

    monkeypatch.setattr(Program, "launch", spy)
    return names


def among_poison(t):
    """A copy with NaN before and after each row."""
    if isinstance(t, tw.Quantized):
        return tw.Quantized.of(t.parts.each(among_poison), t.dtype)
    wider = torch.empty((*t.shape[:-1], t.shape[-1] + 16), device="meta")
    return poisoned(t.shape, wider.stride(), t).copy_(t)


@pytest.mark.parametrize(
    "tokens, count, top_k, hidden, inner",
    [
        (1, 1, 1, 8, 8),
        (1, 8, 2, 4104, 1064),
        (5, 96, 6, 264, 72),
        (1, 12, 10, 1032, 520),
        (1, 4, 16, 136, 24),
        (5, 70, 1, 9000, 40),
    ],
)
def test_a_layer_is_two_launches(mixture, launched, tokens, count, top_k, hidden, inner):
    given = mixture.arguments(tokens, count, top_k, hidden, inner)
    given |= {name: among_poison(given[name]) for name in ("x", "gate_up", "down")}
    with guarded():
        mixture.check_exact(given)
    assert launched == ["gemv"] * 2


@pytest.mark.parametrize("top_k, inner", [(1, 4112), (3, 1040), (16, 112)])
@pytest.mark.parametrize("input_dtype", [None, "fp8"])
@pytest.mark.parametrize("turn", range(5))
def test_every_tiling(mixture, launched, monkeypatch, top_k, inner, input_dtype, turn):
    given, tilings = mixture.arguments(1, 4, top_k, 4240, inner), gemv_choice.tilings
    given["x"] = given["x"].sign()
    if input_dtype:  # The scales of both inputs are powers of two, so that ties round alike.
        for name in ("gate_up", "down"):
            given[name] = coded(mixture.backend, given[name].shape, ("fp8", (128, 128)))
        given["x"][:, ::128], given["input_dtype"] = 7, input_dtype
    given["activation"] = lambda gate, up: (gate - up).clamp(-14, 14)
    expected = by_token(**given, rounding=torch.bfloat16).bfloat16()

    def only(index, product):
        every = [*tilings(product)]
        return [every[index % len(every)]]

    for index in (turn, -1 - turn):
        monkeypatch.setattr(gemv_choice, "tilings", partial(only, index))
        assert torch.equal(mixture.run(given), expected) and launched[-2:] == ["gemv"] * 2


def test_more_than_16_experts_for_a_token_are_added_up_afterwards(mixture, launched):
    mixture.check_exact(mixture.arguments(1, 20, 17, 136, 72))
    assert launched == ["gemv", "gemv", "combine"]


@pytest.mark.parametrize("input_dtype", [None, "fp8"])
def test_a_pair_without_an_expert_adds_nothing_even_of_nan(mixture, launched, input_dtype):
    given = mixture.arguments(2, 64, 3, 256, 128) | {"input_dtype": input_dtype}
    given["topk_ids"][:] = torch.tensor([[-1, 64, -1], [5, 64, 7]])
    given["x"][0] = given["topk_weights"][:, 1] = torch.nan
    for name in ("gate_up", "down"):
        given[name] = coded(mixture.backend, given[name].shape, ("fp8", (128, 128)))
        given[name].scale[0] = torch.nan
    y = mixture.run(given)
    assert launched == ["gemv"] * 2 and not y[0].any() and y[1].any() and y.isfinite().all()


@pytest.mark.parametrize(
    "block, scale_dtype, inner",
    [
        ((128, 128), torch.float32, 384),
        ((128, 128), torch.bfloat16, 208),
        ((1, 32), torch.float8_e8m0fnu, 80),
        ((5, 64), torch.float8_e4m3fn, 144),
        ((1, -1), torch.float16, 1040),
        ((-1, -1), torch.float32, 16),
    ],
    ids=str,
)
def test_fp8_weights(mixture, launched, block, scale_dtype, inner):
    given = mixture.arguments(1, 4, 3, 2064, inner)
    for name in ("gate_up", "down"):
        weight = coded(mixture.backend, given[name].shape, ("fp8", block), scale_dtype)
        given[name] = among_poison(weight)
    with guarded():
        mixture.check_exact(given)
    assert launched == ["gemv"] * 2


NIBBLES = {
    "int4": (torch.bfloat16, ("int4", (1, 128)), torch.bfloat16),
    "int4 rows with zeros": (torch.float16, ("int4", (1, -1), torch.uint8), torch.float32),
    "int4 with zeros": (torch.bfloat16, ("int4", (1, 64), torch.float16), torch.float32),
    "mxfp4": (torch.bfloat16, ("mxfp4", (1, 32)), torch.float8_e8m0fnu),
    "mxfp4 in float16": (torch.float16, ("mxfp4", (1, 32)), torch.float8_e8m0fnu),
}


@pytest.mark.parametrize("weights", NIBBLES)
@pytest.mark.parametrize("top_k, inner", [(1, 4128), (3, 160)])
@pytest.mark.parametrize("turn", range(3))
def test_4_bit_weights(mixture, launched, monkeypatch, weights, top_k, inner, turn):
    given, tilings = mixture.arguments(1, 4, top_k, 2080, inner), gemv_choice.tilings
    dtype, kind, scale_dtype = NIBBLES[weights]
    given["x"], given["gate_up_bias"] = given["x"].to(dtype), mixture.backend.integers(4, 2 * inner)
    given["activation"] = lambda gate, up: (gate - up).clamp(-3, 3)
    for name in ("gate_up", "down"):
        given[name] = tw.prepack(coded(mixture.backend, given[name].shape, kind, scale_dtype))
    monkeypatch.setattr(gemv_choice, "tilings", lambda x: [[*tilings(x)][(0, 1, -1)[turn]]])
    with guarded():
        mixture.check_exact(given)
    assert launched == ["gemv"] * 2


@pytest.mark.parametrize("odd", [0.0, 1e-30, 3e38, torch.inf, torch.nan])
def test_inputs_get_the_codes_and_scales_of_quantize(mixture, launched, odd):
    """Both weights pass each value on, so the result is the input after two roundings."""
    size, device = 1168, mixture.backend.device
    x = mixture.backend.normal(1, size) * 2 ** mixture.backend.integers(1, size)
    x[0, 128:256] *= odd if odd < 1 else 1
    x[0, 130] = odd
    eye = torch.eye(size, device=device)[None].to(torch.float8_e4m3fn)
    eye = tw.Quantized(eye, torch.ones(1, 10, 10, device=device), block=(128, 128))
    given = mixture.arguments(1, 1, 1, size, size, gated=False) | {"input_dtype": "fp8"}
    given |= {"x": x, "gate_up": eye, "down": eye, "activation": lambda up: up}
    given["topk_weights"][:] = 1
    y = mixture.run(given)
    assert launched == ["gemv"] * 2
    expected = by_token(**given, rounding=y.dtype).to(y.dtype)
    torch.testing.assert_close(y, expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(
    "kind", [None, ("fp8", (128, 128)), ("fp8", (1, 128)), ("mxfp4", (1, 32))], ids=str
)
def test_gate_rows_and_up_rows_may_alternate(mixture, launched, kind):
    given = mixture.arguments(1, 4, 2, 256, 208 if kind and kind[0] == "mxfp4" else 200)
    if kind:
        given["gate_up"] = tw.prepack(coded(mixture.backend, given["gate_up"].shape, kind))
    given["gate_up_bias"] = mixture.backend.integers(*given["gate_up"].shape[:2])
    tensors = Tensors(**{name: t for name, t in given.items() if name in Tensors._fields})
    y = run(tensors, Options(given["activation"], interleaved=True))
    assert launched == ["gemv"] * 2
    for name in ("gate_up", "gate_up_bias"):
        rows = given[name].dequantize() if name == "gate_up" and kind else given[name]
        given[name] = torch.cat([rows[:, ::2], rows[:, 1::2]], 1)
    assert torch.equal(y, by_token(**given, rounding=y.dtype).to(y.dtype))


@examples(20)
def test_any_options_are_exact(hopper, rng):
    draws, dtype = Draws(rng, hopper), rng.choice(FLOATS[:2])
    tokens, top_k = draws.size(3), draws.size(18)
    count = draws.size(7) + 16 * top_k * (tokens - 1)
    sizes = tokens, count, top_k, 16 * draws.size(70), 16 * draws.size(20)
    with pytest.MonkeyPatch.context() as patches:
        mixture = Mixture.on(hopper, patches)
        patches.setattr(gemv_choice, "SPARE_US", math.inf)
        patches.delattr(grouped, "hopper_options")
        given = mixture.arguments(*sizes, gated=draws.flag())
        given |= {name: given[name].to(dtype).sign() / 4 for name in ("x", "gate_up", "down")}
        given["topk_ids"] = ids_among(draws, count, tokens, top_k)
        given["topk_weights"] = given["topk_weights"].to(draws.pick(*FLOATS))
        options = options_for(draws, given["x"], given["gate_up"], given["down"])
        given |= {name: draws.placed(t) for name, t in options.items() if name != "expert_map"}
        given["weight_on_input"] = draws.flag()
        note(f"{sizes} with {[*given]}, on the input: {given['weight_on_input']}")
        with guarded(given.get("out")):
            y = mixture.run(given)
    assert torch.equal(y, by_token(**given, rounding=dtype).to(y.dtype))
