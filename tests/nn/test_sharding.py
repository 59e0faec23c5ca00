"""`group=`, beside the same layer or model on one rank. Functions that take a group run on each."""

import copy
import os
import re
import sys
from pathlib import Path

import folders
import pytest
import tiny_models
import torch
import torch.distributed as dist
from codes import values_of
from conftest import GPU, needs_gpu, needs_triton
from folders import AWQ, FP8, GPTQ, IDS, LAYER, edit_json, edit_tensors, tiny, write_quantized
from ranks import Pool, preload, torchrun
from safetensors.torch import load_file
from tiny_models import DEVICE, PROMPTS, assert_near, prompts, saved
from typer.testing import CliRunner

import tilewright as tw
from tilewright.cli import app
from tilewright.models.decoder import Decoder
from tilewright.models.generation import Generator
from tilewright.nn.ranks import is_sharded

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads are counted in /proc")
ACT_ORDER = GPTQ | {"desc_act": True}
SHARDED = r"_proj|\.w\d\.|lm_head"  # in Llama's and Mixtral's files


@pytest.fixture(scope="module", autouse=True)
def ranks(tmp_path_factory):
    preload()
    yield (pool := Pool(tmp_path_factory))
    pool.stop()


def bytes_held(model):
    parts = [p.parts[:3] if isinstance(p, tw.Quantized) else [p] for p in model.parameters()]
    storages = [t.untyped_storage() for some in parts for t in some if t is not None]
    return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())


def bytes_read():
    return int(Path("/proc/self/io").read_text().split()[1])


@torch.no_grad()
def beside_one_rank(group, folder, plain_inputs=True, **options):
    """Quantized inputs could round either way, so by default they are turned off."""
    tw.load(folder, device="cpu", **options)  # The imports that it makes read files too.
    found = []
    for one in (None, group):
        before = bytes_read()
        model = tw.load(folder, device="cpu", group=one, **options)
        read = bytes_read() - before
        for module in model.modules() if plain_inputs else ():
            vars(module).pop("input_dtype", None)
        assert is_sharded(model) == (one is not None)
        found.append({"logits": model(IDS).logits, "read": read, "held": bytes_held(model)})
        found[-1]["state"] = model.state_dict()
    return found


def compare(ranks, count, folder, bound=1e-5, **options):
    """Returns one rank's results, and each of several's."""
    (whole, *_), parts = zip(*ranks(count, beside_one_rank, folder, **options), strict=True)
    assert_near(parts[0]["logits"].float(), whole["logits"].float(), bound)
    assert all(torch.equal(part["logits"], parts[0]["logits"]) for part in parts)
    return whole, parts


def assert_parts_make_the_whole(whole, parts):
    """To the last bit, and in the same format. Returns how many tensors are sharded."""
    count = 0
    for name, t in whole["state"].items():
        pieces = [part["state"][name] for part in parts]
        assert {getattr(one, "format", None) for one in pieces} == {getattr(t, "format", None)}
        dims = [dim for dim in range(t.dim()) if pieces[0].shape[dim] != t.shape[dim]]
        got = [torch.cat([*map(values_of, pieces)], *dims)] if dims else map(values_of, pieces)
        assert all(torch.equal(one, values_of(t)) for one in got), name
        count += len(dims)
    return count


def assert_halved(folder, whole, parts, slack=0.01, read_whole="g_idx"):
    """What a rank neither reads nor holds is half of what is sharded, to within `slack` of it."""
    stored = load_file(folder / "model.safetensors")
    cut = [k for k in stored if re.search(SHARDED, k) and not re.search(read_whole, k)]
    on_disk = sum(stored[k].nbytes for k in cut)
    kept = sum(t.nbytes for name, t in whole["state"].items() if not re.search(SHARDED, name))
    for part in parts:
        assert (whole["read"] - part["read"]) / on_disk == pytest.approx(0.5, abs=slack)
        assert (part["held"] - kept) / (whole["held"] - kept) == pytest.approx(0.5, abs=0.03)


@pytest.mark.parametrize(
    "family, changes, sharded",
    [
        ("llama", {"attention_bias": True, "mlp_bias": True}, 7 + 5 + 1),
        ("qwen3", {"tie_word_embeddings": True}, 7),
        ("olmo2", {}, 7 + 1),  # Its norms span the heads, so q, k and v are gathered.
        ("phi3", {"pad_token_id": 0}, 4 + 1),
        ("cohere", {"use_qk_norm": True}, 7 + 2),
        ("qwen3_moe", folders.FAMILIES["qwen3_moe"], 4 + 2 + 1),
        ("gpt_oss", folders.FAMILIES["gpt_oss"], 4 + 1),  # Only experts, with their biases.
    ],
)
@pytest.mark.one_in(2)
def test_two_ranks_give_the_logits_of_one(ranks, tmp_path, monkeypatch, family, changes, sharded):
    monkeypatch.setitem(folders.FAMILIES, family, folders.SIZES)
    tiny(family, **changes).save_pretrained(tmp_path, max_shard_size="100KB")
    assert assert_parts_make_the_whole(*compare(ranks, 2, tmp_path, merge=True)) == sharded


def test_deepseeks_shared_expert_counts_once(ranks, tmp_path):
    tiny("deepseek_v3").save_pretrained(tmp_path)
    assert assert_parts_make_the_whole(*compare(ranks, 2, tmp_path)) >= 2 + 3


@pytest.mark.parametrize(
    "family, options",
    [
        ("llama", {}),
        ("mixtral", {}),
        ("llama", {"weights": "int4", "block": (1, 16)}),
        ("mixtral", {"weights": "int8"}),  # A row's scale needs the other rank's columns.
        ("llama", {"weights": "int4", "block": (1, -1), "skip": ()}),
        ("llama", {"weights": "fp8", "block": (-1, -1)}),
        ("llama", {"weights": "bf8", "block": (-1, 16)}),
    ],
)
def test_a_rank_reads_and_holds_half(ranks, tmp_path, family, options):
    tiny(family).save_pretrained(tmp_path)
    whole, parts = compare(ranks, 2, tmp_path, **options)
    assert_parts_make_the_whole(whole, parts)
    searched = options.get("block") == (1, -1)  # A search needs all of a row's columns.
    assert_halved(tmp_path, whole, parts, read_whole="o_proj|down_proj" if searched else "g_idx")


@pytest.mark.parametrize(
    "family, config",
    [
        ("llama", GPTQ | {"group_size": 16}),
        ("llama", GPTQ | {"bits": 8, "sym": True, "group_size": -1}),
        ("llama", AWQ | {"group_size": 16}),
        ("llama", FP8),
        ("llama", FP8 | {"weight_block_size": [16, 16]}),
        ("mixtral", GPTQ),
        ("mixtral", FP8 | {"weight_block_size": [32, 32]}),
    ],
)
def test_a_rank_reads_and_holds_half_of_the_codes(ranks, tmp_path, family, config):
    write_quantized(tmp_path, config, family)
    whole, parts = compare(ranks, 2, tmp_path, merge=True)
    assert_parts_make_the_whole(whole, parts)
    assert_halved(tmp_path, whole, parts)


@pytest.mark.parametrize(
    "options",
    [
        {"weights": "int4", "block": (1, 32)},
        {"weights": "int8"},
        {"weights": "int8", "activations": "int8"},
        {"weights": "fp8", "block": (-1, -1)},
        {"weights": "fp8", "block": (32, 32)},
        {"weights": "mxfp4"},
    ],
)
def test_compressed_tensors_are_read_in_part(ranks, tmp_path, reference_only, options):
    tw.save(tw.patch(tiny(intermediate_size=128), **options), tmp_path)
    whole, parts = compare(ranks, 2, tmp_path)
    assert_parts_make_the_whole(whole, parts)
    assert_halved(tmp_path, whole, parts)


def test_a_stack_of_mxfp4_experts_is_read_in_part(ranks, tmp_path):
    (model := tiny("gpt_oss")).save_pretrained(tmp_path)
    changes = {}
    for name, weight in model.named_parameters():
        if weight.dim() == 3:
            stored, _ = folders.mxfp4(*weight.mT.shape)
            changes |= {name: None} | {f"{name}_{part}": t for part, t in stored.items()}
    edit_tensors(tmp_path, changes)
    edit_json(tmp_path / "config.json", quantization_config={"quant_method": "mxfp4"})
    whole, parts = compare(ranks, 2, tmp_path)
    assert assert_parts_make_the_whole(whole, parts) == 4 + 1
    codes = sum(t.nbytes for t in changes.values() if t is not None)
    assert whole["read"] - parts[1]["read"] > (codes + model.lm_head.weight.nbytes) / 2


@pytest.mark.parametrize(
    "config, options",
    [
        (GPTQ | {"group_size": 64}, {}),
        (AWQ, {}),
        (FP8 | {"weight_block_size": [64, 64]}, {}),
        (None, {"weights": "int4"}),
        (None, {"weights": "mxfp4"}),
        (None, {"weights": "fp8", "block": (40, 32)}),
    ],
)
def test_a_block_that_two_ranks_share_keeps_its_values(ranks, tmp_path, config, options):
    write_quantized(tmp_path, config) if config else tiny().save_pretrained(tmp_path)
    assert assert_parts_make_the_whole(*compare(ranks, 2, tmp_path, **options)) == 7 + 1


@pytest.mark.parametrize("family", ["llama", "mixtral", "phi3"])
def test_act_order(ranks, tmp_path, monkeypatch, family):
    monkeypatch.setitem(folders.FAMILIES, "phi3", folders.SIZES)
    write_quantized(tmp_path, ACT_ORDER, family)
    whole, parts = compare(ranks, 2, tmp_path)
    embedding = whole["state"]["model.embed_tokens.weight"].nbytes
    assert parts[0]["held"] - embedding < 0.53 * (whole["held"] - embedding)


def test_static_scales_are_those_of_one_rank(ranks, tmp_path):
    write_quantized(tmp_path, FP8 | {"activation_scheme": "static"}, "mixtral")
    scales = {f"model.layers.0.self_attn.{x}_scale": torch.tensor([0.002, 0.004]) for x in "kv"}
    scales["model.layers.0.block_sparse_moe.experts.3.w2.input_scale"] = torch.tensor(0.17)
    edit_tensors(tmp_path, scales)
    compare(ranks, 2, tmp_path, plain_inputs=False)


def test_quantized_inputs_are_as_close_as_on_one_rank(ranks, tmp_path):
    tiny("mixtral").save_pretrained(tmp_path)
    truth = compare(ranks, 2, tmp_path, weights="int8")[0]["logits"]
    options = {"weights": "int8", "activations": "int8", "plain_inputs": False}
    one, two = ranks(2, beside_one_rank, tmp_path, **options)[0]
    assert 0.5 < (two["logits"] - truth).norm() / (one["logits"] - truth).norm() < 1.2


def test_a_sum_over_the_ranks_is_rounded_once(ranks, tmp_path):
    model = tiny(attention_bias=True, dtype=torch.bfloat16)
    for parameter in (layer := model.get_submodule(LAYER)).parameters():
        parameter.data.random_(-30, 30)
    model.save_pretrained(tmp_path)
    x = torch.randint(-30, 30, (5, 64)).bfloat16()
    exact = x.double() @ layer.weight.double().T + layer.bias.double()
    assert all(torch.equal(y, exact.bfloat16()) for y in ranks(2, through_layer, tmp_path, x))


def through_layer(group, folder, x):
    layer = tw.load(folder, device="cpu", group=group).get_submodule(LAYER)
    assert (layer.out_features, layer.in_features) == (64, 32)
    return copy.deepcopy(layer)(x.chunk(2, 1)[group.rank()])


def decoded(model):
    """Logits after a prompt, and after each of three steps, the last from any CUDA graph."""
    ids, mask = prompts(model.device)
    decoder = Decoder(model, 2, 10)
    steps = [decoder.start(ids, mask)] + [decoder.step(ids[:, -i]).clone() for i in (1, 2, 3)]
    return torch.stack(steps).float().cpu()


def generating(group, folder):
    whole, part = (tw.load(folder, device="cpu", group=one, merge=True) for one in (None, group))
    assert_near(decoded(part), decoded(whole))
    (ids, mask), options = prompts(), {"max_new_tokens": 6, "do_sample": True}
    torch.manual_seed(0)
    expected = whole.generate(ids, attention_mask=mask, **options)
    own = torch.manual_seed(group.rank()).get_state()
    assert torch.equal(part.generate(ids, attention_mask=mask, **options), expected)
    assert torch.equal(torch.get_rng_state(), own) == (group.rank() > 0)
    torch.manual_seed(group.rank())
    assert torch.equal(Generator(part, 2, 13)(ids, mask, **options), expected[:, 7:])
    for model in (whole, part):
        model.set_attn_implementation("eager")
    assert_near(part(ids).logits, whole(ids).logits)
    return Decoder(part, 2, 8).heads


@pytest.mark.parametrize(
    "family, changes, count, heads",
    [
        ("llama", {"attention_bias": True, "mlp_bias": True}, 2, [2, 1, 1]),
        ("qwen3_moe", {}, 2, [2, 1, 1]),
        ("qwen2", {"num_attention_heads": 8}, 4, [2, 1, 1]),  # Two ranks hold each KV head.
        ("mixtral", {}, 1, [4, 2, 2]),
    ],
)
@pytest.mark.one_in(2)
def test_ranks_sample_what_the_first_would_alone(ranks, tmp_path, family, changes, count, heads):
    tiny_models.tiny(family, **changes).save_pretrained(tmp_path)
    assert ranks(count, generating, tmp_path) == [heads] * count


def on_kernels(group, folder, backend="gloo", **options):
    expected = decoded(tw.load(folder, device="cpu", dtype=torch.float32, **options))
    if not GPU:
        os.environ["TRITON_INTERPRET"] = "1"
    if backend == "nccl":
        members = dist.get_process_group_ranks(group)
        group = dist.new_group(members, backend=backend, use_local_synchronization=True)
    return decoded(tw.load(folder, device=DEVICE, group=group, merge=True, **options)), expected


@needs_triton
@pytest.mark.parametrize("count, backend", [(2, "gloo"), pytest.param(1, "nccl", marks=needs_gpu)])
def test_the_kernels_run_the_parts(ranks, tmp_path, count, backend):
    changes = {"num_hidden_layers": 1, "num_experts": 2, "attention_bias": True}
    tiny_models.tiny("qwen3_moe", dtype=torch.float16, **changes).save_pretrained(tmp_path)
    for got, expected in ranks(count, on_kernels, tmp_path, backend):
        assert_near(got, expected, 2**-7)


def refused(group, folder, **options):
    with pytest.raises(ValueError) as caught:
        tw.load(folder, device="cpu", group=group, **options)
    return str(caught.value)


@pytest.mark.parametrize(
    "family, changes, count, options, message",
    [
        ("llama", {}, 3, {}, "model.layers.0.self_attn has 2 heads, and group has 3 ranks: want"),
        (
            "llama",
            {"hidden_size": 96, "num_attention_heads": 6, "num_key_value_heads": 3},
            *(2, {}, "self_attn has 3 KV heads, and group has 2 ranks"),
        ),
        ("llama", {"intermediate_size": 95}, 2, {}, "gate_proj has 95 outputs, and group has 2"),
        ("mixtral", {}, 3, {}, "layers.0.mlp.experts has 4 experts, and group has 3 ranks"),
        (
            "llama",
            {"intermediate_size": 80},
            *(2, {"weights": "int4", "block": (1, 32)}),
            "down_proj.weight cannot be loaded: it has 80 inputs, so 40 on each of 2 ranks: want",
        ),
        ("llama", {"intermediate_size": 90}, 2, {"weights": "int4"}, "45 on each of 2 ranks"),
        ("gpt2", {}, 2, {}, "GPT2LMHeadModel has nothing to shard"),
    ],
)
def test_a_size_that_does_not_divide(ranks, tmp_path, family, changes, count, options, message):
    tiny(family, **changes).save_pretrained(tmp_path)
    assert all(message in got for got in ranks(count, refused, tmp_path, **options))


def test_a_tensor_of_the_wrong_size_is_not_cut_to_fit(ranks, tmp_path):
    tiny().save_pretrained(tmp_path)
    edit_tensors(tmp_path, {f"{LAYER}.weight": torch.ones(64, 128)})
    message = f"{LAYER}.weight is [64, 128]: want 64 in dimension 1"
    assert all(message in got for got in ranks(2, refused, tmp_path))


def misusing(group, folder):
    model = tw.load(folder, device="cpu", group=group)
    with pytest.raises(ValueError, match="model is a sharded MixtralForCausalLM"):
        tw.save(model, folder / "saved")
    with pytest.raises(ValueError, match="model is a sharded MixtralAttention"):
        tw.unpatch(model.model.layers[0].self_attn)
    assert not (folder / "saved").exists() and not model(IDS).logits.requires_grad
    for name in (LAYER, "model.layers.0.mlp.experts", "model.layers.0.mlp.gate", "lm_head"):
        model.requires_grad_(False).get_submodule(name).requires_grad_()
        with pytest.raises(ValueError, match="a sharded model has no gradient"):
            model(IDS)
    with pytest.raises(ValueError, match="the layer has 3 experts, and group has 2 ranks"):
        tw.nn.MoE(8, 4, 3, 2, group=group)


def test_what_a_sharded_model_cannot_do(ranks, tmp_path):
    tiny("mixtral").save_pretrained(tmp_path)
    ranks(2, misusing, tmp_path)
    for call in (lambda: tw.load(tmp_path, group=2), lambda: tw.nn.MoE(8, 4, 4, 2, group=2)):
        with pytest.raises(TypeError, match=r"group is 2: want a torch.distributed process group"):
            call()


def mixing(group, weights):
    torch.manual_seed(0)
    whole, x, upstream = tw.nn.MoE(64, 32, 6, 2), torch.randn(3, 5, 64), torch.randn(3, 5, 64)
    torch.manual_seed(0)
    part, own = tw.nn.MoE(64, 32, 6, 2, group=group), slice(3 * group.rank(), 3 * group.rank() + 3)
    assert is_sharded(part) and torch.equal(part.down, whole.down[own])
    torch.manual_seed(group.rank())
    assert torch.equal(tw.nn.MoE(64, 32, 6, 2, group=group).router.weight, whole.router.weight)
    part = tw.nn.MoE(64, 32, 6, 2, group=group, device="meta").to_empty(device="cpu")
    part.load_state_dict(whole.state_dict())
    part.load_state_dict(part.state_dict())
    grads = []
    for layer in (whole, part):
        tw.patch(layer, weights=weights)
        (y := layer(leaf := x.clone().requires_grad_())).backward(upstream)
        grads.append([y, leaf.grad, layer.router.weight.grad])
    for got, expected in zip(*grads[::-1], strict=True):
        assert_near(got, expected)
    if weights is None:
        assert_near(part.gate_up.grad, whole.gate_up.grad[own])
    with torch.no_grad():
        assert_near(part(x), whole(x))
        assert part(x[:0]).shape == (0, 5, 64)
    return part.router.weight.grad


@pytest.mark.parametrize("weights", [None, "int8"])
def test_the_module_shards_its_experts_and_trains(ranks, weights):
    assert torch.equal(*ranks(2, mixing, weights))


def test_the_command_under_torchrun(tmp_path, reference_only):
    words = ["generate", PROMPTS[1], *saved(tiny_models.tiny("qwen3_moe"), tmp_path)]
    words = [*map(str, words), "--temperature", "2", "--seed", "1", "--dtype", "float32"]
    answer, _, speed = torchrun(words, tmp_path / "printed").splitlines()
    assert len(answer.split()) == 6 and re.fullmatch("6 tokens, .*, over 2 ranks", speed)
    if not GPU:  # which draws other random numbers
        assert CliRunner().invoke(app, words).stdout.splitlines()[0] == answer
