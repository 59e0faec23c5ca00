import json
import re

import pytest
import torch
import torch.nn.functional as F
from conftest import GPU, Backend
from mixtures import by_token
from typer.testing import CliRunner

from tilewright.cli import app, bench_moe


@pytest.fixture
def run(reference_only):
    return lambda *words: CliRunner().invoke(app, [str(word) for word in words])


def test_generate_continues_a_text(run, ran):
    result = run(
        "generate",
        "The United States of",
        "--model",
        "EleutherAI/pythia-14m",
        "--max-new-tokens",
        6,
    )
    assert result.stdout.startswith(" America")
    assert re.search(r"\n6 tokens, [\d.]+ tokens/s, on .+ \(.+\)\n$", result.stdout)
    assert ran and ("reference" in ran) != GPU


@pytest.mark.skipif(GPU, reason="the smaller model covers the GPU")
def test_generate_answers_with_the_default_model(run):
    result = run("generate", "What is the capital of France?", "--max-new-tokens", 10)
    assert "Paris" in result.stdout


def test_plan_draws_each_worker(run):
    result = run("plan", 64, 448, 320, "--workers", 3, "--tile", "64x64x64", "--target", "a100")
    assert result.stdout.startswith("portable_bfloat16_64x64x64_streamk")
    assert re.search(r"\n +1 +12  \|1=+\|4~+\|5~+\n", result.stdout)


def test_plan_shortens_a_long_grid(run):
    assert "108 more" in run("plan", 4096, 4096, 4096, "--workers", 132).stdout


def test_bench_writes_a_table_json_and_a_plot(run, tmp_path):
    report, plot = tmp_path / "results.json", tmp_path / "results.png"
    result = run("bench", "8x64x32", "3,48,16", "--gate", "silu", "--json", report, "--plot", plot)
    assert "8x64x32" in result.stdout and "geometric mean" in result.stdout
    rows = json.loads(report.read_text())["rows"]
    assert [row["shape"] for row in rows] == ["8x64x32", "3x48x16"]
    assert all(row["tilewright_us"] > 0 and row["error"] < 2**-8 for row in rows)
    assert all(row["tilewright_host_us"] > 0 and row["host_ratio"] > 0 for row in rows)
    assert plot.read_bytes().startswith(b"\x89PNG")


def test_bench_times_attention(run):
    shapes = ("2x1x40", "1x24x24", "1x3x20")
    result = run("bench", "attention", *shapes, "--heads", 4, "--kv-heads", 2, "--json", "-")
    rows = json.loads(result.stdout)["rows"]
    assert tuple(row["shape"] for row in rows) == shapes
    assert all(row["tilewright_us"] > 0 and row["error"] < 2**-7 for row in rows)
    assert "GB/s" in run("bench", "attention", "1x1x9", "--page-size", 0).stdout


def test_bench_times_experts(run, ran):
    shapes, layer = ("1x64x32", "21x64x32"), ("--experts", 4, "--top-k", 2)
    rows = json.loads(run("bench", "moe", *shapes, *layer, "--json", "-").stdout)["rows"]
    assert tuple(row["shape"] for row in rows) == shapes
    assert all(row["tilewright_us"] > 0 and 0 < row["error"] < 2**-7 for row in rows)
    assert bool(ran) == GPU and "reference" not in ran
    result = run("bench", "moe", shapes[1], *layer, "--weights", "int4", "--json", "-")
    (row,) = json.loads(result.stdout)["rows"]
    assert "bfloat16_int4" in row["plan"] and 0.03 < row["error"] < 0.2


@pytest.mark.parametrize("peer", [bench_moe.grouped, bench_moe.looped])
def test_the_peers_of_experts_compute_the_same_layer(peer):
    backend = Backend("reference", "cuda" if GPU else "cpu")
    tensors = [backend.normal(*shape) for shape in ((9, 64), (12, 64, 64), (12, 64, 32))]
    weights, ids = backend.normal(9, 12, dtype=torch.float32).topk(2)
    expected = by_token(*tensors, weights, ids, lambda gate, up: F.silu(gate) * up)
    assert (peer(weights, ids.int())(*tensors) - expected).norm() < 2**-7 * expected.norm()


def test_commands_quantize_the_weights(run):
    report = json.loads(run("bench", "8x64x256", "--weights", "int4", "--json", "-").stdout)
    assert "bfloat16_int4" in report["rows"][0]["plan"] and 0.03 < report["rows"][0]["error"] < 0.13
    words = ("--model", "EleutherAI/pythia-14m", "--max-new-tokens", 2, "--weights", "int8")
    assert "int8 weights" in run("generate", "The", *words).stdout


@pytest.mark.parametrize(
    "words, message",
    [
        (["bench", "8x64"], "a shape must be three positive sizes"),
        (["bench", "8x8x8", "--gate", "swish"], "gate must be one of"),
        (["bench", "--plot", "a.txt"], "--plot must end in one of"),
        (["bench", "--json", "no/such/folder.json"], "--json must name a file in a folder"),
        (["bench", "attention", "1x9x8"], "want no more queries than keys"),
        (["bench", "attention", "1x1x8", "--heads", 3], "q has 3 heads"),
        (["bench", "moe", "1x8x8", "--experts", 4], "top_k is 8: want 1 to 4"),
        (["plan", 8, 8, 8, "--target", "z80"], "target must be one of"),
        (["plan", 8, 8, 8, "--schedule", "split-k", "--workers", 2], "--workers goes with"),
        (["generate", " "], "the prompt is empty"),
        (["generate", "Hi", "--model", "./no/such/folder"], "no/such/folder"),
    ],
)
def test_bad_input_ends_with_a_message(run, words, message):
    result = run(*words)
    assert result.exit_code == 1 and message in result.stderr
