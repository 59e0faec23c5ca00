"""`attention`, `attention_with_kvcache` and `append_kv`."""

from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.autograd.graph import increment_version

from tilewright.core import custom
from tilewright.core.layouts import STRIDED, Key, bare_key, check_dense, key_of
from tilewright.core.modes import mode
from tilewright.core.op import plannable
from tilewright.core.operands import check_untracked
from tilewright.ops.attention.arguments import attention_options, longest_of, names_of, sorted_out
from tilewright.ops.attention.backward.api import differentiable, wants_gradient
from tilewright.ops.attention.op import Attention
from tilewright.ops.attention.plan.problem import MAX_HEAD_SIZE, Options, Tensors

__all__ = ["MAX_HEAD_SIZE", "append_kv", "attend_into", "attention", "attention_with_kvcache"]
INPUTS = Tensors._fields.index("out")
OPTIONS = (
    "SymInt? length, bool attends, bool causal, bool interleaved, float k_factor, float v_factor, "
    "float? softmax_scale, int[2] window, float softcap, int splits, bool wants_lse, "
    "SymInt? max_queries, SymInt? max_keys, bool masked"
)


@plannable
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
        q, k, v, k_cache, v_cache, rotary_cos, rotary_sin, cache_seqlens, block_table,
        cache_batch_idx, cu_seqlens, k_scale, v_scale, slot_mapping, positions,
    )  # fmt: skip
    out, _ = _run("append_kv", *sorted_out(given, causal, rotary_interleaved))
    return q if out is None else out


@plannable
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
    mask: Tensor | None = None,
) -> Any:
    """Appends `k` and `v` to the caches, if given, and attends over all that they then hold.

    Args:
        q: `[batch, queries, heads, D]`, in float16, bfloat16 or float32.
        k_cache: `[batch, positions, kv_heads, D]`, or with a `block_table`
            `[pages, page_size, kv_heads, D]`. Of `q`'s dtype, or fp8. If both caches are None,
            only `k` and `v` are read.
        v_cache: Likewise, with a head size of its own. For latent attention, it is a view of the
            first channels of `k_cache`.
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
        mask: Bool `[batch, queries, queries]` or `[queries, queries]`, in place of `causal`. Query
            `i` sees the `j`th of its sequence's last keys where it is true, and all earlier keys.
    """
    given = Tensors(
        q, k, v, k_cache, v_cache, rotary_cos, rotary_sin, cache_seqlens, block_table,
        cache_batch_idx, cu_seqlens_q, k_scale, v_scale, None, None,
        cache_leftpad, alibi_slopes, sinks, mask,
    )  # fmt: skip
    options = attention_options(
        softmax_scale, window_size, softcap, num_splits, return_softmax_lse, max_seqlen_q
    )
    call = sorted_out(given, causal, rotary_interleaved, *options, None, mask is not None)
    out, lse = _run("attention_with_kvcache", *call)
    return (out, lse) if return_softmax_lse else out


@plannable
def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    softmax_scale: float | None = None,
    window_size: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    return_softmax_lse: bool = False,
) -> Any:
    """Attention with no cache, as in `flash_attn_func` and `flash_attn_varlen_func`.

    `q`, `k`, `v` and `sinks` get gradients, through the result and the log-sum-exp.

    Args:
        q: `[batch, queries, heads, D]`, or packed, `[T, heads, D]`.
        k: `[batch, keys, kv_heads, D]`, or packed, `[T of k, kv_heads, D]`.
        v: Likewise, with a head size of its own.
        cu_seqlens_q: `[batch + 1]`: where each sequence starts in a packed `q`.
        cu_seqlens_k: Likewise, in `k` and `v`.
        max_seqlen_q: The most queries of a packed sequence; by default all.
        max_seqlen_k: Likewise, keys.

    The other arguments are those of `attention_with_kvcache`.
    """
    if k is None or v is None:
        raise TypeError(f"{'k' if k is None else 'v'} must be a dense tensor, got None")
    if cu_seqlens_q is not None and cu_seqlens_k is None:
        raise ValueError("cu_seqlens_q is given and cu_seqlens_k is None: want cu_seqlens_k too")
    given = Tensors(
        q, k, v, starts=cu_seqlens_q, slopes=alibi_slopes, sinks=sinks, key_starts=cu_seqlens_k
    )
    options = attention_options(
        softmax_scale, window_size, softcap, 0, return_softmax_lse, max_seqlen_q
    )
    call = sorted_out(given, causal, False, *options, longest_of("max_seqlen_k", max_seqlen_k))
    tracked = torch.is_grad_enabled() and wants_gradient(given)
    out, lse = differentiable(*call[:2]) if tracked else _run("attention", *call)
    return (out, lse) if return_softmax_lse else out


def attend_into(
    out: Tensor,
    q: Tensor,
    caches: tuple[Tensor, Tensor],
    batch: tuple[Any, ...],
    softmax_scale: float,
    window: tuple[int, int] = (-1, -1),
    softcap: float = 0.0,
    **tensors: Any,
) -> None:
    """Causal attention over pages, into an engine's own contiguous `out`. It is not traced.

    `batch` has `cu_seqlens_q`, `cache_seqlens`, `block_table` and `max_seqlen_q`. `tensors` may be
    `sinks`, `k_scale` and `v_scale`.
    """
    starts, lengths, table, longest = batch
    given = Tensors(q, None, None, *caches, None, None, lengths, table, None, starts, **tensors)
    options = attention_options(
        softmax_scale, window, softcap, 0, False, (starts is not None and longest) or None
    )
    _launch(*sorted_out(given._replace(out=out), True, False, *options))


def _run(
    operation: str, t: Tensors, options: Options, length: int | None
) -> tuple[Tensor | None, Tensor | None]:
    """The result or the rotated queries, and the log-sum-exp."""
    if torch.is_grad_enabled():
        check_untracked(operation, names_of(options), t)
    if not custom.tracing():
        return _launch(t, options, length)
    for name, tensor in zip(names_of(options), t, strict=True):
        if tensor is not None:
            check_dense(name, tensor)
    writes = t.k is not None and t.k_cache is not None
    op = _append if not options.attends else _append_and_attend if writes else _attend
    out, lse = op(*t[:INPUTS], length, *options)
    return out if _has_out(t, options) else None, lse if options.wants_lse else None


def _keys_of(t: Tensors, options: Options) -> tuple[Key | None, ...]:
    """Usually all are plain tensors, and then no name is needed."""
    keys: list[Any] = [
        x if x is None else type(x) is Tensor and x.layout is STRIDED and bare_key(x) for x in t
    ]
    if False in keys or forward_ad._current_level >= 0:
        named = zip(names_of(options), t, strict=True)
        keys = [x if x is None else key_of(name, x) for name, x in named]
    return tuple(keys)


def _launch(t: Tensors, options: Options, length: int | None) -> Any:
    keys = _keys_of(t, options)
    op = Attention.of(mode.now, keys, options, length is not None)
    if op.may_be_latent and _start_together(t[3:5] if t.k_cache is not None else t[1:3]):
        op = Attention.of(mode.now, keys, options, length is not None, True)
    length = op.length_of(length)
    results = op.run(t, length)
    if op.writes:
        increment_version(t[3:5])
    return results


def _start_together(pair: tuple[Tensor, ...]) -> bool:
    k, v = pair
    together = k.data_ptr() == v.data_ptr()  # On meta, all storages start at 0.
    return together and (not k.is_meta or k.untyped_storage() is v.untyped_storage())


def _has_out(t: Tensors, options: Options) -> bool:
    return t.q is not None and (options.attends or t.cos is not None)


def _unpacked(arguments: tuple[Any, ...]) -> tuple[Tensors, Options, int | None]:
    options = Options(*arguments[INPUTS + 1 :])
    options = options._replace(window=(options.window[0], options.window[1]))
    return Tensors(*arguments[:INPUTS]), options, arguments[INPUTS]


def _tensors(t: Tensors, out: Tensor | None, lse: Tensor | None) -> tuple[Tensor, ...]:
    """An op's results cannot be None, so an absent one is empty."""
    like = next(x for x in t if x is not None)
    return tuple(like.new_empty(0) if x is None else x for x in (out, lse))


def _real(*arguments: Any) -> tuple[Tensor, ...]:
    t, options, length = _unpacked(arguments)
    return _tensors(t, *_launch(t, options, length))


def _fake(*arguments: Any) -> tuple[Tensor, ...]:
    (t, options, _), out, lse = _unpacked(arguments), None, None
    if _has_out(t, options):
        values = next(x for x in (t.v, t.v_cache, t.q) if x is not None) if options.attends else t.q
        out = t.q.new_empty((*t.q.shape[:-1], values.shape[-1]))
    if options.wants_lse:
        *outer, queries, heads, _ = t.q.shape
        lse = t.q.new_empty((*outer, heads, queries), dtype=torch.float32)
    return _tensors(t, out, lse)


def _define(name: str, **types: str) -> Any:
    tensors = ", ".join(f"{types.get(x, 'Tensor?')} {x}" for x in Tensors._fields[:INPUTS])
    return custom.define(name, f"{tensors}, {OPTIONS}", "(Tensor, Tensor)", _real, _fake)


_append = _define("append_kv", k_cache="Tensor(a!)", v_cache="Tensor(b!)")
_append_and_attend = _define("append_and_attend", k_cache="Tensor(a!)", v_cache="Tensor(b!)")
_attend = _define("attend")
