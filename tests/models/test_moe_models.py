"""`tw.patch` on expert layers, beside transformers' own modules in float64."""

import copy
import io

import pytest
import torch
import transformers
from codes import values_of
from conftest import Backend
from mixtures import Mixture
from transformers.integrations import moe

import tilewright as tw
from tilewright.ops.moe.op import Moe

SIZES = {"vocab_size": 64, "hidden_size": 64, "intermediate_size": 32, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "num_experts_per_tok": 2}
FAMILIES = {
    "mixtral": {"num_local_experts": 4},
    "qwen3_moe": {"num_experts": 4, "moe_intermediate_size": 32, "head_dim": 32},
    "deepseek_v3": {"n_routed_experts": 4, "moe_intermediate_size": 32, "n_group": 2}
    | {"topk_group": 1, "first_k_dense_replace": 0, "q_lora_rank": 32, "kv_lora_rank": 32}
    | {"qk_rope_head_dim": 16, "qk_nope_head_dim": 16, "v_head_dim": 32},
    "gpt_oss": {"num_local_experts": 4, "head_dim": 32},
}
families = pytest.mark.parametrize("family", FAMILIES)
layouts = pytest.mark.parametrize("family", ["mixtral", "gpt_oss"])
IDS = torch.arange(21)[None] * 3


def tiny(family, device="cpu", dtype=torch.float32, **changes):
    """Its weights are large enough to reach gpt-oss's clamps, and no bias is zero."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SIZES | FAMILIES[family] | changes)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    for name, parameter in model.named_parameters():
        if ".mlp." in name:
            parameter.data.normal_(0, 0.5)
    return model.eval().to(device, dtype)


def experts_of(model, layer=0):
    return model.model.layers[layer].mlp.experts


def in_float64(stock, patched=None):
    """With the values of `patched`, whatever their format."""
    model = copy.deepcopy(stock).double()
    model.load_state_dict({k: values_of(t) for k, t in (patched or stock).state_dict().items()})
    model.set_experts_implementation("eager")
    return model


def routed(backend, dtype):
    ids = backend.normal(21, 4, dtype=torch.float32).topk(2).indices
    return backend.normal(21, 64, dtype=dtype), ids, backend.normal(21, 2, dtype=dtype)


def doubled(inputs):
    return [t.detach().double() if t.is_floating_point() else t for t in inputs]


def assert_near(got, expected, bound):
    assert got.shape == expected.shape and (got - expected).norm() < bound * expected.norm()


@pytest.fixture
def fusions(monkeypatch):
    """The key of each `fused_moe` so far."""
    log, of = [], Moe.of
    monkeypatch.setattr(Moe, "of", lambda *key: log.append(key) or of(*key))
    return log


@torch.no_grad()
@pytest.mark.parametrize(
    "family, weights",
    [*((f, None) for f in FAMILIES), ("mixtral", "int4"), ("gpt_oss", "mxfp4")],
)
@pytest.mark.one_in(2)
def test_experts_agree_with_their_own_module(backend, monkeypatch, request, family, weights):
    Mixture.on(backend, monkeypatch)
    fusions = request.getfixturevalue("fusions")
    stock, inputs = tiny(family, backend.device, torch.bfloat16), routed(backend, torch.bfloat16)
    ours = tw.patch(copy.deepcopy(stock), weights=weights)
    assert getattr(experts_of(ours).down_proj, "format", None) == weights
    y = experts_of(ours)(*inputs)
    assert backend.ran == [backend.name] * (0 if backend.name == "reference" else 2)
    assert len(fusions) == 1
    assert_near(y, experts_of(in_float64(stock, ours))(*doubled(inputs)), 2**-7)


@torch.no_grad()
@families
def test_the_logits_are_the_stock_ones(portable, fusions, family):
    stock, ids = tiny(family, portable.device), IDS.to(portable.device)
    logits = tw.patch(copy.deepcopy(stock))(ids).logits
    assert len(fusions) == 1 and set(portable.ran) == {portable.name}
    assert_near(logits, in_float64(stock)(ids).logits, 1e-5)


@torch.no_grad()
@families
def test_a_router_multiplies_on_our_kernel_and_chooses_as_before(portable, family):
    stock, x = tiny(family, portable.device), portable.normal(21, 64, dtype=torch.float32)
    ours = copy.deepcopy(tw.patch(tw.patch(copy.deepcopy(stock)), weights="int8"))
    name = f"model.layers.0.mlp.{'router' if family == 'gpt_oss' else 'gate'}"
    logits, weights, ids = ours.get_submodule(name)(x)
    expected = in_float64(stock).get_submodule(name)(x.double())
    assert portable.ran == [portable.name] and torch.equal(ids, expected[2])
    assert_near(logits, expected[0], 1e-6)
    assert_near(weights, expected[1], 1e-5)


@torch.no_grad()
@layouts
def test_torch_compile_takes_experts_whole(reference_only, fusions, family):
    model = tw.patch(tiny(family), weights="int8")
    block, x = model.model.layers[0].mlp, torch.randn(1, 5, 64)
    compiled = torch.compile(block, fullgraph=True, backend="eager")
    torch.testing.assert_close(compiled(x), block(x), rtol=0, atol=0)
    assert len(fusions) == 2


@families
def test_generate_gives_the_stock_tokens(reference_only, fusions, family):
    model, options = tiny(family), {"min_new_tokens": 4, "max_new_tokens": 4, "do_sample": False}
    expected = model.generate(IDS, **options)
    assert torch.equal(tw.patch(model).generate(IDS, **options), expected) and len(fusions) == 4


@torch.no_grad()
@families
def test_formats_and_skip_reach_the_experts_and_spare_the_routers(reference_only, fusions, family):
    stock = tiny(family, num_hidden_layers=2)
    options = {"weights": "int8", "activations": "int8", "block": (1, 32), "skip": "1.mlp.experts"}
    ours = tw.patch(copy.deepcopy(stock), **options)
    coded = {name for name, p in ours.named_parameters() if isinstance(p, tw.Quantized)}
    assert {name for name in coded if ".experts." in name} == {
        f"model.layers.0.mlp.experts.{name}_proj" for name in ("gate_up", "down")
    }
    assert not any(".gate." in name or ".router." in name for name in coded)
    assert ours(IDS).logits.isfinite().all()
    assert [Moe(*key).layer.blocks for key in fusions] == [[(1, 32)] * 2, [None] * 2]
    assert [Moe(*key).key.input_dtype for key in fusions] == ["int8", None]
    inputs = routed(Backend("reference", "cpu"), torch.float32)
    expected = experts_of(in_float64(stock, ours))(*doubled(inputs))
    # Two roundings to int8, each of about 2^-7.5 of a row.
    assert 2**-9 < (experts_of(ours)(*inputs) - expected).norm() / expected.norm() < 2**-6


def test_gpt_oss_changes_only_its_strides(tmp_path):
    model = tiny("gpt_oss")
    before, values = dict(model.named_parameters()), copy.deepcopy(model.state_dict())
    layer = experts_of(tw.patch(model))
    assert layer.gate_up_proj.mT.is_contiguous() and layer.down_proj.mT.is_contiguous()
    assert all(p is before[name] for name, p in model.named_parameters())
    model.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert loaded.config._experts_implementation != model.config._experts_implementation
    for state in (model.state_dict(), loaded.state_dict()):
        torch.testing.assert_close(state, values, rtol=0, atol=0)


@families
@pytest.mark.parametrize("weights", [None, "int4"])
def test_a_patched_model_trains(reference_only, family, weights):
    stock = tiny(family)
    ours = tw.patch(copy.deepcopy(stock), weights=weights)
    truth = in_float64(stock, ours)
    for model in (ours, truth):
        model(IDS, labels=IDS).loss.backward()
    assert (experts_of(ours).down_proj.grad is None) == bool(weights)
    for got, wanted in zip(ours.parameters(), truth.parameters(), strict=True):
        if not isinstance(got, tw.Quantized):
            assert_near(got.grad, wanted.grad, 1e-4)


@layouts
@pytest.mark.parametrize("weights", [None, "int4"])
@pytest.mark.one_in(2)
def test_experts_pass_gradients_to_their_inputs(portable, family, weights):
    stock, inputs = tiny(family, portable.device), routed(portable, torch.float32)
    ours, doubles = tw.patch(copy.deepcopy(stock), weights=weights), doubled(inputs)
    upstream = portable.normal(21, 64)
    for model, (x, ids, by) in ((ours, inputs), (in_float64(stock, ours), doubles)):
        y = experts_of(model)(x.requires_grad_(), ids, by.requires_grad_())
        y.backward(upstream.to(y.dtype))
    assert set(portable.ran) == {portable.name}
    for place in (0, 2):
        assert_near(inputs[place].grad, doubles[place].grad, 1e-5)


def test_a_slot_for_another_rank_adds_nothing_to_a_gradient(reference_only):
    layer = experts_of(tw.patch(tiny("mixtral"), weights="int8"))
    x, ids, weights = torch.randn(2, 64), torch.tensor([[4, 1], [4, 4]]), torch.ones(2, 2)
    expected = layer(x, ids, weights)
    y = layer(x.requires_grad_(), ids, weights.requires_grad_())
    y.sum().backward()
    assert_near(y, expected, 1e-6)
    assert torch.equal(weights.grad != 0, ids == 1) and x.grad[0].all() and not x.grad[1].any()


def normalizing(layer):
    layer.act_fn = torch.nn.Softmax(-1)


def splitting_otherwise(layer):
    layer._apply_gate = lambda both: both[..., ::2] * both[..., 1::2]


def with_a_norm(layer):
    layer.has_post_expert_norm, layer._apply_post_expert_norm = True, lambda y, ids: y.tanh()


@torch.no_grad()
@pytest.mark.parametrize("change", [normalizing, splitting_otherwise, with_a_norm])
def test_experts_that_cannot_be_fused_stay_stock(reference_only, fusions, change):
    model = tiny("mixtral", num_hidden_layers=2)
    change(layer := experts_of(model, 1))
    implementation = layer.config._experts_implementation
    inputs = (torch.randn(3, 64), torch.tensor([[0, 1], [2, 3], [1, 2]]), torch.rand(3, 2))
    expected = layer(*inputs)
    tw.patch(model, weights="int8")(IDS)
    assert torch.equal(layer(*inputs), expected) and len(fusions) == 1
    assert layer.config._experts_implementation == implementation


@torch.no_grad()
def test_experts_without_a_gate(reference_only, fusions):
    @moe.use_experts_implementation(has_gate=False)
    class Experts(torch.nn.Module):
        def __init__(self, config):
            super().__init__()
            self.num_experts, self.act_fn = 3, torch.nn.Mish()
            self.up_proj, self.down_proj = map(torch.nn.Parameter, torch.randn(2, 3, 8, 8))

    layer = Experts(transformers.PretrainedConfig(experts_implementation="batched_mm"))
    inputs = (torch.randn(2, 8), torch.tensor([[0, 1], [2, 0]]), torch.rand(2, 2))
    expected = copy.deepcopy(layer).double()(*doubled(inputs))
    assert_near(tw.patch(layer)(*inputs), expected, 1e-5)
    assert len(fusions) == 1


@torch.no_grad()
def test_only_what_is_patched_changes(reference_only, fusions):
    model = tiny("mixtral", num_hidden_layers=2)
    expected, sibling = model(IDS).logits, type(model)(model.config).eval()
    sibling.load_state_dict(model.state_dict())
    tw.patch(model.model.layers[0])
    assert_near(model(IDS).logits, expected, 1e-5)
    assert len(fusions) == 1
    tw.patch(model)
    for one in (model, sibling):
        assert_near(one(IDS).logits, expected, 1e-5)
        assert len(fusions) == 3


@layouts
def test_a_model_can_be_patched_again_copied_and_pickled(reference_only, fusions, family):
    model, file = tw.patch(tw.patch(tiny(family))), io.BytesIO()
    assert model(IDS).logits.requires_grad and not fusions
    torch.save(tw.patch(model, weights="int4"), file)
    copies = (copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False))
    with torch.inference_mode():
        assert all(torch.equal(one(IDS).logits, model(IDS).logits) for one in copies)
    assert len(fusions) == 4


def test_experts_that_cannot_be_quantized_leave_the_model_as_it_was():
    model = tiny("gpt_oss", intermediate_size=33)
    before = repr(model), model.config._experts_implementation
    with pytest.raises(ValueError, match=r"mlp\.experts cannot be quantized, so put it in skip"):
        tw.patch(model, weights="int4")
    assert (repr(model), model.config._experts_implementation) == before
    assert all(type(p) is torch.nn.Parameter and p.is_contiguous() for p in model.parameters())
