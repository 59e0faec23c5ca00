"""Each example, run as a script, prints what it should."""

import re
import runpy
import sys

import pytest
from conftest import GPU, ROOT
from folders import formats_of, stock

EXAMPLES = ROOT / "examples"
# On a GPU they run in bfloat16, whose roundings add up over the model's 30 layers.
LOGITS_BOUND = 2**-4 if GPU else 1e-5


@pytest.fixture
def run(reference_only, monkeypatch, capsys):
    def lines_of(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        runpy.run_path(str(EXAMPLES / name), run_name="__main__")
        return capsys.readouterr().out.splitlines()

    return lines_of


def numbers(lines, pattern):
    return [float(line.split()[-1]) for line in lines if re.match(pattern, line)]


def test_fused_mlp(run):
    errors = numbers(run("fused_mlp.py"), "output|gradient")
    assert len(errors) == 5 and max(errors) < 2**-7


def test_qlora_trains_all_seven_targets_of_the_default_model_and_merges(run, tmp_path):
    lines = run("qlora.py", "--steps", 2, "--output", tmp_path)
    first, second = numbers(lines, "step")
    assert second < first - 0.3
    assert "trained: q_proj k_proj v_proj o_proj gate_proj up_proj down_proj" in lines
    assert numbers(lines, "relative change")[0] < LOGITS_BOUND
    merged, report = stock(tmp_path, output_loading_info=True)
    assert not any(report.values()) and not formats_of(merged)


def test_shared_prefix(run):
    lines = run("shared_prefix.py", "--batch", 5, "--prefix-pages", 20)
    once, each = map(int, re.findall(r"\d+", lines[0]))
    assert each - once == 4 * 20 * 16 and numbers(lines, "relative")[0] < 2**-7


def test_paged_decoding(run):
    lines = run("paged_decoding.py", "--new-tokens", 3)
    pages = [re.findall(r"\d+", line.partition(":")[0]) for line in lines if line[:5] == "pages"]
    assert list(map(len, pages)) == [1, 2, 1] and numbers(lines, "relative")[0] < LOGITS_BOUND
