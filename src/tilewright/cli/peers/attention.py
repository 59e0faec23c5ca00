"""The peers of `tw.attention_with_kvcache`. None appends, and each plans before it is timed."""

from collections.abc import Iterator, Sequence
from functools import partial
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

from tilewright.cli.peers.entry import Call, Peer


class Problem(NamedTuple):
    q: Tensor
    caches: Sequence[tuple[Tensor, Tensor]]
    keys: int  # of each sequence
    lengths: Tensor  # the same, on the device
    table: Tensor | None  # if the caches are paged
    stock: Call  # PyTorch's, on contiguous caches


def _sdpa(backend: SDPBackend, p: Problem, _: ModuleType) -> Call:
    def call(i: int) -> Tensor:
        with sdpa_kernel(backend):
            return p.stock(i)

    return call


def _schedule(p: Problem, flash: ModuleType, longest: int, **options: Any) -> Tensor:
    batch, queries, heads, head_size = p.q.shape
    _, page_size, kv_heads, _ = p.caches[0][0].shape
    return flash.get_scheduler_metadata(
        *(batch, queries, longest, heads, kv_heads, head_size, p.lengths, p.q.dtype),
        page_size=None if p.table is None else page_size,
        causal=True,
        **options,
    )


def _flash_3(p: Problem, flash: ModuleType) -> Call:
    # The call takes the cache's capacity for the longest sequence, and its schedule must agree.
    capacity = p.caches[0][0].shape[1] * (1 if p.table is None else p.table.shape[1])
    attend = partial(
        flash.flash_attn_with_kvcache,
        cache_seqlens=p.lengths,
        page_table=p.table,
        causal=True,
        scheduler_metadata=_schedule(p, flash, capacity),
    )
    return lambda i: attend(p.q, *p.caches[i])


def _vllm_flash_3(p: Problem, flash: ModuleType) -> Call:
    """vLLM's copy takes only packed queries."""
    (batch, queries, *_), packed = p.q.shape, p.q.flatten(0, 1)
    starts = queries * torch.arange(batch + 1, dtype=torch.int32, device=p.q.device)
    attend = partial(
        flash.flash_attn_varlen_func,
        max_seqlen_q=queries,
        cu_seqlens_q=starts,
        max_seqlen_k=p.keys,
        seqused_k=p.lengths,
        block_table=p.table,
        causal=True,
        scheduler_metadata=_schedule(p, flash, p.keys, cu_seqlens_q=starts),
        fa_version=3,
    )
    return lambda i: attend(packed, *p.caches[i]).view_as(p.q)


def peers_for(p: Problem) -> Iterator[Peer]:
    if p.q.dtype == torch.float32:
        return
    if p.q.shape[1] == p.keys > 1:
        if not torch.version.hip:
            yield Peer("cudnn", ("torch",), partial(_sdpa, SDPBackend.CUDNN_ATTENTION, p))
        yield Peer("fa2", ("torch",), partial(_sdpa, SDPBackend.FLASH_ATTENTION, p))
    yield Peer("fa3", ("flash_attn_interface",), partial(_flash_3, p))
    modules = ("vllm.vllm_flash_attn.flash_attn_interface",)
    yield Peer("vllm_fa3", modules, partial(_vllm_flash_3, p))
