"""`tilewright quantize`: its calibration, and what it says of the result."""

import re

import pytest
import torch
import transformers
from folders import assert_same_values
from tiny_models import saved, tiny
from typer.testing import CliRunner

import tilewright as tw
from tilewright.cli import app, fidelity

pytestmark = pytest.mark.usefixtures("reference_only")
IDS = torch.randint(64, (1, 300), generator=torch.Generator().manual_seed(0))
TEXT = " ".join(f"w{i}" for i in IDS[0].tolist())


def run(*words):
    return CliRunner().invoke(app, ["quantize", *map(str, words), "--device", "cpu"])


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
@torch.no_grad()
def test_it_ends_with_the_distance_from_the_source(tmp_path, monkeypatch, family):
    monkeypatch.setattr(fidelity, "TEXT", TEXT)
    saved(stock := tiny(family), tmp_path / "plain")
    last = run(tmp_path / "plain", tmp_path / "new", "--weights", "int4").stdout.splitlines()[-1]
    found = re.search(r"on 300 tokens: KL divergence (.+), top-1 agreement (.+)%$", last)
    models = (stock, tw.load(tmp_path / "new", device="cpu"))
    p, q = (model(IDS).logits[0].double().softmax(1) for model in models)
    assert float(found[1]) == pytest.approx(float((p * (p / q).log()).sum(1).mean()), abs=1e-4)
    same = float((p.argmax(1) == q.argmax(1)).double().mean())
    assert float(found[2]) == pytest.approx(100 * same, abs=0.051) and same < 1


def test_without_a_tokenizer_it_says_so(tmp_path):
    tiny("llama").save_pretrained(tmp_path / "plain")
    result = run(tmp_path / "plain", tmp_path / "new", "--weights", "nvfp4", "--layout", "modelopt")
    assert result.exit_code == 0 and "not compared with its source: " in result.stdout
    assert (tmp_path / "new/hf_quant_config.json").exists()


def test_a_file_a_text_and_its_tokens_calibrate_alike(tmp_path):
    saved(model := tiny("mistral", max_position_embeddings=128), source := tmp_path / "plain")
    (file := tmp_path / "text.txt").write_text(TEXT.replace(" ", "\r\n"), "utf-8-sig")
    result = run(source, tmp_path / "new", "--activations", "int8", "--calibration", file)
    assert result.exit_code == 0 and "Calibrating" in result.stderr
    options = {"weights": "int8", "activations": "int8"}
    tw.patch(model, **options, calibration=IDS.split(128, 1))
    assert_same_values(loaded := tw.load(tmp_path / "new"), model)
    assert_same_values(tw.load(source, device="cpu", **options, calibration=[TEXT]), model)
    scales = [m.model.layers[1].mlp.up_proj.input_scale for m in (loaded, model)]
    assert scales[0] == scales[1] > 0
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "new")("w5").input_ids == [5]


def test_calibrated_experts_are_saved_as_engines_open_them(tmp_path):
    saved(tiny("mixtral"), tmp_path / "plain")
    (file := tmp_path / "text.txt").write_text(TEXT)
    words = ["--weights", "fp8", "--activations", "fp8", "--calibration", file]
    assert run(tmp_path / "plain", tmp_path / "new", *words).exit_code == 0
    layer = tw.load(tmp_path / "new").model.layers[0]
    assert layer.self_attn.q_proj.input_scale and "input_scale" not in vars(layer.mlp.experts)


@pytest.mark.parametrize(
    "content, message", [(None, "No such file"), (b" \n", "is empty"), (b"\xff\xfew", "no UTF-8")]
)
def test_a_bad_file_ends_it_before_anything_is_written(tmp_path, content, message):
    if content is not None:
        (tmp_path / "text").write_bytes(content)
    result = run(tmp_path / "plain", tmp_path / "new", "--calibration", tmp_path / "text")
    assert result.exit_code == 1 and message in result.stderr and not (tmp_path / "new").exists()
