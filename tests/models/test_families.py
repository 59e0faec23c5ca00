"""Each causal family in transformers agrees with its stock model, or is refused by name.

pytest's `-rs` lists the refusals, as skips.
"""

import copy
import re
from functools import lru_cache

import families
import pytest
import torch
from codes import values_of
from folders import assert_same_values, formats_of, stock
from typer.testing import CliRunner

import tilewright as tw
from tilewright.cli import app
from tilewright.models.generation import Generator

pytestmark = pytest.mark.usefixtures("reference_only")
IDS = torch.arange(12)[None] * 7 + 3
QUICK = ("jetmoe", "llama4_text", "gpt_bigcode")
EXACT = 1e-4  # the same values in float32, summed in another order
FORMATS = {
    "int8": {"weights": "int8"},
    "fp8": {"weights": "fp8", "activations": "fp8"},
}


@pytest.fixture(
    scope="module",
    params=[
        pytest.param(name, marks=() if name in QUICK else pytest.mark.exhaustive)
        for name in families.NAMES
        if name not in families.UNMADE
    ],
)
def family(request):
    return request.param


@pytest.fixture
def model(family):
    return copy.deepcopy(built(family))


@pytest.fixture
def folder(model, tmp_path):
    model.save_pretrained(tmp_path / "plain")
    return tmp_path / "plain"


built = lru_cache(1)(families.build)


@torch.no_grad()
def distance(got, expected):
    def logits(model):
        torch.manual_seed(0)
        return model(input_ids=IDS).logits.float().nan_to_num(neginf=0)

    return (logits(got) - logits(expected)).norm() / logits(expected).norm()


def with_values_of(quantized, model):
    """`model`, in which a tied head is its own if it was quantized."""
    for name in formats_of(quantized):
        layer, _, attribute = name.rpartition(".")
        values = values_of(quantized.get_parameter(name)).float().contiguous()
        setattr(model.get_submodule(layer), attribute, torch.nn.Parameter(values))
    return model


def refused(message, target):
    assert re.search(r"((\w+\.)+\w+|no layer).*: want ", message) and not target.exists(), message
    pytest.skip(re.sub(r"(\w+\.)+\w+", "X", message))


def assert_opens(target, ours, rounds_inputs=False):
    """With inputs in fp8, a sum in another order may round to the next code."""
    kind = type(ours) if ours.config.model_type.endswith("_text_model") else None  # No Auto has it.
    read = kind.from_pretrained if kind else stock
    opened, report = read(target, output_loading_info=True)
    assert not report["missing_keys"] and not report["mismatched_keys"]
    assert distance(opened, ours) < (0.12 if rounds_inputs else EXACT)


def test_patch(model, family):
    assert distance(tw.patch(model, merge=True), built(family)) < EXACT
    assert distance(tw.unpatch(model), built(family)) < EXACT


def test_generate(model, family):
    options = {"max_new_tokens": 4, "do_sample": False, "pad_token_id": 0}
    mask = torch.ones_like(IDS)
    expected = built(family).generate(IDS, attention_mask=mask, **options)[:, 12:]
    assert torch.equal(
        Generator(tw.patch(model, merge=True), 1, 16)(IDS, mask, **options), expected
    )


def test_load_and_save(model, folder, tmp_path):
    loaded = tw.load(folder, device="cpu")
    assert_same_values(loaded, model)
    assert distance(loaded, model) < EXACT
    tw.save(loaded, tmp_path / "saved")
    assert_opens(tmp_path / "saved", model)


def test_weights(model, folder):
    ours = tw.patch(copy.deepcopy(model), weights="int4", block=(1, 32))
    assert_same_values(tw.load(folder, device="cpu", weights="int4", block=(1, 32)), ours)
    assert distance(ours, with_values_of(ours, model)) < EXACT


@pytest.mark.parametrize("format", FORMATS)
def test_save_quantized(model, tmp_path, format):
    ours, target = tw.patch(model, **FORMATS[format]), tmp_path / "saved"
    try:
        tw.save(ours, target)
    except ValueError as error:
        refused(str(error), target)
    again = tw.load(target, device="cpu")
    assert_same_values(again, ours)
    assert distance(again, ours) < EXACT
    assert_opens(target, ours, format == "fp8")


def test_the_quantize_command(model, folder, tmp_path):
    target = tmp_path / "int4"
    words = ["quantize", folder, target, "--weights", "int4", "--block", 32, "--device", "cpu"]
    result = CliRunner().invoke(app, [*map(str, words)], catch_exceptions=False)
    if result.exit_code:
        refused(result.stderr.splitlines()[-1], target)
    ours = tw.load(target, device="cpu")
    assert formats_of(ours) and distance(ours, with_values_of(ours, model)) < EXACT
    assert_opens(target, ours)
