"""The activation of experts that train, forward and backward, on the sorted rows.

A program takes a run of rows, and the last come first: L2 still has those from the product before,
and then has the first for the product after.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from tilewright.device.arguments import Strides
from tilewright.device.pdl import await_inputs
from tilewright.runtime.triton.interpreter import bound, narrow, widen


class Sizes(NamedTuple):
    pairs: tl.tensor
    last_expert: tl.tensor
    top_k: tl.tensor
    inner: tl.tensor
    hidden: tl.tensor
    smooth: Strides
    bias: Strides


@triton.jit
def my_rows(
    listed: tl.tensor, ends: tl.tensor, experts: tl.tensor, sizes: Sizes, ROWS: tl.constexpr
) -> tl.tuple:
    """Columns of sorted rows or -1, of their pairs, and of their experts if those are given."""
    rows = (tl.num_programs(0) - 1 - tl.program_id(0)) * ROWS + tl.arange(0, ROWS)[:, None]
    live = rows < tl.load(ends + sizes.last_expert)
    pairs = tl.load(listed + rows, live, 0)
    chosen = pairs
    if experts is not None:
        chosen = tl.load(experts + pairs, live, 0).to(tl.int64)
    return tl.where(live, rows, -1).to(tl.int64), pairs, chosen


@triton.jit
def run_of(
    rows: tl.tensor, width: tl.tensor, first: tl.tensor, COLS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Where some columns of contiguous rows lie, and which of them exist."""
    cols = first + tl.arange(0, COLS)[None, :]
    return rows * width + cols, (rows >= 0) & (cols < width)


@triton.jit
def of_experts(
    table: tl.tensor,
    strides: Strides,
    experts: tl.tensor,
    first: tl.tensor,
    inside: tl.tensor,
) -> tl.tensor:
    cols = (first + tl.arange(0, inside.shape[1])[None, :]).to(tl.int64)
    return widen(tl.load(table + experts * strides.row + cols * strides.col, inside, 0.0))


@triton.jit
def load_sums(
    sums: tl.tensor,
    rows: tl.tensor,
    inner: tl.tensor,
    first: tl.tensor,
    COLS: tl.constexpr,
    NUM_ACCS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
) -> tl.tuple:
    """The gate's and the up's, or without a gate, the one."""
    if INTERLEAVED:
        at, inside = run_of(rows, 2 * inner, 2 * first, 2 * COLS)
        return tl.split(widen(tl.load(sums + at, inside, 0.0)).reshape(rows.shape[0], COLS, 2))
    else:
        at, inside = run_of(rows * NUM_ACCS, inner, first, COLS)
        halves: tl.tuple = ()
        for half in tl.static_range(NUM_ACCS):
            halves += (widen(tl.load(sums + at + half * inner, inside, 0.0)),)
        return halves


@triton.jit
def store_sums(
    sums: tl.tensor,
    halves: tl.tuple,
    rows: tl.tensor,
    inner: tl.tensor,
    first: tl.tensor,
    INTERLEAVED: tl.constexpr,
) -> None:
    COLS: tl.constexpr = halves[0].shape[1]
    if INTERLEAVED:
        at, inside = run_of(rows, 2 * inner, 2 * first, 2 * COLS)
        both = tl.join(halves[0], halves[1]).reshape(rows.shape[0], 2 * COLS)
        tl.store(sums + at, narrow(both, sums.dtype.element_ty), inside)
    else:
        at, inside = run_of(rows * len(halves), inner, first, COLS)
        for half in tl.static_range(len(halves)):
            tl.store(sums + at + half * inner, narrow(halves[half], sums.dtype.element_ty), inside)


@triton.jit
def tilewright_activate(
    sums: tl.tensor,
    listed: tl.tensor,
    ends: tl.tensor,
    experts: tl.tensor,
    smooth: tl.tensor,
    numbers: tl.tuple,
    out: tl.tensor,
    sizes: Sizes,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    NUM_ACCS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    VALUE: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    await_inputs(DEPENDENT)
    rows, _, chosen = my_rows(listed, ends, experts, sizes, ROWS)
    for first in range(0, bound(sizes.inner), COLS):
        halves = load_sums(sums, rows, sizes.inner, first, COLS, NUM_ACCS, INTERLEAVED)
        at, inside = run_of(rows, sizes.inner, first, COLS)
        hidden = VALUE(halves, (), numbers)
        if smooth is not None:
            hidden *= of_experts(smooth, sizes.smooth, chosen, first, inside)
        tl.store(out + at, narrow(hidden, out.dtype.element_ty), inside)


class Upstream(NamedTuple):
    of_hidden: tl.tensor  # the hidden values' gradient, before any routing weight
    places: tl.tensor  # for each pair its sorted row, or -1
    weights: tl.tensor  # for each sorted row, unless they were applied to the input
    of_result: tl.tensor  # the result's gradient, and `down_bias`, if that counts in the weights'
    bias: tl.tensor


class Gradients(NamedTuple):
    of_sums: tl.tensor
    weighted: tl.tensor  # the hidden values times their routing weights, if `down` trains
    of_weights: tl.tensor  # in the tokens' order


@triton.jit
def tilewright_activate_backward(
    sums: tl.tensor,
    listed: tl.tensor,
    ends: tl.tensor,
    experts: tl.tensor,
    smooth: tl.tensor,
    numbers: tl.tuple,
    given: Upstream,
    out: Gradients,
    sizes: Sizes,
    ROWS: tl.constexpr,
    COLS: tl.constexpr,
    NUM_ACCS: tl.constexpr,
    INTERLEAVED: tl.constexpr,
    VALUE: tl.constexpr,
    OF_FIRST: tl.constexpr,
    OF_SECOND: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """A routing weight's gradient is the dot of the hidden values and theirs."""
    await_inputs(DEPENDENT)
    rows, pairs, chosen = my_rows(listed, ends, experts, sizes, ROWS)
    own = tl.program_id(0) * ROWS + tl.arange(0, ROWS)
    idle = tl.load(given.places + own, own < sizes.pairs, 0) < 0  # Such a pair has no row.
    weights = 1.0
    if given.weights is not None:
        weights = tl.load(given.weights + rows, rows >= 0, 0.0)
    dots = tl.zeros([ROWS, COLS], tl.float32)
    for first in range(0, bound(sizes.inner), COLS):
        halves = load_sums(sums, rows, sizes.inner, first, COLS, NUM_ACCS, INTERLEAVED)
        at, inside = run_of(rows, sizes.inner, first, COLS)
        grad = widen(tl.load(given.of_hidden + at, inside, 0.0))
        hidden, scaled = VALUE(halves, (), numbers), grad * weights
        if smooth is not None:
            factors = of_experts(smooth, sizes.smooth, chosen, first, inside)
            hidden, scaled = hidden * factors, scaled * factors
        dots += tl.where(inside, hidden * grad, 0.0)
        of_halves: tl.tuple = (scaled * OF_FIRST(halves, (), numbers),)
        if NUM_ACCS == 2:
            of_halves += (scaled * OF_SECOND(halves, (), numbers),)
        store_sums(out.of_sums, of_halves, rows, sizes.inner, first, INTERLEAVED)
        if out.weighted is not None:
            weighted = narrow(hidden * weights, out.weighted.dtype.element_ty)
            tl.store(out.weighted + at, weighted, inside)
    if given.bias is not None:
        tokens = tl.where(rows >= 0, pairs // sizes.top_k, -1).to(tl.int64)
        for first in range(0, bound(sizes.hidden), COLS):
            at, inside = run_of(tokens, sizes.hidden, first, COLS)
            grad = widen(tl.load(given.of_result + at, inside, 0.0))
            dots += grad * of_experts(given.bias, sizes.bias, chosen, first, inside)
    tl.store(out.of_weights + pairs, tl.sum(dots, 1, keep_dims=True), rows >= 0)
    tl.store(out.of_weights + own, 0.0, idle)
