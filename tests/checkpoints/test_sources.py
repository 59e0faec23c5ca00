"""`tw.load` reads the files that transformers would."""

import huggingface_hub
import pytest
import torch
from folders import assert_same_logits, assert_same_values, edit_json, seeing, stock, tiny
from safetensors.torch import load_file, save_file

import tilewright as tw
from tilewright.checkpoints import files

pytestmark = pytest.mark.usefixtures("reference_only")


def other():
    model = tiny()
    for parameter in model.parameters():
        parameter.data *= 2
    return model


def test_a_single_file_comes_before_an_index_and_a_named_one_before_both(tmp_path):
    tiny().save_pretrained(tmp_path, max_shard_size="50KB")
    save_file(other().state_dict(), tmp_path / "model.safetensors")
    assert_same_values(tw.load(tmp_path), other())
    edit_json(tmp_path / "config.json", transformers_weights=files.INDEX)
    assert_same_values(model := tw.load(tmp_path), tiny())
    assert_same_values(stock(tmp_path), tiny())
    tw.save(model, tmp_path)
    assert_same_values(tw.load(tmp_path), tiny())


def test_the_index_decides_between_two_copies_of_a_tensor(tmp_path):
    tiny().save_pretrained(tmp_path, max_shard_size="50KB")
    for path in tmp_path.glob("*.safetensors"):
        save_file(other().state_dict() | {k: t + 0 for k, t in load_file(path).items()}, path)
    assert_same_values(tw.load(tmp_path), tiny())


def test_revisions_open_from_the_cache_alone(tmp_path, monkeypatch):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    (refs := tmp_path / "models--a--b/refs").mkdir(parents=True)
    for branch, digit, model in [("main", "1", tiny()), ("next", "2", other())]:
        model.save_pretrained(refs.parent / "snapshots" / (digit * 40), max_shard_size="90KB")
        (refs / branch).write_text(digit * 40)
    assert_same_values(tw.load("a/b"), tiny())
    assert_same_values(tw.load("a/b", revision="next"), other())
    with pytest.raises(FileNotFoundError, match="did not come from the hub"):
        tw.load("a/b", revision="last")
    with pytest.raises(ValueError, match=r"revision is 'next', and .* is a folder"):
        tw.load(refs, revision="next")


def test_a_save_during_a_load_is_noticed(tmp_path, monkeypatch):
    tw.save(tiny(hidden_act="relu"), tmp_path)
    find = files.Source.weight_files
    saving = lambda source: tw.save(other(), tmp_path) or find(source)  # noqa: E731
    monkeypatch.setattr(files.Source, "weight_files", saving)
    with pytest.raises(OSError, match="was saved over while it was being opened"):
        tw.load(tmp_path)


def test_generation_settings_may_be_in_the_models_config(tmp_path):
    tiny().save_pretrained(tmp_path)
    (tmp_path / "generation_config.json").unlink()
    edit_json(tmp_path / "config.json", no_repeat_ngram_size=2)
    settings = tw.load(tmp_path).generation_config
    assert settings == stock(tmp_path).generation_config and settings.no_repeat_ngram_size == 2


def test_a_language_model_that_comes_only_with_its_vision_tower(tmp_path):
    (model := seeing("mistral3")).save_pretrained(tmp_path)
    assert_same_logits(tw.load(tmp_path, dtype=torch.float32), model)
