"""What `tw.load` cannot read, it refuses by name."""

import shutil

import pytest
import torch
from folders import (
    AWQ,
    FP8,
    GPTQ,
    LAYER,
    assert_same_values,
    edit_json,
    edit_tensors,
    tiny,
    write_quantized,
)

import tilewright as tw

pytestmark = pytest.mark.usefixtures("reference_only")
EXPERT = "model.layers.0.block_sparse_moe.experts.2.w3"
W4 = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 32}


def compressed(weights=W4, inputs=None, **fields):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    head = {"quant_method": "compressed-tensors", "format": "pack-quantized"}
    return head | {"config_groups": {"group_0": group}} | fields


@pytest.fixture(scope="module")
def original(tmp_path_factory):
    folder = tmp_path_factory.mktemp("gptq")
    return folder, write_quantized(folder, GPTQ, "mixtral")


@pytest.fixture
def folder(original, tmp_path):
    return shutil.copytree(original[0], tmp_path / "copy")


@pytest.mark.parametrize(
    "config, message",
    [
        ({"quant_method": "bitsandbytes"}, "quant_method .* 'bitsandbytes': want 'gptq' or 'awq'"),
        ({"bits": 4}, "quant_method in config.json's quantization_config is missing"),
        ("gptq", "quantization_config is 'gptq': want a JSON object"),
        (None, "no weights for model.layers.0.self_attn.q_proj.weight"),
        (GPTQ | {"bits": 3}, "bits .* is 3: want 4 or 8"),
        (GPTQ | {"bits": 8}, r"cannot be loaded: .* scale is \[\d+, \d\]: want"),
        (GPTQ | {"group_size": 16}, "g_idx has groups 0 to .*: want a group_size of 16"),
        (GPTQ | {"checkpoint_format": "marlin"}, "checkpoint_format .* 'marlin'"),
        (GPTQ | {"rotation": "hadamard"}, "rotation .* 'hadamard'"),
        (GPTQ | {"dynamic": {"+:(": {}}}, r"dynamic\['\+:\('\]"),
        (AWQ | {"version": "gemv"}, "version .* 'gemv': want 'gemm'"),
        (AWQ, "cannot be loaded"),
        (AWQ | {"backend": "llm-awq"}, "backend .* 'llm-awq'"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4_AWQ"}, "quant_algo .* 'NVFP4_AWQ'"),
        ({"quant_method": "modelopt", "quant_algo": "NVFP4", "group_size": 32}, "is 32: want 16"),
        (FP8 | {"weight_scale_method": "row"}, "weight_scale_semantics .* missing"),
        (FP8 | {"fmt": "e5m2"}, "fmt .* 'e5m2'"),
        (FP8 | {"weight_block_size": [128]}, r"weight_block_size .* \[128\]"),
        (compressed(format="marlin-24"), "format .* 'marlin-24'"),
        (compressed(format="nvfp4-pack-quantized"), "type .* want one that nvfp4-pack-quantized"),
        (compressed(W4 | {"num_bits": 2}), "num_bits in .*group_0.weights is 2"),
        (compressed(inputs=W4), "num_bits in .*input_activations is 4"),
        (compressed(sparsity_config={"format": "sparse-24-bitmask"}), "sparse-24-bitmask"),
        (compressed(transform_config={"config_groups": {"R1": {}}}), "transform_config"),
    ],
)
def test_an_unknown_scheme_is_named(folder, config, message):
    edit_json(folder / "config.json", quantization_config=config)
    with pytest.raises(ValueError, match=message):
        tw.load(folder)


@pytest.mark.parametrize("field", GPTQ)
def test_a_missing_or_mistyped_field_loads_rightly_or_is_named(original, folder, field):
    for value in (None, "4", 4.5, [4], True):
        edit_json(folder / "config.json", quantization_config=GPTQ | {field: value})
        try:
            assert_same_values(tw.load(folder), original[1])
        except ValueError as error:
            assert str(error).startswith(f"{field} in config.json")


@pytest.mark.parametrize(
    "changes, message",
    [
        ({f"{LAYER}.scales": None}, f"has no {LAYER}.scales"),
        ({f"{LAYER}.qweight": torch.zeros(8, 64)}, "qweight is torch.float32: want torch.int32"),
        ({f"{LAYER}.qzeros": torch.zeros(8).int()}, r"qzeros is \[8\]: want two dimensions"),
        ({f"{LAYER}.qzeros": torch.zeros(0, 8).int()}, r"qzeros is \[0, 8\]"),
        ({f"{LAYER}.scales": torch.ones(3, 64)}, r"o_proj.weight .* scale is \[64, 3\]"),
        ({f"{LAYER}.g_idx": torch.arange(64).int()}, "o_proj: g_idx has groups 0 to 63"),
        ({f"{EXPERT}.qweight": None}, "has 3 of .*w3.weight: want 4, one for each expert"),
        ({f"{EXPERT}.scales": torch.full((2, 96), torch.inf)}, "w3.weight: its scales hold NaN"),
        ({f"{LAYER}.weight": torch.ones(64, 64)}, f"both {LAYER}.qweight and {LAYER}.weight"),
        ({f"{LAYER}.bias": torch.ones(64)}, "o_proj.bias, which would change"),
        ({f"{LAYER}.pre_quant_scale": torch.ones(64)}, "pre_quant_scale, which would change"),
        ({f"{EXPERT}.bias": torch.ones(96)}, "w3.bias, which would change"),
        ({"model.layers.1.input_layernorm.weight": torch.ones(64)}, "past the last layer"),
        ({"model.norm.weight": None}, "no weights for model.norm.weight$"),
        ({"model.norm.weight": torch.ones(63)}, r"norm.weight .* is \[63\]: want \[64\]"),
        ({"lm_head.weight": torch.ones(96, 64).char()}, "lm_head.weight .* is torch.int8"),
    ],
)
def test_a_wrong_tensor_is_named(folder, changes, message):
    edit_tensors(folder, changes)
    with pytest.raises(ValueError, match=message):
        tw.load(folder)


@pytest.mark.parametrize(
    "changes",
    [{"model.norm.weight": torch.full((64,), -1e5)}, {f"{LAYER}.scales": torch.full((2, 64), 1e5)}],
)
def test_a_value_past_the_range_of_the_dtype_is_named(folder, changes):
    edit_tensors(folder, changes)
    with pytest.raises(
        ValueError, match=r"(norm|o_proj).weight .* past the range of torch.float16"
    ):
        tw.load(folder, dtype=torch.float16)
    assert tw.load(folder, dtype=torch.bfloat16).dtype == torch.bfloat16


def test_a_layer_that_predicts_ahead_is_no_sign_of_a_wrong_config(original, folder):
    names = ("eh_proj.weight", "input_layernorm.weight")
    edit_tensors(folder, {f"model.layers.1.{name}": torch.ones(64) for name in names})
    with pytest.warns(UserWarning, match="no use for 2"):
        assert_same_values(tw.load(folder), original[1])


def test_an_adapter_beside_the_weights_is_not_passed_over(folder):
    (folder / "adapter_config.json").write_text("{}")
    with pytest.raises(ValueError, match="has an adapter beside its weights"):
        tw.load(folder)


def test_tensors_with_no_place_are_reported(folder):
    edit_tensors(folder, {"vision.weight": torch.ones(2), f"{LAYER}.input_scale": torch.ones(1)})
    with pytest.warns(UserWarning, match=r"no use for 1 of the checkpoint's tensors, .* vision"):
        tw.load(folder)


@pytest.mark.parametrize("file", ["model.safetensors", "config.json", "generation_config.json"])
@pytest.mark.parametrize("kept", [0, 20, -10])
def test_a_file_that_was_cut_short_is_named(folder, file, kept):
    (folder / file).write_bytes((folder / file).read_bytes()[:kept])
    with pytest.raises(ValueError, match=f"{file} is damaged"):
        tw.load(folder)


def test_a_missing_shard_is_named(tmp_path):
    tiny().save_pretrained(tmp_path, max_shard_size="50KB")
    (shard := sorted(tmp_path.glob("*.safetensors"))[1]).unlink()
    with pytest.raises(FileNotFoundError, match=f"has no {shard.name}, which .*index.json lists"):
        tw.load(tmp_path)
    edit_json(tmp_path / "model.safetensors.index.json", weight_map={"a": "../b.safetensors"})
    with pytest.raises(ValueError, match=r"weight_map .* want the name of a file beside it"):
        tw.load(tmp_path)


def test_pickles_are_not_read(folder):
    (folder / "model.safetensors").rename(folder / "pytorch_model.bin")
    with pytest.raises(FileNotFoundError, match=r"no safetensors file: .* pickled"):
        tw.load(folder)


def test_a_checkpoints_code_is_not_run(original, folder):
    (folder / "own.py").write_text("raise SystemExit('it ran')")
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    edit_json(folder / "config.json", auto_map=classes)
    assert_same_values(tw.load(folder), original[1])
    edit_json(folder / "config.json", model_type="own")
    with pytest.raises(ValueError, match=r"model_type in config.json is 'own'"):
        tw.load(folder)


@pytest.mark.parametrize(
    "fields, message",
    [
        ({"hidden_size": "64"}, "hidden_size"),
        ({"hidden_size": 32}, "as config.json has it"),
        ({"hidden_act": "SILU"}, "config.json: 'SILU' is not a known name"),
    ],
)
def test_a_wrong_field_of_the_model(folder, fields, message):
    edit_json(folder / "config.json", **fields)
    with pytest.raises(ValueError, match=message):
        tw.load(folder)


@pytest.mark.parametrize(
    "options, error, message",
    [
        ({"dtype": "bfloat16"}, TypeError, "dtype is 'bfloat16': want torch.float16"),
        ({"device": "gpu"}, ValueError, "device is 'gpu'"),
        ({"device": "cuda:99"}, ValueError, "device is 'cuda:99': want the CPU"),
        ({"weights": "int3"}, ValueError, "weights must be one of"),
        ({"activations": "int4"}, ValueError, "activations must be one of"),
        ({"weights": "int8"}, ValueError, "it is already int4: want weights=None, or it in skip"),
        ({"wieghts": "int8"}, TypeError, "wieghts"),
    ],
)
def test_bad_arguments(folder, options, error, message):
    with pytest.raises(error, match=message):
        tw.load(folder, **options)


def test_a_path_that_holds_no_checkpoint(folder):
    with pytest.raises(FileNotFoundError, match="nowhere is no folder"):
        tw.load(folder / "nowhere")
    with pytest.raises(FileNotFoundError, match=r"has no config.json"):
        tw.load(folder.parent)
    with pytest.raises(ValueError, match="want a checkpoint's folder"):
        tw.load(folder / "model.safetensors")
