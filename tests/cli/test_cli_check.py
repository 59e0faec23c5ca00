import json
from importlib import import_module

import pytest
import torch
from conftest import GPU, needs_gpu
from typer.testing import CliRunner

from tilewright.cli import app
from tilewright.cli.check_cases import Case, cases

check = import_module("tilewright.cli.check")


def run(*words):
    return CliRunner().invoke(app, ["check", *map(str, words)])


@needs_gpu
@pytest.mark.parametrize("match", ["linear, 3", "moe, 3", "attention, 3", "1 tokens"])
def test_this_card_passes(reference_only, ran, tmp_path, match):
    result = run("--json", tmp_path / "report.json", "--match", match)
    report = json.loads((tmp_path / "report.json").read_text())
    assert result.exit_code == 0, result.stdout
    assert report["target"]["name"] == torch.cuda.get_device_name() and report["versions"]["torch"]
    assert len(report["rows"]) == report["cases"] and all("error" in x for x in report["rows"])
    assert "attention" in match or set(ran) - {"reference"}


def test_every_case_runs_on_the_reference(reference_only):
    results = {case.name: case.call(*case.tensors) for case in cases() if "3 tokens" in case.name}
    assert len(results) == 22 and all(y.isfinite().all() and y.any() for y in results.values())


@pytest.mark.parametrize(
    "results, words",
    [([1, 1.1, 1.1], "off by 0.1"), ([1, 1, 1.001], "other bits"), ([1, torch.nan, 1], "by nan")],
)
def test_a_fault_is_reported_and_the_rest_still_runs(monkeypatch, tmp_path, results, words):
    answers, ones = iter(results), (torch.ones(2),)
    faulty = Case("faulty", lambda x: x * next(answers), ones)
    monkeypatch.setattr(check, "cases", lambda: [faulty, Case("sound", torch.neg, ones)])
    monkeypatch.setattr(check, "_timings", lambda device: [])
    monkeypatch.setattr(check, "_gpu", lambda: torch.device("cpu"))
    result = run("--json", tmp_path / "report.json")
    first, second = json.loads((tmp_path / "report.json").read_text())["rows"]
    assert result.exit_code == 1 and "1 of 2 cases failed" in result.stdout
    assert words in first["failure"] and second == {"name": "sound", "error": 0}


def test_it_says_what_it_cannot_check(tmp_path):
    result = run("--json", tmp_path / "report.json", "--match", "nothing")
    assert result.exit_code == 1 and not any(tmp_path.iterdir())
    assert ("--match is 'nothing'" if GPU else "finds no GPU") in result.stderr
