"""`append_kv` and `attention_with_kvcache`."""

import inspect
from collections.abc import Callable
from typing import Any

from torch import Tensor

from tilewright.ops.attention.arguments import (
    APPEND_NAMES,
    ATTENTION_NAMES,
    OPTION_NAMES,
    append_request,
    attention_request,
    keys_of,
)
from tilewright.ops.attention.op import prepare
from tilewright.ops.attention.plan.problem import Tensors
from tilewright.ops.attention.running import run
from tilewright.planning.plan import Plan
from tilewright.planning.targets import named_target


def append_kv(
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor,
    v: Tensor,
    cache_seqlens: Tensor | int | None = None,
    *,
    q: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    rotary_interleaved: bool = True,
    block_table: Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    causal: bool = True,
    cu_seqlens: Tensor | None = None,
    slot_mapping: Tensor | None = None,
    positions: Tensor | None = None,
    k_scale: Tensor | float | None = None,
    v_scale: Tensor | float | None = None,
) -> Tensor | None:
    """Rotates `k`, writes it and `v` into the caches, and returns the rotated `q`, if given.

    Args:
        causal: Whether query `i` is rotated as new key `i` is. If not, all are as the first key.
        cu_seqlens: `[batch + 1]`: where each sequence starts, in tokens packed as `[T, heads, D]`.
        slot_mapping: `[T]`, in place of lengths and tables: `page * page_size + row` for each
            packed token. A negative one is not written.
        positions: The row of the rotary tables for each token, if not its place in the cache.

    The other arguments are those of `attention_with_kvcache`.
    """
    given = Tensors(
        *(q, k, v, k_cache, v_cache, rotary_cos, rotary_sin, cache_seqlens, block_table),
        *(cache_batch_idx, cu_seqlens, k_scale, v_scale, slot_mapping, positions),
    )
    out, _ = run(append_request(given, causal, rotary_interleaved))
    return q if out is None else out


def attention_with_kvcache(
    q: Tensor,
    k_cache: Tensor | None,
    v_cache: Tensor | None,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: Tensor | int | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
    *,
    cu_seqlens_q: Tensor | None = None,
    max_seqlen_q: int | None = None,
    sinks: Tensor | None = None,
    k_scale: Tensor | float | None = None,
    v_scale: Tensor | float | None = None,
) -> Any:
    """Appends `k` and `v` to the caches, if given, and attends over all that they then hold.

    Args:
        q: `[batch, queries, heads, D]`, in float16, bfloat16 or float32.
        k_cache: `[batch, positions, kv_heads, D]`, or with a `block_table`
            `[pages, page_size, kv_heads, D]`. Of `q`'s dtype, or fp8. If both caches are None,
            only `k` and `v` are read.
        v_cache: Likewise, with a head size of its own.
        k: `[batch, new, kv_heads, D]`, written from position `cache_seqlens` on.
        v: Likewise.
        rotary_cos: `[positions, rotary_dim / 2]`. The tables rotate `q` and `k`.
        rotary_sin: Likewise.
        cache_seqlens: The lengths before the append, which stay as they are. A negative one marks
            padding. By default the caches are full.
        cache_batch_idx: Each sequence's row of an unpaged cache.
        cache_leftpad: Each sequence's first position.
        block_table: `[batch, pages of a sequence]`.
        softmax_scale: By default `D ** -0.5`.
        causal: No query sees a later key. The last query stands at the last key.
        window_size: How many keys a query sees to its left and to its right; -1 is all.
        softcap: If not 0, a logit `x` becomes `softcap * tanh(x / softcap)`.
        rotary_interleaved: Whether pairs of channels are neighbours, or `rotary_dim / 2` apart.
        alibi_slopes: `[heads]` or `[batch, heads]`.
        num_splits: Workers for each sequence, on average, when decoding. 0 fills the GPU.
        return_softmax_lse: Also return the float32 log-sum-exp, `[batch, heads, queries]`, or
            `[heads, T]` for packed tokens.
        cu_seqlens_q: `[batch + 1]`: where each sequence starts, in `q`, `k` and `v` packed as
            `[T, heads, D]`.
        max_seqlen_q: The most tokens of a packed sequence. Decoding is faster for knowing it.
        sinks: `[heads]`: one more logit for each head, with no value.
        k_scale: An fp8 cache's value is `stored * scale`. A number, or one for each KV head.
        v_scale: Likewise.
    """
    given = Tensors(
        *(q, k, v, k_cache, v_cache, rotary_cos, rotary_sin, cache_seqlens, block_table),
        *(cache_batch_idx, cu_seqlens_q, k_scale, v_scale, None, None),
        *(cache_leftpad, alibi_slopes, sinks),
    )
    options = (softmax_scale, window_size, softcap, num_splits, return_softmax_lse, max_seqlen_q)
    out, lse = run(attention_request(given, causal, rotary_interleaved, *options))
    return (out, lse) if return_softmax_lse else out


def plan(op: Callable[..., Any], *args: Any, target: str | None = None, **kwargs: Any) -> Plan:
    bound = inspect.signature(op).bind(*args, **kwargs)
    bound.apply_defaults()
    given, appends = bound.arguments, op is append_kv
    request = (append_request if appends else attention_request)(
        Tensors._make(map(given.get, APPEND_NAMES if appends else ATTENTION_NAMES)),
        *(given[name] for name in OPTION_NAMES if name in given),
    )
    call = prepare(keys_of(request.tensors), request.options, request.length is not None)
    call.length_of(request.length)
    if target is None and call.device.type == "meta":
        raise ValueError("target is None and the tensors are on meta: want a name, such as 'h100'")
    return call.plan(None if target is None else named_target(target))
