"""A model's weights, rounded and written in each kind of checkpoint that vLLM opens."""

from functools import partial

import torch
import transformers
from codes import TABLES
from folders import AWQ, FP8, GPTQ, edit_json, edit_tensors, packed
from safetensors.torch import load_file

SIZES = {"vocab_size": 512, "hidden_size": 256, "intermediate_size": 512, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 128}
SIZES |= {"max_position_embeddings": 1024, "initializer_range": 0.04}
EXPERTS = {"num_experts_per_tok": 4}  # With all of them, no rounding changes a token's experts.
FAMILIES = {
    "llama": {"attention_bias": True},
    "qwen3": {"tie_word_embeddings": True},
    "gemma2": {"attn_logit_softcapping": None},
    "qwen3_moe": EXPERTS | {"num_experts": 4, "moe_intermediate_size": 256},
    "gpt_oss": EXPERTS | {"num_local_experts": 4, "head_dim": 64},
    "deepseek_v3": {"first_k_dense_replace": 2, "num_key_value_heads": 4, "head_dim": 64}
    | {"q_lora_rank": 128, "num_mtp_layers": 0},
}


def tiny(family, seed=0, **changes):
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(family, **SIZES | FAMILIES[family] | changes)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    for name, parameter in model.named_parameters():
        if parameter.dim() == 1 or name.endswith("_bias"):
            parameter.data += 0.2 * torch.randn_like(parameter)
    return model.eval().bfloat16()


def integers(weight, bits, symmetric):
    """Unsigned codes, and for groups of 64 the zero points and scales `[N, G]`, with the value."""
    groups, top = weight.unflatten(1, (-1, 64)), 2**bits - 1
    low, high = groups.amin(2, True).clamp(max=0), groups.amax(2, True).clamp(min=0)
    scales = ((2 * torch.maximum(-low, high) if symmetric else high - low) / top).bfloat16().float()
    zeros = torch.full_like(low, 2 ** (bits - 1)) if symmetric else (-low / scales).round()
    codes = (groups / scales + zeros).round().clamp(0, top)
    value = ((codes - zeros) * scales).flatten(1)
    return codes.flatten(1).int(), zeros[..., 0].int(), scales[..., 0].bfloat16(), value


def gptq(weight, bits):
    codes, zeros, scales, value = integers(weight, bits, True)
    parts = {"qweight": packed(codes, bits).T, "qzeros": packed(zeros.T - 1, bits)}
    return parts | {"scales": scales.T, "g_idx": torch.arange(weight.shape[1]).int() // 64}, value


def awq(weight):
    (codes, zeros, scales, value), order = integers(weight, 4, False), (0, 2, 4, 6, 1, 3, 5, 7)
    parts = {"qweight": packed(codes.T, 4, order), "qzeros": packed(zeros.T, 4, order)}
    return parts | {"scales": scales.T}, value


def compressed_integers(weight, symmetric):
    codes, zeros, scales, value = integers(weight, 4, symmetric)
    parts = {"weight_packed": packed(codes), "weight_scale": scales}
    parts["weight_shape"] = torch.tensor(weight.shape)
    return parts | ({} if symmetric else {"weight_zero_point": packed(zeros.T).T}), value


def fp8(weight, block, name="weight_scale", input_scale=None):
    rows, cols = (
        size if side == -1 else side for side, size in zip(block, weight.shape, strict=True)
    )
    blocks = weight.unflatten(1, (-1, cols)).unflatten(0, (-1, rows))
    scales = blocks.abs().amax((1, 3), True) / 448
    codes = (blocks / scales).to(torch.float8_e4m3fn)
    parts = {"weight": codes.view(weight.shape), name: scales[:, 0, :, 0]}
    if block == (-1, -1):
        parts[name] = scales.reshape(())
    if input_scale:
        parts["input_scale"] = torch.tensor(input_scale)
    return parts, (codes.float() * scales).view(weight.shape)


def mxfp4(weight):
    groups, table = weight.unflatten(-1, (-1, 32)), torch.tensor(TABLES["mxfp4"])
    exponents = (groups.abs().amax(-1, True) / 6).log2().ceil()
    codes = ((groups / 2**exponents)[..., None] - table).abs().argmin(-1)
    data = (codes[..., ::2] | codes[..., 1::2] << 4).flatten(-2).to(torch.uint8)
    parts = {"weight_packed": data, "weight_scale": (exponents[..., 0] + 127).to(torch.uint8)}
    return parts, (table[codes] * 2**exponents).flatten(-2)


def compressed(format, inputs=None, **weights):
    group = {"targets": ["Linear"], "weights": weights, "input_activations": inputs}
    config = {"quant_method": "compressed-tensors", "format": format, "config_groups": {"0": group}}
    return config | {"ignore": ["lm_head", r"re:.*\.gate$"]}


FLOATS = {"num_bits": 8, "type": "float"}
INT4 = {"num_bits": 4, "type": "int", "strategy": "group", "group_size": 64}
BY_TOKEN = FLOATS | {"strategy": "token", "dynamic": True}
# For each kind: its config, what packs a weight, and the format that we run it in.
KINDS = {
    "fp8": (FP8, partial(fp8, block=(-1, -1)), "fp8"),
    "fp8 static": (
        FP8 | {"activation_scheme": "static"},
        partial(fp8, block=(-1, -1), input_scale=0.25),
        "fp8",
    ),
    "fp8 blocks": (
        FP8 | {"weight_block_size": [128, 128]},
        partial(fp8, block=(128, 128), name="weight_scale_inv"),
        "fp8",
    ),
    "fp8 rows": (
        compressed("float-quantized", BY_TOKEN, **FLOATS, strategy="channel"),
        partial(fp8, block=(1, -1)),
        "fp8",
    ),
    "fp8 weights": (
        compressed("float-quantized", **FLOATS, strategy="channel"),
        partial(fp8, block=(1, -1)),
        "fp8",
    ),
    "gptq": (GPTQ | {"group_size": 64, "sym": True}, partial(gptq, bits=4), "int4"),
    "gptq int8": (GPTQ | {"group_size": 64, "sym": True, "bits": 8}, partial(gptq, bits=8), "int8"),
    "awq": (AWQ | {"group_size": 64}, awq, "int4"),
    "int4": (
        compressed("pack-quantized", **INT4),
        partial(compressed_integers, symmetric=True),
        "int4",
    ),
    "int4 zeros": (
        compressed("pack-quantized", **INT4, symmetric=False),
        partial(compressed_integers, symmetric=False),
        "int4",
    ),
    "mxfp4": (
        compressed("mxfp4-pack-quantized", **INT4 | {"type": "float", "group_size": 32}),
        mxfp4,
        "mxfp4",
    ),
}


def _gpt_oss(tensors):
    """Only its experts are quantized, and it stores them transposed."""
    values, changes = {}, {}
    for name in (name for name in tensors if name.endswith(("gate_up_proj", "down_proj"))):
        parts, value = mxfp4(tensors[name].float().mT)
        values[name], blocks = value.mT, parts["weight_packed"].unflatten(-1, (-1, 16))
        changes |= {name: None, f"{name}_blocks": blocks, f"{name}_scales": parts["weight_scale"]}
    kept = ["model.layers.*.self_attn", "model.layers.*.mlp.router", "lm_head"]
    return {"quant_method": "mxfp4", "modules_to_not_convert": kept}, values, changes


def _quantized(tensors, kind):
    (config, pack, _), values, changes = KINDS[kind], {}, {}
    for name, t in tensors.items():
        layer = name.removesuffix(".weight")
        if t.dim() == 2 and ".layers." in name and not layer.endswith(".gate"):
            parts, values[name] = pack(t.float())
            changes |= {name: None} | {f"{layer}.{part}": x for part, x in parts.items()}
    routers = [name.removesuffix(".weight") for name in tensors if name.endswith(".gate.weight")]
    if config["quant_method"] != "compressed-tensors":
        config = config | {"modules_to_not_convert": routers}
    return config, values, changes


def write(folder, model, kind=None):
    """Gives stock transformers' model with the checkpoint's values, in float64."""
    model.save_pretrained(folder)
    tensors = {name: t.clone() for name, t in load_file(folder / "model.safetensors").items()}
    if kind:
        oss = model.config.model_type == "gpt_oss"
        config, values, changes = _gpt_oss(tensors) if oss else _quantized(tensors, kind)
        edit_tensors(folder, values)
    options = {"dtype": torch.float64, "experts_implementation": "eager"}
    expected = transformers.AutoModelForCausalLM.from_pretrained(folder, **options)
    expected.load_state_dict({k: t.clone() for k, t in expected.state_dict().items()}, assign=True)
    if kind:
        edit_tensors(folder, changes)
        edit_json(folder / "config.json", quantization_config=config)
    return expected
