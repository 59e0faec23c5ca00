"""DeepSeek's latent attention, decoded from the compressed cache.

The stock layer expands every cached token into keys and values for each head, at every step. Here
that product's weight is absorbed into the queries and the result instead.
"""

from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewright.core.operands import autocast
from tilewright.formats.quantized import Quantized
from tilewright.nn import Linear
from tilewright.ops.attention.api import MAX_HEAD_SIZE
from tilewright.ops.gemm.api import gemm

# These pass what `expand_kv` returns straight to the attention function.
LAYERS = (
    *("AXK1Attention", "BailingHybridAttention", "DeepseekV2Attention", "DeepseekV3Attention"),
    *("Glm4MoeLiteAttention", "KimiLinearAttention", "LongcatFlashMLA", "MiniCPM3Attention"),
    *("Mistral4Attention", "YoutuAttention"),
)
MAX_RANK, MAX_ROTARY = 512, 64
MAX_QUERIES = 128  # With more, the wider heads cost more than the expansion that they spare.


class Latents(NamedTuple):
    """A layer's cache, each `[batch, 1, tokens, D]`. It stands for the expanded keys."""

    compressed: Tensor
    rotary: Tensor

    def expanded(self, module: Any) -> tuple[Tensor, Tensor]:
        return type(module).expand_kv(module, *self)

    def joined(self) -> Tensor:
        """With no copy, if they lie side by side."""
        front, back = self
        adjacent = back.storage_offset() == front.storage_offset() + front.shape[3]
        alike = front.stride() == back.stride() and front.stride(3) == 1
        if adjacent and alike and front.untyped_storage() is back.untyped_storage():
            shape = (*front.shape[:3], front.shape[3] + back.shape[3])
            return front.as_strided(shape, front.stride())
        return torch.cat(self, 3)


def _deferred(name: str, module: Any, compressed: Tensor, rotary: Tensor) -> tuple[Any, Any]:
    latents = Latents(compressed, rotary)
    ours = module.config._attn_implementation == name and not torch.compiler.is_compiling()
    return (latents, None) if ours else latents.expanded(module)


def defer_expansion(module: Any, name: str) -> None:
    """While its attention implementation is `name`, that function gets `Latents` for its keys."""
    kind = type(module)
    known = kind.__name__ in LAYERS and kind.__module__.startswith("transformers.models.")
    if known and hasattr(kind, "expand_kv"):
        module.expand_kv = partial(_deferred, name, module)


def expand_as_stock(module: Any) -> None:
    """Undoes `defer_expansion`."""
    if is_deferred(module):
        del module.expand_kv


def is_deferred(module: Any) -> bool:
    return getattr(vars(module).get("expand_kv"), "func", None) is _deferred


def _is_bare(layer: Any) -> bool:
    """Whether it does no more than multiply by its weight."""
    return (
        type(layer) in (torch.nn.Linear, Linear)
        and type(layer.weight) in (torch.nn.Parameter, Quantized)
        and layer.bias is None
        and getattr(layer, "exchange", None) is None
        and not (layer._forward_hooks or layer._forward_pre_hooks or "forward" in vars(layer))
    )


def absorbs(module: Any, q: Tensor, latents: Latents) -> bool:
    """Whether it can be done, and pays."""
    if torch.is_grad_enabled():
        return False
    queries, (keys, rank), rotary = q.shape[2], latents[0].shape[2:], latents[1].shape[3]
    # Not every GPU has the shared memory for so wide a head in float32.
    fits = rank + rotary <= MAX_HEAD_SIZE or q.is_cpu or autocast(q).itemsize == 2
    few = queries <= min(keys // 2, MAX_QUERIES)
    return few and fits and rank <= MAX_RANK and rotary <= MAX_ROTARY and _is_bare(module.kv_b_proj)


def weights_of(module: Any) -> tuple[Tensor, Tensor]:
    """Those that expand into keys and into values, each `[heads, D, rank]`."""
    weight, sizes = module.kv_b_proj.weight, [module.qk_nope_head_dim, module.v_head_dim]
    weight = weight.dequantize() if isinstance(weight, Quantized) else weight
    return weight.unflatten(0, (-1, sum(sizes))).split(sizes, 1)


def by_head(x: Tensor, weight: Tensor) -> Tensor:
    """`x [batch, tokens, heads, K]` times `weight [heads, K, N]`."""
    product = gemm(x.flatten(0, 1).transpose(0, 1), weight)
    return product.transpose(0, 1).unflatten(0, x.shape[:2])
