"""nvfp4 and mxfp8 in models, and in the two layouts that they are published in."""

import json
from types import SimpleNamespace

import pytest
import torch
from codes import MICROSCALED, values_of
from folders import (
    LAYER,
    assert_same_logits,
    assert_same_values,
    contents,
    edit_json,
    edit_tensors,
    formats_of,
    tensors_in,
    tiny,
)

import tilewright as tw
from tilewright.checkpoints import chunks
from tilewright.checkpoints.files import Source
from tilewright.checkpoints.reading import read_model
from tilewright.nn.joint import Product

pytestmark = pytest.mark.usefixtures("reference_only")
INPUTS = {"nvfp4": None, "mxfp8": "fp8"}  # that ModelOpt's layout has for each
ATTENTION = "model.layers.0.self_attn"


@pytest.mark.parametrize("layout", ["compressed-tensors", "modelopt"])
@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
@pytest.mark.parametrize("format", MICROSCALED)
def test_a_model_comes_back_from_either_layout(tmp_path, format, family, layout):
    model = tw.patch(tiny(family), weights=format, activations=INPUTS[format], merge=True)
    tw.save(model, tmp_path, layout=layout, strict=family == "llama" or layout == "modelopt")
    loaded = tw.load(tmp_path, device="cpu")
    assert formats_of(loaded) == formats_of(model) and {*formats_of(model).values()} == {format}
    assert_same_values(loaded, model)
    assert_same_logits(loaded, model)
    assert (tmp_path / "hf_quant_config.json").exists() == (layout == "modelopt")


@pytest.mark.parametrize("family", ["llama", "gpt2", "gpt_oss"])
def test_loading_in_pieces_gives_the_bits_of_patching(tmp_path, monkeypatch, family):
    monkeypatch.setattr(chunks, "PIECE_ELEMENTS", 1000)
    tiny(family).save_pretrained(tmp_path)
    options = {"weights": "nvfp4", "head": True}
    loaded = tw.load(tmp_path, device="cpu", dtype=torch.bfloat16, **options)
    assert_same_values(loaded, tw.patch(tiny(family, torch.bfloat16), **options))


@pytest.mark.parametrize(
    "options, layout",
    [
        ({"weights": "nvfp4"}, None),
        ({"weights": "int4", "block": (1, -1)}, None),  # A search needs the other rank's columns.
        ({"weights": "nvfp4"}, "compressed-tensors"),
        ({"weights": "nvfp4"}, "modelopt"),
        ({"weights": "mxfp8", "activations": "fp8"}, "modelopt"),
    ],
)
def test_a_rank_reads_its_part_with_the_values_of_the_whole(tmp_path, options, layout):
    whole = tw.patch(tiny(), **options)
    tw.save(whole if layout else tiny(), tmp_path, layout=layout or "modelopt")
    second = SimpleNamespace(rank=1, count=2, share=lambda _, size, __: range(size // 2, size))
    cpu, options = torch.device("cpu"), {} if layout else options
    part = read_model(Source(tmp_path), cpu, None, options, second).model
    for name in formats_of(whole):
        got, expected = (values_of(m.get_parameter(name)) for m in (part, whole))
        assert torch.equal(got, expected.chunk(2, int("o_proj" in name or "down" in name))[1])


def with_own_global_scales(folder, family, name):
    tw.save(tw.patch(tiny(family), weights="nvfp4"), folder, layout="modelopt")
    key, before = f"{name}.weight_scale_2", tw.load(folder, device="cpu")
    edit_tensors(folder, {key: tensors_in(folder)[key] * 4})
    return before, tw.load(folder, device="cpu", merge=True)


def test_merged_layers_keep_differing_global_scales_which_vllm_would_not(tmp_path):
    before, model = with_own_global_scales(tmp_path / "source", "llama", f"{ATTENTION}.k_proj")
    was, layers = (
        [m.get_submodule(f"{ATTENTION}.{x}_proj") for x in "qkv"] for m in (before, model)
    )
    expected = [values_of(layer.weight) * by for layer, by in zip(was, (1, 4, 1), strict=True)]
    assert torch.equal(values_of(Product.of_all(layers).weight), torch.cat(expected))
    with pytest.raises(ValueError, match=r"vLLM .*k_proj.* to have one global scale"):
        tw.save(model, tmp_path / "new")
    tw.save(model, tmp_path / "new", strict=False)
    assert_same_values(tw.load(tmp_path / "new"), model)


def test_an_experts_gate_and_up_keep_differing_global_scales(tmp_path):
    models = with_own_global_scales(tmp_path, "qwen3_moe", "model.layers.0.mlp.experts.10.up_proj")
    expected, got = (values_of(m.model.layers[0].mlp.experts.gate_up_proj) for m in models)
    expected[10, 96:] *= 4
    assert torch.equal(got, expected)


def test_modelopts_side_file_alone_describes_what_we_write(tmp_path):
    model = tw.patch(tiny("mixtral"), weights="nvfp4", skip=("experts", "lm_head"))
    tw.save(model, tmp_path, layout="modelopt")
    fields = json.loads((tmp_path / "hf_quant_config.json").read_text())["quantization"]
    assert (fields["quant_algo"], fields["group_size"]) == ("W4A16_NVFP4", 16)
    assert {"lm_head", "model.layers.0.mlp.experts*"} <= {*fields["exclude_modules"]}
    edit_json(tmp_path / "config.json", quantization_config=None)
    assert_same_values(tw.load(tmp_path), model)


@pytest.mark.parametrize(
    "layout, scale, factor",
    [
        ("compressed-tensors", "input_global_scale", "weight_global_scale"),
        ("modelopt", "input_scale", "weight_scale_2"),
    ],
)
def test_scales_for_4_bit_inputs_are_not_lost_and_bad_ones_raise(tmp_path, layout, scale, factor):
    tw.save(tw.patch(tiny(), weights="nvfp4"), tmp_path, layout=layout)
    edit_tensors(tmp_path, {f"{LAYER}.{scale}": torch.ones(1)})
    model, before = tw.load(tmp_path), contents(tmp_path)
    assert model.get_submodule(LAYER).input_dtype is None
    with pytest.raises(ValueError, match=f"not loaded, such as {LAYER}.{scale}"):
        tw.save(model, tmp_path)
    assert contents(tmp_path) == before
    for bad, message in ((torch.zeros(1), "want positive, finite"), (None, "has no")):
        edit_tensors(tmp_path, {f"{LAYER}.{factor}": bad})
        with pytest.raises(ValueError, match=message):
            tw.load(tmp_path)


@pytest.mark.parametrize(
    "options, layout, message",
    [
        ({"weights": "nvfp4", "block": (1, 32)}, "modelopt", r"want whole blocks of \(1, 16\)"),
        ({"weights": "int8"}, "modelopt", "want all layers in nvfp4"),
        ({"weights": "mxfp8"}, "modelopt", "all in mxfp8 with fp8 inputs"),
        ({"weights": "nvfp4"}, "gguf", "layout must be 'compressed-tensors' or 'modelopt'"),
    ],
)
def test_what_a_layout_cannot_hold_is_refused(tmp_path, options, layout, message):
    with pytest.raises(ValueError, match=message):
        tw.save(tw.patch(tiny(), **options), tmp_path, layout=layout)
    assert not contents(tmp_path)
