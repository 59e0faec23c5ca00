"""Launches the kernels around the experts' two GEMMs."""

from collections.abc import Sequence
from math import prod
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from tilewright.core.layouts import Layout, matrix_of
from tilewright.device.arguments import (
    FLOATS,
    INTEGERS,
    pointer_to,
    strides_of,
    unaligned,
    unhinted,
)
from tilewright.device.functions import device_function
from tilewright.device.pairs import Factors, Pairs
from tilewright.ops.grouped.launch import table_size
from tilewright.ops.moe.checks import Tensors
from tilewright.ops.moe.derivatives import Derived
from tilewright.ops.moe.plan import SECOND, Layer
from tilewright.ops.moe.portable.activation import (
    Gradients,
    Sizes,
    Upstream,
    tilewright_activate,
    tilewright_activate_backward,
)
from tilewright.ops.moe.portable.combine import tilewright_combine, tilewright_spread
from tilewright.ops.moe.portable.sort import Sorted, tilewright_count_pairs, tilewright_sort_pairs
from tilewright.planning.matrix import LINE_BYTES, cdiv, power_of_two, round_up
from tilewright.planning.targets import Target
from tilewright.pointwise.expression import Epilogue, Expression
from tilewright.runtime.triton.compiler import Pointer, hinted
from tilewright.runtime.triton.program import Program

SORT_STEP = 128  # pairs that a program places at a time
ONE_LAUNCH_PAIRS = 2 * SORT_STEP
MAX_STRETCHES = 128
COLS = 1024  # of a row, that a program moves at a time
MOST_DISCARDED_BYTES = 2**25  # about what L2 keeps; far past that, discarding costs time
ACTIVATED, ACTIVATED_COLS = 1024, 256  # hidden values that a program takes at a time


def _program(
    kernel: Any, stand_ins: Any, kept: Any, grid: int, target: Target, gpu: int | None, **more: int
) -> Program:
    return Program(kernel, stand_ins, kept, grid, target, gpu, num_warps=4, **more)


def pairs_of(ids: Layout, expert_map: Layout | None, weights: Layout, experts: int) -> Pairs:
    count, top_k = prod(ids.shape), ids.shape[1]
    stretch = count if count <= ONE_LAUNCH_PAIRS else cdiv(count, MAX_STRETCHES)
    return Pairs(
        *(count, top_k, round_up(stretch, SORT_STEP), experts),
        *(unhinted(matrix_of(ids)), unhinted(matrix_of(weights))),
        *(expert_map.shape[0] if expert_map else 0, unhinted(matrix_of(expert_map)).col),
    )


class Sorter:
    """`routing` is the ids, the map and the weights. Each of `tables` is a height and a size."""

    def __init__(
        self,
        routing: Sequence[Any],
        experts: int,
        repeats: int,
        tables: Sequence[tuple[int | None, int]],
        target: Target,
        gpu: int | None,
        lists_pairs: bool = False,
    ) -> None:
        def vector(size: int, dtype: torch.dtype = torch.int32) -> Layout:
            return Layout.contiguous((size,), dtype, routing[0].device)

        pairs = pairs_of(routing[0], routing[1], routing[2], experts)
        *ids, weights = (unaligned(matrix_of(layout)) for layout in routing)
        stretches, padded = cdiv(pairs.count, pairs.stretch), max(power_of_two(experts), 64)
        sizes, self.counts = (tl.constexpr(SORT_STEP), tl.constexpr(padded)), None
        where = (stretches, target, gpu)
        if stretches > 1:
            self.counts = vector(stretches * padded)
            self.count = _program(tilewright_count_pairs, (*ids, INTEGERS), (pairs, *sizes), *where)
        self.tables = [vector(size) for _, size in tables]
        self.lists = [vector(pairs.count)] * 2 + [vector(pairs.count, torch.float32)]
        self.pairs = vector(pairs.count) if lists_pairs else None
        kept = (pairs, tuple(height for height, _ in tables), repeats, *sizes)
        out = Sorted(INTEGERS, INTEGERS, FLOATS, self.pairs and INTEGERS, (INTEGERS,) * len(tables))
        given = (*ids, self.counts and INTEGERS, weights, out)
        self.place = _program(tilewright_sort_pairs, given, kept, *where)

    def sort(self, ids: Tensor, expert_map: Tensor | None, weights: Tensor, stream: int) -> Sorted:
        counts = self.counts and self.counts.empty()
        if self.counts:
            self.count((ids, expert_map, counts), stream)
        tables = tuple([table.empty() for table in self.tables])
        pairs = self.pairs and self.pairs.empty()
        out = Sorted._make([*[each.empty() for each in self.lists], pairs, tables])
        self.place((ids, expert_map, counts, weights, out), stream)
        return out


def _combiner(
    pairs: Pairs, ids: Any, dtype: torch.dtype, output: Layout, target: Target, gpu: int | None
) -> Program:
    """It takes the `ids` of pairs that are not sorted, and the places of those that are."""
    out, hidden = matrix_of(output), output.shape[1]
    row_bytes = hidden * dtype.itemsize
    fits = pairs.count * row_bytes <= MOST_DISCARDED_BYTES and row_bytes % LINE_BYTES == 0
    discards = fits and (target.backend, target.arch) == ("cuda", 90)
    constants = map(tl.constexpr, (min(pairs.top_k, 8), COLS, ids is None, discards))
    kept = (strides_of(out), hinted(hidden, 8), pairs, *constants)
    stand_ins = (Pointer(dtype), ids or INTEGERS, pointer_to(out))
    grid = pairs.count // pairs.top_k * cdiv(hidden, COLS)
    # Left to itself, `ptxas` saves registers by waiting for some rows before it asks for more.
    room = {"maxnreg": 128} if target.backend == "cuda" else {}
    return _program(tilewright_combine, stand_ins, kept, grid, target, gpu, **room)


def sorted_combiner(out: Layout, top_k: int, target: Target, gpu: int | None) -> Program:
    places = Layout.contiguous((out.shape[0], top_k), torch.int32, out.device)
    return _combiner(pairs_of(places, None, places, 0), None, out.dtype, out, target, gpu)


class Mover:
    """Takes the tokens to their experts, and the results back. It has the kernels for that."""

    def __init__(self, layer: Layer, gpu: int | None) -> None:
        layouts, where = layer.layouts, (layer.target, gpu)
        t = Tensors._make(x and len(x.shape) < 3 and matrix_of(x) for x in layouts)
        experts, hidden, _ = layouts.down.shape
        routing = (layouts.topk_ids, layouts.expert_map, layouts.topk_weights)
        self.pairs = pairs = pairs_of(*routing, experts)
        self.weighs, self.factor_sizes = layer.key.weight_on_input, unhinted(t.input_smooth)
        ids, weights = (unaligned(t.topk_ids), unaligned(t.expert_map)), unaligned(t.topk_weights)
        self.stand_in = self.factors(unaligned(t.input_smooth), weights, *ids)
        if layer.sorts:
            tables = [(plan.tile.m, table_size(launch)) for launch, plan in layer.chosen]
            repeats = 1 if layer.spreads else pairs.top_k
            self.sort = Sorter(routing, experts, repeats, tables, *where).sort
        if layer.spreads and not layer.format:
            kept = (strides_of(t.x), hinted(hidden, 8), tl.constexpr(COLS))
            stand_ins = (pointer_to(t.x), Pointer(layer.dtype), self.stand_in)
            self.spread = _program(tilewright_spread, stand_ins, kept, pairs.count, *where)
        if not layer.merges[SECOND] and (layer.key.summed or layer.sorts):
            unsorted = None if layer.sorts else ids[0]
            self.combine = _combiner(pairs, unsorted, layer.dtype, layer.output, *where)

    def factors(self, smooth: Any, weights: Any, ids: Any, expert_map: Any) -> Factors:
        weights = weights if self.weighs else None
        return Factors(smooth, weights, ids, expert_map, self.factor_sizes, self.pairs)


def _pointers(layouts: Sequence[Layout | None]) -> list[Any]:
    return [layout and pointer_to(matrix_of(layout)) for layout in layouts]


def _activation(
    kernel: Any,
    hidden: Sequence[Any],
    others: tuple[Any, ...],
    of_bias: Sequence[Any],
    functions: Sequence[Expression],
    interleaved: bool,
    where: tuple[Target, int | None],
) -> Program:
    """`of_bias` is the result's gradient and the bias, or None for both."""
    (sums, _, ends, _, smooth), (grad, bias), value = hidden, of_bias, functions[0]
    pairs, inner = sums.shape[0], sums.shape[1] // value.inputs
    tokens, width = grad.shape if grad else (pairs, 0)
    tables = (strides_of(matrix_of(x)) if x else unhinted(None) for x in (smooth, bias))
    counts = (pairs, ends.shape[0] - 1, pairs // tokens)
    sizes = Sizes(*counts, hinted(inner, 8), hinted(width, 8), *tables)
    cols = min(max(power_of_two(inner), 32), ACTIVATED_COLS)
    rows = ACTIVATED // cols
    epilogues = (Epilogue(gate=f) if value.inputs == 2 else Epilogue(function=f) for f in functions)
    made = map(device_function, epilogues)
    kept = (sizes, *map(tl.constexpr, (rows, cols, value.inputs, interleaved, *made)))
    stand_ins = (*_pointers(hidden), (0.0,) * value.numbers, *others)
    return _program(kernel, stand_ins, kept, cdiv(pairs, rows), *where)


def activator(
    hidden: Sequence[Any], value: Expression, interleaved: bool, target: Target, gpu: int | None
) -> Program:
    out, where = (Pointer(hidden[0].dtype),), (target, gpu)
    return _activation(tilewright_activate, hidden, out, (None, None), [value], interleaved, where)


def backward_activator(
    hidden: Sequence[Any],
    upstream: Sequence[Any],
    outs: Sequence[Any],
    derived: Derived,
    interleaved: bool,
    target: Target,
    gpu: int | None,
) -> Program:
    others = (Upstream(*_pointers(upstream)), Gradients(*_pointers(outs)))
    how = ((derived.value, derived.slopes[0], derived.slopes[-1]), interleaved, (target, gpu))
    return _activation(tilewright_activate_backward, hidden, others, upstream[-2:], *how)
