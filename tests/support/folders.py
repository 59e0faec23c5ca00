"""Tiny models, and checkpoints of them that are packed from each format's definition."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from codes import TABLES, values_of
from safetensors.torch import load_file, save_file

import tilewright as tw

SIZES = {"vocab_size": 96, "hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1}
SIZES |= {"num_attention_heads": 2, "num_key_value_heads": 2, "head_dim": 32}
EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 96}
FAMILIES = {
    "llama": SIZES,
    "gpt2": {"vocab_size": 96, "n_embd": 64, "n_layer": 1, "n_head": 2, "n_positions": 32},
    "gpt_neox": {key: SIZES[key] for key in list(SIZES)[:5]},
    "mixtral": SIZES | {"num_experts_per_tok": 2, "num_local_experts": 4},
    "granitemoe": SIZES | {"num_experts_per_tok": 2, "num_local_experts": 4},
    "gpt_oss": SIZES | {"num_experts_per_tok": 2, "num_local_experts": 4},
    "llama4_text": SIZES | {"num_local_experts": 4, "intermediate_size_mlp": 64},
    "qwen3_moe": SIZES | EXPERTS | {"num_experts": 12},  # so that 10 must not sort before 2
    "deepseek_v3": SIZES
    | EXPERTS
    | {"n_routed_experts": 4, "n_group": 2, "topk_group": 1, "first_k_dense_replace": 0}
    | {"q_lora_rank": 32, "kv_lora_rank": 32, "qk_rope_head_dim": 16, "qk_nope_head_dim": 16}
    | {"v_head_dim": 32, "head_dim": 16},
}
IDS = torch.arange(12)[None] * 7
LAYER = "model.layers.0.self_attn.o_proj"
GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": 32, "sym": False, "desc_act": False}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 32, "zero_point": True, "version": "gemm"}
FP8 = {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic"}


def tiny(family="llama", dtype=torch.float32, **changes):
    torch.manual_seed(0)
    tokens = {"bos_token_id": 1, "eos_token_id": 2, "pad_token_id": None}
    config = transformers.AutoConfig.for_model(family, **FAMILIES[family] | tokens | changes)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    for parameter in model.parameters():
        parameter.data += torch.randn_like(parameter) * 0.1
    return model.eval().to(dtype)


def seeing(family):
    """A model with a vision tower."""
    tower = {"hidden_size": 32, "intermediate_size": 32, "patch_size": 14}
    layers = {"num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 28}
    text, vision = {
        "gemma3": ({}, layers | {"vision_use_head": False}),
        "mistral3": ({"model_type": "mistral"}, layers | {"model_type": "pixtral"}),
        "qwen3_5": ({"layer_types": ["full_attention"]}, {"depth": 1, "num_heads": 2}),
    }[family]
    torch.manual_seed(0)
    parts = {"text_config": SIZES | text, "vision_config": tower | vision}
    config = transformers.AutoConfig.for_model(family, **parts)
    model = transformers.AutoModelForImageTextToText.from_config(config, dtype=torch.float32)
    for parameter in model.parameters():
        parameter.data += torch.randn_like(parameter) * 0.1
    return model.eval()


def contents(folder):
    return {str(p.relative_to(folder)): p.is_file() and p.read_bytes() for p in folder.rglob("*")}


def tensors_in(folder):
    files = sorted(folder.glob("*.safetensors"))
    return {name: t.clone() for file in files for name, t in load_file(file).items()}


def stock(folder, **options):
    config = Path(folder, "config.json")
    if config.exists() and "compressed-tensors" in config.read_text():
        pytest.importorskip("compressed_tensors")
    return transformers.AutoModelForCausalLM.from_pretrained(folder, **options)


def edit_json(path, **fields):
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def edit_tensors(folder, changes):
    """None removes a tensor."""
    path = folder / "model.safetensors"
    tensors = {name: t.clone() for name, t in load_file(path).items()} | changes
    kept = {name: t.contiguous() for name, t in tensors.items() if t is not None}
    save_file(kept, path, {"format": "pt"})


def packed(codes, bits=4, order=None):
    """Along the last side, into int32 words. Place `i` of a word holds its code `order[i]`."""
    runs = codes.numpy().astype(np.uint32).reshape(len(codes), -1, 32 // bits)
    places = enumerate(order or range(32 // bits))
    words = sum(runs[..., code] << np.uint32(bits * place) for place, code in places)
    return torch.from_numpy(words.astype(np.uint32).view(np.int32))


def random_integers(n, k, config):
    """Codes `[N, K]`, zero points and scales `[G, N]`, each column's group, and the value."""
    top, size = 2 ** config["bits"], k if config["group_size"] == -1 else config["group_size"]
    groups = (torch.randperm(k) if config.get("desc_act") else torch.arange(k)) // size
    codes, zeros = torch.randint(top, (n, k)), torch.randint(top, (-(-k // size), n))
    zeros = torch.full_like(zeros, top // 2) if config.get("sym") else zeros
    scales = (torch.randn(zeros.shape) * 0.3 / top).half()
    return codes, zeros, scales, groups.int(), (codes - zeros[groups].T) * scales[groups].T.float()


def gptq(n, k, config):
    bits, (codes, zeros, scales, groups, value) = config["bits"], random_integers(n, k, config)
    zeros = zeros if config.get("checkpoint_format") == "gptq_v2" else (zeros - 1) % 2**bits
    parts = {"qweight": packed(codes, bits).T, "qzeros": packed(zeros, bits), "scales": scales}
    return parts | {"g_idx": groups}, value


def awq(n, k, config):
    codes, zeros, scales, _, value = random_integers(n, k, config)
    order = (0, 2, 4, 6, 1, 3, 5, 7)
    parts = {"qweight": packed(codes.T, 4, order), "qzeros": packed(zeros, 4, order)}
    return parts | {"scales": scales}, value


def fp8(n, k, config):
    rows, cols = config.get("weight_block_size") or (n, k)
    codes = (torch.randn(n, k) * 50).to(torch.float8_e4m3fn)
    scale = (torch.rand(-(-n // rows), -(-k // cols)) + 1) / 1000
    value = codes.float() * scale[torch.arange(n)[:, None] // rows, torch.arange(k) // cols]
    if "weight_block_size" in config:
        return {"weight": codes, "weight_scale_inv": scale}, value
    return {"weight": codes, "weight_scale": scale[0, 0], "input_scale": torch.tensor(0.1)}, value


def mxfp4(experts, n, k):
    blocks = torch.randint(256, (experts, n, k // 32, 16), dtype=torch.uint8)
    scales = torch.randint(120, 124, blocks.shape[:-1], dtype=torch.uint8)
    codes = torch.stack([blocks % 16, blocks // 16], -1).flatten(-2).long()
    value = torch.tensor(TABLES["mxfp4"])[codes] * 2.0 ** (scales[..., None].int() - 127)
    return {"blocks": blocks, "scales": scales}, value.flatten(-2)


def write_quantized(folder, config, family="llama", packer=None):
    """Gives stock transformers' model with the same values."""
    tiny(family).save_pretrained(folder)
    packer = packer or {"gptq": gptq, "awq": awq, "fp8": fp8}[config["quant_method"]]
    values, changes = {}, {}
    for name, t in load_file(folder / "model.safetensors").items():
        layer = name.removesuffix(".weight")
        if t.dim() == 2 and (".layers." in name or ".h." in name) and not layer.endswith(".gate"):
            parts, value = packer(*(t.T if family == "gpt2" else t).shape, config)
            values[name] = value.T if family == "gpt2" else value
            changes |= {name: None} | {f"{layer}.{part}": t for part, t in parts.items()}
    edit_tensors(folder, values)
    expected = stock(folder)
    expected.load_state_dict({k: t.clone() for k, t in expected.state_dict().items()}, assign=True)
    edit_tensors(folder, changes)
    edit_json(folder / "config.json", quantization_config=config)
    return expected


def formats_of(model):
    return {name: t.format for name, t in model.state_dict().items() if type(t) is tw.Quantized}


def assert_same_values(got, expected):
    """To the last bit of float32."""
    got, expected = got.state_dict(), expected.state_dict()
    assert got.keys() == expected.keys()
    for name, t in got.items():
        assert torch.equal(values_of(t).float().cpu(), values_of(expected[name]).float().cpu()), (
            name
        )


@torch.no_grad()
def assert_same_logits(got, expected, bound=1e-5):
    got, expected = (model(IDS.to(model.device)).logits.cpu() for model in (got, expected))
    assert (got - expected).norm() < bound * expected.norm()
