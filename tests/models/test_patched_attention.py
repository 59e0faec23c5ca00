"""`tw.patch` on attention and the cache, beside transformers' own models."""

import copy
import io
import random

import pytest
import torch
import transformers
from conftest import needs_triton
from tiny_models import DEVICE, assert_near, in_float64, prompts, tiny

import tilewright as tw
from tilewright.models import attention, cache, packing


@pytest.fixture
def calls(monkeypatch, reference_only):
    """The name of each operation of attention so far."""
    log = []

    def spy(module, name):
        function = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *a, **k: log.append(name) or function(*a, **k))

    spy(attention, "attention_with_kvcache")
    spy(cache, "append_kv")
    spy(packing, "attention")
    return log


def pair(family="llama", **changes):
    stock = tiny(family, **changes)
    return tw.patch(copy.deepcopy(stock)), in_float64(stock)


def generated(model, ids, mask, **options):
    options |= {"output_logits": True, "return_dict_in_generate": True, "max_new_tokens": 3}
    return torch.stack(model.generate(ids, attention_mask=mask, **options).logits)


@pytest.mark.parametrize("lengths", [(7, 7), (3, 7)])
@pytest.mark.parametrize(
    "family, growing", [("llama", 2), ("qwen2", 1), ("gpt_oss", 1), ("gemma2", 1), ("gpt2", 2)]
)
def test_generate_has_the_stock_logits(calls, family, growing, lengths):
    # In float64, Gemma's own softmax turns the rows of padding into NaN.
    stock, inputs = tiny(family), prompts(lengths=lengths)
    assert_near(generated(tw.patch(copy.deepcopy(stock)), *inputs), generated(stock, *inputs))
    assert calls.count("attention_with_kvcache") == 6 and calls.count("append_kv") == 3 * growing


@needs_triton
def test_generate_runs_the_kernels(ran, monkeypatch):
    from tilewright.ops.attention.launch import Kernel

    launches, launch = [], Kernel.__call__
    monkeypatch.setattr(Kernel, "__call__", lambda *a: launches.append(launch(*a)))
    stock = tiny("llama", DEVICE, torch.float16, num_hidden_layers=1)
    inputs = prompts(DEVICE)
    # All three are held to the same tokens.
    same = {"prefix_allowed_tokens_fn": lambda row, ids: [5 + len(ids)]}
    truth = generated(in_float64(stock), *inputs, **same)
    ours = generated(tw.patch(copy.deepcopy(stock), merge=True), *inputs, **same)
    assert (ours - truth).norm() < 1.5 * (generated(stock, *inputs, **same) - truth).norm()
    assert len(launches) == 6 and len(ran) == 3 * 5 and "reference" not in ran


@pytest.mark.parametrize("lengths", [(7, 7), (3, 7)])
@pytest.mark.parametrize("options", [{"num_beams": 3}, {"cache_implementation": "static"}])
def test_beams_and_the_static_cache(calls, options, lengths):
    (ours, truth), inputs = pair(), prompts(lengths=lengths)
    assert_near(generated(ours, *inputs, **options), generated(truth, *inputs, **options))
    assert calls.count("attention_with_kvcache") == 6


CAUSAL = torch.ones(1, 1, 7, 7, dtype=torch.bool).tril()
MASKS = {
    "padded on the right": ({"attention_mask": prompts()[1].flip(1)}, False),
    "with a hole": ({"attention_mask": torch.tensor([[1, 1, 0, 1, 1, 1, 1]] * 2)}, False),
    "packed": ({"position_ids": torch.tensor([[0, 1, 2, 0, 1, 2, 3]]), "use_cache": False}, False),
    "a prefix that sees itself": ({"attention_mask": CAUSAL | (torch.arange(7) < 3)}, False),
    "for each head": ({"attention_mask": CAUSAL.expand(2, 4, 7, 7)}, False),
    "a bias": ({"attention_mask": torch.linspace(-3, 0, 49).view(1, 1, 7, 7)}, False),
    "a band": ({"attention_mask": CAUSAL.triu(-2)}, True),
    "both ways": ({"attention_mask": prompts()[1].flip(1).bool()[:, None, None]}, True),
}


@torch.no_grad()
@pytest.mark.parametrize("kind", MASKS)
def test_a_mask_of_any_kind_keeps_its_meaning(calls, kind):
    stock, ids, (inputs, on_ours) = tiny("llama"), prompts()[0], MASKS[kind]
    assert_near(tw.patch(copy.deepcopy(stock))(ids, **inputs).logits, stock(ids, **inputs).logits)
    assert calls.count("attention_with_kvcache") == 2 * on_ours


@torch.inference_mode()
def test_a_mask_that_changes_in_place_is_read_again(calls):
    (ours, truth), ids, mask = pair(), prompts()[0], CAUSAL.clone()
    for _ in range(2):
        assert_near(ours(ids, mask).logits, truth(ids, mask).logits)
        mask.triu_(-1)
    assert calls.count("attention_with_kvcache") == 4


@torch.no_grad()
def test_an_encoder_and_a_decoder_that_attends_to_it(calls):
    sizes = {"d_model": 32, "vocab_size": 64, "encoder_layers": 1, "decoder_layers": 1}
    config = transformers.BartConfig(**sizes, encoder_ffn_dim=8, decoder_ffn_dim=8, init_std=0.2)
    stock = transformers.BartModel(config).eval()
    ids, mask = (t.flip(1) for t in prompts())
    got, expected = (
        model(ids, mask, ids[:, :4])[0]
        for model in (tw.patch(copy.deepcopy(stock), merge=True), in_float64(stock))
    )
    assert_near(got, expected)
    assert calls.count("attention_with_kvcache") == 3


@torch.no_grad()
def test_a_cache_grows_in_place_and_never_changes_what_it_gave_out(calls, monkeypatch):
    monkeypatch.setattr(cache, "LEAST_SPARE", 3)
    (ours, truth), ids = pair(num_hidden_layers=1), prompts(lengths=(9,))[0]
    expected, held = truth(ids).logits, transformers.DynamicCache()

    def extend(past, begin, end):
        assert_near(ours(ids[:, begin:end], None, None, past).logits, expected[:, begin:end])
        return past.layers[0].keys

    extend(held, 0, 2)
    keys = extend(held, 2, 3)
    fork = copy.copy(held)
    fork.layers = [copy.copy(held.layers[0])]
    longer = extend(held, 3, 5)
    before = longer.clone()
    assert longer.data_ptr() == keys.data_ptr()
    ours(ids[:, :1], None, None, fork)
    held.crop(-2)
    ours(ids[:, :1], None, None, held)
    held.crop(-1)
    extend(copy.deepcopy(held), 3, 9)
    with torch.inference_mode():
        extend(held, 3, 4)
    extend(held, 4, 6)
    extend(held, 6, 9)
    assert torch.equal(longer, before)
    assert type(held.layers[0]) is transformers.cache_utils.DynamicLayer


def assert_trains_alike(ours, truth, *args, **inputs):
    """Padding counts in the loss too, as it does where labels are just the ids."""
    results = [model(*args, **inputs)[0] for model in (ours, truth)]
    assert_near(*results)
    for result in results:
        result.sin().sum().backward()
    for got, wanted in zip(ours.parameters(), truth.parameters(), strict=True):
        if wanted.grad.norm() > 1e-9:  # A key's bias changes no softmax.
            assert_near(got.grad, wanted.grad, 1e-4)


LEFT = prompts(lengths=(2, 9, 5))[1]
PLACES = torch.tensor([[0, 1, 2, 3, 4, 5, 0, 1, 0], [0, 0, 1, 2, 3, 4, 5, 6, 7], [*range(9)]])
# With the calls of a layer. Padding on the right takes a second.
BATCHES = {
    "whole": ({}, 1),
    "left": ({"attention_mask": LEFT}, 1),
    "right": ({"attention_mask": LEFT.flip(1)}, 2),
    "both sides": ({"attention_mask": LEFT.roll(-1, 1) * (torch.arange(9) < 8)}, 2),
    "packed": ({"position_ids": PLACES}, 1),
}


@pytest.mark.parametrize(
    "family, batch",
    [
        *((family, batch) for family in ("qwen2", "gpt_oss") for batch in BATCHES),
        ("gemma2", "right"),
        ("gpt2", "right"),
    ],
)
def test_training_follows_the_stock_model(calls, family, batch):
    inputs, count = BATCHES[batch]
    ids = prompts(lengths=(9, 9, 9))[0]
    # Gemma's own softmax has no meaning for a query that sees no key.
    changes = {"sliding_window": 8} if family == "gemma2" else {}
    assert_trains_alike(*pair(family, **changes), ids, use_cache=False, **inputs)
    assert calls == ["attention"] * 2 * count


@pytest.mark.parametrize("kind", MASKS)
def test_a_mask_of_any_kind_keeps_its_gradients(calls, kind):
    stock, (inputs, on_ours) = tiny("llama"), MASKS[kind]
    assert_trains_alike(tw.patch(copy.deepcopy(stock)), stock, prompts()[0], **inputs)
    assert bool(calls) == (on_ours or kind in ("padded on the right", "packed"))


def test_a_mask_that_trains_gets_its_gradient(calls):
    stock, masks = tiny("gpt_oss"), [torch.zeros(1, 1, 7, 7, requires_grad=True) for _ in "ab"]
    for model, mask in zip((tw.patch(copy.deepcopy(stock)), stock), masks, strict=True):
        model(prompts()[0], mask).logits.sin().sum().backward()
    assert_near(masks[0].grad, masks[1].grad, 1e-4)
    assert not calls


def drawn_mask(rng):
    """Sequences, padding and a window, and at times with one entry flipped."""
    queries, keys = rng.choice([(6, 6), (6, 6), (4, 7), (1, 5), (5, 3)])
    rows = []
    for _ in range(2):
        key = torch.arange(keys)
        place, cut = key[-1] + torch.arange(1 - queries, 1)[:, None], rng.randrange(2 * keys)
        held = (key >= rng.choice((0, 0, 1, 3))) & (key < keys - rng.choice((0, 0, 1, 2, 4)))
        rows.append(held & ((key < cut) == (place < cut)))
    mask = torch.stack(rows)
    if rng.random() < 0.8:
        mask &= (key <= place) & (key > place - rng.choice((1, 2, 3, 4, 9)))
    if flipped := rng.random() < 0.5:
        mask.view(-1)[rng.randrange(mask.numel())] ^= True
    return mask, flipped


def test_a_packing_shows_exactly_what_its_mask_does(reference_only):
    rng, read = random.Random(0), []
    for _ in range(300):
        mask, flipped = drawn_mask(rng)
        _, queries, keys = mask.shape
        found = packing.packing_of(mask[:, None], 2, queries)
        read.append(found is not None)
        assert found or flipped or queries != keys or not mask.any()
        if found:  # With equal logits, and a channel for each key, the result is the mask.
            v = torch.eye(2 * keys).view(2, keys, 1, -1)
            out = packing.attend_packed(torch.zeros(2, queries, 1, 2 * keys), v, v, found)
            assert torch.equal(out.flatten(0, 2) > 0, torch.block_diag(*mask))
    assert 100 < sum(read) < 290


def test_an_encoder_and_its_decoder_train(calls):
    sizes = {"d_model": 32, "vocab_size": 64, "encoder_layers": 1, "decoder_layers": 1}
    config = transformers.BartConfig(**sizes, encoder_ffn_dim=8, decoder_ffn_dim=8, init_std=0.2)
    stock, (ids, mask) = transformers.BartModel(config).eval(), (t.flip(1) for t in prompts())
    assert_trains_alike(tw.patch(copy.deepcopy(stock)), in_float64(stock), ids, mask, ids[:, :4])
    assert calls == ["attention"] * 3


@pytest.mark.parametrize("static", [False, True])
def test_training_through_a_cache(calls, static):
    (ours, truth), ids = pair(num_hidden_layers=1), prompts(lengths=(7,))[0]
    for model in (ours, truth):
        past = transformers.StaticCache(model.config, 9) if static else transformers.DynamicCache()
        for part in [ids] if static else ids.split(4, 1):
            logits = model(part, None, None, past).logits
        logits.sin().sum().backward()
    for got, wanted in zip(ours.parameters(), truth.parameters(), strict=True):
        assert_near(got.grad, wanted.grad, 1e-4)
    assert calls == ["attention"] * (2 - static)


@pytest.mark.filterwarnings("ignore:.gradient_checkpointing_enable:FutureWarning")
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_changes_no_bit(calls, reentrant):
    models, (ids, mask) = [pair("qwen2")[0].train() for _ in "ab"], (t.flip(1) for t in prompts())
    models[0].gradient_checkpointing_enable({"use_reentrant": reentrant})
    for model in models:
        model(ids, mask, labels=ids, use_cache=False).loss.backward()
    for got, wanted in zip(*(model.parameters() for model in models), strict=True):
        assert torch.equal(got.grad, wanted.grad)
    assert set(calls) == {"attention"}


@needs_triton
def test_training_runs_the_kernels(monkeypatch):
    from tilewright.ops.attention.backward.launch.portable import Kernel

    launches, launch = [], Kernel.__call__
    monkeypatch.setattr(Kernel, "__call__", lambda *a: launches.append(launch(*a)))
    stock = tiny("mistral", DEVICE, num_hidden_layers=1)
    ours, (ids, mask) = copy.deepcopy(stock), (t.flip(1) for t in prompts(DEVICE))
    attention.patch_attention(ours)
    assert_trains_alike(ours, in_float64(stock), ids, mask)
    assert len(launches) == 4


@torch.no_grad()
@pytest.mark.parametrize("family", ["llama", "gpt_oss"])
def test_attention_weights_are_still_to_be_had(calls, family):
    (ours, truth), ids = pair(family), prompts()[0]
    for model in (ours, truth):
        model.set_attn_implementation("eager")
    expected = torch.stack(truth(ids, output_attentions=True).attentions)
    assert_near(torch.stack(ours(ids, output_attentions=True).attentions), expected)
    ours.config.output_attentions = True
    assert_near(torch.stack(ours(ids).attentions), expected)


@torch.no_grad()
def test_a_patched_model_compiles_pickles_and_follows_autocast(calls):
    stock, (ids, mask), file = tiny("llama", num_hidden_layers=1), prompts(), io.BytesIO()
    ours, expected = tw.patch(copy.deepcopy(stock), merge=True), in_float64(stock)(ids, mask).logits
    assert_near(torch.compile(ours, backend="eager")(ids, mask).logits, expected)
    calls.clear()
    torch.save(tw.patch(ours, merge=True), file)
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert_near(loaded(ids, mask).logits, expected)
    with torch.autocast("cpu"):
        assert_near(ours(ids, mask).logits, expected, 2**-5)
    assert calls.count("attention_with_kvcache") == 2


def test_patch_says_what_it_leaves_and_why(caplog):
    tw.patch(tiny("qwen3_moe"), merge=True)
    assert not caplog.messages
    model = tiny("mixtral", attn_implementation="eager")
    model.model.layers[1].mlp.experts.act_fn = torch.nn.Softmax(-1)
    model.extra = torch.nn.MultiheadAttention(8, 2)
    tw.patch(model)
    assert sorted(message.removeprefix("tw.patch left ") for message in caplog.messages) == [
        "extra as it was: it does not use transformers' attention interface",
        "extra.out_proj as it was: a NonDynamicallyQuantizableLinear may do more than multiply",
        "model.layers.*.self_attn (2 of them) as it was: its attention implementation is 'eager', "
        "and ours stands in for 'sdpa'",
        "model.layers.1.mlp.experts as it was: its activation is not pointwise",
    ]
