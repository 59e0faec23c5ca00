"""Experts whose tokens come quantized already."""

import pytest
import torch
from codes import coded
from mixtures import Mixture, by_token

import tilewright as tw


def arguments_of(mixture, tokens, x, weights):
    given = mixture.arguments(tokens, 3, 2, 160, 32)
    for name, kind in (("x", x), ("gate_up", weights), ("down", weights)):
        given[name] = coded(mixture.backend, given[name].shape, kind)
    return given | {"activation": lambda gate, up: (gate - up).sign() * 7}


@pytest.mark.parametrize(
    "x, weights, input_dtype",
    [
        (("fp8", (1, 128)), ("fp8", (32, 128)), "fp8"),
        (("bf8", (-1, -1)), ("fp8", (1, -1)), "bf8"),
        (("int8", (1, -1)), ("int4", (1, 32)), None),
        (("fp8", (2, 32)), ("int8", (1, -1)), None),
    ],
    ids=str,
)
@pytest.mark.parametrize("tokens", [1, 9])
@pytest.mark.one_in(2)
def test_codes_go_straight_into_the_first_product(
    portable, monkeypatch, x, weights, input_dtype, tokens
):
    mixture = Mixture.on(portable, monkeypatch)
    mixture.check_exact(arguments_of(mixture, tokens, x, weights) | {"input_dtype": input_dtype})


@pytest.mark.parametrize("weights", [("fp8", (1, -1)), torch.bfloat16], ids=str)
def test_factors_apply_to_their_values(portable, monkeypatch, weights):
    mixture = Mixture.on(portable, monkeypatch)
    given = arguments_of(mixture, 5, ("fp8", (1, -1)), weights)
    mixture.check_exact(given)
    mixture.check_exact(
        given | {"weight_on_input": True, "input_smooth": portable.integers(3, 160)}
    )


def test_plain_tokens_may_be_quantized_to_bf8(backend, monkeypatch):
    mixture = Mixture.on(backend, monkeypatch)
    given = arguments_of(mixture, 9, torch.bfloat16, ("fp8", (1, -1))) | {"input_dtype": "bf8"}
    given["x"][:, 0] = 7  # So its scale is a power of two.
    mixture.check_exact(given)


def test_it_compiles_whole_and_keeps_to_batch_invariance(backend, monkeypatch):
    given = arguments_of(Mixture.on(backend, monkeypatch), 4, ("fp8", (1, -1)), ("fp8", (1, -1)))
    expected = by_token(**given, rounding=torch.bfloat16).bfloat16()
    compiled = torch.compile(lambda: tw.fused_moe(**given), fullgraph=True, backend="aot_eager")
    with tw.batch_invariant():
        assert torch.equal(tw.fused_moe(**given), expected)
    assert torch.equal(compiled(), expected)


def test_they_take_no_second_scale(portable, monkeypatch):
    given = arguments_of(Mixture(portable), 4, ("fp8", (1, -1)), ("fp8", (1, -1)))
    with pytest.raises(ValueError, match="input_scale is given with a Quantized x"):
        tw.fused_moe(**given, input_dtype="fp8", input_scale=1.0)
