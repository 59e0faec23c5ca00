"""The portable pipeline for quantized operands. Codes are decoded in registers.

Where a K step lies within one block, the codes go to the tensor cores as they are, and the step's
sum is scaled in float32. Otherwise, and in the largest tiles, each element is scaled first.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from tilewright.device.arguments import Strides
from tilewright.device.codes import decode, decode_words, halved_fnuz, widen_scale
from tilewright.device.epilogue import Block
from tilewright.device.pdl import await_then_let
from tilewright.ops.gemm.portable import sides
from tilewright.ops.gemm.portable.sides import Lines, facing
from tilewright.planning.schedules import WorkItem
from tilewright.runtime.triton.interpreter import bound, dot, narrow, widen


class Operand(NamedTuple):
    """The layouts of an operand `[batch, rows, k]`. `how` is its `Dequant`."""

    data: Strides
    scale: Strides | None
    zero: Strides | None  # or of the global scales, which are read as one for each block
    block_rows: tl.tensor
    block_k: tl.tensor
    how: tl.constexpr


class Operands(NamedTuple):
    k: tl.tensor
    a: Operand
    b: Operand
    dtype: tl.constexpr  # of the 16- or 32-bit products, or None for those of 8 bits
    precision: tl.constexpr
    int32_sums: tl.constexpr
    integer: tl.constexpr  # whether the result is those sums
    promotes: tl.constexpr  # whether each step's sums start from zero, and are added in float32
    overlaps: tl.constexpr  # whether the next loads are to start before that
    interleaved: tl.constexpr
    swap_ab: tl.constexpr
    stages: tl.constexpr
    wraps_a: tl.constexpr
    wraps_b: tl.constexpr
    run: tl.constexpr


@triton.constexpr_function
def byte_type(name: str, fnuz: bool) -> tl.dtype:
    if fnuz:
        return {"fp8": tl.float8e4b8, "bf8": tl.float8e5b16}[name]
    return {"fp8": tl.float8e4nv, "bf8": tl.float8e5, "int8": tl.int8}[name]


@triton.jit
def at(
    pointer: tl.tensor, strides: Strides, batch: tl.tensor, rows: tl.tensor, ks: tl.tensor
) -> tl.tensor:
    return (
        pointer
        + batch * strides.batch
        + rows.to(tl.int64) * strides.row
        + ks.to(tl.int64) * strides.col
    )


@triton.jit
def load_side(
    pointer: tl.tensor,
    strides: Strides,
    batch: tl.tensor,
    lines: tl.tensor,
    blocks: tl.tensor,
    live: tl.tensor,
    IN_WORDS: tl.constexpr,
) -> tl.tensor:
    """Scales or zero points, as stored."""
    if IN_WORDS:
        STORED: tl.constexpr = pointer.dtype.element_ty
        BITS: tl.constexpr = STORED.primitive_bitwidth
        within = lines & (32 // BITS - 1)
        places = at(pointer, strides, batch, lines - within, blocks).to(tl.pointer_type(tl.uint32))
        bits = tl.load(places, live, 0) >> (within * BITS).to(tl.uint32)
        return bits.to(tl.uint8 if BITS == 8 else tl.uint16).to(STORED, bitcast=True)
    else:
        return tl.load(at(pointer, strides, batch, lines, blocks), live, 0)


@triton.jit
def load_run(
    data: tl.tensor,
    x: Operand,
    batch: tl.tensor,
    rows: tl.tensor,
    live: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    COUNT: tl.constexpr,
    DTYPE: tl.constexpr,
) -> tl.tensor:
    """`[rows, COUNT]` of `DTYPE`, in which `first` and `end` count too. Past the edges it is zero.

    Only the last term of the address changes from step to step.
    """
    starts = at(data, x.data, batch, rows, batch * 0).to(tl.pointer_type(DTYPE))
    if DTYPE.primitive_bitwidth > data.dtype.element_ty.primitive_bitwidth:
        starts = tl.multiple_of(starts, (16, 16))
    cols = tl.arange(0, COUNT)[None, :]
    places = starts + cols.to(tl.int64) * x.data.col + first.to(tl.int64) * x.data.col
    return tl.load(places, live & (cols < end - first), 0.0)


@triton.jit
def load_codes(
    data: tl.tensor,
    x: Operand,
    batch: tl.tensor,
    rows: tl.tensor,
    live: tl.tensor,
    k: tl.tensor,
    k_end: tl.tensor,
    TILE_K: tl.constexpr,
) -> tl.tensor:
    """`[rows, TILE_K]` as stored, with a byte for each nibble, and zero bits past the edges."""
    STORED: tl.constexpr = data.dtype.element_ty
    if x.how.nibbles == "":
        codes = load_run(data, x, batch, rows, live, k, k_end, TILE_K, STORED)
    elif x.how.nibbles == "k" and (TILE_K >= 32 or not x.how.shuffled):
        packed = load_run(data, x, batch, rows, live, k // 2, k_end // 2, TILE_K // 2, STORED)
        codes = tl.join(packed & 15, packed >> 4)
        if x.how.shuffled:
            codes = codes.reshape(rows.shape[0], TILE_K // 32, 8, 2, 2).permute(0, 1, 4, 3, 2)
        codes = codes.reshape(rows.shape[0], TILE_K)
    else:
        ks = k + tl.arange(0, TILE_K)[None, :]
        live &= ks < k_end
        nibble = rows if x.how.nibbles == "rows" else ks
        if x.how.shuffled:
            nibble = nibble // 32 * 32 + nibble % 8 * 4 + nibble // 8 % 2 * 2 + nibble // 16 % 2
        if x.how.nibbles == "rows":
            codes = tl.load(at(data, x.data, batch, nibble // 2, ks), live, 0)
        else:
            codes = tl.load(at(data, x.data, batch, rows, nibble // 2), live, 0)
        codes = tl.where(nibble % 2 == 0, codes & 15, codes >> 4)
    return codes


@triton.jit
def load_step(
    pointers: tl.tuple,
    x: Operand,
    operands: Operands,
    batch: tl.tensor,
    own: Lines,
    k: tl.tensor,
    TILE_K: tl.constexpr,
) -> tl.tensor:
    """One step of an operand, for the tensor cores."""
    FORMAT: tl.constexpr = x.how.format
    rows, live = own.rows, own.live
    data, end, lines = pointers[0], operands.k, rows // x.block_rows
    if x.how.load == "direct":
        BYTE: tl.constexpr = byte_type(x.how.eight_bit, False)
        values = load_run(data, x, batch, rows, live, k, end, TILE_K, BYTE)
    elif x.how.load == "words":  # Past the end of K, the other operand is zero.
        words = load_run(data, x, batch, rows, live, k // 8, end // 8, TILE_K // 8, tl.uint32)
        zero = None
        if x.zero is not None and x.how.global_scales == "":
            zero = load_side(
                pointers[2], x.zero, batch, lines, k // x.block_k, live, x.how.zero_words
            )
        values = decode_words(words, zero, FORMAT, operands.dtype, x.how.shuffled)
        if x.how.scales == "value":
            scale = load_scale(pointers[1], x, batch, lines, k // x.block_k, live)
            values = narrow(widen(values) * scale, operands.dtype)
    else:
        values = load_codes(data, x, batch, rows, live, k, end, TILE_K)
        if x.how.eight_bit != "" and FORMAT.bits == 8:
            values = halved_fnuz(values, FORMAT).to(byte_type(x.how.eight_bit, True), bitcast=True)
        elif FORMAT is not None:
            ks = k + tl.arange(0, TILE_K)[None, :]
            blocks, known = k // x.block_k, live
            if x.how.scales == "element":
                blocks, known = ks // x.block_k, live & (ks < end)
                scale = load_scale(pointers[1], x, batch, lines, blocks, known)
            exact = decode(values, FORMAT)
            if x.zero is not None and x.how.global_scales != "sum":
                extra = widen(
                    load_side(pointers[2], x.zero, batch, lines, blocks, known, x.how.zero_words)
                )
                if x.how.global_scales == "element":
                    scale *= extra
                else:
                    exact -= extra
            elif FORMAT.zero:
                exact -= FORMAT.zero
            if x.how.scales == "element":
                exact *= scale
            if x.zero is not None or FORMAT.zero:
                exact = tl.where(ks < end, exact, 0.0)
            if x.how.eight_bit != "":
                values = exact.to(byte_type(x.how.eight_bit, x.how.fnuz))
            else:
                values = narrow(exact.to(tl.float32), operands.dtype)
    return values


@triton.jit
def load_scale(
    scales: tl.tensor,
    x: Operand,
    batch: tl.tensor,
    lines: tl.tensor,
    blocks: tl.tensor,
    live: tl.tensor,
) -> tl.tensor:
    SCALE_FORMAT: tl.constexpr = x.how.scale_format
    stored = load_side(scales, x.scale, batch, lines, blocks, live, x.how.scale_words)
    return widen_scale(stored, SCALE_FORMAT)


@triton.jit
def step_scale(
    scales: tl.tensor, x: Operand, batch: tl.tensor, own: Lines, k: tl.tensor
) -> tl.tensor:
    """`[rows, 1]` where each row has one for the step, or else 1."""
    scale = tl.full((1, 1), 1.0, tl.float32)
    if x.how.scales == "step":
        scale = load_scale(scales, x, batch, own.rows // x.block_rows, k // x.block_k, own.live)
    return scale


@triton.jit
def tile_scale(
    scales: tl.tensor,
    b: Operand,
    operands: Operands,
    block: Block,
    k: tl.tensor,
    NUM_ACCS: tl.constexpr,
) -> tl.tuple:
    """The one that all of a tile's rows of `b` have, and with a gate that of its up rows."""
    batch = block.batch.to(tl.int64)
    found: tl.tuple = ()
    for up in tl.static_range(NUM_ACCS):
        top = block.col if NUM_ACCS == 1 else sides.weight_row(block.col, up, block, operands)
        found += (load_scale(scales, b, batch, top // b.block_rows, k // b.block_k, True),)
    return found


@triton.jit
def step_scales(
    pointers: tl.tuple, operands: Operands, block: Block, of_a: Lines, of_b: Lines, k: tl.tensor
) -> tl.tensor:
    """What a step's sums are to be scaled by."""
    NUM_ACCS: tl.constexpr = of_b.rows.shape[0] // block.cols.shape[1]
    batch = block.batch.to(tl.int64)
    first = step_scale(pointers[0][1], operands.a, batch, of_a, k)
    second = step_scale(pointers[1][1], operands.b, batch, of_b, k)
    if operands.b.how.scales == "tile":
        shared = tile_scale(pointers[1][1], operands.b, operands, block, k, NUM_ACCS)
        if NUM_ACCS == 2:
            second *= tl.where(sides.is_up(block, operands) == 0, shared[0], shared[1])
        else:
            second *= shared[0]
    down, across = facing(first, second, operands.swap_ab)
    return down * across


@triton.jit
def step_sums(total: tl.tensor, a: tl.tensor, b: tl.tensor, operands: Operands) -> tl.tensor:
    """They include the `total`, unless the pipeline `promotes` them."""
    left, right = facing(a, b, operands.swap_ab)
    if operands.int32_sums:
        return tl.dot(left, right, total, out_dtype=tl.int32)
    elif operands.dtype is None:
        return tl.dot(left, right).to(tl.float32)
    else:
        start = tl.zeros_like(total) if operands.promotes else total
        return dot(left, right, start, operands.precision)


@triton.jit
def whole_scale(pointers: tl.tuple, x: Operand, batch: tl.tensor, own: Lines) -> tl.tensor:
    """Each row's scales where they serve all of K, or else 1. It also undoes `halved_fnuz`."""
    rows, live = own.rows, own.live
    scale = tl.full(rows.shape, 1.0, tl.float32)
    if x.how.scales == "sum":
        scale = load_scale(pointers[1], x, batch, rows // x.block_rows, batch * 0, live)
    if x.how.global_scales == "sum":
        scale *= tl.load(at(pointers[2], x.zero, batch, rows // x.block_rows, batch * 0), live, 0)
    if x.how.fnuz:
        if x.how.format.bits == 8:
            scale *= 2
    return scale


@triton.jit
def multiply(
    pointers: tl.tuple,
    operands: Operands,
    block: Block,
    rows: tl.tensor,
    item: WorkItem,
    TILE_K: tl.constexpr,
    NUM_ACCS: tl.constexpr,
    early: tl.tensor,
    WAITS: tl.constexpr,
) -> tl.tensor:
    """`pointers` holds the data, the scales and the zero points of each operand."""
    batch, last = block.batch.to(tl.int64), item.k_end - 1
    of_a = sides.lines_of_a(block, rows, operands)
    of_b = sides.lines_of_b(block, operands, NUM_ACCS)
    DTYPE: tl.constexpr = tl.int32 if operands.int32_sums else tl.float32
    total = sides.zero_sums(of_a, of_b, DTYPE, operands.swap_ab)
    part = total
    await_then_let(early, WAITS)
    if operands.overlaps:
        closing = step_scales(pointers, operands, block, of_a, of_b, last * TILE_K)
    # Told the stages here, Triton loads the scales ahead too.
    for step in tl.range(bound(item.k_begin), bound(item.k_end), num_stages=operands.stages):
        k = tl.cast(step * TILE_K, tl.int32)
        a = load_step(pointers[0], operands.a, operands, batch, of_a, k, TILE_K)
        scales = step_scales(pointers, operands, block, of_a, of_b, k)
        b = load_step(pointers[1], operands.b, operands, batch, of_b, k, TILE_K)
        part = step_sums(total, a, b, operands)
        if not operands.promotes:
            total = part
        # Triton lets `wgmma` run on only if its sums outlive the loop, and are read in a branch.
        elif not operands.overlaps or step < last:
            total = tl.fma(part, scales, total)
    if operands.overlaps:
        total = tl.fma(part, closing, total)
    if not operands.integer:
        first = whole_scale(pointers[0], operands.a, batch, of_a)
        second = whole_scale(pointers[1], operands.b, batch, of_b)
        down, across = facing(first, second, operands.swap_ab)
        total *= down * across
    return total
