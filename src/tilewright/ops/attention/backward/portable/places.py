"""Which tile a program has, and where its heads lie."""

import triton
import triton.language as tl

from tilewright.device.partition import divide
from tilewright.ops.attention.backward.plan.tilings import Gradients, Order
from tilewright.ops.attention.plan.problem import Tensors
from tilewright.ops.attention.portable.arguments import Call, Head
from tilewright.ops.attention.portable.heads import load_heads, store_heads
from tilewright.ops.attention.portable.sequences import TOO_LONG, entry
from tilewright.runtime.triton.interpreter import bound, narrow, widen


@triton.jit
def place_of(order: Order, ticket: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The lane of the tile that goes after so many, and how many of that lane's go before it."""
    section, turn = divide(ticket, order.section * order.tiles)
    first_lane = section * order.section
    rank, lane = divide(turn, tl.minimum(order.section, order.lanes - first_lane))
    return first_lane + lane, rank


@triton.jit
def rows_from(start: tl.tensor, stride: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """Each term is the same for all of a thread's rows, or a constant. So they share an address."""
    row = tl.arange(0, SIZE).to(tl.int64)
    return start + (
        (row & 7) * stride + (row & 8) * stride + (row & 16) * stride + (row & -32) * stride
    )


@triton.jit
def load_parts(starts: tl.tensor, stride: tl.tensor, live: tl.tensor, parts: tl.tuple) -> tl.tuple:
    return [load_heads(starts, stride, live, part) for part in parts]


@triton.jit
def zeros_of(parts: tl.tuple, ROWS: tl.constexpr) -> tl.tuple:
    return [tl.zeros([ROWS, part.width], tl.float32) for part in parts]


@triton.jit
def store_parts(
    starts: tl.tensor, live: tl.tensor, parts: tl.tuple, sums: tl.tuple, factor: tl.tensor
) -> None:
    for i in tl.static_range(len(parts)):
        store_heads(starts, 1, live, parts[i], narrow(sums[i] * factor, starts.dtype.element_ty))


@triton.jit
def slopes_of(at: Tensors, call: Call, sequence: tl.tensor, head: tl.tensor) -> tl.tensor:
    row = at.slopes + sequence.to(tl.int64) * call.strides.slopes[0]
    return widen(tl.load(row + head.to(tl.int64) * call.strides.slopes[1]))


@triton.jit
def _fill_padding(
    call: Call,
    starts: tl.tensor,
    strides: tl.tuple,
    sound: tl.tensor,
    gradient: tl.tensor,
    tokens: tl.tensor,
    heads: tl.tensor,
    head: Head,
) -> None:
    """Zeros for the packed tokens outside every sequence, or NaN for all unless `starts` is sound.

    All programs share the writing.
    """
    ROWS: tl.constexpr = 16
    first = tl.where(sound, entry(call, starts, strides, call.batch * 0, TOO_LONG), 0)
    end = tl.where(sound, entry(call, starts, strides, call.batch, TOO_LONG), 0)
    before, owned = first.to(tl.int64) * heads, (end - first).to(tl.int64) * heads
    spare = tokens.to(tl.int64) * heads - owned
    filler = tl.zeros([ROWS, head.width], tl.float32) + tl.where(sound, 0.0, float("nan"))
    chunks = tl.cdiv(spare, ROWS).to(tl.int32)
    for chunk in range(bound(tl.program_id(0)), bound(chunks), bound(tl.num_programs(0))):
        row = tl.arange(0, ROWS) + tl.full([], ROWS, tl.int64) * chunk
        places = gradient + tl.where(row < before, row, row + owned) * head.size
        store_heads(places, 1, row < spare, head, narrow(filler, gradient.dtype.element_ty))


@triton.jit
def fill_query_padding(at: Tensors, grads: Gradients, call: Call, sound: tl.tensor) -> None:
    heads = call.kv_heads * call.group
    _fill_padding(call, at.starts, call.strides.starts, sound, grads.q, call.rows, heads, call.key)


@triton.jit
def fill_key_padding(
    at: Tensors, grads: Gradients, call: Call, sound: tl.tensor, heads: tl.tensor
) -> None:
    starts, tokens = at.key_starts, call.cache.pages
    if grads.k is not None:
        _fill_padding(
            call, starts, call.strides.key_starts, sound, grads.k, tokens, heads, call.key
        )
    if grads.v is not None:
        _fill_padding(
            call, starts, call.strides.key_starts, sound, grads.v, tokens, heads, call.value
        )
