"""`tw.save` and `tilewright quantize`: nothing is lost."""

import itertools
import json
import os
from pathlib import Path

import pytest
import torch
import transformers
from folders import (
    AWQ,
    FP8,
    GPTQ,
    LAYER,
    assert_same_logits,
    assert_same_values,
    formats_of,
    stock,
    tiny,
    write_quantized,
)
from typer.testing import CliRunner

import tilewright as tw
from tilewright.checkpoints import writing
from tilewright.cli import app

pytestmark = pytest.mark.usefixtures("reference_only")


def contents(folder):
    return {str(p.relative_to(folder)): p.is_file() and p.read_bytes() for p in folder.rglob("*")}


@pytest.fixture
def small_shards(monkeypatch):
    monkeypatch.setattr(writing, "SHARD_BYTES", 30_000)


@pytest.mark.parametrize("family", ["gpt2", "mixtral", "gpt_oss"])
def test_a_plain_model_is_a_plain_checkpoint(tmp_path, small_shards, family):
    tw.save(tw.patch(tiny(family)), tmp_path)
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    assert "tilewright" not in (tmp_path / "config.json").read_text()
    assert_same_values(stock(tmp_path), tiny(family))


@pytest.mark.filterwarnings("ignore:stock transformers")
@pytest.mark.parametrize("config", [GPTQ, GPTQ | {"bits": 8}, GPTQ | {"sym": True}, AWQ, FP8])
def test_other_formats_convert_exactly_and_in_place(tmp_path, small_shards, config):
    expected = write_quantized(tmp_path, config, "mixtral")
    tw.save(model := tw.load(tmp_path), tmp_path)
    again = tw.load(tmp_path)
    assert formats_of(again) == formats_of(model)
    assert_same_values(again, expected)
    assert_same_logits(again, model)


def test_odd_sizes_fill_no_whole_word(tmp_path):
    model = tw.patch(
        tiny(intermediate_size=34, vocab_size=97), weights="int4", block=(1, -1), skip=()
    )
    tw.save(model, tmp_path)
    assert_same_values(tw.load(tmp_path), model)


def test_a_quantized_head_is_no_longer_tied(tmp_path):
    model = tw.patch(tiny(tie_word_embeddings=True), weights="int8", skip=())
    tw.save(model, tmp_path)
    assert not json.loads((tmp_path / "config.json").read_text())["tie_word_embeddings"]
    assert_same_values(tw.load(tmp_path), model)


@pytest.mark.parametrize(
    "family, options, message",
    [
        ("llama", {"weights": "bf8"}, "q_proj.weight: it is bf8"),
        ("llama", {"weights": "mxfp4", "block": (1, 64)}, r"want whole blocks of \(1, 32\)"),
        ("llama", {"weights": "int4", "block": (1, 40)}, "64 columns in groups of 40"),
        ("gpt2", {"weights": "int8"}, r"c_attn.weight: it is stored as \[K, N\]"),
        ("gpt_oss", {"weights": "mxfp4"}, "gate_up_proj: this model's files stack the experts"),
    ],
)
def test_what_the_format_cannot_hold_is_refused(tmp_path, family, options, message):
    with pytest.raises(ValueError, match=f"compressed-tensors cannot hold .*{message}"):
        tw.save(tw.patch(tiny(family), **options), tmp_path / "new")
    assert not contents(tmp_path)


@pytest.mark.parametrize(
    "parts, message",
    [
        ({"perm": torch.arange(64).flip(0)}, "act-order"),
        ({"zero": torch.full((64, 1), 7.5)}, "zero points are not all integers from 0 to 15"),
    ],
)
def test_a_weight_made_by_hand_is_checked(tmp_path, parts, message):
    model, data = tiny(), torch.zeros(64, 32, dtype=torch.uint8)
    weight = tw.Quantized(data, torch.ones(64, 1), block=(1, -1), format="int4", **parts)
    model.get_submodule(LAYER).weight = torch.nn.Parameter(weight, requires_grad=False)
    with pytest.raises(ValueError, match=f"{LAYER}.weight: .*{message}"):
        tw.save(model, tmp_path)


def test_bad_arguments(tmp_path):
    with pytest.raises(TypeError, match="model must be a transformers model, got Linear"):
        tw.save(torch.nn.Linear(2, 2), tmp_path)
    with pytest.raises(ValueError, match="is on the meta device"):
        tw.save(tiny().to("meta"), tmp_path)
    (tmp_path / "file").write_text("mine")
    with pytest.raises(ValueError, match="a file: want a folder"):
        tw.save(tiny(), tmp_path / "file")
    assert contents(tmp_path) == {"file": b"mine"}


def test_a_save_replaces_the_checkpoint_and_nothing_else(tmp_path):
    tiny("mixtral").save_pretrained(tmp_path, max_shard_size="50KB")
    (tmp_path / "quantize_config.json").write_text(json.dumps(GPTQ))
    (tmp_path / "notes.txt").write_text("mine")
    tw.save(tiny(), tmp_path)
    names = ["config.json", "generation_config.json", "model.safetensors", "notes.txt"]
    assert sorted(contents(tmp_path)) == names
    assert_same_values(tw.load(tmp_path), tiny())


@pytest.mark.parametrize("existing", [False, True])
@pytest.mark.parametrize("owner, name", [(writing, "save_file"), (os, "fsync"), (Path, "replace")])
def test_a_save_may_be_interrupted_at_any_step(
    tmp_path, monkeypatch, small_shards, owner, name, existing
):
    folder, function, model = tmp_path / "out", getattr(owner, name), tiny()
    if existing:
        tiny("gpt2").save_pretrained(folder)
    before = contents(tmp_path)
    for step in itertools.count():
        calls = itertools.count()

        def interrupted(*args, calls=calls, step=step):
            result = function(*args)
            # Were the process killed here, the old files would all exist, and no mix would load.
            now = contents(tmp_path)
            assert {*before.values()} <= {*now.values()}
            if before and now.get("out/config.json") == before["out/config.json"]:
                assert before.items() <= now.items()
            if next(calls) == step:
                raise KeyboardInterrupt
            return result

        monkeypatch.setattr(owner, name, interrupted)
        try:
            tw.save(model, folder)
            break
        except KeyboardInterrupt:
            assert contents(tmp_path) == before
    assert step > 2
    assert_same_values(tw.load(folder), model)


def run(*words):
    return CliRunner().invoke(app, ["quantize", *map(str, words)])


def test_the_command_writes_a_model_with_its_tokenizer(tmp_path):
    name = "EleutherAI/pythia-14m"
    result = run(name, tmp_path, "--weights", "int8", "--skip", "dense")
    assert result.stdout.startswith(f"wrote {tmp_path}: int8, ") and "Saving" in result.stderr
    model, tokenizer = tw.load(tmp_path), transformers.AutoTokenizer.from_pretrained(tmp_path)
    assert len(formats_of(model)) == 6 * 3
    ids = tokenizer("The United States of", return_tensors="pt").input_ids.to(model.device)
    assert tokenizer.decode(model.generate(ids, max_new_tokens=1)[0, -1]) == " America"


@pytest.mark.parametrize(
    "target, words, message",
    [
        ("plain", [], "the model's own"),
        ("new", ["--weights", "bf8"], "--weights must be one of"),
        ("new", ["--block", "wide"], "--block must be"),
        ("new", ["--block", "0"], "block must have positive sides"),
        ("new", ["--weights", "int4", "--block", "40"], "cannot hold"),
    ],
)
def test_the_command_refuses_before_it_writes(tmp_path, target, words, message):
    tiny().save_pretrained(tmp_path / "plain")
    before = contents(tmp_path)
    result = run(tmp_path / "plain", tmp_path / target, *words)
    assert result.exit_code == 1 and message in result.stderr and contents(tmp_path) == before
