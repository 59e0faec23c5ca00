"""The merging kernel. A program takes some heads of some queries through all the parts."""

import triton
import triton.language as tl

from tilewright.device.partition import divide
from tilewright.device.pdl import await_inputs
from tilewright.device.softmax import LOG2_E, NO_MAX, inverse
from tilewright.runtime.triton.interpreter import narrow, widen


@triton.jit
def tilewright_merge(
    outs: tl.tuple,
    lses: tl.tuple,
    out: tl.tensor,
    lse: tl.tensor,
    out_strides: tl.tuple,
    lse_strides: tl.tuple,
    rows: tl.tensor,
    queries: tl.tensor,
    heads: tl.tensor,
    SIZE: tl.constexpr,
    ROWS: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    row = tl.program_id(0) * ROWS + tl.arange(0, ROWS)[:, None]
    live = row < rows
    token, head = divide(row, heads)
    batch, query = divide(token, queries)
    batch, query, head = batch.to(tl.int64), query.to(tl.int64), head.to(tl.int64)
    await_inputs(DEPENDENT)
    owns: tl.tuple = ()
    row_max = tl.full([ROWS, 1], NO_MAX, tl.float32)
    for i in tl.static_range(len(lses)):
        at = batch * lse_strides[i][0] + head * lse_strides[i][1] + query * lse_strides[i][2]
        owns += (tl.load(lses[i] + at, live, 0),)
        row_max = tl.maximum(row_max, owns[i])
    shares, row_sum = [tl.exp2((own - row_max) * LOG2_E) for own in owns], tl.zeros_like(row_max)
    for i in tl.static_range(len(lses)):
        row_sum += shares[i]
    for first in range(0, SIZE, WIDTH):
        channel = (first + tl.arange(0, WIDTH)[None, :]).to(tl.int64)
        mask, total = live & (channel < SIZE), tl.zeros([ROWS, WIDTH], tl.float32)
        for i in tl.static_range(len(outs)):
            at = batch * out_strides[i][0] + query * out_strides[i][1] + head * out_strides[i][2]
            part = widen(tl.load(outs[i] + at + channel * out_strides[i][3], mask, 0))
            total += tl.where(owns[i] == float("-inf"), 0.0, shares[i] * part)
        merged = narrow(total * inverse(row_sum), out.dtype.element_ty)
        tl.store(out + row.to(tl.int64) * SIZE + channel, merged, mask)
    at = (batch * heads + head) * queries + query
    tl.store(lse + at, row_max + tl.log2(row_sum) / LOG2_E, live)
