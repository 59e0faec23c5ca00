"""`tw.save` and `tilewright quantize`: nothing is lost."""

import itertools
import json
import os
import shutil
import threading
from pathlib import Path

import peft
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
    contents,
    edit_json,
    edit_tensors,
    formats_of,
    seeing,
    stock,
    tensors_in,
    tiny,
    write_quantized,
)
from transformers import conversion_mapping
from typer.testing import CliRunner

import tilewright as tw
from tilewright.checkpoints import twin, writing
from tilewright.cli import app

pytestmark = pytest.mark.usefixtures("reference_only")


@pytest.fixture
def small_shards(monkeypatch):
    monkeypatch.setattr(writing, "SHARD_BYTES", 30_000)


@pytest.mark.parametrize("family", ["gpt2", "mixtral", "gpt_oss"])
def test_a_plain_model_is_a_plain_checkpoint(tmp_path, small_shards, family):
    tw.save(tw.patch(tiny(family)), tmp_path)
    assert len(list(tmp_path.glob("*.safetensors"))) > 2
    assert "tilewright" not in (tmp_path / "config.json").read_text()
    assert_same_values(stock(tmp_path), tiny(family))


@pytest.mark.parametrize("config", [GPTQ, GPTQ | {"bits": 8}, GPTQ | {"sym": True}, AWQ, FP8])
def test_other_formats_convert_exactly_and_in_place(tmp_path, small_shards, config):
    expected = write_quantized(tmp_path, config, "mixtral")
    tw.save(model := tw.load(tmp_path), tmp_path, strict=bool(config.get("sym")))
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


def test_an_index_tells_the_weights_from_other_safetensors_files(tmp_path):
    (tmp_path / "mine.safetensors").write_text("mine")
    tw.save(tiny(), tmp_path)
    index = json.loads((tmp_path / "model.safetensors.index.json").read_text())
    assert index["weight_map"] == dict.fromkeys(tiny().state_dict(), "model.safetensors")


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


@pytest.mark.parametrize("linked", [True, False])
def test_a_kill_at_any_step_leaves_a_checkpoint_that_loads(
    tmp_path, monkeypatch, small_shards, linked
):
    folder, replace, moments = tmp_path / "out", Path.replace, []
    old, new = tiny(hidden_act="relu"), tw.patch(tiny(), weights="int8")
    tw.save(old, folder)

    def copying(*args):
        moments.append(shutil.copytree(folder, tmp_path / str(len(moments))))
        return replace(*args)

    def refusing(*args, **options):
        raise PermissionError

    with monkeypatch.context() as patched:
        patched.setattr(Path, "replace", copying)
        patched.setattr(os, "link", os.link if linked else refusing)
        tw.save(new, folder)
    assert len(moments) > 10
    for number, moment in enumerate(moments):
        assert_same_logits(tw.load(moment, device="cpu"), new if number else old)
    assert_same_logits(stock(middle := moments[len(moments) // 2]), new)
    tw.save(tw.load(middle, device="cpu"), middle)
    assert contents(middle) == contents(folder)


def test_a_second_save_waits_for_the_first(tmp_path, monkeypatch):
    first, second, replace = tiny(hidden_act="relu"), tiny("gpt2"), Path.replace
    other = threading.Thread(target=tw.save, args=(second, tmp_path))

    def pausing(*args):
        if other.ident is None:
            other.start()
            other.join(0.5)
            assert other.is_alive()
        return replace(*args)

    monkeypatch.setattr(Path, "replace", pausing)
    tw.save(first, tmp_path)
    other.join()
    assert_same_logits(tw.load(tmp_path), second)
    assert len(contents(tmp_path)) == 3


def test_compiled_layers_are_saved_under_their_own_names(tmp_path):
    model, expected = (tw.patch(tiny(), weights="int8") for _ in range(2))
    model.model.layers[0] = torch.compile(model.model.layers[0])
    tw.save(torch.compile(model), tmp_path)
    assert_same_values(tw.load(tmp_path), expected)


def adapted(model):
    model.add_adapter(peft.LoraConfig(target_modules=["o_proj"]))


@pytest.mark.parametrize(
    "change, message",
    [
        (adapted, f"has no {LAYER}.weight, but .*base_layer.*merge or unload"),
        (lambda m: m.model.layers.pop(0), "has no model.layers.0"),
        (lambda m: m.set_output_embeddings(torch.nn.Linear(64, 3)), r"lm_head.weight is \[3, 64"),
        (lambda m: m.get_submodule(LAYER).weight.scale[0].fill_(torch.nan), "scales hold NaN"),
    ],
)
def test_a_model_that_would_not_load_again_is_refused(tmp_path, change, message):
    tw.save(model := tw.patch(tiny(), weights="int8"), tmp_path)
    before = contents(tmp_path)
    change(model)
    with pytest.raises(ValueError, match=message):
        tw.save(model, tmp_path)
    assert contents(tmp_path) == before


def test_save_pretrained_refuses_codes_before_it_writes_but_takes_adapters(tmp_path):
    model = tiny()
    tw.patch(model.model.layers[0].mlp, weights="int8")
    with pytest.raises(ValueError, match=r"gate_proj.weight is int8, .* want tw.save"):
        model.save_pretrained(tmp_path)
    assert not contents(tmp_path)
    adapted(model)
    model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"folder has an adapter_config\.json"):
        tw.save(tiny(), tmp_path)


@pytest.mark.parametrize("read", [tw.load, stock])
def test_what_was_not_loaded_is_not_saved_over(tmp_path, read):
    seeing("qwen3_5").save_pretrained(tmp_path / "whole")
    before, model = contents(tmp_path), read(tmp_path / "whole")
    with pytest.raises(ValueError, match=r"not loaded, such as model\.visual"):
        tw.save(model, tmp_path / "new/../whole")
    assert contents(tmp_path) == before
    tw.save(model, tmp_path / "text")
    assert_same_logits(stock(tmp_path / "text"), model)


def test_the_table_of_names_is_made_once_however_many_layers(tmp_path, monkeypatch):
    calls, table = [], twin.get_model_conversion_mapping
    for module in (twin, conversion_mapping):
        spy = lambda *args, **options: calls.append(1) or table(*args, **options)  # noqa: E731
        monkeypatch.setattr(module, "get_model_conversion_mapping", spy)
    tw.save(tw.patch(tiny("mixtral", num_hidden_layers=3), weights="int8"), tmp_path)
    assert len(calls) == 1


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
        ("plain/a/b/../..", [], "the model's own"),
        ("new/deep", ["--skip", "q_proj"], "vLLM would not open"),
        ("new", ["--skip", "layers"], "no layer to quantize"),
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


@pytest.mark.parametrize("family", ["gemma3", "mistral3", "qwen3_5"])
@pytest.mark.filterwarnings("ignore:.* has no use for 1 ")
def test_the_command_keeps_all_but_the_language_models_layers_as_they_are(tmp_path, family):
    source, target = tmp_path / "plain", tmp_path / "int8"
    seeing(family).save_pretrained(source)
    edit_tensors(source, {"mtp.fc.weight": torch.randn(4, 8).half()})
    assert run(source, target, "--skip", "down_proj").exit_code == 0
    before, after = tensors_in(source), tensors_in(target)
    rounded = before.keys() - after.keys()
    assert len(rounded) == 6 and all("language_model" in name for name in rounded)
    assert all(torch.equal(after[name], before[name]) for name in before.keys() - rounded)
    config = json.loads((target / "config.json").read_text())
    assert "vision_config" in config and "mtp.fc" in config["quantization_config"]["ignore"]
    pytest.importorskip("compressed_tensors")
    opened = [transformers.AutoModelForImageTextToText.from_pretrained(target)]
    for model in opened + ([stock(target)] if family != "mistral3" else []):
        assert_same_logits(model, tw.load(target, device="cpu"))


def test_the_command_replaces_one_models_files_by_anothers_and_keeps_the_users(tmp_path):
    first, second, target = (tmp_path / name for name in ("first", "second", "out"))
    both = {"LICENSE": "MIT", "tokenizer_config.json": "{}"}
    only = {"additional_chat_templates/tools.jinja": "a", "chat_template.jinja": "b", "NOTICE": "c"}
    only |= {"video_preprocessor_config.json": "{}"}
    mine = {"LICENSE": "mine", "tokenizer_notes.md": "mine"}
    for folder, files in {first: both | only, second: both, target: mine}.items():
        for name, text in files.items():
            (folder / name).parent.mkdir(exist_ok=True, parents=True)
            (folder / name).write_text(text)
    for source, files in {first: both | only, second: both}.items():
        tiny().save_pretrained(source)
        (source / "generation_config.json").unlink()
        edit_json(source / "config.json", repetition_penalty=1.5)
        assert run(source, target).exit_code == 0
        found = {k: v for k, v in contents(target).items() if v and k[0] != "."}
        assert json.loads(found.pop("generation_config.json"))["repetition_penalty"] == 1.5
        del found["config.json"], found["model.safetensors"]
        assert {k: v.decode() for k, v in found.items()} == files | mine | {"LICENSE.source": "MIT"}
