"""Runs a planned `fused_moe`. A request's first call prepares it, and later ones reuse that."""

from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from tilewright.ops.gemm.launch.launcher import Launcher
from tilewright.ops.gemm.operands import in_kernel_order
from tilewright.ops.moe.checks import Scales, Tensors
from tilewright.ops.moe.plan import FIRST, SECOND, Layer, Planned, matrix_of
from tilewright.ops.quantize.api import quantize_checked

if TYPE_CHECKING:
    from tilewright.ops.moe.launch import Mover


class Prepared(Planned):
    @cached_property
    def launchers(self) -> list[Launcher]:
        return [Launcher(launch, self.device) for launch, _ in self.chosen]

    @cached_property
    def mover(self) -> "Mover":
        from tilewright.ops.moe.launch import Mover

        x, _, down, weights, ids, _, _, smooth, _, expert_map, out = self.layouts
        (tokens, top_k), (experts, hidden, _) = ids.shape, down.shape
        tables = tuple((plan.tile.m, launch.grid.tiles_m) for launch, plan in self.chosen)
        layer = Layer(
            *(tokens, top_k, experts, hidden, expert_map.shape[0] if expert_map else 0),
            *(matrix_of(x), matrix_of(weights), matrix_of(ids), matrix_of(smooth)),
            *(matrix_of(expert_map), matrix_of(out or self.output)),
            self.request.weight_on_input,
            tables if self.sorts else (),
        )
        return Mover(layer, self.target, self.device)

    def _quantized(self, which: int, t: Tensor, scale: Any, *factors: Any) -> Tensor:
        format, block = self.request.format, self.request.blocks[which]
        if format and block and not self.merges[which]:
            return quantize_checked(t, format, block, True, scale, *factors)
        return t

    def _first_input(self, t: Tensors, scale: Any) -> Tensor:
        if not self.spreads:
            return self._quantized(FIRST, t.x, scale)
        factors = self.mover.factors(t.input_smooth, t.topk_weights, t.topk_ids, t.expert_map)
        if not self.request.format:
            return self.mover.spread(t.x, factors[0])
        rows = t.x[:, None].expand(-1, t.topk_ids.shape[1], -1)
        return self._quantized(FIRST, rows, scale, factors)

    def _multiply(
        self,
        which: int,
        a: Tensor,
        weight: Tensor,
        rest: list[Any],
        numbers: tuple[float, ...] = (),
        out: Tensor | None = None,
    ) -> Tensor:
        """`rest` are the epilogue's tensors and the grouping's."""
        if out is None:
            shape = (self.pairs, self.sizes[1 - which])
            out = torch.empty(shape, dtype=self.dtype, device=self.device)
        tensors: list[Any] = [a, weight, out, *rest]
        if self.request.coded[which]:
            tensors = in_kernel_order(a, weight, tensors[2:])
        self.launchers[which](tensors, numbers, None)
        return out

    def _out(self, t: Tensors) -> Tensor:
        return self.output.empty() if t.out is None else t.out

    def __call__(
        self,
        t: Tensors,
        numbers: tuple[float, ...],
        scales: Scales,
        perm: Tensor | None,
        summed: bool,
    ) -> Tensor:
        """`perm` is the order of `down`'s columns. Each step's input is freed before the next."""
        places, tokens, weights, tables = t.topk_ids, None, t.topk_weights, (t.topk_ids,) * 2
        if self.sorts:
            places, tokens, weights, tables = self.mover.sort(t.topk_ids, t.expert_map, weights)
        aux: list[Tensor] = []
        if (bias := t.gate_up_bias) is not None:
            gated = self.request.epilogue.num_accs
            aux += (
                (bias[:, ::2], bias[:, 1::2]) if self.request.interleaved else bias.chunk(gated, 1)
            )
        aux += [] if t.hidden_smooth is None else [t.hidden_smooth]
        rows = self._first_input(t, scales[FIRST])
        rows = self._multiply(FIRST, rows, t.gate_up, [*aux, tables[FIRST], tokens], numbers)
        rows = rows if perm is None else rows.index_select(1, perm)
        rows = self._quantized(SECOND, rows, scales[SECOND])
        aux = [] if t.down_bias is None else [t.down_bias]
        aux += [] if self.request.weight_on_input else [weights]
        rest = [*aux, tables[SECOND], None]
        if self.merges[SECOND]:
            return self._multiply(SECOND, rows, t.down, rest, out=self._out(t))
        rows = self._multiply(SECOND, rows, t.down, rest)
        if not (summed or self.sorts):
            return rows.unflatten(0, t.topk_ids.shape)
        return self.mover.combine(rows, places, self._out(t))


prepare = lru_cache(maxsize=4096)(Prepared)
