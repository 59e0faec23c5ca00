"""The portable pipeline for quantized operands. Codes are decoded in registers.

Where a K step lies within one block, the codes go to the tensor cores as they are, and the step's
sum is scaled in float32. Otherwise each element is scaled first.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from tilewright.device.arguments import Strides
from tilewright.device.codes import decode, halved_fnuz, widen_scale
from tilewright.device.epilogue import Block
from tilewright.ops.gemm.portable.dense import gate_rows
from tilewright.planning.schedules import WorkItem
from tilewright.runtime.triton.interpreter import bound, dot, narrow, widen


class Operand(NamedTuple):
    """The layouts of an operand `[batch, rows, k]`. `how` is its `plan.dequant.Dequant`."""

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
    integer: tl.constexpr  # whether the sums stay in int32
    interleaved: tl.constexpr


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
    if x.how.nibbles == "k" and (TILE_K >= 32 or not x.how.shuffled):
        pairs = k // 2 + tl.arange(0, TILE_K // 2)[None, :]
        packed = tl.load(at(data, x.data, batch, rows, pairs), live & (pairs < k_end // 2), 0)
        codes = tl.join(packed & 15, packed >> 4)
        if x.how.shuffled:
            codes = codes.reshape(rows.shape[0], TILE_K // 32, 8, 2, 2).permute(0, 1, 4, 3, 2)
        codes = codes.reshape(rows.shape[0], TILE_K)
    else:
        ks = k + tl.arange(0, TILE_K)[None, :]
        live &= ks < k_end
        if x.how.nibbles == "":
            codes = tl.load(at(data, x.data, batch, rows, ks), live, 0)
        else:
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
    rows: tl.tensor,
    live: tl.tensor,
    k: tl.tensor,
    TILE_K: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """One step of an operand for the tensor cores, and what its rows' sums are to be scaled by."""
    FORMAT: tl.constexpr = x.how.format
    SCALE_FORMAT: tl.constexpr = x.how.scale_format
    values = load_codes(pointers[0], x, batch, rows, live, k, operands.k, TILE_K)
    late = tl.full(rows.shape, 1.0, tl.float32)
    if FORMAT is not None:
        ks = k + tl.arange(0, TILE_K)[None, :]
        in_k = ks < operands.k
        if x.how.scales == "element":
            blocks, known = ks // x.block_k, live & in_k
        else:
            blocks, known = k // x.block_k, live
        lines = rows // x.block_rows
        if x.how.scales != "sum":
            stored = tl.load(at(pointers[1], x.scale, batch, lines, blocks), known, 0)
            scale = widen_scale(stored, SCALE_FORMAT)
        if x.how.eight_bit != "" and FORMAT.bits == 8:
            if x.how.fnuz:
                values = halved_fnuz(values, FORMAT)
            values = values.to(byte_type(x.how.eight_bit, x.how.fnuz), bitcast=True)
        else:
            exact = decode(values, FORMAT)
            if x.zero is not None and x.how.global_scales != "sum":
                extra = widen(tl.load(at(pointers[2], x.zero, batch, lines, blocks), known, 0))
                if x.how.global_scales == "element":
                    scale *= extra
                else:
                    exact -= extra
            elif FORMAT.zero:
                exact -= FORMAT.zero
            if x.how.scales == "element":
                exact *= scale
            if x.zero is not None or FORMAT.zero:
                exact = tl.where(in_k, exact, 0.0)
            if x.how.eight_bit != "":
                values = exact.to(byte_type(x.how.eight_bit, x.how.fnuz))
            else:
                values = narrow(exact.to(tl.float32), operands.dtype)
        if x.how.scales == "step":
            late = scale
    return values, late


@triton.jit
def add_step(total: tl.tensor, a: tl.tuple, b: tl.tuple, operands: Operands) -> tl.tensor:
    if operands.integer:
        total = tl.dot(a[0], b[0].T, total, out_dtype=tl.int32)
    elif operands.dtype is None:
        # Hopper's fp8 sums are short, so each step starts from zero and is added in float32.
        total = tl.fma(tl.dot(a[0], b[0].T).to(tl.float32), a[1] * b[1].T, total)
    elif operands.a.how.scales == "step" or operands.b.how.scales == "step":
        part = dot(a[0], b[0].T, tl.zeros_like(total), operands.precision)
        total = tl.fma(part, a[1] * b[1].T, total)
    else:
        total = dot(a[0], b[0].T, total, operands.precision)
    return total


@triton.jit
def whole_scale(
    pointers: tl.tuple, x: Operand, batch: tl.tensor, rows: tl.tensor, live: tl.tensor
) -> tl.tensor:
    """Each row's scales where they serve all of K, or else 1. It also undoes `halved_fnuz`."""
    SCALE_FORMAT: tl.constexpr = x.how.scale_format
    scale = tl.full(rows.shape, 1.0, tl.float32)
    if x.how.scales == "sum":
        stored = tl.load(at(pointers[1], x.scale, batch, rows // x.block_rows, batch * 0), live, 0)
        scale = widen_scale(stored, SCALE_FORMAT)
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
    cols = (block.col + block.cols).T
    in_rows, in_cols = block.row + block.rows < block.row_end, cols < block.col_end
    cols, to_up = gate_rows(cols, block.col_end, operands.interleaved)
    ups = cols + to_up
    first = tl.zeros([rows.shape[0], cols.shape[0]], tl.int32 if operands.integer else tl.float32)
    second = first
    for step in range(bound(item.k_begin), bound(item.k_end)):
        k = tl.cast(step * TILE_K, tl.int32)
        left = load_step(pointers[0], operands.a, operands, batch, rows, in_rows, k, TILE_K)
        right = load_step(pointers[1], operands.b, operands, batch, cols, in_cols, k, TILE_K)
        first = add_step(first, left, right, operands)
        if NUM_ACCS == 2:
            up = load_step(pointers[1], operands.b, operands, batch, ups, in_cols, k, TILE_K)
            second = add_step(second, left, up, operands)
    if not operands.integer:
        of_rows = whole_scale(pointers[0], operands.a, batch, rows, in_rows)
        first *= of_rows * whole_scale(pointers[1], operands.b, batch, cols, in_cols).T
        if NUM_ACCS == 2:
            second *= of_rows * whole_scale(pointers[1], operands.b, batch, ups, in_cols).T
    return (first, second)[:NUM_ACCS]
