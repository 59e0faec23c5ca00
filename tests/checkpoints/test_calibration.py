"""A checkpoint's static scales, for inputs and for the KV cache, are used and saved again."""

import copy
import json

import pytest
import torch
from folders import (
    FP8,
    IDS,
    LAYER,
    assert_same_logits,
    edit_json,
    edit_tensors,
    stock,
    tiny,
    write_quantized,
)
from folders import tensors_in as tensors
from tiny_models import assert_near

import tilewright as tw
from tilewright.models.decoder import Decoder

pytestmark = pytest.mark.usefixtures("reference_only")
ATTENTION = "model.layers.0.self_attn"


def rounded(x, scale):
    return (x / scale).clamp(-448, 448).to(torch.float8_e4m3fn).float() * scale


def scales_in(folder, ends=("input_scale", "input_zero_point", ".k_scale", ".v_scale")):
    found = tensors(folder).items()
    return {name: t.flatten().tolist() for name, t in found if name.endswith(ends)}


def calibrated(folder, family="llama"):
    """Each scale is so small that inputs saturate, and each is its own."""
    expected = write_quantized(folder, FP8 | {"activation_scheme": "static"}, family)
    edit_tensors(folder, {name: torch.rand(()) / 500 + 0.002 for name in scales_in(folder)})
    return expected, {name: scale for name, (scale,) in scales_in(folder).items()}


@torch.no_grad()
def test_each_linear_layer_rounds_its_input_by_its_own_scale(tmp_path):
    expected, scales = calibrated(tmp_path)
    for name, scale in scales.items():
        layer = expected.get_submodule(name.removesuffix(".input_scale"))
        layer.register_forward_pre_hook(lambda _, args, scale=scale: rounded(args[0], scale))
    model = tw.load(tmp_path, device="cpu", merge=True)
    assert_same_logits(model, expected)
    assert_near(Decoder(model, 1, 16).start(IDS), expected(IDS).logits[:, -1])
    assert tw.load(tmp_path, activations="int8").get_submodule(LAYER).input_scale is None


@pytest.mark.parametrize("trains", [False, True])
def test_experts_round_by_the_greatest_of_their_scales(tmp_path, trains):
    expected, scales = calibrated(tmp_path, "mixtral")
    first = max(scale for name, scale in scales.items() if ".w1." in name or ".w3." in name)
    second = max(scale for name, scale in scales.items() if ".w2." in name)
    plain, x = expected.model.layers[0].mlp.experts, torch.randn(5, 64) * 2
    gate, up = (rounded(x, first) @ plain.gate_up_proj[2].T).chunk(2, 1)
    truth = rounded(torch.nn.functional.silu(gate) * up, second) @ plain.down_proj[2].T
    ours = tw.load(tmp_path, device="cpu").model.layers[0].mlp.experts
    assert_near(ours(x.requires_grad_(trains), torch.full((5, 1), 2), torch.ones(5, 1)), truth)


@pytest.mark.parametrize("family", ["llama", "mixtral"])
def test_input_scales_are_saved_again(tmp_path, family):
    calibrated(source := tmp_path / "in", family)
    tw.save(model := tw.load(source, device="cpu"), target := tmp_path / "out")
    assert scales_in(target) == scales_in(source) != {}
    assert_same_logits(tw.load(target, device="cpu"), model)
    if family == "llama":  # transformers leaves experts' inputs plain.
        assert_same_logits(stock(target), model)


def test_static_int8_inputs_may_have_a_zero_point(tmp_path):
    tw.save(tw.patch(tiny(), weights="int8", activations="int8"), source := tmp_path / "in")
    config = json.loads((source / "config.json").read_text())["quantization_config"]
    inputs = config["config_groups"]["group_0"]["input_activations"]
    inputs |= {"dynamic": False, "symmetric": False, "strategy": "tensor"}
    edit_json(source / "config.json", quantization_config=config)
    with pytest.raises(ValueError, match=r"has no .*input_scale"):
        tw.load(source)
    for name in scales_in(source, "weight_scale"):
        stem, zero = name.replace("weight_scale", "input"), torch.randint(-40, -9, (1,)).char()
        edit_tensors(source, {f"{stem}_scale": torch.tensor([2**-6]), f"{stem}_zero_point": zero})
    model = tw.load(source, device="cpu", merge=True)
    assert_same_logits(model, stock(source))
    tw.save(model, tmp_path / "out")
    assert scales_in(tmp_path / "out") == scales_in(source)
    assert_same_logits(stock(tmp_path / "out"), model)


def with_cache_scales(folder, heads):
    tw.save(model := tw.patch(tiny(), weights="int8"), folder)
    config = json.loads((folder / "config.json").read_text())["quantization_config"]
    scheme = {"num_bits": 8, "type": "float", "strategy": "attn_head" if heads else "tensor"}
    edit_json(folder / "config.json", quantization_config=config | {"kv_cache_scheme": scheme})
    shape = (2, 1, 1) if heads else (1,)
    edit_tensors(folder, {f"{ATTENTION}.{x}_scale": torch.rand(shape) / 500 + 0.002 for x in "kv"})
    return model


@torch.no_grad()
@pytest.mark.parametrize("heads", [False, True])
def test_the_cache_is_rounded_as_in_transformers(tmp_path, heads):
    unrounded = with_cache_scales(source := tmp_path / "in", heads)
    model, expected = tw.load(source, device="cpu"), stock(source)(IDS).logits
    assert (unrounded(IDS).logits - expected).norm() > 0.05 * expected.norm()
    assert_near(copy.deepcopy(model)(IDS, use_cache=False).logits, expected)
    cache = model(IDS[:, :-1]).past_key_values
    assert_near(model(IDS[:, -1:], past_key_values=cache).logits[:, 0], expected[:, -1])
    tw.save(model, target := tmp_path / "out")
    assert scales_in(target) == scales_in(source)
    assert_near(stock(target)(IDS).logits, expected)
    assert_same_logits(tw.unpatch(model), unrounded)


@torch.no_grad()
@pytest.mark.one_in(2)
def test_the_decoder_keeps_such_a_cache_in_fp8(portable, tmp_path, monkeypatch):
    with_cache_scales(tmp_path, heads=True)
    expected = stock(tmp_path)(IDS).logits
    if portable.name != "reference" and portable.device == "cpu":
        monkeypatch.setenv("TRITON_INTERPRET", "1")
    decoder, ids = (
        Decoder(tw.load(tmp_path, device=portable.device), 1, 16),
        IDS.to(portable.device),
    )
    decoder.start(ids[:, :-3])
    for place in range(-3, 0):
        assert_near(decoder.step(ids[:, place]).cpu(), expected[:, place], 1e-4)
    assert decoder.caches.dtype == torch.float8_e4m3fn


@pytest.mark.parametrize(
    "names", [("kv_scale",), ("k_proj.k_scale", "v_proj.v_scale"), ("attn.k_scale", "attn.v_scale")]
)
def test_other_writers_names_for_the_caches_scales(tmp_path, names):
    write_quantized(tmp_path, FP8)
    edit_tensors(tmp_path, {f"{ATTENTION}.{name}": torch.tensor(0.25) for name in names})
    tw.save(tw.load(tmp_path), tmp_path)
    assert scales_in(tmp_path) == {f"{ATTENTION}.{x}_scale": [0.25] for x in "kv"}
    edit_tensors(tmp_path, {f"{ATTENTION}.v_scale": torch.zeros(1)})
    with pytest.raises(ValueError, match=r"v_scale is \[0.0\]: want positive"):
        tw.load(tmp_path)
