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
from tilewright.ops.gemm.portable.dense import facing, gate_rows, unmasked, zero_sums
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


class Lines(NamedTuple):
    """A tile's rows of an operand. With a gate, `b` has two such sets."""

    rows: tl.tensor
    live: tl.tensor
    top: tl.tensor  # the first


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
    scales: tl.tensor,
    x: Operand,
    batch: tl.tensor,
    own: Lines,
    k: tl.tensor,
) -> tl.tensor:
    """What a step's sums are to be scaled by: `[rows, 1]`, or `[1, 1]` if all rows are alike."""
    scale = tl.full((1, 1), 1.0, tl.float32)
    if x.how.scales == "tile":
        scale *= load_scale(scales, x, batch, own.top // x.block_rows, k // x.block_k, True)
    elif x.how.scales == "step":
        scale = load_scale(scales, x, batch, own.rows // x.block_rows, k // x.block_k, own.live)
    return scale


@triton.jit
def step_scales(
    pointers: tl.tuple,
    operands: Operands,
    batch: tl.tensor,
    of_a: Lines,
    of_b: tl.tuple,
    k: tl.tensor,
) -> tl.tuple:
    """For each set of sums."""
    first = step_scale(pointers[0][1], operands.a, batch, of_a, k)
    scales: tl.tuple = ()
    for i in tl.static_range(len(of_b)):
        second = step_scale(pointers[1][1], operands.b, batch, of_b[i], k)
        down, across = facing(first, second, operands.swap_ab)
        scales += (down * across,)
    return scales


@triton.jit
def step_sums(total: tl.tensor, a: tl.tensor, b: tl.tensor, operands: Operands) -> tl.tensor:
    """They include the `total`, unless they have yet to be `promoted`."""
    left, right = facing(a, b, operands.swap_ab)
    if operands.int32_sums:
        return tl.dot(left, right, total, out_dtype=tl.int32)
    elif operands.dtype is None:
        return tl.dot(left, right).to(tl.float32)
    else:
        start = tl.zeros_like(total) if operands.promotes else total
        return dot(left, right, start, operands.precision)


@triton.jit
def promoted(totals: tl.tuple, parts: tl.tuple, scales: tl.tuple) -> tl.tuple:
    added: tl.tuple = ()
    for i in tl.static_range(len(totals)):
        added += (tl.fma(parts[i], scales[i], totals[i]),)
    return added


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
) -> tuple[tl.tensor, ...]:
    """`pointers` holds the data, the scales and the zero points of each operand."""
    batch = block.batch.to(tl.int64)
    cols = block.col + tl.arange(0, block.cols.shape[1])[:, None]
    rows, in_rows = unmasked(rows, block.row + block.rows < block.row_end, operands.wraps_a)
    cols, in_cols = unmasked(cols, cols < block.col_end, operands.wraps_b)
    cols, to_up = gate_rows(cols, block.col_end, operands.interleaved)
    top = gate_rows(block.col, block.col_end, operands.interleaved)[0]
    of_a = Lines(rows, in_rows, block.row)
    of_b = (Lines(cols, in_cols, top), Lines(cols + to_up, in_cols, top + to_up))[:NUM_ACCS]
    zeros = zero_sums(block, tl.int32 if operands.int32_sums else tl.float32, operands.swap_ab)
    totals, last = (zeros, zeros)[:NUM_ACCS], item.k_end - 1
    parts = totals
    if operands.overlaps:
        closing = step_scales(pointers, operands, batch, of_a, of_b, last * TILE_K)
    # Told the stages here, Triton loads the scales ahead too.
    for step in tl.range(bound(item.k_begin), bound(item.k_end), num_stages=operands.stages):
        k = tl.cast(step * TILE_K, tl.int32)
        a = load_step(pointers[0], operands.a, operands, batch, of_a, k, TILE_K)
        scales = step_scales(pointers, operands, batch, of_a, of_b, k)
        parts = ()
        for i in tl.static_range(NUM_ACCS):
            b = load_step(pointers[1], operands.b, operands, batch, of_b[i], k, TILE_K)
            parts += (step_sums(totals[i], a, b, operands),)
        if not operands.promotes:
            totals = parts
        # Triton lets `wgmma` run on only if its sums outlive the loop, and are read in a branch.
        elif not operands.overlaps or step < last:
            totals = promoted(totals, parts, scales)
    if operands.overlaps:
        totals = promoted(totals, parts, closing)
    sums: tl.tuple = ()
    for i in tl.static_range(NUM_ACCS):
        total = totals[i].T if operands.swap_ab else totals[i]
        if not operands.integer:
            of_rows = whole_scale(pointers[0], operands.a, batch, of_a)
            total *= of_rows * whole_scale(pointers[1], operands.b, batch, of_b[i]).T
        sums += (total,)
    return sums
