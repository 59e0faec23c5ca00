"""Where a key lies in the cache, and how it is read and written."""

from typing import NamedTuple

import triton
import triton.language as tl

from tilewright.device.codes import decode, encode
from tilewright.device.pdl import prefetch_rows
from tilewright.ops.attention.plan.problem import Tensors
from tilewright.ops.attention.portable.arguments import Cache, Call
from tilewright.ops.attention.portable.heads import load_heads, offset_of, store_heads
from tilewright.ops.attention.portable.sequences import SCAN, Sequence
from tilewright.runtime.triton.interpreter import bound, narrow, widen


class Slots(NamedTuple):
    page: tl.tensor
    row: tl.tensor
    real: tl.tensor  # whether the cache has it, and it is to be written


@triton.jit
def _listed(
    at: Tensors, call: Call, sequence: Sequence, column: tl.tensor, live: tl.tensor
) -> tl.tensor:
    """Entries of the page table, unsigned, so that negative ones are too large."""
    row = at.table + sequence.number.to(tl.int64) * call.strides.table[0]
    page = tl.load(
        row + column.to(tl.int64) * call.strides.table[1], live, 0, cache_modifier=call.reading
    )
    return page.to(tl.uint64 if page.dtype == tl.int64 else tl.uint32)


@triton.jit
def slots_of(
    at: Tensors, call: Call, sequence: Sequence, position: tl.tensor, live: tl.tensor
) -> Slots:
    live = live & (position < sequence.stop)
    page, row = sequence.page, position
    if at.table is not None:
        page = _listed(at, call, sequence, position // call.cache.page_rows, live)
        row, live = position % call.cache.page_rows, live & (page < call.cache.pages)
    return Slots(page, row, live)


@triton.jit
def lists_bad_page(
    at: Tensors,
    call: Call,
    sequence: Sequence,
    begin: tl.tensor,
    stop: tl.tensor,
    AT_ONCE: tl.constexpr = SCAN,
) -> tl.tensor:
    """Whether a key of `[begin, stop)` lies in a page that the cache does not have."""
    bad = begin < 0
    if at.table is not None:
        end = tl.where(begin < stop, tl.cdiv(stop, call.cache.page_rows), 0)
        found = tl.zeros([AT_ONCE], tl.int32)
        for chunk in range(bound(begin // call.cache.page_rows), bound(end), AT_ONCE):
            column = chunk + tl.arange(0, AT_ONCE)
            found |= (_listed(at, call, sequence, column, column < end) >= call.cache.pages).to(
                tl.int32
            )
        bad = tl.max(found) > 0
    return bad


@triton.jit
def scale_of(
    scales: tl.tensor | None, strides: tl.tuple, number: tl.tensor, head: tl.tensor
) -> tl.tensor:
    scale = tl.zeros_like(head).to(tl.float32) + number
    if scales is not None:
        scale *= widen(tl.load(scales + head.to(tl.int64) * strides[0]))
    return scale


@triton.jit
def _stored(values: tl.tensor, scale: tl.tensor, cache: Cache, DTYPE: tl.constexpr) -> tl.tensor:
    if cache.format is None:
        stored = narrow(values, DTYPE)
    else:
        scaled = tl.div_rn(values, tl.broadcast_to(scale[:, None], values.shape))
        stored = encode(scaled, 0, cache.format).to(tl.uint8)
    return stored


@triton.jit
def write(
    at: Tensors, call: Call, slots: Slots, head: tl.tensor, k: tl.tensor, v: tl.tensor
) -> None:
    """Each row of float32 `k`, and of `v` as it came, goes to its own slot and head."""
    scale = scale_of(at.k_scale, call.strides.k_scale, call.cache.k_scale, head)
    k = _stored(k, scale, call.cache, at.k_cache.dtype.element_ty)
    if call.cache.format is not None:
        scale = scale_of(at.v_scale, call.strides.v_scale, call.cache.v_scale, head)
        v = _stored(widen(v), scale, call.cache, tl.uint8)
    starts = at.k_cache + offset_of(call.strides.k_cache, slots.page, slots.row, head)
    store_heads(starts, call.strides.k_cache[3], slots.real, call.key, k)
    if not call.cache.latent:
        starts = at.v_cache + offset_of(call.strides.v_cache, slots.page, slots.row, head)
        store_heads(starts, call.strides.v_cache[3], slots.real, call.value, v)


@triton.jit
def prefetch(at: Tensors, call: Call, slots: Slots, head: tl.tensor) -> None:
    real, key, value = slots.real[:, None], call.strides.k_cache[3], call.strides.v_cache[3]
    starts = at.k_cache + offset_of(call.strides.k_cache, slots.page, slots.row, head)
    prefetch_rows(starts[:, None], key, real, call.key.size, call.key.width)
    if not call.cache.latent:
        starts = at.v_cache + offset_of(call.strides.v_cache, slots.page, slots.row, head)
        prefetch_rows(starts[:, None], value, real, call.value.size, call.value.width)


@triton.jit
def _decoded(stored: tl.tensor, cache: Cache, DTYPE: tl.constexpr) -> tl.tensor:
    if cache.native:
        stored = stored.to(tl.float8e4nv, bitcast=True).to(tl.float16).to(DTYPE)
    elif cache.format is not None:
        stored = decode(stored, cache.format).to(DTYPE)
    return stored


@triton.jit
def read(
    at: Tensors,
    call: Call,
    sequence: Sequence,
    head: tl.tensor,
    block: tl.tensor,
    KEYS: tl.constexpr,
    DTYPE: tl.constexpr,
    EVICT: tl.constexpr,
) -> tuple[tl.tuple, tl.tensor]:
    """A block of keys, in parts, and of values, before their scales. Those unseen are zeros."""
    OFFSET: tl.constexpr = call.cache.offset_type
    key = tl.arange(0, KEYS)
    row = block * KEYS + key
    seen = tl.maximum(sequence.stop - sequence.begin, 0).to(tl.uint32)
    live = (block * KEYS - sequence.begin + key).to(tl.uint32) < seen
    page = sequence.page
    if at.table is not None:
        PAGE: tl.constexpr = call.cache.page_rows
        if KEYS % PAGE == 0:  # Then the rows are the same in every step.
            column, row = block * (KEYS // PAGE) + key // PAGE, key % PAGE
        else:
            column, row = row.to(tl.uint32) // PAGE, row.to(tl.uint32) % PAGE
        # A bad page is only kept in bounds here. `lists_bad_page` spoils the result.
        page = _listed(at, call, sequence, column, live)
        page = tl.minimum(page, (call.cache.pages - 1).to(page.dtype)).to(tl.int32)
    page, row, head = page.to(OFFSET), row.to(tl.int32).to(OFFSET), head.to(OFFSET)
    of_k = row * call.strides.k_cache[1] + head * call.strides.k_cache[2]
    of_k += page * call.strides.k_cache[0]
    of_v = of_k
    if not call.cache.alike:
        of_v = row * call.strides.v_cache[1] + head * call.strides.v_cache[2]
        of_v += page * call.strides.v_cache[0]
    keys = at.k_cache + of_k
    k = [load_heads(keys, call.strides.k_cache[3], live, part, EVICT) for part in call.key_parts]
    v = k[0]
    if not call.cache.reads_once:
        v = load_heads(at.v_cache + of_v, call.strides.v_cache[3], live, call.value, EVICT)
    return [_decoded(part, call.cache, DTYPE) for part in k], _decoded(v, call.cache, DTYPE)
