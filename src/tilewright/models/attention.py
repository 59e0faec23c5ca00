"""transformers' attention layers on our kernels, as an attention implementation."""

import inspect
import logging
from functools import cache
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS, AttentionInterface

from tilewright.core.operands import autocast
from tilewright.formats.quantized import VALUE_DTYPES
from tilewright.models import latent
from tilewright.models import saving as saving  # Unpickling a patched model comes here too.
from tilewright.models.cache import append_as_stock, append_in_place
from tilewright.models.masks import Reach, reach_of, shared_reading
from tilewright.models.packing import Packing, attend_packed, packing_of
from tilewright.ops.attention.api import MAX_HEAD_SIZE, attention_with_kvcache

NAME = "tilewright"
# SDPA lacks their sinks or their soft cap. Any other model is on "eager" for a reason of its own.
EAGER_MODELS = ("gpt_oss", "gemma2")
KNOWN_TENSORS = ("position_ids", "cache_position", "s_aux")


class Routed:
    """A layer's view of its model's config, in which the implementation is ours.

    The model's own config stays stock, so it builds masks that either implementation can take,
    and whatever it is switched to later takes over.
    """

    def __init__(self, stock: Any, eager: Any) -> None:
        vars(self).update(stock=stock, eager=eager)

    @property
    def _attn_implementation(self) -> str:
        name = self.stock._attn_implementation
        return NAME if name == "sdpa" or (name == "eager" and self.eager is not None) else name

    def __getattr__(self, name: str) -> Any:
        if name == "stock" or name.startswith("__"):  # A copy is asked before it is filled.
            raise AttributeError(name)
        return getattr(self.stock, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.stock, name, value)


@cache
def _note(reason: str) -> None:
    logging.getLogger(NAME).info("A call of attention runs as stock: %s", reason)


def _obstacle(module: Any, q: Tensor, k: Tensor, v: Tensor, given: dict[str, Any]) -> str | None:
    tensors = {name: t for name, t in given.items() if isinstance(t, Tensor)}
    if given.get("dropout"):
        return "it has dropout"
    if given.get("output_attentions") or getattr(module.config, "output_attentions", False):
        return "its weights are wanted"
    if unknown := [name for name in tensors if name not in KNOWN_TENSORS]:
        return f"it takes {', '.join(unknown)}"
    if any(type(t) is not Tensor or t.dim() != 4 or not t.numel() for t in (q, k, v)):
        return "its operands are not plain tensors of four dimensions"
    if q.dtype not in VALUE_DTYPES or not q.dtype == k.dtype == v.dtype:
        return "its operands are not all float16, bfloat16 or float32"
    if k.shape[:3] != v.shape[:3] or q.shape[0] != k.shape[0] or q.shape[1] % k.shape[1]:
        return "its operands broadcast"
    return None


def _width_obstacle(q: Tensor, v: Tensor) -> str | None:
    wide = max(q.shape[3], v.shape[3]) > MAX_HEAD_SIZE
    return f"its heads are wider than {MAX_HEAD_SIZE}" if wide else None


def _sdpa_reach(module: Any, queries: int, keys: int, causal: bool | None) -> Reach | None:
    """Without a mask. SDPA's first causal query stands at the first key, and ours need not."""
    if queries == 1 or not (getattr(module, "is_causal", True) if causal is None else causal):
        return {}
    return {"causal": True, "cache_seqlens": queries} if keys >= queries else None


def _readable(mask: Tensor, batch: int, queries: int, keys: int, eager: bool) -> bool:
    return (
        mask.shape in [(rows, 1, count, keys) for rows in (1, batch) for count in (1, queries)]
        and (mask.is_floating_point() if eager else mask.dtype == torch.bool)
        and not (mask.requires_grad and torch.is_grad_enabled())
        and not (mask.is_cuda and torch.cuda.is_current_stream_capturing())
    )


def _trains(module: Any, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None) -> bool:
    if torch.is_grad_enabled():
        return any(t is not None and t.requires_grad for t in (q, k, v, sinks))
    # Reentrant checkpointing's first pass has no gradient, and must give the bits of its second.
    return module.training and q.shape[1] == k.shape[1]


def _attend(
    module: Any, q: Tensor, k: Tensor, v: Tensor, mask: Any, eager: bool, given: dict[str, Any]
) -> Tensor | None:
    """What the stock function would give, if our kernels can. Tokens come before heads."""
    (batch, queries, _, _), keys = q.shape, k.shape[1]
    sinks, softcap = given.get("s_aux"), given.get("softcap") or 0.0
    if not eager and (sinks is not None or softcap):
        return None
    scoring: Reach = {"sinks": sinks, "softcap": softcap, "softmax_scale": given.get("scaling")}
    trains, reading = _trains(module, q, k, v, sinks), None
    if mask is None:
        reading = {} if eager else _sdpa_reach(module, queries, keys, given.get("is_causal"))
        if trains and reading is not None:
            if (seen := reading.pop("cache_seqlens", keys)) < keys:
                k, v = k[:, :seen], v[:, :seen]
            return attend_packed(q, k, v, Packing(reading), **scoring)
    elif _readable(mask, batch, queries, keys, eager):
        reading = shared_reading(packing_of if trains else reach_of, mask, batch, queries, module)
    if isinstance(reading, Packing):
        return attend_packed(q, k, v, reading, **scoring)
    return None if reading is None else attention_with_kvcache(q, k, v, **reading, **scoring)


def _attend_absorbed(
    module: Any, query: Tensor, latents: latent.Latents, mask: Any, given: dict[str, Any]
) -> Tensor | None:
    if not latent.absorbs(module, query, latents):
        return None
    q, k, rank = autocast(query), autocast(latents.joined()), latents.compressed.shape[3]
    if _obstacle(module, q, k, k, given):
        return None
    (to_keys, to_values), q, k = latent.weights_of(module), q.transpose(1, 2), k.transpose(1, 2)
    plain = to_keys.shape[1]  # the channels that are not rotated
    q = torch.cat([latent.by_head(q[..., :plain], to_keys), q[..., plain:]], 3)
    given = {"scaling": query.shape[3] ** -0.5} | given
    out = _attend(module, q, k, k[..., :rank], mask, False, given)
    return None if out is None else latent.by_head(out, to_values.mT)


def forward(
    module: Any,
    query: Tensor,
    key: Any,
    value: Tensor,
    attention_mask: Any,
    *args: Any,
    **given: Any,
) -> tuple[Tensor, Tensor | None]:
    """The operands are `[batch, heads, tokens, D]`, already rotated and joined with the cache."""
    if type(key) is latent.Latents:
        if (out := _attend_absorbed(module, query, key, attention_mask, given)) is not None:
            return out, None
        key, value = key.expanded(module)
    routed = module.config
    eager = isinstance(routed, Routed) and routed.stock._attn_implementation == "eager"
    if not torch.compiler.is_compiling() and not args:
        q, k, v = map(autocast, (query, key, value))
        if not (obstacle := _obstacle(module, q, k, v, given) or _width_obstacle(q, v)):
            q, k, v = (t.transpose(1, 2) for t in (q, k, v))
            if (out := _attend(module, q, k, v, attention_mask, eager, given)) is not None:
                return out, None
        _note(obstacle or "its mask or its scores are of a kind that the kernel lacks")
    stock = routed.eager if eager else ALL_ATTENTION_FUNCTIONS["sdpa"]
    return stock(module, query, key, value, attention_mask, *args, **given)


AttentionInterface.register(NAME, forward)


def _route(module: Any, function: Any) -> str | None:
    """`function` is the module's `forward`. Returns the reason if it stays stock."""
    if "'sdpa'" in repr(function.__code__.co_consts):
        return "it has code of its own for SDPA"
    if not isinstance(config := module.config, Routed):
        known = getattr(config, "model_type", None) in EAGER_MODELS
        eager = function.__globals__["eager_attention_forward"] if known else None
        module.config = Routed(config, eager)
        append_in_place(module)
    if (name := module.config._attn_implementation) != NAME:
        return f"its attention implementation is {name!r}, and ours stands in for 'sdpa'"
    latent.defer_expansion(module, NAME)
    return None


def patch_attention(model: torch.nn.Module) -> dict[str, str]:
    """Returns the reason for each attention layer that stays stock."""
    left, known = {}, []
    for path, module in model.named_modules():
        function = inspect.unwrap(type(module).forward)
        names = getattr(getattr(function, "__code__", None), "co_names", ())
        if {"ALL_ATTENTION_FUNCTIONS", "_attn_implementation"} <= set(names) and hasattr(
            getattr(module, "config", None), "_attn_implementation"
        ):
            known.append(module)
            if reason := _route(module, function):
                left[path] = reason
    for path, module in model.named_modules():
        if type(module).__name__.endswith("Attention") and set(known).isdisjoint(module.modules()):
            left[path] = "it does not use transformers' attention interface"
    return left


def unpatch_attention(model: torch.nn.Module) -> None:
    for module in model.modules():
        if isinstance(config := vars(module).get("config"), Routed):
            module.config = config.stock
            append_as_stock(module)
            latent.expand_as_stock(module)
