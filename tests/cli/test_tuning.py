"""`tilewright tune`, and the file that it leaves for later runs."""

import json
from importlib import import_module

import pytest
import torch
from conftest import ROOT, TARGET, Backend, exact, needs_triton
from typer.testing import CliRunner

import tilewright as tw
from tilewright.cli import app
from tilewright.core.op import op_of
from tilewright.ops.gemm.op import Gemm
from tilewright.ops.gemm.plan.choice import choose
from tilewright.ops.gemm.plan.launches import Pins, launch_of
from tilewright.ops.gemm.plan.tuning import shortlist
from tilewright.planning.targets import TARGETS
from tilewright.runtime import tuning

pytestmark = needs_triton
tune = import_module("tilewright.cli.tune")  # In the package, the command has taken this name.
DEVICE = "cpu" if TARGET.backend == "cpu" else "cuda"
RELEASED = ROOT / "tests/data" / "tuning_v1.json"
KEY, GPU = "16x64x256 bfloat16 by bfloat16", f"{TARGET.name}, {TARGET.sms} SMs"


def restart():
    tuning.picks_for.cache_clear()
    Gemm.of.cache_clear()


@pytest.fixture
def file(tmp_path, monkeypatch):
    monkeypatch.setenv(tuning.VARIABLE, str(path := tmp_path / "new" / "tuning.json"))
    restart()
    yield path
    restart()


def write(file, content):
    file.parent.mkdir(exist_ok=True)
    file.write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())


def holding(gpus, version=1):
    return {"format": "tilewright-tuning", "version": version, "gpus": gpus}


def command(*words):
    return CliRunner().invoke(app, ["tune", *map(str, words)])


def default_call(ran):
    """The plan of the product that `KEY` names, once it has run rightly."""
    backend = Backend("", DEVICE)
    x, weight = backend.integers(16, 256), backend.integers(64, 256)
    assert torch.equal(tw.linear(x, weight), exact(x, weight).bfloat16())
    assert ran[-1] != "reference"
    return tw.plan(tw.linear, x, weight)


@pytest.fixture
def last_wins(monkeypatch):
    """The list of each race's contenders."""
    races = []

    def race(runs, *_, **__):
        races.append(list(runs))
        return {pick: 1e6 * 0.98 ** races[0].index(pick) for pick in runs}

    monkeypatch.setattr(tune, "race", race)
    return races


def test_later_calls_run_the_winner(file, ran, last_wins):
    before = default_call(ran)
    result = command("16x64x256", "--best", 3)
    assert result.exit_code == 0 and KEY in result.stdout and str(file) in result.stdout
    assert json.loads(file.read_text()) == holding({GPU: {KEY: last_wins[0][-1]}})
    restart()
    after = default_call(ran)
    assert after.note == "tuned" and (after.name, after.schedule) != (before.name, before.schedule)
    assert f"_{after.tile}_" in last_wins[0][-1]
    x, weight = (torch.ones(rows, 256, device=DEVICE).bfloat16() for rows in (16, 64))
    assert tw.plan(tw.linear, x, weight, weight[:, 0], epilogue="gelu").note == "tuned"
    untuned = [tw.plan(tw.linear, x[:15], weight), tw.plan(tw.linear, x, weight, target="a100")]
    untuned.append(tw.plan(tw.linear, x, weight, schedule=tw.StreamK()))
    with tw.batch_invariant():
        untuned.append(tw.plan(tw.linear, x, weight))
    assert not any("tuned" in plan.note for plan in untuned)


@pytest.mark.parametrize(
    "words, formats, options",
    [
        ("--gate silu", {}, {"gate": "gelu"}),
        ("--weights int4 --residual", {"weights": "int4"}, {"epilogue": torch.mul}),
        ("--weights fp8 --activations fp8", {"weights": "fp8", "activations": "fp8"}, {}),
    ],
)
@pytest.mark.one_in(3)
def test_a_patched_layer_finds_what_was_tuned_for_it(file, last_wins, words, formats, options):
    assert command("4x64x256", "--best", 2, *words.split()).exit_code == 0
    layer = tw.patch(torch.nn.Linear(256, 64, device=DEVICE, dtype=torch.bfloat16), **formats)
    x = torch.ones(2, 2, 256, device=DEVICE, dtype=torch.bfloat16)
    aux = (x[..., :64],) * ("epilogue" in options)
    plan = tw.plan(tw.linear, x, layer.weight, input_dtype=layer.input_dtype, aux=aux, **options)
    assert plan.note.endswith("tuned")


def test_it_times_real_calls_and_keeps_what_was_saved(file, ran):
    others = {"Another GPU, 8 SMs": {KEY: "a"}, GPU: {"another product": "b"}}
    write(file, holding(others))
    assert command("16x64x256", "--best", 2).exit_code == 0
    assert len(ran) > 20 and "reference" not in ran
    saved = json.loads(file.read_text())["gpus"]
    assert saved[GPU].pop(KEY) and saved == others


def test_a_plan_that_gives_another_result_is_not_saved(file, monkeypatch):
    calls = []

    def writing_once(*args, out=None, real=tune.multiply, **kwargs):
        if out is None:
            return real(*args, **kwargs)
        calls.append(out.fill_(1) if not calls else out)
        return out

    monkeypatch.setattr(tune, "multiply", writing_once)
    assert "disagree" in str(command("16x64x256").exception) and not file.exists()


UNREADABLE = [
    (b"", "cannot be read"),
    (json.dumps(holding({GPU: {}})).encode()[:-9], "cannot be read"),
    (b"\xff\x00\x81", "cannot be read"),
    ([1], "is not a tuning file"),
    ({"1": {"BLOCK_SIZE_M": 16}}, "is not a tuning file"),
    (holding({}, version=2), "has version 2"),
    (holding([]), "is damaged"),
    (holding({GPU: {KEY: 7}}), "is damaged"),
]


@pytest.mark.parametrize(
    "content, message", [*UNREADABLE, (holding({"Another GPU": {KEY: "a"}}), "is for Another GPU")]
)
def test_a_damaged_or_foreign_file_is_ignored_with_one_warning(file, ran, content, message):
    write(file, content)
    with pytest.warns(UserWarning, match=f"{file}.*{message}") as warnings:
        assert default_call(ran).note == ""
    assert len([w for w in warnings if str(file) in str(w.message)]) == 1


@pytest.mark.parametrize("content, message", UNREADABLE)
def test_tune_leaves_a_file_that_it_cannot_read(file, content, message):
    write(file, content)
    before, result = file.read_bytes(), command("16x64x256")
    assert result.exit_code == 1 and message in result.stderr and file.read_bytes() == before


def test_a_plan_that_does_not_exist_is_passed_over(file, ran):
    write(file, b"\xef\xbb\xbf" + json.dumps(holding({GPU: {KEY: "hopper_9x9x9"}})).encode())
    assert default_call(ran).note == "its tuned plan is not open to it"


def test_tune_says_what_it_lacks(file, monkeypatch):
    assert "a shape must be three" in command("16x64").stderr
    monkeypatch.setenv(tuning.VARIABLE, "")
    assert "TILEWRIGHT_TUNING is empty" in command("1x8x8").stderr
    monkeypatch.setattr(tune, "best_device", lambda: torch.device("cpu"))
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    assert "finds no GPU" in command("1x8x8").stderr


def on_meta(m, n, k, format=None):
    x, weight = (torch.empty(rows, k, dtype=torch.bfloat16, device="meta") for rows in (m, n))
    return x, tw.prepack(tw.quantize(weight, format, block=(1, 128))) if format else weight


@pytest.mark.parametrize("target", ["h100", "a100"])
@pytest.mark.parametrize("m, format", [(1, None), (700, None), (16, "int4"), (300, "fp8")])
def test_each_name_on_a_shortlist_brings_back_its_plan(target, m, format):
    call = op_of(tw.linear, *on_meta(m, 4096, 2048, format), target=(gpu := TARGETS[target]))
    listed = shortlist(call.problem, gpu, best=8)
    assert launch_of(listed[0], gpu) == call.launch and len(listed) >= 8
    for option in listed[::3]:
        assert choose(call.problem, gpu, Pins(pick=option.identity))[0] == launch_of(option, gpu)


def test_a_file_of_version_1_opens_whole(file, monkeypatch):
    write(file, RELEASED.read_bytes())
    monkeypatch.setattr(Gemm, "target", TARGETS["h100"])
    assert tw.plan(tw.linear, *on_meta(128, 4096, 4096)).note == "tuned"
    assert tw.plan(tw.linear, *on_meta(16, 28672, 4096, "int4"), gate="silu").note == "tuned"
    for m in (256, 2048):
        assert tw.plan(tw.linear, *on_meta(m, 4096, 4096)).note == "tuned"
    assert tw.plan(tw.linear, *(t.float() for t in on_meta(64, 512, 4096))).note.endswith("tuned")
    x, weight = on_meta(4096, 7168, 2048)
    weight = tw.quantize(weight, "fp8", block=(128, 128))
    assert tw.plan(tw.linear, x, weight, input_dtype="fp8").note == "tuned"


def test_a_saved_plan_runs_though_no_search_would_now_try_it(file, monkeypatch):
    name = "hopper_16x128x256_groups1_swapped_cluster1x1x1_stages4_smem115712_dataparallel"
    key = "4x13056x2560 bfloat16 by int4[1x128]+zero"
    write(file, holding({"h100, 132 SMs": {key: name}}))
    monkeypatch.setattr(Gemm, "target", TARGETS["h100"])
    x, weight = on_meta(4, 13056, 2560)
    weight = tw.prepack(tw.quantize(weight, "int4", block=(1, 128), symmetric=False))
    call = op_of(tw.linear, x, weight, target=None)
    assert call.plan.note == "tuned" and call.plan.tile == (16, 128, 256)
    assert name not in [x.identity for x in shortlist(call.problem, TARGETS["h100"], best=10**4)]
