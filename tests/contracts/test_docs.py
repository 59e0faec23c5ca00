"""The Python in the README and in `docs/` runs, and the signatures there are the real ones.

Each `python` block runs by itself, on the CPU, in an empty folder. A name that it uses but does not
define comes from `NAMES`. A block with a bare `*,` in it lists signatures instead, each of which is
compared with the function's. A block right after `<!-- not run: the reason -->` is only parsed.
"""

import ast
import inspect
import re
import runpy
import statistics
from functools import reduce

import pytest
import torch
import torch.nn.functional as F
from conftest import ROOT
from folders import IDS, tiny

import tilewright as tw

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
BLOCK = re.compile(r"(<!-- not run: .+ -->\s*)?^```python\n((?s:.*?))^```", re.MULTILINE)


def normal(*shape):
    return lambda: torch.randn(shape) / 4


def saved():
    tiny().save_pretrained("checkpoint")
    return "checkpoint"


NAMES = {
    "tw": lambda: tw,
    "torch": lambda: torch,
    "F": lambda: F,
    "x": normal(4, 128),
    "weight": normal(128, 128),
    "bias": normal(128),
    "residual": normal(4, 128),
    "scale": lambda: 0.5,
    "gate_up": normal(64, 128),
    "down": normal(128, 32),
    "gate_ups": normal(16, 64, 128),
    "downs": normal(16, 128, 32),
    "router": normal(16, 128),
    "logits": normal(4, 16),
    "q": normal(2, 1, 4, 32),
    **dict.fromkeys(("k", "v"), normal(2, 1, 2, 32)),
    **dict.fromkeys(("k_cache", "v_cache"), normal(4, 16, 2, 32)),
    **dict.fromkeys(("rotary_cos", "rotary_sin"), normal(32, 16)),
    "lengths": lambda: torch.tensor([3, 20]),
    "table": lambda: torch.tensor([[2, 0], [1, 3]]),
    "latents": normal(4, 16, 1, 576),
    "absorbed_q": normal(2, 1, 16, 576),
    "drafts": normal(2, 3, 4, 32),
    "model": tiny,
    "inputs": lambda: {"input_ids": IDS, "max_new_tokens": 2},
    "name_or_folder": saved,
    "folder": lambda: "saved",
}
ON_ONE_PAGE = {"moe.md": {"gate_up": NAMES["gate_ups"], "down": NAMES["downs"]}}


def blocks(signatures):
    for page in PAGES:
        text = page.read_text()
        for found in BLOCK.finditer(text):
            if bool(re.search(r"\*,", found[2])) == signatures:
                line = text.count("\n", 0, found.start(2))
                yield pytest.param(page.name, found[2], bool(found[1]), id=f"{page.name}:{line}")


@pytest.mark.parametrize("page, code, exempt", [*blocks(signatures=False)])
def test_an_example_runs(page, code, exempt, tmp_path, monkeypatch, reference_only):
    tree = ast.parse(code)
    if exempt:
        pytest.skip("its page says why it is not run")
    monkeypatch.chdir(tmp_path)
    used = {node.id for node in ast.walk(tree) if isinstance(node, ast.Name)}
    makers = NAMES | ON_ONE_PAGE.get(page, {})
    scope = {name: make() for name, make in makers.items() if name in used}
    exec(compile(tree, page, "exec"), scope)
    plain = {name: t for name, t in scope.items() if type(t) is torch.Tensor}
    assert [name for name, t in plain.items() if not t.isfinite().all()] == []


def parameters_of(function):
    named = inspect.signature(function).parameters.values()
    return [
        (p.name, p.kind, p.default) for p in named if p.kind != p.VAR_KEYWORD and p.name != "cls"
    ]


@pytest.mark.parametrize("page, code, exempt", [*blocks(signatures=True)])
def test_signatures_are_the_real_ones(page, code, exempt):
    listed = re.findall(r"^(?:\w+ = )?tw\.([\w.]+)\(((?:[^()]|\([^()]*\))*)\)", code, re.MULTILINE)
    assert listed
    for name, parameters in listed:
        real = reduce(getattr, name.split("."), tw)
        real = parameters_of(real.__new__ if real is tw.Quantized else real)
        stated = parameters_of(eval(f"(lambda {parameters}: 0)", {"torch": torch}))
        assert stated == real[: len(stated)], name  # A page may leave out the last ones.


def test_the_summary_and_the_plot_are_of_the_measured_cases():
    picture = (ROOT / "docs/speed.svg").read_text()
    plot = runpy.run_path(str(ROOT / "tools/plot.py"))
    assert len(plot["suites"]()) == 15
    for suite, cases in plot["suites"]():
        speeds = plot["speeds_of"](cases, "Speed")
        assert (suite["Worst"], suite["Best"]) == (f"{min(speeds):.2f}x", f"{max(speeds):.2f}x")
        for race in ["Speed", "Apart"]:
            mean = statistics.geometric_mean(plot["speeds_of"](cases, race))
            assert float(suite[race][:-1]) == pytest.approx(mean, abs=0.01)
        assert f">{suite['Apart']}<" in picture


def test_each_link_leads_somewhere():
    for page in PAGES:
        for path, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text()):
            target = page.parent / path if path else page
            assert target.exists(), f"{page.name}: {path}"
            headings = re.findall(r"^#+ (.+)", target.read_text(), re.MULTILINE) if anchor else [""]
            anchors = [re.sub(r"[^\w -]", "", one).lower().replace(" ", "-") for one in headings]
            assert anchor in anchors, f"{page.name}: {path}#{anchor}"
