"""The whole of vLLM on a GPU, with the plugin and without, beside the model in float64."""

import multiprocessing
import re
from concurrent.futures import ProcessPoolExecutor
from functools import partial

import pytest
import torch
import transformers
import vllm_on_gpu
from conftest import needs_hopper, needs_vllm
from vllm_folders import tiny, write

pytestmark = [needs_hopper, needs_vllm, pytest.mark.vllm]
OURS, EAGER = {"worker_cls": "tilewright.vllm.Worker"}, {"enforce_eager": True}
REAL = "HuggingFaceTB/SmolLM2-135M-Instruct"
REAL_IN_BLOCKS = "EleutherAI/pythia-14m"  # whose sizes are multiples of 128
TEXT = 3 * "The sky is blue because air scatters short waves of light more than long ones. "
IDS = [7 * i % 500 + 3 for i in range(70)]
OTHERS_PRODUCTS = re.compile(
    "nvjet|cutlass_3x_gemm|marlin|machete|humming|fused_moe_kernel|FlashAttnFwd|and_cache", re.I
)


@pytest.fixture(autouse=True)
def own_cache(monkeypatch, tmp_path):
    monkeypatch.setenv("VLLM_CACHE_ROOT", str(tmp_path / "cache"))


def serve_both(folder, ids, options, reloaded=None, latent=False, **others):
    """Stock vLLM's results and ours. It cannot reload int4 experts, so it starts afresh."""
    context = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(3, context, max_tasks_per_child=1) as pool:
        start = partial(pool.submit, vllm_on_gpu.serve, ids=ids, **others)
        ours = start(folder, options=options | OURS, reloaded=reloaded)
        stock, second = (x and start(x, options=options) for x in (folder, reloaded))
        stock, ours = stock.result(), ours.result()
        stock["reloaded"] = second and second.result()["first"]
    assert not any("tilewright" in name for name in stock["kernels"]) and not stock["verdicts"]
    assert ours["verdicts"] and not any(obstacle for _, obstacle in ours["verdicts"])
    assert "tilewright_hopper_gemm" in ours["kernels"] and not ours["late kernels"]
    decoder = "tilewright_hopper_attention" if latent else "tilewright_decode"
    assert {"tilewright_append", decoder} <= ours["kernels"]
    others = {found[0] for name in ours["kernels"] if (found := OTHERS_PRODUCTS.search(name))}
    assert others <= ({"nvjet"} if latent else set())  # vLLM absorbs latent heads with cuBLAS.
    return stock, ours


@torch.no_grad()
def error_of(expected, tokens, log_probs):
    ids = torch.tensor(tokens)
    exact = expected(ids[None]).logits[0, :-1].log_softmax(1).gather(1, ids[1:, None])[:, 0]
    return (torch.tensor(log_probs) - exact).square().mean().sqrt().item()


def assert_within_rounding(expected, stock, ours):
    """Stock vLLM's own distance from the exact model is the measure of rounding."""
    rounding, error = error_of(expected, *stock), error_of(expected, *ours)
    prompt = [torch.tensor(log_probs[:-8]) for _, log_probs in (stock, ours)]
    apart = (prompt[0] - prompt[1]).square().mean().sqrt().item()
    print(f"from float64: stock {rounding:.4f}, ours {error:.4f}; apart: {apart:.4f}")
    assert error < 1.5 * rounding and apart < 2 * rounding


@pytest.mark.parametrize(
    "name, kind",
    [
        *((REAL, kind) for kind in (None, "fp8 rows", "gptq", "awq", "int4 zeros", "mxfp4")),
        (REAL_IN_BLOCKS, "fp8 blocks"),
    ],
)
def test_a_real_model_has_the_stock_log_probabilities(tmp_path, name, kind):
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
    ids = transformers.AutoTokenizer.from_pretrained(name)(TEXT).input_ids
    expected = write(tmp_path, model, kind)
    stock, ours = serve_both(tmp_path, ids, EAGER if kind else {})
    assert_within_rounding(expected, stock["first"], ours["first"])


@pytest.mark.parametrize(
    "family, kind, options",
    [
        ("llama", "fp8 static", {}),
        ("llama", "fp8 blocks", {}),
        ("llama", "int4", {}),
        ("qwen3_moe", None, {}),
        ("qwen3_moe", None, EAGER | {"quantization": "fp8"}),
        *(("qwen3_moe", kind, EAGER) for kind in ("fp8 blocks", "fp8 rows", "awq", "int4")),
        ("gpt_oss", "mxfp4", EAGER),
    ],
    ids=str,
)
def test_a_tiny_model_has_them_and_then_those_of_new_weights(tmp_path, family, kind, options):
    expected = [write(tmp_path / str(seed), tiny(family, seed), kind) for seed in (0, 1)]
    stock, ours = serve_both(tmp_path / "0", IDS, options, reloaded=tmp_path / "1")
    for model, key in zip(expected, ("first", "reloaded"), strict=True):
        assert_within_rounding(model, stock[key], ours[key])


def test_an_fp8_cache_has_them(tmp_path):
    expected = write(tmp_path, tiny("qwen3"))
    options = {"kv_cache_dtype": "fp8", "attention_config": {"flash_attn_version": 3}}
    stock, ours = serve_both(tmp_path, IDS, options)
    assert_within_rounding(expected, stock["first"], ours["first"])


def test_latent_attention_has_them_for_a_prompt_in_chunks(tmp_path):
    """vLLM expands the keys for more than 512 tokens at once, and the third chunk has fewer."""
    expected = write(tmp_path, tiny("deepseek_v3", max_position_embeddings=2048))
    options = {"max_model_len": 1400, "max_num_batched_tokens": 600}
    stock, ours = serve_both(tmp_path, 19 * IDS, options, latent=True)
    assert_within_rounding(expected, stock["first"], ours["first"])


def test_an_adapter_counts(tmp_path):
    import peft

    expected = write(tmp_path, tiny("qwen3"))
    layers = ["q_proj", "o_proj", "gate_proj", "down_proj"]
    config = peft.LoraConfig(r=8, target_modules=layers, init_lora_weights=False)
    expected = peft.get_peft_model(expected, config)
    expected.save_pretrained(tmp_path / "adapter")
    stock, ours = serve_both(tmp_path, IDS, {"enable_lora": True}, adapter=tmp_path / "adapter")
    assert_within_rounding(expected, stock["first"], ours["first"])


def test_the_compile_cache_gives_each_its_own_graphs_back(tmp_path):
    expected = write(tmp_path, tiny("qwen3"))
    serve_both(tmp_path, IDS, {})
    saved = set((tmp_path / "cache").rglob("model"))
    stock, ours = serve_both(tmp_path, IDS, {})
    assert len(saved) == 2 and saved == set((tmp_path / "cache").rglob("model"))
    assert "tilewright_norm" in ours["kernels"]
    assert_within_rounding(expected, stock["first"], ours["first"])
