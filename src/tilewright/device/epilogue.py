"""The epilogue's reads and writes, for a block of results in any shape and layout."""

from typing import NamedTuple

import triton
import triton.language as tl

from tilewright.device.arguments import Strides
from tilewright.runtime.triton.interpreter import narrow


class Result(NamedTuple):
    """What stays the same from call to call: the result's size, and its tensors' strides."""

    m: tl.tensor
    n: tl.tensor
    strides: Strides
    aux_strides: tuple[Strides, ...]


class Output(NamedTuple):
    pointer: tl.tensor
    aux: tuple[tl.tensor, ...]
    numbers: tuple[tl.tensor, ...]
    result: Result


class Block(NamedTuple):
    """Elements of the result, from `(row, col)` on and cut off at `(row_end, col_end)`.

    `rows` and `cols` count from that corner, which lets them fold into the instructions. They
    broadcast to the block's shape, in either order.
    """

    batch: tl.tensor
    row: tl.tensor
    col: tl.tensor
    rows: tl.tensor
    cols: tl.tensor
    row_end: tl.tensor
    col_end: tl.tensor


@triton.jit
def addresses(pointer: tl.tensor, strides: Strides, block: Block) -> tuple[tl.tensor, tl.tensor]:
    """Pointers to the block's elements, and which of them exist."""
    pointers, inside = pointer + block.batch.to(tl.int64) * strides.batch, True
    if strides.row is not None:
        pointers += block.row.to(tl.int64) * strides.row
        pointers += block.rows.to(tl.int64) * strides.row
        inside = block.rows < block.row_end - block.row
    if strides.col is not None:
        pointers += block.col.to(tl.int64) * strides.col
        pointers += block.cols.to(tl.int64) * strides.col
        inside &= block.cols < block.col_end - block.col
    return pointers, inside


@triton.jit
def load_aux(output: Output, AUX: tl.constexpr, block: Block) -> tl.tensor:
    """The block's part of one of the tensors that the epilogue reads."""
    pointers, inside = addresses(output.aux[AUX], output.result.aux_strides[AUX], block)
    return tl.load(pointers, inside)


@triton.jit
def finish(acc: tl.tuple, aux: tl.tuple, output: Output, EPILOGUE: tl.constexpr) -> tl.tensor:
    """The results, in the output's dtype."""
    return narrow(EPILOGUE(acc, aux, output.numbers), output.pointer.dtype.element_ty)


@triton.jit
def store(output: Output, block: Block, values: tl.tensor) -> None:
    pointers, inside = addresses(output.pointer, output.result.strides, block)
    tl.store(pointers, values, inside)
