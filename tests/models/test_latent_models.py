"""Patched models of DeepSeek's family decode from their compressed cache."""

import copy
import io
from unittest import mock

import pytest
import torch
import transformers
from calls import launching
from conftest import KERNELS, seldom
from tiny_models import assert_near, in_float64, prompts, tiny

import tilewright as tw
from tilewright.models import attention

SIZES = {"num_key_value_heads": 4, "q_lora_rank": 32, "kv_lora_rank": 64, "head_dim": 8}
SIZES |= {"qk_rope_head_dim": 8, "qk_nope_head_dim": 24, "v_head_dim": 16, "num_hidden_layers": 1}
SIZES |= {"first_k_dense_replace": 1}


@pytest.fixture
def caches():
    """The keys and values of each call of the kernel so far."""
    with mock.patch.object(
        attention, "attention_with_kvcache", wraps=attention.attention_with_kvcache
    ) as spy:
        yield lambda: [call.args[1:3] for call in spy.mock_calls]


def heads(caches):
    return [k.shape[2] for k, _ in caches()]


def generated(model, lengths=(3, 7), **options):
    """Every model is held to the same tokens, unless there are beams."""
    ids, mask = prompts(model.device, lengths)
    if "num_beams" not in options:
        options["prefix_allowed_tokens_fn"] = lambda row, ids: [5 + len(ids)]
    options |= {"output_logits": True, "return_dict_in_generate": True, "max_new_tokens": 3}
    return torch.stack(model.generate(ids, attention_mask=mask, **options).logits)


@pytest.mark.parametrize(
    "family, options",
    [
        ("deepseek_v3", {}),
        ("deepseek_v3", {"lengths": (7, 7), "num_beams": 2}),
        ("deepseek_v3", {"cache_implementation": "static"}),
        *(seldom(name, {}) for name in ("deepseek_v2", "glm4_moe_lite", "minicpm3", "youtu")),
    ],
    ids=str,
)
def test_decoding_reads_one_head_and_has_the_stock_logits(reference_only, caches, family, options):
    stock = tiny(family, **SIZES)
    assert_near(generated(tw.patch(copy.deepcopy(stock)), **options), generated(stock, **options))
    assert heads(caches) == [4, 1, 1]
    (first, values), (second, _) = caches()[1:]
    assert first.shape[3] == 72 and values.data_ptr() == first.data_ptr()
    assert options or first.data_ptr() == second.data_ptr()  # It grew in place.


@pytest.mark.parametrize("portable", KERNELS[:1], indirect=True)
def test_the_real_widths_run_on_the_kernels(portable, caches):
    widths = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "head_dim": 64}
    stock = tiny("deepseek_v3", portable.device, torch.float16, **SIZES | widths)
    ours, truth = copy.deepcopy(stock), generated(in_float64(stock))
    attention.patch_attention(ours)
    with launching(portable):
        got = generated(ours)
    assert (got - truth).norm() < 1.5 * (generated(stock) - truth).norm()
    assert heads(caches) == [4, 1, 1] and len(portable.ran) == 4


def test_quantized_weights_are_absorbed_too(reference_only, caches):
    stock = tiny("deepseek_v3", **SIZES)
    ours = tw.patch(copy.deepcopy(stock), weights="int8")
    assert isinstance(ours.model.layers[0].self_attn.kv_b_proj.weight, tw.Quantized)
    assert_near(generated(ours), generated(in_float64(stock, ours)))
    assert heads(caches) == [4, 1, 1]


def test_a_hook_on_the_expansion_still_runs(reference_only, caches):
    stock = tiny("deepseek_v3", **SIZES)
    ours = tw.patch(copy.deepcopy(stock))
    for model in (ours, stock):
        model.model.layers[0].self_attn.kv_b_proj.register_forward_hook(lambda *a: a[2].tanh())
    assert_near(generated(ours), generated(stock))
    assert heads(caches) == [4, 4, 4]


@torch.no_grad()
@pytest.mark.parametrize("hole", [False, True])
def test_a_chunk_keeps_its_mask(reference_only, caches, hole):
    stock, (ids, mask) = tiny("deepseek_v3", **SIZES), prompts(lengths=(6, 7))
    ours, past = tw.patch(copy.deepcopy(stock)), transformers.DynamicCache()
    mask[1, 2] = not hole
    ours(ids[:, :4], mask[:, :4], None, past)
    assert_near(ours(ids[:, 4:], mask, None, past).logits, stock(ids, mask).logits[:, 4:])
    assert heads(caches) == ([] if hole else [4, 1])


def test_it_pickles_trains_switches_and_unpatches(reference_only, caches):
    stock, file, (ids, mask) = tiny("deepseek_v3", **SIZES), io.BytesIO(), prompts(lengths=(7,))
    torch.save(tw.patch(copy.deepcopy(stock)), file)
    ours = copy.deepcopy(torch.load(io.BytesIO(file.getvalue()), weights_only=False))
    for model in (ours, stock):
        model(ids, mask, labels=ids).loss.backward()
        model.model.layers[0].self_attn.kv_b_proj.weight.data *= 2
    for got, wanted in zip(ours.parameters(), stock.parameters(), strict=True):
        assert_near(got.grad, wanted.grad, 1e-4)
    expected = generated(stock)
    assert_near(generated(ours), expected)
    with torch.autocast("cpu"):
        assert_near(generated(ours), expected, 2**-5)
    ours.set_attn_implementation("eager")
    assert_near(generated(ours), expected)
    assert heads(caches) == [4, 1, 1] * 2
    assert "expand_kv" not in vars(tw.unpatch(ours).model.layers[0].self_attn)


@torch.no_grad()
def test_it_compiles_whole(reference_only):
    stock, ids = tiny("deepseek_v3", **SIZES), prompts(lengths=(7,))[0]
    ours = torch.compile(tw.patch(copy.deepcopy(stock)), backend="eager", fullgraph=True)
    assert_near(ours(ids, use_cache=False).logits, stock(ids).logits)
