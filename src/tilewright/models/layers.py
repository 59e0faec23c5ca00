"""A patched model of a family that the decoder knows, read as plain records of its weights."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewright.formats.quantized import VALUE_DTYPES
from tilewright.models.merge import GATE_UP, QKV
from tilewright.nn import Linear
from tilewright.nn.joint import Product
from tilewright.ops.attention.api import MAX_HEAD_SIZE
from tilewright.ops.norm.api import MAX_WIDTH

FAMILIES = ("Llama", "Mistral", "Mixtral", "Qwen2", "Qwen3", "Qwen3Moe")
FIXED_ROTARY = ("default", "linear", "llama3", "yarn")  # The others change as a sequence grows.


class Attention(NamedTuple):
    qkv: list[Product]  # one if they are merged
    out: Product
    norms: tuple[Tensor, Tensor] | None  # of each head of q and of k
    scale: float
    window: tuple[int, int]
    cache_scales: dict[str, Any]  # as arguments, for a cache in fp8


class Dense(NamedTuple):
    gate_up: list[Product]  # likewise
    down: Product


class Sparse(NamedTuple):
    router: Product
    top_k: int
    renormalize: bool
    experts: torch.nn.Module


class Layer(NamedTuple):
    first_norm: Tensor
    attention: Attention
    second_norm: Tensor
    mlp: Dense | Sparse


def obstacle(model: Any) -> str | None:
    """Why the decoder cannot run this model."""
    kind = type(model)
    family = kind.__name__.removesuffix("ForCausalLM")
    if family not in FAMILIES or not kind.__module__.startswith("transformers.models."):
        return f"{kind.__name__} is not one of {', '.join(FAMILIES)}"
    config, layers = model.config, model.model.layers
    if config.hidden_act != "silu" or not getattr(config, "is_causal", True):
        return "it is not causal, or its activation is not silu"
    if (rotary := model.model.rotary_emb.rope_type) not in FIXED_ROTARY:
        return f"its rotary embedding is {rotary!r}"
    if config.hidden_size > MAX_WIDTH or any(x.self_attn.head_dim > MAX_HEAD_SIZE for x in layers):
        return "its rows or heads are too wide"
    if model.dtype not in VALUE_DTYPES or len({p.device for p in model.parameters()}) > 1:
        return "it is not in float16, bfloat16 or float32 on one device"
    for path, module in model.named_modules():
        if path.endswith(("_proj", "lm_head")) and type(module) is not Linear:
            return f"{path} is a {type(module).__name__}, and no patched linear layer"
        if hasattr(module, "shifted_inputs"):
            return f"the inputs of {path} have a zero point"
        if path.endswith(".experts") and not hasattr(module, "fused"):
            if not hasattr(module, "stacks"):
                return f"{path} is not patched"
            if module.stacks() is None:
                return f"{path} runs its experts one at a time"
    formats = {getattr(x.self_attn, "cache_scales", [None])[0] for x in layers}
    if formats not in ({None}, {"fp8"}):
        return "its cache is quantized, and not to fp8 in every layer"
    return None


def _products(parent: Any, names: Sequence[str]) -> list[Product]:
    layers = [getattr(parent, name) for name in names]
    whole = Product.of_all(layers)
    return [whole] if whole else [Product.of(layer) for layer in layers]


def _attention(stock: Any) -> Attention:
    everywhere = stock.config.model_type in ("mistral", "mixtral") and stock.config.sliding_window
    window = getattr(stock, "sliding_window", everywhere)
    scales, device = getattr(stock, "cache_scales", None), stock.o_proj.weight.device
    return Attention(
        _products(stock, QKV),
        Product.of(stock.o_proj),
        (stock.q_norm.weight, stock.k_norm.weight) if hasattr(stock, "q_norm") else None,
        stock.scaling,
        (window - 1, 0) if window else (-1, -1),
        {"k_scale": scales.k.to(device), "v_scale": scales.v.to(device)} if scales else {},
    )


def _mlp(stock: Any) -> Dense | Sparse:
    if not hasattr(stock, "experts"):
        return Dense(_products(stock, GATE_UP), Product.of(stock.down_proj))
    renormalize = getattr(stock.gate, "norm_topk_prob", True)
    return Sparse(Product(stock.gate.weight), stock.gate.top_k, renormalize, stock.experts)


def layers_of(model: Any) -> list[Layer]:
    return [
        Layer(
            stock.input_layernorm.weight,
            _attention(stock.self_attn),
            stock.post_attention_layernorm.weight,
            _mlp(stock.mlp),
        )
        for stock in model.model.layers[: model.config.num_hidden_layers]
    ]
