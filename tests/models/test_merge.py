"""`tw.patch(merge=True)`."""

import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
import transformers
from codes import values_of
from tiny_models import assert_near, in_float64, prompts, tiny

import tilewright as tw

IDS = prompts()[0]
FORMATS = [{}, {"weights": "int4", "block": (1, 32)}, {"weights": "fp8", "block": (32, 32)}]
MERGED = 2 * 4 + 1  # products in a pass


def stored_bytes(model):
    parts = [p.parts[:3] if isinstance(p, tw.Quantized) else [p] for p in model.parameters()]
    storages = [t.untyped_storage() for some in parts for t in some if t is not None]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


@torch.no_grad()
@pytest.mark.parametrize("format", FORMATS)
def test_merging_keeps_names_values_and_memory(reference_only, ran, format):
    stock = tiny("qwen2")
    apart = tw.patch(copy.deepcopy(stock), **format)
    ours = tw.patch(copy.deepcopy(apart), merge=True)
    assert list(ours.state_dict()) == list(stock.state_dict())
    for got, wanted in zip(ours.parameters(), apart.parameters(), strict=True):
        assert type(got) is type(wanted) and torch.equal(values_of(got), values_of(wanted))
    assert stored_bytes(ours) == stored_bytes(apart)
    assert_near(ours(IDS).logits, in_float64(stock, apart)(IDS).logits)
    assert len(ran) == MERGED


@torch.no_grad()
@pytest.mark.parametrize("format", FORMATS)
def test_merged_layers_follow_their_parameters(reference_only, ran, format):
    ours, other = (
        tw.patch(tiny("qwen2"), **format, merge=True),
        tiny("qwen2", initializer_range=0.2),
    )
    expected = tw.patch(other, **format)(IDS).logits
    ours.load_state_dict(other.state_dict())
    assert_near((twin := copy.deepcopy(ours))(IDS).logits, expected)
    assert stored_bytes(twin) == stored_bytes(ours)
    for model in (ours, tw.patch(twin, merge=True)):
        ran.clear()
        assert_near(model(IDS).logits, expected)
        assert len(ran) == MERGED
    for model in (ours, other):
        model.model.layers[0].self_attn.k_proj.weight = torch.nn.Parameter(torch.eye(64))
    assert_near(ours(IDS).logits, other(IDS).logits)


def test_a_merged_model_can_be_quantized_saved_and_trained(reference_only, ran, tmp_path):
    stock = tiny("qwen2")
    ours, truth = tw.patch(copy.deepcopy(stock), merge=True), in_float64(stock)
    ours.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    torch.testing.assert_close(loaded.state_dict(), stock.state_dict(), rtol=0, atol=0)
    for model in (ours, truth):
        model(IDS, labels=IDS).loss.backward()
    for got, wanted in zip(ours.parameters(), truth.parameters(), strict=True):
        assert_near(got.grad, wanted.grad, 1e-4)
    ran.clear()
    with torch.inference_mode():
        logits = tw.patch(ours, weights="int8", merge=True)(IDS).logits
        assert len(ran) == MERGED
        assert_near(logits, in_float64(stock, ours)(IDS).logits)


@torch.no_grad()
def test_hooks_and_adapters_on_a_merged_layer_still_count(reference_only):
    ours, truth = tw.patch(tiny("llama"), merge=True), in_float64(tiny("llama"))
    for model in (ours, truth):
        layer = model.model.layers[0]
        layer.self_attn.k_proj.register_forward_pre_hook(lambda _, inputs: inputs[0].flip(-1))
        layer.mlp.up_proj = torch.nn.Sequential(layer.mlp.up_proj, torch.nn.Tanh())
    assert_near(ours(IDS).logits, truth(IDS).logits)


@torch.no_grad()
@pytest.mark.parametrize(
    "format, reason",
    [
        ({"weights": "int8", "skip": ["k_proj"]}, "they differ in format"),
        ({"weights": "fp8", "block": (-1, -1)}, "one scale spans all rows"),
        ({"weights": "fp8", "block": (48, 32)}, "want joins at the borders of (48, 32)"),
    ],
)
def test_what_cannot_be_merged_stays_apart_with_its_reason(reference_only, caplog, format, reason):
    ours = tw.patch(tiny("llama"), **format, merge=True)
    assert "self_attn (2 of them)" in caplog.messages[0] and reason in caplog.messages[0]
    assert_near(ours(IDS).logits, in_float64(tiny("llama"), ours)(IDS).logits)


class Gated(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.gate_proj, self.up_proj = torch.nn.Linear(16, 8), torch.nn.Linear(16, 8)

    def forward(self, x):
        return self.gate_proj(x) * self.up_proj(x)


@pytest.mark.parametrize(
    "copied", [lambda m: m, copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m))]
)
@torch.no_grad()
def test_a_dissolved_joint_leaves_nothing_behind(copied, reference_only, ran):
    original, x = tw.patch(Gated(), merge=True), torch.randn(3, 16)
    model, expected = copied(original), original(x)
    model.up_proj.joint.dissolve()
    assert model.gate_proj.joint is None and model.up_proj.joint is None
    assert not (model._forward_pre_hooks or model._forward_hooks)
    assert not model._forward_hooks_always_called
    torch.testing.assert_close(model(x), expected)
    assert len(ran) == 1 + 2
    original(x)
    assert len(ran) == 3 + (2 if model is original else 1)


@torch.no_grad()
def test_merged_layers_compile_as_one_graph(reference_only, monkeypatch):
    model, x = tw.patch(Gated(), merge=True), torch.randn(3, 16)
    expected = model(x)
    # With PyTorch's product in place of ours, only the joint could break the graph.
    monkeypatch.setattr("tilewright.nn.linear.linear", lambda *args, **_: F.linear(*args))
    compiled = torch.compile(model, fullgraph=True, backend="eager")
    torch.testing.assert_close(compiled(x), expected)
