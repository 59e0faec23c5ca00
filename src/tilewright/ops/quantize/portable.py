"""Quantizing in one launch. A program finds its blocks' scales, then reads them again to encode."""

from typing import NamedTuple

import triton
import triton.language as tl

from tilewright.device.arguments import Strides
from tilewright.device.codes import encode, widen_scale
from tilewright.device.pairs import Factors, multiplied
from tilewright.device.partition import divide
from tilewright.device.pdl import await_inputs
from tilewright.device.scales import (
    FLOAT32_MAX,
    candidate,
    choose_scales,
    divided,
    squared_errors,
    stored_scale,
)
from tilewright.runtime.triton.interpreter import bound, widen


class Plane(NamedTuple):
    """Rows and columns: of elements, or of patches, or of the parts that a patch is read in."""

    rows: tl.tensor
    cols: tl.tensor


class Source(NamedTuple):
    """One matrix of the batch. With `factors`, it is one token, and has a row for each expert."""

    pointer: tl.tensor
    strides: Strides
    factors: Factors | None
    first_pair: tl.tensor


@triton.jit
def load_part(
    source: Source, rows: tl.tensor, cols: tl.tensor, end: Plane
) -> tuple[tl.tensor, tl.tensor]:
    inside = (rows < end.rows) & (cols < end.cols)
    offsets = rows.to(tl.int64) * source.strides.row + cols.to(tl.int64) * source.strides.col
    values = widen(tl.load(source.pointer + offsets, inside, 0.0))
    if source.factors is not None:
        values = multiplied(values, source.factors, source.first_pair + rows, cols, inside)
        values = tl.where(inside, values, 0.0)
    return values, inside


@triton.jit
def store_scales(at: tl.tensor, scale: tl.tensor, really: tl.tensor) -> None:
    if at.dtype.element_ty == tl.uint8:
        tl.store(at, (scale.to(tl.int32, bitcast=True) >> 23).to(tl.uint8), really)
    else:
        tl.store(at, scale, really)


@triton.jit
def searched(
    source: Source,
    first: Plane,
    end: Plane,
    parts: Plane,
    scale: tl.tensor,
    zero: tl.tensor,
    global_scale: tl.tensor,
    ROWWISE: tl.constexpr,
    FORMAT: tl.constexpr,
    SCALE_FORMAT: tl.constexpr,
    SEARCH: tl.constexpr,
) -> tl.tensor:
    """The candidate with the least error. `first` has the rows and columns of the first part."""
    ROWS: tl.constexpr = first.rows.shape[0]
    COLS: tl.constexpr = first.cols.shape[1]
    SHRINK: tl.constexpr = SEARCH.shrink
    UNITS: tl.constexpr = SEARCH.units
    best, least = scale, tl.full([ROWS, 1], float("inf"), tl.float32)
    for number in range(SEARCH.count):
        step = number + SEARCH.first
        other = candidate(scale, step, SHRINK, FORMAT, SCALE_FORMAT)
        total = tl.zeros([ROWS, 1], tl.int64)
        for i in range(bound(tl.cast(parts.rows, tl.int32))):
            for j in range(bound(tl.cast(parts.cols, tl.int32))):
                values, _ = load_part(source, first.rows + i * ROWS, first.cols + j * COLS, end)
                finite = tl.where(tl.abs(values) <= FLOAT32_MAX, values, 0.0)
                errors = squared_errors(divided(finite, other * global_scale), zero, UNITS, FORMAT)
                total += tl.sum(errors.to(tl.int64), 1, keep_dims=True)
        if not ROWWISE:
            total = tl.broadcast_to(tl.sum(total, 0, keep_dims=True), (ROWS, 1))
        ratio = tl.div_rn(other, scale)
        error = total.to(tl.float32) * ratio * ratio
        better = (error < least) | ((error == least) & (other == scale))
        best, least = tl.where(better, other, best), tl.minimum(error, least)
    return best


@triton.jit
def tilewright_quantize(
    t: tl.tensor,
    data: tl.tensor,
    scales: tl.tensor,
    extras: tl.tensor,
    given: tl.tensor,
    factors: tl.tuple,
    strides: Strides,
    size: Plane,
    block: Plane,
    patch: Plane,
    patches: Plane,
    parts: Plane,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    ROWWISE: tl.constexpr,
    FORMAT: tl.constexpr,
    SCALE_FORMAT: tl.constexpr,
    SEARCH: tl.constexpr,
    CONVERTS: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """A patch is one block, or with `ROWWISE` a block in each of `ROWS` rows.

    With `given` scales it is any rectangle, and `scales` starts as their copy. Where a format has
    no code for NaN, the block's scale becomes NaN. `CONVERTS` leaves fp8's rounding to the card.
    `extras` are the zero points that it writes, or with a `SCALE_FORMAT` the global scales that it
    reads.
    """
    ZEROS: tl.constexpr = extras is not None and SCALE_FORMAT is None
    line, across = divide(tl.program_id(0), tl.cast(patches.cols, tl.int32))
    matrix, down = divide(line, patches.rows)
    batch, top, left = matrix.to(tl.int64), down * patch.rows, across * patch.cols
    end = Plane(tl.minimum(top + patch.rows, size.rows), tl.minimum(left + patch.cols, size.cols))
    rows, cols = tl.arange(0, ROWS)[:, None], tl.arange(0, COLS)[None, :]
    t += batch * strides.batch
    first_pair = matrix * size.rows
    await_inputs(DEPENDENT, "before")
    if given is None:
        above, below, spoiled = (tl.zeros([ROWS, COLS], tl.float32),) * 3
        for i in range(bound(tl.cast(parts.rows, tl.int32))):
            for j in range(bound(tl.cast(parts.cols, tl.int32))):
                row, col = top + i * ROWS, left + j * COLS
                values, _ = load_part(
                    Source(t, strides, factors, first_pair), row + rows, col + cols, end
                )
                finite = tl.where(tl.abs(values) <= FLOAT32_MAX, values, 0.0)
                if not ZEROS:
                    above = tl.maximum(above, tl.abs(finite))
                else:
                    above, below = tl.maximum(above, finite), tl.maximum(below, -finite)
                spoiled += (values != values).to(tl.float32)
        found = [tl.max(x, 1, keep_dims=True) for x in (above, below, spoiled)]
        if not ROWWISE:
            found = [tl.broadcast_to(tl.max(x, 0, keep_dims=True), (ROWS, 1)) for x in found]
        scale, zero = choose_scales(found[0], found[1] if ZEROS else None, FORMAT)
        global_scale = 1.0
        if SCALE_FORMAT is not None:
            global_scale = tl.load(extras + batch) + tl.zeros_like(scale)
            scale = stored_scale(tl.div_rn(scale, global_scale), 0, SCALE_FORMAT)
        if SEARCH is not None:
            scale = searched(
                Source(t, strides, factors, first_pair),
                Plane(top + rows, left + cols),
                end,
                parts,
                scale,
                zero,
                global_scale,
                ROWWISE,
                FORMAT,
                SCALE_FORMAT,
                SEARCH,
            )
        index = (batch * size.rows + top + rows if ROWWISE else line + rows) * patches.cols + across
        writes = top + rows < end.rows if ROWWISE else rows == 0
        shown = scale if FORMAT.has_nan else tl.where(found[2] > 0, float("nan"), scale)
        if SCALE_FORMAT is None:
            store_scales(scales + index, shown, writes)
        else:
            tl.store(scales + index, encode(shown, 0.0, SCALE_FORMAT).to(tl.uint8), writes)
            scale *= global_scale
        if ZEROS:
            tl.store(extras + index, zero.to(tl.int32), writes)
    PER_BYTE: tl.constexpr = 8 // FORMAT.bits
    for i in range(bound(tl.cast(parts.rows, tl.int32))):
        for j in range(bound(tl.cast(parts.cols, tl.int32))):
            row, col = top + i * ROWS, left + j * COLS
            values, inside = load_part(
                Source(t, strides, factors, first_pair), row + rows, col + cols, end
            )
            if given is None:
                scaled, offset = divided(values, scale), zero
            else:
                at = batch * tl.cdiv(size.rows, block.rows) + (row + rows) // block.rows
                at = at * tl.cdiv(size.cols, block.cols) + (col + cols) // block.cols
                divisor, offset = widen_scale(tl.load(given + at, inside, 1), None), FORMAT.zero
                if not FORMAT.has_nan:
                    store_scales(scales + at, values, values != values)
                # Dividing a zero takes a slow path, and one by a zero scale must stay a zero.
                scaled = tl.div_rn(tl.where(values == 0, 1.0, values), divisor)
                scaled = tl.where(values == 0, 0.0, scaled)
            if CONVERTS:
                codes = scaled.to(tl.float8e4nv).to(tl.uint8, bitcast=True)
            else:
                codes = encode(scaled, offset, FORMAT)
            if PER_BYTE == 2:
                even, odd = tl.split(codes.reshape(ROWS, COLS // 2, 2))
                codes = even | odd << 4
            places = col // PER_BYTE + tl.arange(0, COLS // PER_BYTE)[None, :]
            start = (batch * size.rows + row + rows) * (size.cols // PER_BYTE)
            kept = (row + rows < end.rows) & (places < end.cols // PER_BYTE)
            tl.store(data + start + places, codes.to(data.dtype.element_ty), kept)
