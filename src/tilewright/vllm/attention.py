"""Attention and its cache write, in place of FlashAttention-3's. vLLM still builds the metadata."""

from itertools import product
from typing import Any

import torch
from torch import Tensor
from vllm.v1.attention.backend import AttentionType
from vllm.v1.attention.backends.flash_attn import FlashAttentionImpl

from tilewright.core.modes import within
from tilewright.ops.attention.api import MAX_HEAD_SIZE, append_kv, attend_into
from tilewright.vllm.weights import Verdict

# Between them, these meet every kernel that a batch can need.
BATCHES, QUERIES = (1, 2, 32, 256, 1024), (1, 4, 8, 16, 17, 64, 512)
FEWEST_PACKED = 4


class Impl(FlashAttentionImpl):
    def caches(self, kv_cache: Tensor) -> tuple[Tensor, ...]:
        return kv_cache.transpose(1, 2).split(self.head_size, -1)

    def do_kv_cache_update(
        self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        if len(slot_mapping) < len(key):  # Only those are padded.
            key, value = key[: len(slot_mapping)], value[: len(slot_mapping)]
        append_kv(*self.caches(kv_cache), key, value, slot_mapping=slot_mapping)  # type: ignore[call-arg]

    def attend(self, out: Tensor, q: Tensor, kv_cache: Tensor, *batch: Any) -> None:
        starts, lengths, table, longest = batch
        if longest == 1 and len(q) == len(lengths):  # Then no worker has to check the starts.
            out, q, starts = out[:, None], q[:, None], None
        else:  # A looser bound costs little, and spares kernels.
            longest = max(longest, FEWEST_PACKED)
        how = (self.scale, self.sliding_window, self.logits_soft_cap, self.sinks)
        with within(static_weights=True):
            attend_into(out, q, *self.caches(kv_cache), starts, lengths, table, longest, *how)

    def forward(
        self,
        layer: Any,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        kv_cache: Tensor,
        attn_metadata: Any,
        output: Tensor,
        **scales: Any,
    ) -> Tensor:
        step, quantizes = attn_metadata, any(scale is not None for scale in scales.values())
        if step is None or step.causal is not True or quantizes:
            return super().forward(layer, query, key, value, kv_cache, step, output, **scales)
        tokens, batch = step.num_actual_tokens, len(step.query_start_loc) - 1
        sequences = (step.query_start_loc, step.seq_lens[:batch], step.block_table[:batch])
        self.attend(output[:tokens], query[:tokens], kv_cache, *sequences, step.max_query_len)
        return output


def _obstacle(layer: Any) -> str:
    impl = layer.impl
    if type(impl) not in (FlashAttentionImpl, Impl) or impl.vllm_flash_attn_version != 3:
        return "its backend is not FlashAttention-3"
    if impl.attn_type != AttentionType.DECODER:
        return "it is not causal"
    if impl.dcp_world_size > 1:
        return "its keys lie on several ranks"
    if layer.kv_cache_torch_dtype != layer.dtype:
        return "its cache is quantized"
    return "" if layer.head_size == layer.head_size_v <= MAX_HEAD_SIZE else "its heads are too wide"


def adopt(layer: Any) -> None:
    layer.tilewright = Verdict(str(layer.dtype).removeprefix("torch."), _obstacle(layer))
    if not layer.tilewright.obstacle:
        layer.impl.__class__ = Impl


@torch.inference_mode()
def rehearse(layers: list[Any], sequences: int, tokens: int, keys: int) -> None:
    """Up to so many of each. Sequences have no keys and tokens no slots, so nothing moves."""
    kinds = {}
    for layer in layers:
        impl, cache = layer.impl, layer.kv_cache
        if isinstance(impl, Impl) and cache.numel():
            sizes = (impl.num_heads, impl.sliding_window, impl.logits_soft_cap, impl.sinks is None)
            kinds[*sizes, cache.shape, cache.stride()] = layer
    for layer in kinds.values():
        impl, cache = layer.impl, layer.kv_cache
        heads = cache.new_zeros(tokens, impl.num_heads, impl.head_size)
        new, integers = (
            heads[:, : impl.num_kv_heads],
            {"dtype": torch.int32, "device": cache.device},
        )
        impl.do_kv_cache_update(layer, new, new, cache, heads.new_full((tokens,), -1).long())
        for batch, longest in product({min(size, sequences) for size in BATCHES}, QUERIES):
            table = torch.zeros(batch, -(-keys // cache.shape[2]), **integers)
            starts = torch.zeros(batch + 1, **integers)
            for count in {min(size, tokens) for size in (longest + batch - 1, longest * batch + 1)}:
                given = (starts, starts[1:], table, min(longest, count))
                impl.attend(torch.empty_like(heads[:count]), heads[:count], cache, *given)
