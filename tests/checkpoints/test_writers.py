"""The ways in which quantizers differ in storing the same numbers."""

import json
import re

import folders
import pytest
import torch
from folders import (
    AWQ,
    FP8,
    GPTQ,
    assert_same_logits,
    assert_same_values,
    edit_json,
    edit_tensors,
    formats_of,
    tiny,
    write_quantized,
)

import tilewright as tw

pytestmark = pytest.mark.usefixtures("reference_only")


def by_rows(name, stored=lambda scale: scale):
    def packer(n, k, config):
        codes, scale = (torch.randn(n, k) * 50).to(torch.float8_e4m3fn), torch.randint(8, 11, (n,))
        return {"weight": codes, name: stored(0.5**scale)}, codes.float() * 0.5 ** scale[:, None]

    return packer


@pytest.mark.parametrize(
    "config, packer",
    [
        (FP8, by_rows("scale")),
        (FP8 | {"weight_scale_semantics": "multiplier"}, by_rows("weight_scale_inv")),
        (
            FP8 | {"weight_scale_semantics": "inverse"},
            by_rows("weight_scale_inv", torch.reciprocal),
        ),
        ({"quant_method": "modelopt", "quant_algo": "FP8"}, folders.fp8),
        (AWQ | {"backend": "exllama_v2"}, None),
        (
            AWQ | {"quant_method": "auto-round", "packing_format": "auto_round:auto_awq"},
            folders.awq,
        ),
    ],
)
def test_the_values_are_the_writers(tmp_path, config, packer):
    expected = write_quantized(tmp_path, config, "mixtral", packer)
    assert_same_values(model := tw.load(tmp_path), expected)
    assert len(formats_of(model)) == 6


def test_modelopts_older_file(tmp_path):
    expected = write_quantized(tmp_path, FP8)
    edit_json(tmp_path / "config.json", quantization_config=None)
    fields = {"quantization": {"quant_algo": "FP8"}}
    (tmp_path / "hf_quant_config.json").write_text(json.dumps(fields))
    assert_same_values(model := tw.load(tmp_path), expected)
    assert model.get_submodule(folders.LAYER).input_scale == pytest.approx(0.1)


def test_autoround_overrides_layers_by_name_or_pattern(tmp_path):
    config = GPTQ | {"quant_method": "auto-round", "packing_format": "auto_round:auto_gptq"}
    config["extra_config"] = {"model.layers.0.mlp.down_proj": {"bits": 8}}
    config["extra_config"] |= {r"\.(gate|up)_proj$": {"group_size": 16}}
    changes = {(64, 96): {"bits": 8}, (96, 64): {"group_size": 16}}

    def packer(n, k, config):
        return folders.gptq(n, k, config | changes.get((n, k), {}))

    expected = write_quantized(tmp_path, config, packer=packer)
    assert_same_values(tw.load(tmp_path), expected)


def write_unstacked(folder, family, config, packer):
    """Each expert as three linear layers. `packer` is given a layer's name, and may decline."""
    model, changes = tiny(family), {}
    model.save_pretrained(folder)
    ((path, layer),) = ((p, m) for p, m in model.named_modules() if p.endswith(".experts"))
    for name, t in folders.tensors_in(folder).items():
        changes |= {name: None} if ".experts." in name or t.dim() == 3 else {}
    for name, stack in layer.named_parameters():
        turned = stack.dim() == 3 and family in ("gpt_oss", "llama4_text")
        for e, whole in enumerate(stack.data.mT if turned else stack.data):
            halves = (whole[::2], whole[1::2]) if family == "gpt_oss" else whole.chunk(2)
            views = (
                zip(("gate", "up"), halves, strict=True) if "gate" in name else [("down", whole)]
            )
            for kind, view in views:
                stem, parts = f"{path}.{e}.{kind}_proj", {"bias": view}
                if view.dim() == 2:
                    parts, value = packer(stem, *view.shape) or ({"weight": view}, view)
                    view.copy_(value)
                changes |= {f"{stem}.{part}": t.clone() for part, t in parts.items()}
    edit_tensors(folder, changes)
    edit_json(folder / "config.json", quantization_config=config)
    return model


@pytest.mark.parametrize("quantized", [False, True])
@pytest.mark.parametrize("family", ["granitemoe", "llama4_text", "gpt_oss", "mixtral"])
def test_experts_may_be_linear_layers_in_any_family(tmp_path, family, quantized):
    def packer(_, n, k):
        return quantized and folders.gptq(n, k, GPTQ)

    expected = write_unstacked(tmp_path, family, GPTQ, packer)
    model = tw.load(tmp_path, device="cpu")
    assert len(formats_of(model)) == 2 * quantized
    assert_same_values(model, expected)
    assert_same_logits(model, expected)


@pytest.mark.parametrize("odd", [r"\.2\.", r"\.0\.up_proj", "down_proj", r"\.3\.down_proj"])
@pytest.mark.parametrize("bits", [8, None])
def test_some_experts_matrices_may_be_wider_or_plain(tmp_path, odd, bits):
    def packer(name, n, k):
        own = bits if re.search(odd, name.partition(".experts")[2]) else 4
        return own and folders.gptq(n, k, GPTQ | {"bits": own})

    config = GPTQ | {"dynamic": {rf"+:.*experts.*?{odd}": {"bits": 8}}}
    expected = write_unstacked(tmp_path, "granitemoe", config, packer)
    model = tw.load(tmp_path, device="cpu")
    assert_same_logits(model, expected)
    assert_same_values(tw.unpatch(model), expected)


def test_experts_are_numbered_from_zero(tmp_path):
    write_unstacked(tmp_path, "granitemoe", GPTQ, lambda *_: None)
    name = "model.layers.0.block_sparse_moe.experts.{}.down_proj.weight"
    edit_tensors(tmp_path, {name.format(0): None, name.format(4): torch.ones(64, 96)})
    with pytest.raises(ValueError, match=r"experts\.1\.down_proj\.weight: want expert 0"):
        tw.load(tmp_path)
