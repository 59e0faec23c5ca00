"""`tw.nn.Linear` and `tw.patch`, on real models too."""

import copy

import accelerate
import families
import pytest
import torch
import transformers
from conftest import GPU, needs_gpu, needs_triton
from tiny_models import assert_near, tiny

import tilewright as tw

REAL_MODEL = "EleutherAI/pythia-14m"
TEXT = "The capital of France is Paris, and the capital of Italy is"
DEVICE = "cuda" if GPU else "cpu"


def test_the_module_is_a_linear(portable):
    layer = tw.nn.Linear(40, 24, device=portable.device)
    x = portable.normal(3, 5, 40, dtype=torch.float32)
    expected = x.double() @ layer.weight.double().T + layer.bias
    torch.testing.assert_close(layer(x).double(), expected, rtol=0, atol=1e-5)
    assert isinstance(layer, torch.nn.Linear) and portable.ran == [portable.name]


def test_patch_keeps_names_ties_and_subclasses():
    class Doubling(torch.nn.Linear):
        def forward(self, x):
            return 2 * super().forward(x)

    model = torch.nn.Sequential(torch.nn.Linear(4, 4), torch.nn.Linear(4, 4), Doubling(4, 4))
    model[1].weight = model[0].weight
    before = dict(model.named_parameters())
    assert tw.patch(model) is model
    assert [type(layer) for layer in model] == [tw.nn.Linear, tw.nn.Linear, Doubling]
    assert model[1].weight is model[0].weight
    assert all(p is before[name] for name, p in model.named_parameters())


def test_patch_covers_gpt2(reference_only, ran):
    config = transformers.GPT2Config(n_layer=1, n_embd=32, n_head=2, vocab_size=50)
    stock, ids = transformers.GPT2LMHeadModel(config).eval(), torch.arange(7)[None]
    torch.testing.assert_close(tw.patch(copy.deepcopy(stock))(ids).logits, stock(ids).logits)
    assert len(ran) == 5


@pytest.fixture(scope="module")
def real():
    model = transformers.AutoModelForCausalLM.from_pretrained(REAL_MODEL, dtype=torch.float16)
    ids = transformers.AutoTokenizer.from_pretrained(REAL_MODEL)(
        TEXT, return_tensors="pt"
    ).input_ids
    return model.to(DEVICE), ids.to(DEVICE)


@needs_triton
@torch.no_grad()
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16] if GPU else [torch.float16])
def test_a_real_model_is_as_close_to_float64_as_the_stock_one(real, ran, dtype):
    stock, ids = copy.deepcopy(real[0]).to(dtype), real[1]
    truth = copy.deepcopy(stock).double()(ids).logits
    ours = tw.patch(copy.deepcopy(stock))(ids).logits
    assert (ours - truth).norm() < 1.5 * (stock(ids).logits - truth).norm()
    assert len(ran) == 25 and "reference" not in ran


@torch.no_grad()
def test_a_real_model_generates_the_stock_text(real, reference_only):
    stock, ids = copy.deepcopy(real[0]).float(), real[1]
    options = {"max_new_tokens": 20, "do_sample": False}
    expected = stock.generate(ids, **options)
    assert torch.equal(tw.patch(stock).generate(ids, **options), expected)


@needs_gpu
@torch.no_grad()
def test_linear_layers_launch_our_kernel_and_no_other(real):
    model, calls = tw.patch(copy.deepcopy(real[0])), []
    layers = [layer for layer in model.modules() if isinstance(layer, torch.nn.Linear)]
    hooks = [layer.register_forward_pre_hook(lambda *call: calls.append(call)) for layer in layers]
    model.generate(real[1], max_new_tokens=2, do_sample=False)
    for hook in hooks:
        hook.remove()
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for layer, inputs in calls:
            layer(*inputs)
        torch.cuda.synchronize()
    names = [e.name for e in profile.events() if e.device_type == torch.autograd.DeviceType.CUDA]
    assert len(names) == len(calls) == 50
    assert all(name.startswith("tilewright_") for name in names), set(names)


@torch.no_grad()
@pytest.mark.parametrize(
    "weights, activations, rise",
    [("int8", None, 0.1), ("fp8", "fp8", 0.5), ("int4", None, 1.5), ("mxfp4", None, 1.5)],
)
def test_a_quantized_real_model_still_predicts_its_text(
    real, reference_only, weights, activations, rise
):
    model, ids = copy.deepcopy(real[0]).float(), real[1]
    before = model(ids, labels=ids).loss
    tw.patch(
        model, weights=weights, activations=activations, skip=("embed_out", "lm_head", "layers.0")
    )
    formats = [
        getattr(m.weight, "format", None) for m in model.modules() if isinstance(m, tw.nn.Linear)
    ]
    assert formats == [None] * 4 + [weights] * 20 + [None]
    assert 0 < abs(model(ids, labels=ids).loss - before) < rise


def test_gpt2_is_quantized_along_k(reference_only):
    config = transformers.GPT2Config(n_layer=1, n_embd=32, n_head=2, vocab_size=50)
    stock, ids = transformers.GPT2LMHeadModel(config).eval(), torch.arange(7)[None]
    ours = tw.patch(copy.deepcopy(stock), weights="int8")
    assert ours.transformer.h[0].mlp.c_fc.weight.scale.shape == (1, 128)
    with torch.inference_mode():
        torch.testing.assert_close(ours(ids).logits, stock(ids).logits, rtol=0, atol=0.01)
        mlp, x = ours.transformer.h[0].mlp, torch.randn(3, 32)
        assert torch.equal(torch.compile(mlp, backend="eager")(x), mlp(x))


def test_a_layer_that_cannot_be_quantized_leaves_the_model_as_it_was():
    model = torch.nn.Sequential(torch.nn.Linear(4, 5), torch.nn.Linear(5, 4))
    with pytest.raises(ValueError, match="1 cannot be quantized, so put it in skip"):
        tw.patch(model, weights="int4")
    assert type(model[0]) is torch.nn.Linear and type(model[0].weight) is torch.nn.Parameter


@pytest.mark.parametrize("family", ["llama", "bert"])
@pytest.mark.parametrize(
    "options, quantized",
    [({}, False), ({"skip": ["0"]}, False), ({"skip": ()}, True), ({"head": True}, True)],
)
def test_the_head_is_quantized_only_on_request(family, options, quantized):
    model = tw.patch(tiny(family), weights="int8", **options)
    assert isinstance(model.get_output_embeddings().weight, tw.Quantized) == quantized


def test_a_skip_that_names_nothing_and_experts_that_stay_plain_are_reported(caplog):
    tw.patch(families.build("dbrx"), weights="int8", skip=("embed_out", "Wqkv", "out_prj"))
    assert "'out_prj', which names no module" in caplog.text and caplog.text.count("skip has") == 1
    assert "ffn.experts.mlp (2 of them) as it was: a DbrxExpertGLU" in caplog.text


@pytest.mark.parametrize("family", ["llama4_text", "jetmoe"])
def test_experts_outside_the_interface_are_quantized_and_pass_gradients(reference_only, family):
    stock, ids = families.build(family), torch.arange(7)[None]
    exact, ours = (
        tw.patch(copy.deepcopy(stock), weights="int8", activations=x) for x in (None, "int8")
    )
    assert {type(p) for p in ours.parameters() if p.dim() == 3} == {tw.Quantized}
    logits = ours(ids).logits
    with torch.no_grad():
        assert_near(ours(ids).logits, logits)
        assert 1e-3 < (logits - exact(ids).logits).norm() / logits.norm() < 0.05
    for model in (ours, exact):
        model(ids, labels=ids).loss.backward()
    assert_near(*(m.model.embed_tokens.weight.grad for m in (ours, exact)), 0.1)
    assert list(map(type, tw.unpatch(ours).modules())) == list(map(type, stock.modules()))


@torch.no_grad()
def test_layers_under_accelerates_hooks_are_patched_and_unpatched(reference_only, ran):
    ids, options = torch.arange(7)[None], {"weights": "int8", "activations": "int8"}
    model, expected = tiny("llama"), tw.patch(tiny("llama"), **options)(ids).logits
    accelerate.dispatch_model(model, {"": "cpu"}, main_device="cpu", force_hooks=True)
    assert torch.equal(tw.patch(model, **options)(ids).logits, expected)
    ran.clear()
    tw.unpatch(model)(ids)
    assert not ran


@torch.no_grad()
def test_codes_can_be_offloaded_but_offloaded_weights_cannot_be_quantized(reference_only):
    ids, cpu = torch.arange(7)[None], torch.device("cpu")
    model = tw.patch(tiny("mixtral"), weights="int4")
    expected = model(ids).logits
    assert torch.equal(accelerate.cpu_offload(model, cpu)(ids).logits, expected)
    model = accelerate.cpu_offload(tiny("mixtral"), cpu)
    with pytest.raises(ValueError, match="q_proj is offloaded"):
        tw.patch(model, weights="int4")
    assert_near(tw.patch(model)(ids).logits, tiny("mixtral")(ids).logits)
