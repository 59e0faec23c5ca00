"""The example that fine-tunes experts with transformers' Trainer. It takes any GPU."""

import re
import runpy
import sys

import pytest
from conftest import GPU, ROOT, seldom
from tiny_models import saved, tiny

from tilewright.ops.moe import training


@pytest.mark.parametrize("case", ["plain", "int4", seldom("saved")])
def test_the_loss_follows_the_stock_one(reference_only, monkeypatch, capsys, tmp_path, case):
    arguments = {"int4": ["--weights", "int4", "--learning-rate", 0.01]}.get(case, [])
    if case == "saved":
        (text := tmp_path / "text").write_text("w1 w2 w3 w4 w5 " * 200)  # words that it knows
        arguments = [*saved(tiny("mixtral"), tmp_path)[:2], "--text", text]
    passes, backward = [], training.backward
    monkeypatch.setattr(training, "backward", lambda *given: passes.append(1) or backward(*given))
    monkeypatch.setattr(sys, "argv", ["finetune_moe.py", "--steps", "5", *map(str, arguments)])
    runpy.run_path(str(ROOT / "examples/finetune_moe.py"), run_name="__main__")
    found = re.findall(r"stock loss (\S+), patched loss (\S+)", capsys.readouterr().out)
    stock, ours = ([*map(float, column)] for column in zip(*found, strict=True))
    assert len(passes) == 5 * 2 and ours[-1] < ours[0] - 0.2
    assert ours == pytest.approx(stock, abs=0.03 if GPU else 2e-4)  # A GPU trains in bfloat16.
