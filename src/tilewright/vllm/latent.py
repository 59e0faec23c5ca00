"""Latent attention, in place of FlashAttention-3's. vLLM still absorbs and expands the heads."""

from itertools import product
from typing import Any

import torch
from torch import Tensor
from vllm.v1.attention.backends.mla.flashattn_mla import FlashAttnMLAImpl
from vllm.v1.attention.backends.mla.prefill.flash_attn import FlashAttnPrefillBackend

from tilewright.ops.attention.api import append_kv, attention
from tilewright.vllm.attention import attend, empty_batches, one_of_each
from tilewright.vllm.weights import Verdict


class Impl(FlashAttnMLAImpl):
    def do_kv_cache_update(
        self, latent: Tensor, rotated: Tensor, cache: Tensor, slots: Tensor, *_: Any, **__: Any
    ) -> None:
        if cache.numel():
            slots, parts = slots.flatten(), (self.kv_lora_rank, self.qk_rope_head_dim)
            new = (x.flatten(1)[: len(slots), None] for x in (latent, rotated))
            append_kv(*cache[:, :, None].split(parts, -1), *new, slot_mapping=slots)

    def attend(self, q: Tensor, cache: Tensor, *batch: Any) -> Tensor:
        keys, out = cache[:, :, None], q.new_empty(*q.shape[:2], self.kv_lora_rank)
        attend(out, q, (keys, keys[..., : self.kv_lora_rank]), batch, self.scale)
        return out

    def forward_mqa(self, q: Any, cache: Tensor, metadata: Any, layer: Any) -> tuple[Tensor, None]:
        step, q = metadata.decode, torch.cat(q, -1) if isinstance(q, tuple) else q
        batch = (step.query_start_loc, step.seq_lens, step.block_table, step.max_query_len)
        return self.attend(q, cache, *batch), None


class Prompts(FlashAttnPrefillBackend):
    def _flash_attn_varlen_diff_headdims(
        self, *, out: Any, return_softmax_lse: bool, output_scale: None = None, **given: Any
    ) -> Any:
        """vLLM gives an `out` only where it is supported."""
        both = attention(**given, return_softmax_lse=True)
        return both if return_softmax_lse else both[0]

    def supports_out(self) -> bool:
        return False


def _obstacle(layer: Any) -> str:
    impl, prompts = type(layer.impl), type(layer.prefill_backend)
    if impl not in (FlashAttnMLAImpl, Impl) or prompts not in (FlashAttnPrefillBackend, Prompts):
        return "its backend is not FlashAttention-3"
    return "its keys lie on several ranks" if layer.impl.dcp_world_size > 1 or layer.use_pcp else ""


def adopt(layer: Any) -> None:
    layer.tilewright = Verdict(str(layer.act_dtype).removeprefix("torch."), _obstacle(layer))
    if not layer.tilewright.obstacle:
        layer.impl.__class__, layer.prefill_backend.__class__ = Impl, Prompts


def _rehearse_prompts(layer: Any, sequences: int, tokens: int, keys: int) -> None:
    latent = layer.kv_cache.new_zeros(tokens, layer.kv_lora_rank)
    values = layer.kv_b_proj(latent)[0].unflatten(1, (layer.num_heads, -1))
    heads = values.new_zeros(tokens, layer.num_heads, layer.qk_head_dim)
    values = values[..., layer.qk_nope_head_dim :]
    batches = empty_batches(sequences, tokens, 0, latent.device)
    for (count, (starts, *_, longest)), causal in product(batches, (True, False)):
        for seen in {count} if causal else {count, min(keys, tokens), 1}:
            sizes = {"max_seqlen_q": longest, "max_seqlen_k": longest if causal else seen}
            packed = {"cu_seqlens_q": starts, "cu_seqlens_k": starts, "return_softmax_lse": True}
            attention(heads[:count], heads[:seen], values[:seen], causal=causal, **packed, **sizes)


def rehearse(layers: list[Any], sequences: int, tokens: int, keys: int) -> None:
    for layer in one_of_each(layers, Impl):
        impl, cache = layer.impl, layer.kv_cache
        heads, rank = cache.new_zeros(tokens, impl.num_heads, impl.head_size), impl.kv_lora_rank
        slots = cache.new_full((tokens,), -1).long()
        impl.do_kv_cache_update(heads[:, 0, :rank], heads[:, 0, rank:], cache, slots)
        pages = -(-keys // cache.shape[1])
        for count, batch in empty_batches(sequences, tokens, pages, cache.device):
            impl.attend(heads[:count], cache, *batch)
        _rehearse_prompts(layer, sequences, tokens, keys)
