"""A patched model's gradients, beside the stock model's in float64."""

import copy

import folders
import pytest
import torch
from tiny_models import DEVICE, assert_near, in_float64, prompts, tiny

import tilewright as tw

NO_DROPOUT = {"attn_pdrop": 0.0, "embd_pdrop": 0.0, "resid_pdrop": 0.0}
# Newer transformers have renamed it.
pytestmark = pytest.mark.filterwarnings("ignore:.gradient_checkpointing_enable:FutureWarning")
formats = pytest.mark.parametrize("weights", [None, "int4"])


def gradients(model, side="left", reentrant=None, autocast=False):
    """Of the parameters that train. `reentrant`, if given, is the kind of checkpointing."""
    ids, mask = (t.flip(1) if side == "right" else t for t in prompts(model.device, (4, 7)))
    if reentrant is not None:
        model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    labels = ids.where((mask * mask.roll(1, 1)).bool(), -100)  # No padding predicts a token.
    with torch.autocast(model.device.type, torch.bfloat16, enabled=autocast):
        loss = model.train()(ids, attention_mask=mask, labels=labels, use_cache=False).loss
    loss.backward()
    return {name: p.grad for name, p in model.named_parameters() if p.requires_grad}


def assert_same_gradients(got, expected):
    assert got
    for name, gradient in got.items():
        assert_near(gradient, expected[name])


def assert_as_accurate(got, stock, exact):
    ours, theirs = (
        sum((one[name] - exact[name]).norm() / exact[name].norm() for name in got)
        for one in (got, stock)
    )
    assert ours < 1.5 * theirs


@formats
@pytest.mark.parametrize("reentrant", [None, False, True])
@pytest.mark.parametrize(
    "family, side",
    [
        ("llama", "left"),
        ("qwen3", "right"),
        ("gemma2", "right"),
        ("gpt2", "left"),
        ("qwen3_moe", "right"),
        ("gpt_oss", "left"),
    ],
)
def test_padded_batches_and_checkpointing(reference_only, family, side, reentrant, weights):
    stock = tiny(family, **NO_DROPOUT)
    ours = tw.patch(copy.deepcopy(stock), weights=weights, merge=True)
    got, expected = gradients(ours, side, reentrant), gradients(in_float64(stock, ours), side)
    assert list(got) == [name for name, p in ours.named_parameters() if type(p) is not tw.Quantized]
    assert_same_gradients(got, expected)


@formats
@pytest.mark.parametrize("reentrant", [None, False, True])
@pytest.mark.parametrize("family", ["llama", "mixtral", "gpt_oss"])
def test_autocast_costs_no_more_than_in_the_stock_model(reference_only, family, reentrant, weights):
    stock = tiny(family, num_experts_per_tok=4)  # All of them, so that rounding changes no choice.
    ours = tw.patch(copy.deepcopy(stock), weights=weights, merge=True)
    stock.load_state_dict(ours.state_dict())
    exact, theirs = gradients(in_float64(stock)), gradients(stock, autocast=True)
    got = gradients(ours, reentrant=reentrant, autocast=True)
    assert {t.dtype for t in got.values()} == {torch.float32}
    assert_as_accurate(got, theirs, exact)


@formats
@pytest.mark.parametrize("family", ["llama", "gpt_oss"])
def test_bfloat16_costs_no_more_than_in_the_stock_model(reference_only, family, weights):
    """On the GPU's kernels, if there is one."""
    stock = tiny(family, DEVICE, torch.bfloat16, num_experts_per_tok=4)
    ours = tw.patch(copy.deepcopy(stock), weights=weights, merge=True)
    exact = gradients(in_float64(stock, ours))
    stock.load_state_dict(ours.state_dict())
    assert_as_accurate(gradients(ours), gradients(stock), exact)


@formats
@pytest.mark.one_in(2)
def test_the_kernels_give_the_gradients(portable, weights):
    stock = tiny("mixtral", portable.device, num_hidden_layers=1)
    ours = tw.patch(copy.deepcopy(stock), weights=weights)
    assert_same_gradients(gradients(ours), gradients(in_float64(stock, ours)))
    assert set(portable.ran) == {portable.name}


@pytest.mark.parametrize("trained", ["sinks", "v_proj", "router", "down_proj_bias"])
def test_a_parameter_that_trains_alone_gets_its_gradient(reference_only, trained):
    stock = tiny("gpt_oss")
    ours = tw.patch(copy.deepcopy(stock), weights="int8", skip="v_proj", merge=True)
    expected = gradients(in_float64(stock, ours))
    for name, parameter in ours.named_parameters():
        parameter.requires_grad_(trained in name)
    assert_same_gradients(gradients(ours), expected)


def test_experts_with_their_own_act_order(reference_only, tmp_path):
    stock = folders.write_quantized(tmp_path, folders.GPTQ | {"desc_act": True}, "mixtral")
    assert_same_gradients(gradients(tw.load(tmp_path, device="cpu")), gradients(in_float64(stock)))


def test_merged_layers_see_an_optimizer_step(reference_only, ran):
    stock, ids = tiny("qwen2"), prompts(lengths=(7,))[0]
    ours, truth = tw.patch(copy.deepcopy(stock), merge=True), in_float64(stock)
    for model in (ours, truth):
        gradients(model)
        torch.optim.SGD(model.parameters(), lr=0.1).step()
    ran.clear()
    with torch.no_grad():
        assert_near(ours.eval()(ids).logits, truth.eval()(ids).logits)
    assert len(ran) == 2 * 4 + 1


@pytest.mark.parametrize("skip", ["experts", "self_attn"])
def test_gradients_pass_straight_through_quantized_activations(reference_only, skip):
    stock = tiny("mixtral", num_experts_per_tok=4)  # All, so that rounding changes no choice.
    options = {"weights": "int8", "activations": "int8", "skip": (skip, "lm_head")}
    ours = tw.patch(copy.deepcopy(stock), **options)
    got, exact = gradients(ours), gradients(in_float64(stock, ours))
    errors = [(got[name] - exact[name]).norm() / exact[name].norm() for name in got]
    assert 1e-3 < max(errors) < 0.1  # Each input is off by about 1%.
