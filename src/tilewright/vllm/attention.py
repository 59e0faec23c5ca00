"""Attention and its cache write, in place of FlashAttention's. vLLM still builds the metadata."""

from collections.abc import Iterator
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
FP8_CACHES = ("fp8", "fp8_e4m3")


def attend(out: Tensor, q: Tensor, caches: Any, batch: Any, scale: float, **options: Any) -> None:
    """`batch` has the queries' starts, the lengths, the page table, and the most queries."""
    starts, lengths, table, longest = batch
    if longest <= 1 and len(q) == len(lengths):  # Then no worker has to check the starts.
        out, q, starts = out[:, None], q[:, None], None
    else:  # A looser bound costs little, and spares kernels.
        longest = max(longest, FEWEST_PACKED)
    with within(static_weights=True):
        attend_into(out, q, caches, (starts, lengths, table, longest), scale, **options)


def _is_causal(step: Any) -> bool:
    other_masks = (step.mm_prefix_query_range_tensor, step.rswa_prefix_lens)
    return step.causal is True and all(mask is None for mask in other_masks)


class Impl(FlashAttentionImpl):
    quantize_query: Any  # FlashAttention wants fp8 queries beside an fp8 cache, and we do not.

    def caches(self, layer: Any, kv_cache: Tensor) -> tuple[tuple[Tensor, ...], dict[str, Tensor]]:
        """With their scales, if they have any."""
        scales = {}
        if self.kv_cache_dtype in FP8_CACHES:
            kv_cache = kv_cache.view(torch.float8_e4m3fn)
            scales = {"k_scale": layer._k_scale, "v_scale": layer._v_scale}
        return kv_cache.transpose(1, 2).split(self.head_size, -1), scales

    def do_kv_cache_update(
        self, layer: Any, key: Tensor, value: Tensor, kv_cache: Tensor, slot_mapping: Tensor
    ) -> None:
        if len(slot_mapping) < len(key):  # Only those are padded.
            key, value = key[: len(slot_mapping)], value[: len(slot_mapping)]
        (k_cache, v_cache), scales = self.caches(layer, kv_cache)
        append_kv(k_cache, v_cache, key, value, slot_mapping=slot_mapping, **scales)  # type: ignore[arg-type]

    def attend(self, layer: Any, out: Tensor, q: Tensor, kv_cache: Tensor, *batch: Any) -> None:
        caches, scales = self.caches(layer, kv_cache)
        how = {"window": self.sliding_window, "softcap": self.logits_soft_cap, "sinks": self.sinks}
        attend(out, q, caches, batch, self.scale, **how, **scales)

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
        if step is None or quantizes or not _is_causal(step):
            if self.quantize_query:
                query = self.quantize_query(query.flatten(1), layer._q_scale)[0].view_as(query)
            return super().forward(layer, query, key, value, kv_cache, step, output, **scales)
        tokens, batch = step.num_actual_tokens, len(step.query_start_loc) - 1
        sequences = (step.query_start_loc, step.seq_lens[:batch], step.block_table[:batch])
        out, q = output[:tokens], query[:tokens]
        self.attend(layer, out, q, kv_cache, *sequences, step.max_query_len)
        return output


def _obstacle(layer: Any) -> str:
    impl = layer.impl
    if type(impl) not in (FlashAttentionImpl, Impl) or impl.vllm_flash_attn_version < 3:
        return "its backend is not FlashAttention 3 or 4"
    if impl.attn_type != AttentionType.DECODER:
        return "it is not causal"
    if impl.dcp_world_size > 1:
        return "its keys lie on several ranks"
    if impl.kv_cache_dtype in FP8_CACHES:
        if type(impl) is not Impl and layer.query_quant is None:
            return "the model quantizes its own queries"
    elif layer.kv_cache_torch_dtype != layer.dtype:
        return f"its cache is {impl.kv_cache_dtype}"
    return "" if layer.head_size == layer.head_size_v <= MAX_HEAD_SIZE else "its heads are too wide"


def adopt(layer: Any) -> None:
    impl, dtype = layer.impl, str(layer.dtype).removeprefix("torch.")
    fp8 = getattr(impl, "kv_cache_dtype", "") in FP8_CACHES
    layer.tilewright = Verdict("fp8" if fp8 else dtype, _obstacle(layer))
    if not layer.tilewright.obstacle and type(impl) is not Impl:
        impl.__class__, impl.quantize_query, layer.query_quant = Impl, layer.query_quant, None


def one_of_each(layers: list[Any], kind: Any) -> list[Any]:
    """Of the layers with such an `impl`, one for each set of kernels."""
    found = {}
    for layer in layers:
        impl, cache = layer.impl, layer.kv_cache
        if impl.__class__ is kind and cache.numel():
            how = [getattr(impl, name, None) for name in ("sliding_window", "logits_soft_cap")]
            sinks = getattr(impl, "sinks", None) is not None
            found[impl.num_heads, *how, sinks, cache.shape, cache.stride(), cache.dtype] = layer
    return list(found.values())


def empty_batches(
    sequences: int, tokens: int, pages: int, device: torch.device
) -> Iterator[tuple[int, tuple[Any, ...]]]:
    """Up to so many of each: the tokens, and a `batch` for `attend` whose sequences have none."""
    for batch, longest in product({min(size, sequences) for size in BATCHES}, QUERIES):
        table = torch.zeros(batch, pages, dtype=torch.int32, device=device)
        starts = table.new_zeros(batch + 1)
        for count in {min(size, tokens) for size in (longest + batch - 1, longest * batch + 1)}:
            yield count, (starts, starts[1:], table, min(longest, count))


def rehearse(layers: list[Any], sequences: int, tokens: int, keys: int) -> None:
    """Tokens have no slots, so nothing moves."""
    for layer in one_of_each(layers, Impl):
        impl, cache = layer.impl, layer.kv_cache
        heads = cache.new_zeros(tokens, impl.num_heads, impl.head_size, dtype=layer.dtype)
        new, pages = heads[:, : impl.num_kv_heads], -(-keys // cache.shape[2])
        impl.do_kv_cache_update(layer, new, new, cache, heads.new_full((tokens,), -1).long())
        for count, batch in empty_batches(sequences, tokens, pages, cache.device):
            impl.attend(layer, torch.empty_like(heads[:count]), heads[:count], cache, *batch)
