"""`tw.unpatch`."""

import copy
import json
import pickle
from functools import partial

import folders
import pytest
import torch
from codes import values_of
from tiny_models import assert_near, prompts, tiny

import tilewright as tw

pytestmark = pytest.mark.usefixtures("reference_only")
IDS = prompts(lengths=(7, 7))[0]
ACT_ORDER = folders.GPTQ | {"desc_act": True}


def outline(model):
    """All that tells two models apart, but for the values of their weights."""

    def module_of(m):
        hooks = {name: len(held) for name, held in vars(m).items() if name.startswith("_forward")}
        return type(m), sorted(vars(m)), hooks, getattr(m, "config", model.config) is model.config

    def parameter_of(p):
        return type(p), p.dtype, p.shape, p.stride(), p.untyped_storage().nbytes(), p.requires_grad

    return (
        {name: module_of(m) for name, m in model.named_modules()},
        {name: parameter_of(p) for name, p in model.named_parameters()},
        copy.deepcopy(vars(model.config)),
    )


@torch.no_grad()
@pytest.mark.parametrize("family", ["qwen2", "qwen3", "gpt2", "gemma2", "qwen3_moe", "gpt_oss"])
@pytest.mark.parametrize("format", [{}, {"weights": "int4", "activations": "int8"}])
def test_the_model_is_stock_again_and_can_be_patched_again(ran, family, format):
    model, stock = tiny(family), tiny(family)
    expected, before = outline(stock), dict(model.named_parameters())
    tw.patch(tw.patch(model, **format), merge=True)
    kept = {name for name, p in model.named_parameters() if p is before[name]}
    stock.load_state_dict({name: values_of(t) for name, t in model.state_dict().items()})
    assert tw.unpatch(tw.unpatch(model)) is model and outline(model) == expected
    assert kept == {name for name, p in model.named_parameters() if p is before[name]}
    assert torch.equal(model(IDS).logits, stock(IDS).logits) and not ran
    again, once = (tw.patch(one, **format, merge=True) for one in (model, stock))
    assert torch.equal(again(IDS).logits, once(IDS).logits) and ran


@torch.no_grad()
@pytest.mark.parametrize("copied", [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))])
@pytest.mark.parametrize("family", ["qwen2", "gpt2", "gpt_oss"])
@pytest.mark.parametrize("weights", [None, "int4"])
def test_a_copy_runs_and_is_unpatched_on_its_own(ran, copied, family, weights):
    model = tw.patch(tiny(family), weights=weights, merge=True)
    stock, twin, expected = outline(tiny(family)), copied(model), model(IDS).logits
    products = len(ran)
    assert_near(twin(IDS).logits, expected)
    for parameter in tw.unpatch(twin).parameters():
        parameter.zero_()
    assert outline(twin)[:2] == stock[:2]
    ran.clear()
    assert torch.equal(model(IDS).logits, expected) and len(ran) == products


@pytest.mark.parametrize(
    "family, config",
    [
        ("llama", folders.AWQ),
        ("gpt2", ACT_ORDER),
        ("mixtral", ACT_ORDER),
        ("qwen3_moe", ACT_ORDER),
        ("qwen3_moe", folders.GPTQ),
        ("deepseek_v3", folders.FP8),
    ],
)
def test_a_loaded_checkpoint_is_saved_as_a_stock_one(tmp_path, ran, family, config):
    expected = folders.write_quantized(tmp_path / "in", config, family)
    model = tw.unpatch(tw.load(tmp_path / "in", device="cpu", merge=True))
    assert list(map(type, model.modules())) == list(map(type, expected.modules()))
    assert model.config._experts_implementation == expected.config._experts_implementation
    folders.assert_same_logits(model, expected)
    model.save_pretrained(tmp_path / "out")
    assert "quantization_config" not in json.loads((tmp_path / "out/config.json").read_text())
    folders.assert_same_values(folders.stock(tmp_path / "out"), expected)
    assert not ran


@pytest.mark.parametrize("loads", [False, True])
def test_a_quantized_head_is_no_longer_tied(tmp_path, loads):
    (model := tiny("qwen3")).save_pretrained(tmp_path)
    quantized = partial(tw.load, tmp_path, device="cpu") if loads else partial(tw.patch, model)
    model = quantized(weights="int4", skip=())
    head = values_of(model.lm_head.weight).float()
    tw.unpatch(model).tie_weights()
    model.save_pretrained(tmp_path / "out")
    loaded = folders.stock(tmp_path / "out")
    assert not loaded.config.tie_word_embeddings and torch.equal(loaded.lm_head.weight, head)


@torch.no_grad()
def test_a_part_is_unpatched_alone(ran):
    model = tiny("mixtral", experts_implementation="batched_mm")
    stock, layers = outline(model), model.model.layers
    expected = tw.patch(model, weights="int8")(IDS).logits
    for layer, products in zip(layers, (5 + 1, 1), strict=True):
        ran.clear()
        tw.unpatch(layer)
        assert_near(model(IDS).logits, expected)
        assert len(ran) == products
        assert layer.mlp.experts.config._experts_implementation == "batched_mm"
    assert outline(tw.unpatch(model)) == stock


@torch.no_grad()
@pytest.mark.parametrize("options", [{}, {"weights": "int8", "skip": ()}])
def test_a_model_that_shares_the_config_stays_patched_and_tied(ran, options):
    first = tiny("mixtral", tie_word_embeddings=True)
    second = type(first)(first.config).eval()
    tw.patch(first, **options)
    expected = tw.patch(second, weights="int8")(IDS).logits
    tw.unpatch(first)
    assert torch.equal(second(IDS).logits, expected) and second.config.tie_word_embeddings
    ran.clear()
    first(IDS)
    assert not ran and first.config._experts_implementation != "tilewright"


def test_experts_that_stayed_stock_share_the_config_again():
    model = tiny("mixtral")
    model.model.layers[1].mlp.experts.act_fn = torch.nn.Softmax(-1)
    expected = outline(model)
    assert outline(tw.unpatch(tw.patch(tw.patch(model)))) == expected


def test_what_the_user_has_set_stays():
    model, calls = tiny("mixtral"), []
    layer = model.model.layers[0]
    layer.mlp.gate.forward = forward = partial(layer.mlp.gate.forward)
    tw.patch(model, weights="int8", merge=True).set_experts_implementation("eager")
    layer.self_attn.register_forward_hook(lambda *_: calls.append("hook"))
    model.model.embed_tokens.requires_grad_(False)
    tw.unpatch(model)(IDS)
    assert calls == ["hook"] and layer.mlp.gate.forward is forward
    assert model.config._experts_implementation == "eager"
    assert not layer.self_attn.o_proj.weight.requires_grad and model.model.norm.weight.requires_grad


@pytest.mark.parametrize("modes", [(True, True), (True, False), (False, True)])
def test_either_step_may_be_in_inference_mode(modes):
    with torch.inference_mode(modes[0]):
        model = tw.patch(tiny("gpt_oss"), weights="int8", skip="0.mlp", merge=True)
    with torch.inference_mode():
        expected = model(IDS).logits
    with torch.inference_mode(modes[1]):
        tw.unpatch(model)
    with torch.inference_mode():
        assert_near(model(IDS).logits, expected)


@torch.no_grad()
def test_our_own_modules_and_tied_codes():
    layers = [tw.nn.Linear(32, 32), tw.nn.Linear(32, 32), tw.nn.MoE(32, 16, 4, 2)]
    model, x = tw.patch(torch.nn.Sequential(*layers), weights="int4"), torch.randn(5, 32)
    model[1].weight = model[0].weight
    expected = model(x)
    assert_near(tw.unpatch(model)(x), expected)
    assert [type(layer) for layer in model] == [torch.nn.Linear, torch.nn.Linear, tw.nn.MoE]
    assert {type(p) for p in model.parameters()} == {torch.nn.Parameter}
    assert model[1].weight is model[0].weight


def test_it_wants_a_module():
    with pytest.raises(TypeError, match=r"model must be a torch\.nn\.Module, got str"):
        tw.unpatch("gpt2")
