"""The plugin in the real vLLM, as far as that goes without a GPU. `vllm_on_cpu.py` says how."""

import multiprocessing
import os
from importlib.metadata import distribution
from pathlib import Path
from unittest import mock

import pytest
import torch
from by_name import call
from conftest import needs_vllm, seldom, some
from tiny_models import assert_near
from vllm_folders import KINDS, tiny, write

pytestmark = [needs_vllm, pytest.mark.vllm]
IDS = torch.arange(12) * 7
QUANTIZED_INPUTS = ("fp8", "fp8 static", "fp8 blocks", "fp8 rows")
DENSE, NORMS = {"linear residual": 2, "linear": 1}, {"norm": 1, "norm addend": 1}
FP8, OURS = DENSE | {"norm fp8_block": 2}, ("linear", "norm", "gate", "rope")


@pytest.fixture(scope="module")
def pool(tmp_path_factory):
    """vLLM's library links to the driver, and any other by that name will do."""
    folder = tmp_path_factory.mktemp("driver")
    (folder / "libcuda.so.1").symlink_to(Path(torch.__file__).parent / "lib" / "libc10.so")
    changes = {"LD_LIBRARY_PATH": str(folder), "CUDA_VISIBLE_DEVICES": "", "TRITON_INTERPRET": "0"}
    changes["TORCHINDUCTOR_CACHE_DIR"] = str(folder)  # A graph from its cache skips our pass.
    with mock.patch.dict(os.environ, changes, VLLM_DISABLE_COMPILE_CACHE="1"):
        made = multiprocessing.get_context("spawn").Pool(2)
    with made:
        yield made


@pytest.fixture
def serve(pool):
    def served(folder, options=None, compiled=False, reloaded=None):
        arguments = ("vllm_on_cpu:serve", folder, IDS, options, compiled, 0, reloaded)
        return pool.apply_async(call, arguments).get(600)

    return served


@torch.no_grad()
def assert_logits(got, expected, kind):
    """The bounds are twice what rounding to bfloat16, or each input to fp8, comes to here."""
    bound = 0.12 if kind in QUANTIZED_INPUTS else 0.015
    assert_near(got, expected(IDS[None, : len(got)]).logits[0], bound)


@pytest.mark.parametrize(
    "family, kind",
    [
        *some([("llama", kind) for kind in (None, *KINDS)], 3),
        seldom("qwen3_moe", None),
        *some([("qwen3_moe", kind) for kind in KINDS if kind != "fp8 weights"], 3),
        seldom("gpt_oss", None),
        ("gpt_oss", "mxfp4"),
    ],
)
@pytest.mark.one_in(2)
def test_each_kind_loads_once_and_reloads_in_place(serve, tmp_path, family, kind):
    first, second = (write(tmp_path / str(seed), tiny(family, seed), kind) for seed in (0, 1))
    result = serve(tmp_path / "0", reloaded=tmp_path / "1")
    layers = "8 linear layers" if family == "llama" else "2 layers of experts"
    assert f"{layers} ({KINDS[kind][2] if kind else 'bfloat16'})" in result["line"]
    assert "1 head (bfloat16)" in result["line"] and "vLLM keeps no layer." in result["line"]
    assert "2 attention layers (bfloat16)" in result["line"]
    assert_logits(result["logits"], first, kind)
    assert_logits(result["reloaded"], second, kind)
    assert 0.9 < result["bytes"] / (tmp_path / "0" / "model.safetensors").stat().st_size < 1.1


@pytest.mark.parametrize(
    "family, kind, expected",
    [
        seldom("llama", None, DENSE | {"linear gate": 1, "norm": 2, "rope": 1}),
        seldom("qwen3", "fp8 rows", FP8 | {"linear gate": 1, "rope q_weight": 1}),
        seldom("qwen3", "fp8 blocks", FP8 | {"linear_to_fp8 gate": 1, "rope q_weight": 1}),
        ("llama", "fp8 static", FP8 | {"linear_to_fp8 gate": 1, "rope": 1}),
        ("qwen3_moe", None, DENSE | {"linear residual": 1} | NORMS | {"rope q_weight": 1}),
        seldom("gemma2", None, {"linear gate": 1, "linear": 3, "rope": 1}),
    ],
)
def test_a_compiled_layer_is_fused(serve, tmp_path, family, kind, expected):
    model = write(tmp_path, tiny(family), kind)
    result = serve(tmp_path, compiled=True)
    _, layer, _ = result["graphs"]
    assert {k: n for k, n in layer.items() if k.startswith(OURS)} == expected
    assert_logits(result["logits"], model, kind)
    assert_logits(result["shorter"], model, kind)


@pytest.mark.parametrize("mode", ["fp8", seldom("fp8_per_block"), seldom("fp8_per_channel")])
def test_weights_that_vllm_quantizes_are_ours(serve, tmp_path, mode):
    model = write(tmp_path, tiny("qwen3_moe"))
    result = serve(tmp_path, {"quantization": mode})
    assert "6 linear layers (fp8)" in result["line"] and "experts (fp8)" in result["line"]
    assert_logits(result["logits"], model, "fp8")


@pytest.mark.parametrize(
    "family, kind, options",
    [
        ("llama", "awq", {}),
        seldom("qwen3_moe", "fp8 blocks", {}),
        seldom("qwen3_moe", "gptq", {}),
        seldom("qwen3_moe", None, {"enable_expert_parallel": True}),
    ],
)
def test_two_ranks_have_the_whole_models_logits(pool, tmp_path, family, kind, options):
    model = write(tmp_path, tiny(family), kind)
    options = options | {"tensor_parallel_size": 2}
    ranks = [("vllm_on_cpu:serve", tmp_path, IDS, options, False, rank) for rank in (0, 1)]
    first, second = pool.starmap_async(call, ranks, 1).get(600)
    assert "keeps no layer" in first["line"] and first["line"] == second["line"]
    assert_logits(first["logits"], model, kind)


def test_an_fp8_cache_is_ours(serve, tmp_path):
    model = write(tmp_path, tiny("llama"))
    result = serve(tmp_path, {"kv_cache_dtype": "fp8"})
    assert "2 attention layers (fp8)" in result["line"] and "keeps no layer" in result["line"]
    assert_logits(result["logits"], model, "fp8")


@pytest.mark.parametrize("kind", [None, seldom("int4")])
def test_latent_attention_is_ours(serve, tmp_path, kind):
    model = write(tmp_path, tiny("deepseek_v3"), kind)
    result = serve(tmp_path, {"attention_backend": "FLASH_ATTN_MLA"})
    assert "2 layers of latent attention" in result["line"] and "keeps no layer" in result["line"]
    assert_logits(result["logits"], model, kind)
    assert_logits(result["shorter"], model, kind)


def test_a_latent_chunk_merges_with_its_context(pool):
    q, k, v = (torch.randn(2, 9, 4, size) for size in (192, 192, 128))
    got = pool.apply(call, ("vllm_on_cpu:chunk_after_context", q, k, v, 4))
    heads = (t.double().transpose(1, 2) for t in (q, k, v))
    whole = torch.nn.functional.scaled_dot_product_attention(*heads, is_causal=True)
    assert_near(got, whole.transpose(1, 2)[:, -4:].flatten(0, 1), 1e-5)


def test_a_layer_that_we_cannot_run_stays_and_is_counted(serve, tmp_path):
    model = write(tmp_path, tiny("llama", intermediate_size=100))
    result = serve(tmp_path, compiled=True)
    assert (
        "runs 6 linear layers (bfloat16), 2 attention layers (bfloat16), 1 head" in result["line"]
    )
    assert "vLLM keeps 2 linear layers (bfloat16: " in result["line"]
    assert_logits(result["logits"], model, None)


@pytest.mark.parametrize("kind", [None, seldom("fp8"), seldom("int4")])
def test_no_size_compiles_after_the_warm_up(pool, kind):
    sizes = [*range(60, 300), *range(300, 4096, 29)]
    before, after = pool.apply(call, ("vllm_warming:kernels_before_and_after", kind, 4096, sizes))
    assert before > 10 and after == 0


def test_the_line_names_what_has_not_been_tried(pool):
    card, release = pool.apply(call, ("vllm_on_cpu:doubts_under", "0.99.0"))
    assert "not been measured faster on the CPU" in card and "tested with vLLM 0.99.0" in release
    assert pool.apply(call, ("vllm_on_cpu:doubts_under", "0.36.1")) == [card]


def test_installing_changes_nothing():
    """vLLM would load whatever the package registered with it."""
    assert [point.group for point in distribution("tilewright").entry_points] == ["console_scripts"]
