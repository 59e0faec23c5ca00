"""Values and sizes at which quantized kernels are known to go wrong."""

import math

import pytest
import torch
from calls import launching
from codes import FORMATS, values_of
from folders import LAYER, tiny
from mixtures import Mixture

import tilewright as tw


@pytest.mark.parametrize("format, block", [("fp8", (1, 128)), ("int4", (1, 32)), ("int8", (1, -1))])
def test_no_k_gives_the_bias_with_quantized_operands(portable, format, block):
    x, bias = portable.integers(5, 0), portable.integers(6)
    weight = tw.quantize(portable.integers(6, 0), format, block=block)
    for options in ({}, {"input_dtype": "fp8"}, {"input_dtype": "int8", "input_scale": 2.0}):
        assert torch.equal(portable.linear(x, weight, bias, **options), bias.expand(5, 6))


@pytest.mark.parametrize("input_dtype", [None, "fp8", "int8"])
@pytest.mark.parametrize("format", ["fp8", "int4"])
@pytest.mark.one_in(2)
def test_a_zero_expert_adds_zero_and_a_nan_token_spoils_only_itself(
    portable, monkeypatch, format, input_dtype
):
    mixture = Mixture.on(portable, monkeypatch)
    given = mixture.arguments(4, 2, 1, 64, 32) | {"input_dtype": input_dtype}
    given["topk_ids"][:, 0] = torch.tensor([0, 1, 1, 1])
    given["topk_weights"][:], given["x"][1] = 1, 0
    for name in ("gate_up", "down"):
        given[name][0] = 0
        given[name] = tw.quantize(given[name], format, block=(1, 32), symmetric=format == "fp8")
    clean = mixture.run(given)
    assert not clean[:2].any() and clean[2].any() and clean.isfinite().all()
    given["x"][3, 5] = math.nan
    spoiled = mixture.run(given)
    assert torch.equal(spoiled[:3], clean[:3]) and spoiled[3].isnan().all()


@pytest.mark.parametrize("scoring", ["softmax", "sigmoid"])
def test_a_padding_row_of_logits_changes_no_other_with_a_bias_and_groups(portable, scoring):
    logits, bias = portable.normal(6, 8), portable.normal(8)
    options = {"scoring": scoring, "bias": bias, "groups": 4, "top_groups": 2}
    clean = tw.route(logits, 3, **options)
    logits[1], logits[3], logits[5, ::2] = math.nan, -math.inf, math.inf
    with launching(portable):
        weights, ids = tw.route(logits, 3, **options)
    assert torch.equal(weights[::2], clean[0][::2]) and torch.equal(ids[::2], clean[1][::2])
    assert all(len({*row} & {*range(8)}) == 3 for row in ids.tolist())


@pytest.mark.parametrize("format", [format for format in FORMATS if format != "bf8"])
@pytest.mark.one_in(2)
def test_small_float16_weights_of_one_sign_survive_a_checkpoint(portable, tmp_path, format):
    """Their scales are below float16's range, and int4's zero points are 0 and 15."""
    model = tiny(dtype=torch.float16)
    weight = model.get_submodule(LAYER).weight.data.uniform_(5e-4, 1e-3)
    weight[::2] *= -1
    original = weight.double()
    made = tw.patch(model, weights=format, block=(1, 32)).get_submodule(LAYER).weight
    assert format != "int4" or made.zero.unique().tolist() == [0, 15]
    rounded = tw.quantize(weight, format, block=(1, 32), symmetric=format != "int4")
    assert (values_of(rounded) - original).abs().max() < (2.5e-4 if format == "mxfp4" else 4e-5)
    errors = [(values_of(q) - original).view(-1, 32).norm(dim=1) for q in (made, rounded)]
    assert (errors[0] <= errors[1] * 1.00001).all()  # A search may clip, but errs less in all.
    tw.save(model, tmp_path, strict=False)
    loaded = tw.load(tmp_path, device=portable.device).get_submodule(LAYER).weight
    identity = torch.eye(64, dtype=torch.float16, device=portable.device)
    y = portable.linear(identity, tw.prepack(loaded), out_dtype=torch.float32)
    assert torch.equal(y.T.cpu(), values_of(made).float())
