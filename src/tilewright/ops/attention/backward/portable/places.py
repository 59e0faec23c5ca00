"""Which tile a program has, and where its heads lie."""

import triton
import triton.language as tl

from tilewright.device.partition import divide
from tilewright.ops.attention.backward.plan import Order
from tilewright.ops.attention.plan.problem import Tensors
from tilewright.ops.attention.portable.arguments import Call, Head
from tilewright.ops.attention.portable.heads import load_heads, offset_of, store_heads
from tilewright.ops.attention.portable.sequences import TOO_LONG, entry
from tilewright.runtime.triton.interpreter import bound, narrow, widen


@triton.jit
def place_of(order: Order) -> tuple[tl.tensor, tl.tensor]:
    """This program's lane, and how many of that lane's tiles go before its own."""
    section, turn = divide(tl.program_id(0), order.section * order.tiles)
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
def described(
    tensor: tl.tensor,
    strides: tl.tuple,
    corner: tl.tuple,
    sizes: tl.tuple,
    parts: tl.tuple,
    ROWS: tl.constexpr,
) -> tl.tuple:
    """For each part, a TMA descriptor of so many rows and heads from the `corner` on."""
    start, rows = tensor + offset_of(strides, *corner), tl.maximum(sizes[0], 1)
    return [
        tl.make_tensor_descriptor(
            start + part.first,
            [rows, sizes[1], part.size],
            [strides[1], strides[2], 1],
            [ROWS, 1, part.width],
        )
        for part in parts
    ]


@triton.jit
def load_described(descriptors: tl.tuple, row: tl.tensor, head: tl.tensor) -> tl.tuple:
    blocks = [one.load([row, head, 0]) for one in descriptors]
    return [block.reshape(block.shape[0], block.shape[2]) for block in blocks]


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
def fill_padding(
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
