"""Launches the kernels around the experts' two GEMMs."""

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
from tilewright.device.groups import LINE
from tilewright.device.pairs import Factors, Pairs
from tilewright.ops.moe.checks import Tensors
from tilewright.ops.moe.plan import SECOND, Layer
from tilewright.ops.moe.portable.combine import tilewright_combine, tilewright_spread
from tilewright.ops.moe.portable.sort import Sorted, tilewright_count_pairs, tilewright_sort_pairs
from tilewright.planning.matrix import LINE_BYTES, cdiv, power_of_two, round_up
from tilewright.runtime.triton.compiler import Pointer, hinted
from tilewright.runtime.triton.program import Program

SORT_STEP = 128  # pairs that a program places at a time
ONE_LAUNCH_PAIRS = 2 * SORT_STEP
MAX_STRETCHES = 128
COLS = 1024  # of a row, that a program moves at a time
MOST_DISCARDED_BYTES = 2**25  # about what L2 keeps; far past that, discarding costs time


class Mover:
    """Takes the tokens to their experts, and the results back. It has the kernels for that."""

    def __init__(self, layer: Layer, gpu: int | None) -> None:
        self.target, self.gpu, self.device = layer.target, gpu, layer.output.device
        t = Tensors._make(x and len(x.shape) < 3 and matrix_of(x) for x in layer.layouts)
        experts, self.hidden, _ = layer.layouts.down.shape
        count, top_k, table = layer.pairs, layer.layouts.topk_ids.shape[1], layer.layouts.expert_map
        stretch = count if count <= ONE_LAUNCH_PAIRS else cdiv(count, MAX_STRETCHES)
        self.pairs = Pairs(
            *(count, top_k, round_up(stretch, SORT_STEP), experts),
            *(unhinted(t.topk_ids), unhinted(t.topk_weights)),
            *(table.shape[0] if table else 0, unhinted(t.expert_map).col),
        )
        self.weighs, self.factor_sizes = layer.key.weight_on_input, unhinted(t.input_smooth)
        ids, weights = (unaligned(t.topk_ids), unaligned(t.expert_map)), unaligned(t.topk_weights)
        self.stand_in = self.factors(unaligned(t.input_smooth), weights, *ids)
        if layer.sorts:
            self._compile_sort(layer, ids, weights)
        if layer.spreads and not layer.format:
            kept = (strides_of(t.x), hinted(self.hidden, 8), tl.constexpr(COLS))
            stand_ins = (pointer_to(t.x), Pointer(layer.dtype), self.stand_in)
            self.spread = self._program(tilewright_spread, stand_ins, kept, count)
        if not layer.merges[SECOND] and (layer.key.summed or layer.sorts):
            self.combine = self._combine(layer, INTEGERS if layer.sorts else ids[0])

    def _program(self, kernel: Any, stand_ins: Any, kept: Any, grid: int, **more: int) -> Program:
        return Program(kernel, stand_ins, kept, grid, self.target, self.gpu, num_warps=4, **more)

    def _compile_sort(self, layer: Layer, ids: tuple[Any, ...], weights: Any) -> None:
        pairs, stretches = self.pairs, cdiv(self.pairs.count, self.pairs.stretch)
        padded_experts = max(power_of_two(pairs.experts), 64)
        sizes, self.counts = (tl.constexpr(SORT_STEP), tl.constexpr(padded_experts)), None
        if stretches > 1:
            self.counts, stand_ins = self._vector(stretches * padded_experts), (*ids, INTEGERS)
            self.count = self._program(
                tilewright_count_pairs, stand_ins, (pairs, *sizes), stretches
            )
        self.tables = [self._vector((1 + x.grid.tiles_m) * LINE.value) for x, _ in layer.chosen]
        self.lists = [self._vector(pairs.count)] * 2 + [self._vector(pairs.count, torch.float32)]
        heights = tuple(plan.tile.m for _, plan in layer.chosen)
        kept = (pairs, heights, 1 if layer.spreads else pairs.top_k, *sizes)
        out = Sorted(INTEGERS, INTEGERS, FLOATS, (INTEGERS, INTEGERS))
        given = (*ids, self.counts and INTEGERS, weights, out)
        self.place = self._program(tilewright_sort_pairs, given, kept, stretches)

    def _combine(self, layer: Layer, places: Any) -> Program:
        pairs, out = self.pairs, matrix_of(layer.output)
        row_bytes = self.hidden * layer.dtype.itemsize
        fits = pairs.count * row_bytes <= MOST_DISCARDED_BYTES and row_bytes % LINE_BYTES == 0
        discards = fits and (self.target.backend, self.target.arch) == ("cuda", 90)
        constants = map(tl.constexpr, (min(pairs.top_k, 8), COLS, layer.sorts, discards))
        kept = (strides_of(out), hinted(self.hidden, 8), pairs, *constants)
        stand_ins = (Pointer(layer.dtype), places, pointer_to(out))
        grid = pairs.count // pairs.top_k * cdiv(self.hidden, COLS)
        # Left to itself, `ptxas` saves registers by waiting for some rows before it asks for more.
        room = {"maxnreg": 128} if self.target.backend == "cuda" else {}
        return self._program(tilewright_combine, stand_ins, kept, grid, **room)

    def _vector(self, size: int, dtype: torch.dtype = torch.int32) -> Layout:
        return Layout.contiguous((size,), dtype, self.device)

    def sort(self, ids: Tensor, expert_map: Tensor | None, weights: Tensor, stream: int) -> Sorted:
        counts = self.counts and self.counts.empty()
        if self.counts:
            self.count((ids, expert_map, counts), stream)
        tables = tuple([table.empty() for table in self.tables])
        out = Sorted._make([*[each.empty() for each in self.lists], tables])
        self.place((ids, expert_map, counts, weights, out), stream)
        return out

    def factors(self, smooth: Any, weights: Any, ids: Any, expert_map: Any) -> Factors:
        weights = weights if self.weighs else None
        return Factors(smooth, weights, ids, expert_map, self.factor_sizes, self.pairs)
