"""Launches the kernels around the experts' two products."""

from functools import cached_property
from typing import Any

import torch
import triton.language as tl
from torch import Tensor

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
from tilewright.ops.moe.plan import Layer
from tilewright.ops.moe.portable.combine import tilewright_combine, tilewright_spread
from tilewright.ops.moe.portable.sort import Sorted, tilewright_count_pairs, tilewright_sort_pairs
from tilewright.ops.route.plan import Routing
from tilewright.ops.route.portable import tilewright_route
from tilewright.planning.matrix import LINE_BYTES, Matrix, cdiv, power_of_two, round_up
from tilewright.planning.targets import Target
from tilewright.runtime.triton.compiler import Pointer, hinted
from tilewright.runtime.triton.program import Program

SORT_STEP = 128  # pairs that a program places at a time
ONE_LAUNCH_PAIRS = 2 * SORT_STEP
MAX_STRETCHES = 128
COLS = 1024  # of a row, that a program moves at a time
MOST_DISCARDED_BYTES = 2**25  # about what L2 keeps; far past that, discarding costs time


class _OnDevice:
    def __init__(self, target: Target, device: torch.device) -> None:
        self.target, self.device = target, device
        self.index = device.index if device.type == "cuda" else None

    def _program(
        self, kernel: Any, stand_ins: Any, kept: Any, grid: int, warps: int, **options: int
    ) -> Program:
        options["num_warps"] = warps
        return Program(kernel, stand_ins, kept, grid, self.target, self.index, **options)


class Router(_OnDevice):
    def __init__(
        self,
        logits: Matrix,
        bias: Matrix | None,
        tokens: int,
        routing: Routing,
        target: Target,
        device: torch.device,
        padded: bool = False,
    ) -> None:
        super().__init__(target, device)
        padding = Pointer(torch.bool, aligned=False) if padded else None
        stand_ins = (unaligned(logits), unaligned(bias), padding, FLOATS, INTEGERS, 0.0)
        kept = (tokens, unhinted(logits), unhinted(bias).col, tl.constexpr(routing))
        grid = cdiv(tokens, routing.tokens_each)
        self.program = self._program(tilewright_route, stand_ins, kept, grid, 1)

    def __call__(self, *fresh: Any) -> None:
        self.program(fresh)


class Mover(_OnDevice):
    """Takes the tokens to their experts, and the results back."""

    def __init__(self, layer: Layer, target: Target, device: torch.device) -> None:
        super().__init__(target, device)
        self.layer, count = layer, layer.tokens * layer.top_k
        stretch = count if count <= ONE_LAUNCH_PAIRS else cdiv(count, MAX_STRETCHES)
        self.pairs = Pairs(
            *(count, layer.top_k, round_up(stretch, SORT_STEP), layer.experts),
            *(unhinted(layer.ids), unhinted(layer.weights)),
            *(layer.map_size, unhinted(layer.expert_map).col),
        )
        self.stretches = cdiv(count, self.pairs.stretch)
        self.padded_experts = max(power_of_two(layer.experts), 64)
        self.ids = (unaligned(layer.ids), unaligned(layer.expert_map))
        self.sizes = (tl.constexpr(SORT_STEP), tl.constexpr(self.padded_experts))

    @cached_property
    def counter(self) -> Program:
        kept = (self.pairs, *self.sizes)
        return self._program(tilewright_count_pairs, (*self.ids, INTEGERS), kept, self.stretches, 4)

    @cached_property
    def sorter(self) -> Program:
        layer, counts = self.layer, INTEGERS if self.stretches > 1 else None
        out = Sorted(INTEGERS, INTEGERS, FLOATS, (INTEGERS,) * len(layer.tables))
        repeats = 1 if layer.smooth or layer.weight_on_input else layer.top_k
        kept = (self.pairs, tuple(height for height, _ in layer.tables), repeats, *self.sizes)
        stand_ins = (*self.ids, counts, unaligned(layer.weights), out)
        return self._program(tilewright_sort_pairs, stand_ins, kept, self.stretches, 4)

    @cached_property
    def spreader(self) -> Program:
        x, stand_in = self.layer.x, self.factors(None, None, None, None)[1]
        kept = (strides_of(x), hinted(self.layer.hidden, 8), tl.constexpr(COLS))
        stand_ins = (pointer_to(x), Pointer(x.dtype), stand_in)
        return self._program(tilewright_spread, stand_ins, kept, self.pairs.count, 4)

    @cached_property
    def combiner(self) -> Program:
        layer = self.layer
        places = INTEGERS if layer.tables else unaligned(layer.ids)
        row_bytes = layer.hidden * layer.x.dtype.itemsize
        fits = self.pairs.count * row_bytes <= MOST_DISCARDED_BYTES and row_bytes % LINE_BYTES == 0
        discards = fits and (self.target.backend, self.target.arch) == ("cuda", 90)
        constants = map(tl.constexpr, (min(layer.top_k, 8), COLS, bool(layer.tables), discards))
        kept = (strides_of(layer.out), hinted(layer.hidden, 8), self.pairs, *constants)
        stand_ins = (Pointer(layer.x.dtype), places, pointer_to(layer.out))
        grid = layer.tokens * cdiv(layer.hidden, COLS)
        # Left to itself, `ptxas` saves registers by waiting for some rows before it asks for more.
        room = {"maxnreg": 128} if self.target.backend == "cuda" else {}
        return self._program(tilewright_combine, stand_ins, kept, grid, 4, **room)

    def _empty(self, size: int, dtype: torch.dtype = torch.int32) -> Tensor:
        return torch.empty(size, dtype=dtype, device=self.device)

    def sort(self, ids: Tensor, expert_map: Tensor | None, weights: Tensor) -> Sorted:
        count, counts = self.pairs.count, None
        if self.stretches > 1:
            counts = self._empty(self.stretches * self.padded_experts)
            self.counter((ids, expert_map, counts))
        tables = tuple([self._empty((1 + most) * LINE.value) for _, most in self.layer.tables])
        out = Sorted(
            self._empty(count), self._empty(count), self._empty(count, torch.float32), tables
        )
        self.sorter((ids, expert_map, counts, weights, out))
        return out

    def factors(
        self, smooth: Any, weights: Any, ids: Any, expert_map: Any
    ) -> tuple[Factors, Factors]:
        """For a launch, and for compiling."""
        layer, weighs = self.layer, self.layer.weight_on_input
        rest = (unhinted(layer.smooth), self.pairs)
        return (
            Factors(smooth, weights if weighs else None, ids, expert_map, *rest),
            Factors(
                unaligned(layer.smooth),
                unaligned(layer.weights) if weighs else None,
                *self.ids,
                *rest,
            ),
        )

    def spread(self, x: Tensor, factors: Factors) -> Tensor:
        out = x.new_empty((self.pairs.count, self.layer.hidden))
        self.spreader((x, out, factors))
        return out

    def combine(self, rows: Tensor, places: Tensor, out: Tensor) -> Tensor:
        self.combiner((rows, places, out))
        return out
