"""`tw.load` gives the values that a checkpoint holds."""

import json
import subprocess
import sys

import folders
import pytest
import torch
from codes import values_of
from conftest import ROOT
from folders import (
    AWQ,
    FP8,
    GPTQ,
    LAYER,
    assert_same_logits,
    assert_same_values,
    edit_json,
    edit_tensors,
    formats_of,
    stock,
    tiny,
    write_quantized,
)
from safetensors import safe_open
from safetensors.torch import load_file

import tilewright as tw
from tilewright.checkpoints import chunks

pytestmark = pytest.mark.usefixtures("reference_only")
MAKERS = safe_open(ROOT / "tests/data" / "makers.safetensors", "pt")
EMBED = "model.embed_tokens.weight"
BLOCKS = FP8 | {"weight_block_size": [32, 32]}
ACT_ORDER = GPTQ | {"desc_act": True}


@pytest.mark.parametrize("family", folders.FAMILIES)
def test_a_plain_sharded_checkpoint_is_the_stock_model(tmp_path, ran, family):
    model = tiny(family)
    model.generation_config.eos_token_id = [2, 5]
    model.save_pretrained(tmp_path, max_shard_size="50KB")
    loaded = tw.load(tmp_path)
    assert_same_values(loaded, model)
    assert_same_logits(loaded, model)
    assert ran and not loaded.training and loaded.generation_config.eos_token_id == [2, 5]
    assert len(list(loaded.parameters())) == len(list(model.parameters()))  # Ties are kept.


def test_a_name_on_the_hub():
    name = "EleutherAI/pythia-14m"
    loaded, expected = tw.load(name), stock(name)
    assert loaded.dtype == expected.dtype == torch.float16
    assert_same_values(loaded, expected)


def test_what_a_model_keeps_in_float32_stays_so(tmp_path):
    tiny("deepseek_v3").save_pretrained(tmp_path)
    models = (read(tmp_path, dtype=torch.bfloat16) for read in (tw.load, stock))
    got, expected = ({name: t.dtype for name, t in m.state_dict().items()} for m in models)
    assert got == expected and {*got.values()} == {torch.bfloat16, torch.float32}


@pytest.mark.parametrize("case", sorted(MAKERS.metadata()))
def test_a_layer_is_what_its_maker_decodes(tmp_path, case):
    names = [name for name in MAKERS.offset_keys() if name.startswith(f"{case}/")]
    parts = {f"{LAYER}.{name.partition('/')[2]}": MAKERS.get_tensor(name) for name in names}
    value = parts.pop(f"{LAYER}.value")
    tiny().save_pretrained(tmp_path)
    edit_tensors(tmp_path, {f"{LAYER}.weight": None} | parts)
    edit_json(tmp_path / "config.json", quantization_config=json.loads(MAKERS.metadata()[case]))
    weight = tw.load(tmp_path, device="cpu").get_submodule(LAYER).weight
    assert isinstance(weight, tw.Quantized) and torch.equal(values_of(weight), value.double())


@pytest.mark.parametrize(
    "family, config, format, count",
    [
        ("llama", GPTQ | {"checkpoint_format": "gptq_v2", "group_size": -1}, "int4", 7),
        ("llama", ACT_ORDER | {"group_size": 64}, "int4", 7),  # The last group is ragged.
        ("llama", ACT_ORDER | {"bits": 8}, "int8", 7),
        ("gpt2", ACT_ORDER, "int4", 4),
        ("mixtral", GPTQ | {"sym": True}, "int4", 6),
        ("qwen3_moe", GPTQ, "int4", 6),
        ("qwen3_moe", AWQ, "int4", 6),
        ("mixtral", FP8, "fp8", 6),
        ("deepseek_v3", BLOCKS, "fp8", 10),
        ("deepseek_v3", FP8 | {"weight_block_size": [64, 64]}, "fp8", 10),  # Gate ends mid-block.
    ],
)
def test_quantized_weights_keep_their_codes(tmp_path, family, config, format, count):
    expected = write_quantized(tmp_path, config, family)
    loaded = tw.load(tmp_path)
    assert list(formats_of(loaded).values()) == [format] * count
    assert_same_values(loaded, expected)
    inputs = "fp8" if format == "fp8" else None
    for name in formats_of(loaded):
        assert loaded.get_submodule(name.rpartition(".")[0]).input_dtype == inputs
    if not inputs:
        assert_same_logits(loaded, expected)


@pytest.mark.parametrize("config", [ACT_ORDER, AWQ, BLOCKS], ids=["gptq", "awq", "fp8"])
@pytest.mark.one_in(2)
def test_the_kernels_run_what_is_loaded(portable, monkeypatch, tmp_path, config):
    write_quantized(tmp_path, config, "mixtral")
    x = portable.normal(1, 5, 64, dtype=torch.float32)
    with torch.no_grad():
        expected = tw.load(tmp_path, device="cpu").model.layers[0].mlp(x.cpu())
        portable.ran.clear()
        if portable.name != "reference" and portable.device == "cpu":
            monkeypatch.setenv("TRITON_INTERPRET", "1")
        y = tw.load(tmp_path, device=portable.device).model.layers[0].mlp(x)
    assert set(portable.ran) - {"hopper"} == {portable.name}  # On an H100, some products take that.
    # Hopper's short fp8 sums may move a hidden value to the next fp8 code.
    assert (y.cpu() - expected).norm() < (2**-5 if config is BLOCKS else 1e-5) * expected.norm()


def test_experts_may_each_have_their_own_act_order(tmp_path):
    expected = write_quantized(tmp_path, ACT_ORDER, "qwen3_moe")
    loaded = tw.load(tmp_path)
    assert len(formats_of(loaded)) == 4 + 12 * 3
    assert_same_logits(loaded, expected)


def test_gpt_oss_experts_in_mxfp4(tmp_path):
    expected, changes = tiny("gpt_oss"), {}
    expected.save_pretrained(tmp_path)
    for name, weight in expected.named_parameters():
        if weight.dim() == 3:
            parts, value = folders.mxfp4(*weight.mT.shape)
            weight.data.copy_(value.mT)
            changes |= {name: None} | {f"{name}_{part}": t for part, t in parts.items()}
    edit_tensors(tmp_path, changes)
    edit_json(tmp_path / "config.json", quantization_config={"quant_method": "mxfp4"})
    loaded = tw.load(tmp_path)
    assert list(formats_of(loaded).values()) == ["mxfp4"] * 2
    assert_same_values(loaded, expected)
    assert_same_logits(loaded, expected)
    assert len(formats_of(tw.load(tmp_path, weights="int8", skip=("experts", "lm_head")))) == 6


def test_gptq_layers_may_differ(tmp_path):
    write_quantized(tmp_path, GPTQ)
    eight = {"bits": 8, "group_size": -1}
    parts, value = folders.gptq(64, 64, GPTQ | eight)
    edit_tensors(tmp_path, {f"{LAYER}.{name}": t for name, t in parts.items()})
    edit_json(tmp_path / "config.json", quantization_config=GPTQ | {"dynamic": {"+:.*o_p": eight}})
    assert torch.equal(values_of(tw.load(tmp_path).get_submodule(LAYER).weight).cpu(), value)


def test_activations_apply_to_weights_that_come_quantized(tmp_path):
    expected = write_quantized(tmp_path, GPTQ | {"sym": True})
    loaded = tw.load(tmp_path, activations="int8")
    layer = loaded.get_submodule(LAYER)
    assert layer.input_dtype == "int8" and layer.weight.zero is None
    assert_same_logits(loaded, expected, 0.05)


@pytest.mark.parametrize(
    "family, options",
    [
        ("llama", {"weights": "int4", "skip": ("lm_head", "o_proj")}),
        ("llama", {"weights": "fp8", "block": (-1, -1), "activations": "fp8"}),
        ("gpt2", {"weights": "int8", "skip": ()}),
        ("qwen3_moe", {"weights": "int4", "block": (1, 32)}),
        ("mixtral", {"weights": "fp8", "block": (64, 64)}),
        ("granitemoe", {"weights": "int8"}),
        ("gpt_oss", {"weights": "mxfp4"}),
    ],
)
def test_quantizing_on_load_is_patching(tmp_path, monkeypatch, family, options):
    monkeypatch.setattr(chunks, "PIECE_ELEMENTS", 1000)
    tiny(family).save_pretrained(tmp_path)
    loaded = tw.load(tmp_path, **options)
    expected = tw.patch(tiny(family).to(loaded.device), **options)
    assert formats_of(loaded) == formats_of(expected) != {}
    assert_same_values(loaded, expected)
    assert_same_logits(loaded, expected)


@pytest.mark.parametrize(
    "config, file, spelled",
    [
        (GPTQ, "quantize_config.json", {"bits": 4, "group_size": 32, "model_file_base_name": None}),
        (GPTQ, "config.json", GPTQ | {"quant_method": "GPTQ", "format": "GPTQ", "meta": None}),
        (GPTQ | {"checkpoint_format": "gptq_v2"}, "quantize_config.json", {"format": "gptq_v2"}),
        (AWQ, "quant_config.json", {"w_bit": 4, "q_group_size": 32, "version": "GEMM"}),
    ],
)
def test_configs_as_their_writers_save_them(tmp_path, config, file, spelled):
    expected = write_quantized(tmp_path, config)
    inside = spelled if file == "config.json" else GPTQ if len(spelled) == 1 else None
    edit_json(tmp_path / "config.json", quantization_config=inside)
    if file != "config.json":
        (tmp_path / file).write_text(json.dumps(spelled))
    for path in tmp_path.glob("*.json"):
        path.write_text(path.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert_same_values(tw.load(tmp_path), expected)


@pytest.mark.filterwarnings("error")
def test_autogptq_names_its_file_and_adds_biases_of_zero(tmp_path):
    expected = write_quantized(tmp_path, GPTQ)
    edit_tensors(tmp_path, {f"{LAYER}.bias": torch.zeros(64)})
    (tmp_path / "model.safetensors").rename(tmp_path / "gptq_model-4bit-32g.safetensors")
    assert_same_values(tw.load(tmp_path), expected)


def test_a_head_that_differs_from_the_embeddings_is_not_tied(tmp_path):
    tiny().save_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", tie_word_embeddings=True)
    assert_same_values(tw.load(tmp_path), tiny())
    edit_tensors(tmp_path, {"lm_head.weight": load_file(tmp_path / "model.safetensors")[EMBED] + 0})
    model = tw.load(tmp_path)
    assert model.lm_head.weight is model.get_parameter(EMBED)


PEAK = """
import re, sys, torch, tilewright as tw

def kilobytes(field):
    return int(re.search(field + r":\\s+(\\d+)", open("/proc/self/status").read())[1])

torch.set_num_threads(1)
tw.load(sys.argv[1], device="cpu", weights="int4")  # What it imports is no part of the cost.
before = kilobytes("VmRSS")
model = tw.load(sys.argv[2], device="cpu", weights="int4")
parts = [t.parts[:3] if type(t) is tw.Quantized else [t] for t in model.parameters()]
print((kilobytes("VmHWM") - before) * 1024, sum(t.nbytes for one in parts for t in one))
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_peak_memory_is_the_result_and_one_shard(tmp_path, monkeypatch):
    # Left to adapt it, glibc keeps freed tensors in its heap, up to 10 MB of them by chance.
    monkeypatch.setenv("MALLOC_MMAP_THRESHOLD_", str(2**17))
    small, large = tmp_path / "small", tmp_path / "large"
    tiny("mixtral").save_pretrained(small)
    sizes = {"hidden_size": 512, "intermediate_size": 1024, "num_local_experts": 8}
    tiny("mixtral", **sizes, num_hidden_layers=4).save_pretrained(large, max_shard_size="32MB")
    shards = [path.stat().st_size for path in large.glob("*.safetensors")]
    words = subprocess.check_output([sys.executable, "-c", PEAK, small, large]).split()
    peak, result = map(int, words)
    assert peak < result + max(shards) < sum(shards) / 3
