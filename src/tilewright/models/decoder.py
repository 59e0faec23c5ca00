"""A whole model's forward pass on our kernels alone, with its own cache and no wait for the host.

A dense layer is seven launches: two norms, attention and four products, whose epilogues hold
SwiGLU and both residual adds. The norm that follows a layer's experts adds up their results.
Inputs of 8 bits come as codes from the norm or the product before, where that can find the scales.
A sharded model runs on the rank's own heads, and its layers add up what the ranks compute.
"""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from tilewright.core.modes import within
from tilewright.formats.quantized import Block, Quantized
from tilewright.models import experts
from tilewright.models.layers import Attention, Dense, Layer, Sparse, layers_of, obstacle
from tilewright.models.merge import QKV
from tilewright.models.replay import Replay
from tilewright.nn.joint import Product
from tilewright.ops.attention.api import attention_with_kvcache
from tilewright.ops.gemm.api import FUSED_FORMATS, linear_for_next
from tilewright.ops.norm.api import MAX_TERMS, rms_norm
from tilewright.ops.route.api import route


def _side_by_side(products: list[Product], x: Tensor) -> Tensor:
    if len(products) == 1:
        return products[0](x)
    sizes = [product.weight.shape[0] for product in products]
    out = torch.empty(len(x), sum(sizes), dtype=x.dtype, device=x.device)
    for product, part in zip(products, out.split(sizes, 1), strict=True):
        product(x, out=part)
    return out


class Codes(NamedTuple):
    """How products quantize their input."""

    format: str
    block: Block
    scale: Tensor | None


def _codes_for(*products: Product) -> Codes | None:
    """If they all quantize it alike, so that the kernel before them can."""
    found = set()
    for weight, _, format, exchange, scale in products:
        if not (format and isinstance(weight, Quantized)) or exchange or weight.perm is not None:
            return None
        found.add((format, -1 if scale else weight.block[1], scale))
    format, cols, scale = found.pop()
    if found or not (cols == -1 or cols.bit_count() == 1):
        return None
    static = (
        None
        if scale is None
        else torch.full((1, 1), scale, dtype=torch.float32, device=weight.device)
    )
    return Codes(format, (1, cols), static)


def _inputs_of(layer: Layer) -> tuple[Codes | None, ...]:
    """Of its QKV, its gate and up, and its down projection."""
    qkv, mlp = _codes_for(*layer.attention.qkv), layer.mlp
    if isinstance(mlp, Sparse):  # Its router reads the plain values.
        return qkv, None, None
    down = _codes_for(mlp.down) if len(mlp.gate_up) == 1 and not mlp.gate_up[0].exchange else None
    # No product could find a scale for its whole rows, which lie in many tiles.
    in_tiles = (
        down and down.format in FUSED_FORMATS and (down.scale is not None or down.block[1] > 0)
    )
    return qkv, _codes_for(*mlp.gate_up), down if in_tiles else None


def _swiglu(mlp: Dense, x: Tensor, codes: Codes | None) -> Tensor:
    gate, *others = mlp.gate_up
    if others:
        return gate(x, epilogue=lambda total, other: F.silu(total) * other, aux=(others[0](x),))
    if codes is None:
        return gate(x, gate="silu")
    inputs = (None, None) if isinstance(x, Quantized) else (gate.input_dtype, gate.input_scale)
    block = codes.block if codes.scale is None else (-1, -1)
    return linear_for_next(x, gate.weight, gate.bias, "silu", inputs, codes._replace(block=block))


def _experts(mlp: Sparse, x: Tensor) -> Tensor:
    """`[tokens, terms, hidden]`, of which the layer's result is the sum."""
    weights, ids = route(mlp.router(x), mlp.top_k, renormalize=mlp.renormalize)
    if hasattr(mlp.experts, "ranks") or not hasattr(mlp.experts, "fused") or mlp.top_k > MAX_TERMS:
        return mlp.experts(x, ids, weights)[:, None]
    return experts.forward(mlp.experts, x, ids, weights, summed=False).view(len(x), -1, x.shape[1])


class Decoder:
    """Decodes `batch` sequences of up to `capacity` tokens, on a patched model's own weights."""

    @torch.no_grad()
    def __init__(self, model: Any, batch: int, capacity: int) -> None:
        if reason := obstacle(model):
            raise ValueError(f"model cannot be decoded, as {reason}: want model.generate")
        config, body, device = model.config, model.model, model.device
        self.layers, self.head = layers_of(model), Product.of(model.lm_head)
        self.inputs = [_inputs_of(layer) for layer in self.layers]
        self.embed, self.last_norm, self.eps = (
            body.embed_tokens,
            body.norm.weight,
            config.rms_norm_eps,
        )
        attention, ranks = body.layers[0].self_attn, getattr(model, "ranks", None)
        self.head_size, self.capacity = attention.head_dim, capacity
        self.heads = [getattr(attention, name).weight.shape[0] // self.head_size for name in QKV]
        shape = (len(self.layers), 2, batch, self.heads[1], capacity, self.head_size)
        stored = torch.float8_e4m3fn if self.layers[0].attention.cache_scales else model.dtype
        self.caches = torch.empty(shape, dtype=stored, device=device).transpose(3, 4)
        positions = torch.arange(capacity, device=device)[None]
        tables = body.rotary_emb(positions.float(), positions)
        self.cos, self.sin = (table[0, :, : table.shape[-1] // 2].contiguous() for table in tables)
        self.tokens = torch.zeros(batch, dtype=torch.int64, device=device)
        self.lengths = torch.zeros(batch, dtype=torch.int32, device=device)
        self.longest, self.replay = 0, Replay(device, ranks)

    def _norm(
        self, x: Tensor, weight: Tensor, addend: Tensor | None, codes: Codes | None
    ) -> Tensor:
        if codes:
            return rms_norm(x[:, None], weight, self.eps, addend=addend, **codes._asdict())
        return rms_norm(x[:, None], weight, self.eps, addend=addend)[:, 0]

    def _attend(
        self, layer: Attention, x: Tensor, cache: Tensor, packing: dict[str, Any]
    ) -> Tensor:
        heads = _side_by_side(layer.qkv, x).unflatten(1, (-1, self.head_size))
        qk, v = heads.split([sum(self.heads[:2]), self.heads[2]], 1)
        if layer.norms:
            of_q, of_k = layer.norms
            qk = rms_norm(qk, of_q, self.eps, later_weight=of_k, first_heads=self.heads[0])
        q, k, v = (t if packing else t[:, None] for t in (*qk.split(self.heads[:2], 1), v))
        return attention_with_kvcache(
            *(q, cache[0], cache[1], k, v, self.cos, self.sin),
            cache_seqlens=self.lengths,
            softmax_scale=layer.scale,
            causal=True,
            window_size=layer.window,
            rotary_interleaved=False,
            **layer.cache_scales | packing,
        ).view(len(x), -1)

    def _hidden(self, tokens: Tensor, **packing: Any) -> Tensor:
        """Without `packing`, each sequence has one of the tokens."""
        stream, addend = self.embed(tokens), None
        for layer, cache, inputs in zip(self.layers, self.caches, self.inputs, strict=True):
            x = self._norm(stream, layer.first_norm, addend, inputs[0])
            x = self._attend(layer.attention, x, cache, packing)
            stream = layer.attention.out.added_to(stream, x)
            x, addend = self._norm(stream, layer.second_norm, None, inputs[1]), None
            if isinstance(layer.mlp, Sparse):
                addend = _experts(layer.mlp, x)
            else:
                stream = layer.mlp.down.added_to(stream, _swiglu(layer.mlp, x, inputs[2]))
        return self._norm(stream, self.last_norm, addend, None)

    @torch.no_grad()
    def start(self, ids: Tensor, mask: Tensor | None = None) -> Tensor:
        """Reads prompts `[batch, tokens]`, without their padding. Returns their next logits."""
        real = torch.ones_like(ids, dtype=torch.bool) if mask is None else mask.bool()
        lengths = real.sum(1)
        counts = lengths.tolist()
        if len(counts) != len(self.lengths) or not 0 < min(counts) <= max(counts) <= self.capacity:
            wanted = f"{len(self.lengths)} of 1 to {self.capacity}"
            raise ValueError(f"ids has prompts of {counts} tokens: want {wanted}")
        starts, self.longest = F.pad(lengths.cumsum(0), (1, 0)), max(counts)
        self.lengths.zero_()
        hidden = self._hidden(ids[real], cu_seqlens_q=starts, max_seqlen_q=self.longest)
        self.lengths.copy_(lengths)
        return self.head(hidden[starts[1:] - 1])

    def _step(self) -> Tensor:
        with within(static_weights=True):
            logits = self.head(self._hidden(self.tokens))
        self.lengths += 1
        return logits

    @torch.no_grad()
    def step(self, tokens: Tensor) -> Tensor:
        """Reads `tokens [batch]`. The logits that it returns last until the next step."""
        if self.longest >= self.capacity:
            raise ValueError(f"a sequence has {self.longest} tokens: want a larger capacity")
        self.tokens.copy_(tokens)
        self.longest += 1
        return self.replay(self._step)
