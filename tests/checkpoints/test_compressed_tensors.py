"""Both directions, against the compressed-tensors package and stock transformers."""

import copy
import json

import pytest
import torch
from codes import values_of
from folders import (
    GPTQ,
    IDS,
    LAYER,
    assert_same_logits,
    assert_same_values,
    edit_json,
    edit_tensors,
    formats_of,
    packed,
    random_integers,
    seeing,
    stock,
    tiny,
    write_quantized,
)
from safetensors.torch import load_file
from typer.testing import CliRunner

import tilewright as tw
from tilewright.cli import app

compressors = pytest.importorskip("compressed_tensors.compressors")
quantization = pytest.importorskip("compressed_tensors.quantization")
pytestmark = pytest.mark.usefixtures("reference_only")
WIDE = {"hidden_size": 128, "intermediate_size": 256, "head_dim": 64}


def decoded_by_the_maker(folder):
    """Each quantized matrix in the files."""
    config = json.loads((folder / "config.json").read_text())["quantization_config"]
    groups = quantization.QuantizationConfig.model_validate(config).config_groups.values()
    tensors, values = load_file(folder / "model.safetensors"), {}
    for layer in (name.removesuffix(".weight_scale") for name in tensors if "weight_scale" in name):
        (scheme,) = (group for group in groups if {layer, "Linear"} & {*group.targets})
        names = [name for name in tensors if name.startswith(f"{layer}.weight")]
        parts = {name.removeprefix(f"{layer}."): tensors[name] for name in names}
        decoder = compressors.BaseCompressor.get_value_from_registry(
            scheme.format or config["format"]
        )
        values[f"{layer}.weight"] = decoder.decompress(parts, scheme)["weight"].float()
    return values


def write_with_the_maker(folder, preset):
    model = tiny(**WIDE)
    config = quantization.QuantizationConfig(config_groups={preset: ["Linear"]}, ignore=["lm_head"])
    quantization.apply_quantization_config(model, config)
    for name, t in model.named_parameters():
        if name.endswith("_scale"):
            t.data = 2.0 ** -torch.randint(5, 8, t.shape)
        elif name.endswith("weight_zero_point") and "ASYM" in preset:
            t.data.random_(-8, 8)
    compressor = compressors.ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)


@pytest.mark.parametrize(
    "preset, format, inputs",
    [
        ("W4A16", "int4", None),
        ("W4A16_ASYM", "int4", None),
        ("W8A16", "int8", None),
        ("W8A8", "int8", "int8"),
        ("W4A8", "int4", "int8"),
        ("FP8", "fp8", "fp8"),
        ("FP8_DYNAMIC", "fp8", "fp8"),
        ("FP8_BLOCK", "fp8", "fp8"),
        ("MXFP4A16", "mxfp4", None),
        ("MXFP8A16", "mxfp8", None),
        ("MXFP8", "mxfp8", "fp8"),
        ("NVFP4A16", "nvfp4", None),
        ("NVFP4", "nvfp4", None),
    ],
)
def test_we_read_what_the_maker_writes(tmp_path, preset, format, inputs):
    write_with_the_maker(tmp_path, preset)
    model, expected = tw.load(tmp_path, device="cpu"), decoded_by_the_maker(tmp_path)
    assert formats_of(model) == dict.fromkeys(expected, format) and len(expected) == 7
    assert model.get_submodule(LAYER).input_dtype == inputs
    for name, value in expected.items():
        assert torch.equal(values_of(model.get_parameter(name)).float(), value)


def test_act_order_as_older_releases_write_it(tmp_path):
    def packer(n, k, config):
        codes, zeros, scales, groups, value = random_integers(n, k, GPTQ | {"desc_act": True})
        parts = {"packed": packed(codes), "scale": scales.T, "zero_point": packed(zeros).T}
        parts |= {"g_idx": groups, "shape": torch.tensor([n, k])}
        return {f"weight_{name}": t for name, t in parts.items()}, value

    weights = {"num_bits": 4, "type": "INT", "group_size": 32, "symmetric": False}
    group = {"targets": ["re:.*_proj$"], "weights": weights | {"actorder": "group"}}
    config = {"quant_method": "compressed-tensors", "format": "pack-quantized"}
    config |= {"config_groups": {"group_0": group}, "sparsity_config": {"format": "dense"}}
    expected = write_quantized(tmp_path, config, packer=packer)
    edit_json(tmp_path / "config.json", quantization_config=None, compression_config=config)
    assert_same_values(tw.load(tmp_path), expected)
    edit_tensors(tmp_path, {f"{LAYER}.weight_shape": torch.tensor([64, 32])})
    with pytest.raises(ValueError, match=r"weight_shape is \[64, 32\]"):
        tw.load(tmp_path)


@pytest.mark.parametrize(
    "family, options",
    [
        ("llama", {"weights": "int4", "block": (1, 64)}),  # It does not divide 96 columns.
        ("llama", {"weights": "int4", "block": (1, -1), "skip": ("o_proj",)}),
        ("llama", {"weights": "int8", "block": (32, 32)}),
        ("llama", {"weights": "fp8", "block": (-1, -1)}),
        ("llama", {"weights": "fp8", "block": (64, 64)}),
        ("gpt_neox", {"weights": "int8"}),
        ("deepseek_v3", {"weights": "int8"}),
        ("mixtral", {"weights": "fp8", "skip": ("experts", "lm_head")}),
    ],
)
def test_stock_transformers_opens_what_we_write(tmp_path, family, options):
    model = tw.patch(tiny(family), **options)
    tw.save(model, tmp_path)
    opened, report = stock(tmp_path, output_loading_info=True)
    assert not any(report.values())
    assert_same_logits(opened, model)
    assert_same_values(tw.load(tmp_path), model)


@pytest.mark.parametrize(
    "weights, activations, block", [("int8", "int8", None), ("fp8", "fp8", (32, 32))]
)
@torch.no_grad()
def test_stock_transformers_quantizes_the_inputs_too(tmp_path, weights, activations, block):
    model = tw.patch(tiny(), weights=weights, activations=activations, block=block)
    tw.save(model, tmp_path)
    opened = stock(tmp_path)
    opened(IDS)
    layer, ours, x = opened.get_submodule(LAYER), model.get_submodule(LAYER), torch.randn(1, 9, 64)
    assert torch.equal(layer.weight, ours.weight.dequantize())
    assert not torch.allclose(layer(x), x @ layer.weight.T, atol=1e-4)
    assert_same_logits(tw.load(tmp_path, device="cpu"), model)


@pytest.mark.parametrize(
    "options",
    [
        {"weights": "int4", "block": (1, 32)},
        {"weights": "int8", "activations": "int8"},
        {"weights": "fp8", "block": (32, 32)},
    ],
)
def test_experts_that_stock_transformers_cannot_join_are_still_valid(tmp_path, options):
    model = tw.patch(tiny("qwen3_moe"), **options)
    with pytest.raises(ValueError, match=r"transformers would not open .*experts\.0\.gate_proj"):
        tw.save(model, tmp_path)
    tw.save(model, tmp_path, strict=False)
    values, experts = decoded_by_the_maker(tmp_path), model.model.layers[0].mlp.experts
    got = values["model.layers.0.mlp.experts.10.up_proj.weight"]
    assert torch.equal(got, values_of(experts.gate_up_proj)[10, 96:].float())
    assert_same_values(tw.load(tmp_path), model)


@pytest.mark.parametrize("weights", ["nvfp4", "mxfp8"])
def test_stock_transformers_decodes_our_microscaled_layers(tmp_path, weights):
    """It rounds nvfp4's values to bfloat16, so they agree to that dtype's last bit."""
    tw.save(model := tw.patch(tiny(), weights=weights), tmp_path)
    opened = stock(tmp_path)
    opened(IDS)
    assert len(formats_of(model)) == 7 and tw.load(tmp_path).dtype == torch.float32
    for name in formats_of(model):
        got, expected = opened.get_parameter(name).double(), values_of(model.get_parameter(name))
        torch.testing.assert_close(got, expected, rtol=2**-8 * (weights == "nvfp4"), atol=0)


@pytest.mark.parametrize("weights, dtype", [("mxfp4", torch.float16), ("fp8", torch.float32)])
def test_stock_transformers_decodes_our_floats(tmp_path, weights, dtype):
    """It rounds some of them to bfloat16, so values are compared in the dtype that it gives."""
    inputs = "fp8" if weights == "fp8" else None
    model = tw.patch(tiny("qwen3_moe", dtype), weights=weights, activations=inputs)
    tw.save(model, tmp_path)
    opened = stock(tmp_path)
    opened(IDS)  # It decodes on its first call.
    assert len(formats_of(model)) == 6 and tw.load(tmp_path).dtype == dtype
    for name in formats_of(model):
        got = opened.get_parameter(name)
        assert torch.equal(got, values_of(model.get_parameter(name)).float().to(got.dtype))


@pytest.mark.parametrize(
    "family, options, message",
    [
        ("mixtral", {"weights": "int8", "skip": "experts"}, "transformers .* only beside fp8"),
        ("mixtral", {"weights": "fp8"}, "vLLM .*w1.weight: want fp8 activations"),
        ("llama", {"weights": "fp8", "block": (1, 32)}, "vLLM .* want fp8 by rows"),
        ("llama", {"weights": "int4", "activations": "fp8"}, "vLLM .* want int8 or plain inputs"),
        ("mixtral", {"weights": "nvfp4"}, "transformers .* only in the layout 'modelopt'"),
        ("llama", {"weights": "nvfp4", "activations": "fp8"}, "vLLM .* want plain inputs"),
        ("llama", {"weights": "int8", "skip": "up_proj"}, "vLLM .*up_proj.weight both plain"),
    ],
)
def test_what_an_engine_would_not_open_is_saved_only_on_request(tmp_path, family, options, message):
    model = tw.patch(tiny(family), **options)
    with pytest.raises(ValueError, match=message):
        tw.save(model, tmp_path / "new")
    assert not (tmp_path / "new").exists()
    tw.save(model, tmp_path, strict=False)
    assert_same_values(tw.load(tmp_path), model)


def test_zero_points_beside_a_symmetric_config_are_all_zero_or_refused(tmp_path):
    tw.save(model := tw.patch(tiny(), weights="int8", block=(1, 32)), tmp_path)
    name, middle = f"{LAYER}.weight_zero_point", torch.full((2, 64), 128)
    edit_tensors(tmp_path, {name: packed(middle, 8).T})
    assert_same_values(tw.load(tmp_path), model)
    edit_tensors(tmp_path, {name: packed(middle + 1, 8).T})
    with pytest.raises(ValueError, match=f"{name} is not all 0"):
        tw.load(tmp_path)


def test_targets_may_name_layers_as_the_model_does(tmp_path):
    model = tw.patch(seeing("gemma3"), weights="int8", skip=("vision_tower", "mlp"))
    tw.patch(model, weights="int4", block=(1, 32), skip=("vision_tower", "self_attn"))
    tw.save(model, tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())["quantization_config"]
    for group in config["config_groups"].values():
        group["targets"] = [name for name in group["targets"] if name.startswith("model.")]
    edit_json(tmp_path / "config.json", quantization_config=config)
    assert_same_values(tw.load(tmp_path), model)


def test_layers_in_different_formats(tmp_path):
    model = tw.patch(tiny("mixtral"), weights="int8", skip=("self_attn", "lm_head"))
    tw.patch(model, weights="int4", block=(1, 32), skip=("experts", "lm_head"))
    tw.save(copy.deepcopy(model), tmp_path)
    assert_same_logits(stock(tmp_path), model)
    assert_same_values(tw.load(tmp_path), model)


def test_the_command_writes_int4_experts_that_stock_transformers_opens(tmp_path):
    source, target = tmp_path / "plain", tmp_path / "int4"
    tiny("qwen3_moe").save_pretrained(source)
    words = ["quantize", str(source), str(target), "--weights", "int4", "--block", "32"]
    assert CliRunner().invoke(app, words).exit_code == 0
    model = tw.load(target)
    assert list(formats_of(model).values()) == ["int4"] * 6
    assert_same_logits(stock(target), model)
