"""A mixture of experts, checked and planned."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from tilewright.core.layouts import Layout
from tilewright.core.op import Op
from tilewright.formats.quantized import Quantized
from tilewright.ops.gemm.launch.launcher import Launcher, at_hand
from tilewright.ops.gemm.operands import in_kernel_order
from tilewright.ops.moe import reference
from tilewright.ops.moe.checks import MoeKey, Scales, Tensors, check
from tilewright.ops.moe.plan import FIRST, MAX_TOKENS, SECOND, Layer
from tilewright.ops.quantize.api import quantize_checked
from tilewright.ops.quantize.op import Quantize, static_scales

BY_TOKEN = ("x", "topk_weights", "topk_ids", "out")


def turns(t: Tensors, most: int) -> list[Tensors]:
    """With at `most` so many tokens each."""
    names = [x for x in BY_TOKEN if getattr(t, x) is not None]
    pieces = zip(*(getattr(t, name).split(most) for name in names), strict=True)
    return [t._replace(**dict(zip(names, piece, strict=True))) for piece in pieces]


class Moe(Op):
    """It is run on `Tensors`, the activation's numbers, and `Scales`."""

    def prepare(self, *fields: Any) -> None:
        self.key = key = MoeKey(*fields)
        layouts = Tensors._make(map(Layout.of, key.tensors))
        check(layouts, key)
        self.device = layouts.x.device
        if layouts.x.shape[0] > MAX_TOKENS:  # Then it never runs, and plans the first of the turns.
            whole = {name: x for name in BY_TOKEN if (x := getattr(layouts, name))}
            first = {name: x._replace(shape=(MAX_TOKENS, x.shape[1])) for name, x in whole.items()}
            layouts = layouts._replace(**first)
        layer = Layer(layouts, key, self.target, self.modes.invariant, at_hand(self.gpu))
        self.layer, self.plan = layer, layer.plan
        # What the two GEMMs make. The first's input is also spread to the second's shape.
        shapes = ((layer.pairs, size) for size in layer.sizes[::-1])
        self.results = [Layout.contiguous(shape, layer.dtype, self.device) for shape in shapes]

    def _out(self, t: Tensors) -> Tensor:
        return self.layer.output.empty() if t.out is None else t.out

    def reference(self, t: Tensors, numbers: tuple[float, ...], scales: Scales) -> Tensor:
        def rounded(which: int, rows: Tensor) -> Tensor:
            format, block = self.layer.format, self.layer.blocks[which]
            if format and block:
                return quantize_checked(rows, format, block, True, scales[which])
            return rows if which == FIRST and self.key.of_x else rows.to(self.layer.dtype)

        values = t._replace(x=t.x.dequantize(torch.float32)) if self.key.of_x else t
        each = turns(values, 1) if self.modes.invariant else [values]
        how = (self.key, numbers, rounded, self.layer.dtype)
        results = [reference.experts(turn, *how) for turn in each]
        return self._out(t).copy_(torch.cat(results))

    def compile(self) -> Callable[..., Tensor]:
        layer, x = self.layer, self.layer.layouts.x
        if not x.shape[0]:
            return lambda t, *_: self._out(t)
        from tilewright.ops.moe.launch import Mover

        self.launchers = [Launcher(launch, self.gpu) for launch, _ in layer.chosen]
        self.dense = [launch.problem.dense for launch, _ in layer.chosen]
        self.mover = Mover(layer, self.gpu)
        if layer.spreads:
            shape = (*layer.layouts.topk_ids.shape, x.shape[1])
            x = x._replace(shape=shape, strides=(x.strides[0], 0, x.strides[1]))
        self.quantizers = [
            self._quantizer(FIRST, x, self.mover.stand_in if layer.spreads else None),
            self._quantizer(SECOND, self.results[FIRST], None),
        ]
        return self.launch

    def _quantizer(self, which: int, source: Layout, factors: Any) -> tuple[Quantize, Any] | None:
        format, static = self.key.input_dtype, torch.float32 if self.key.static[which] else None
        if not (format and self.layer.blocks[which]) or self.layer.merges[which]:
            return None
        op = Quantize(self.modes, source, format, self.layer.blocks[which], True, static)
        return op, op.compile(factors)

    def quantized(self, which: int, t: Tensor, scale: Any, stream: int, factors: Any = None) -> Any:
        if not (quantizer := self.quantizers[which]):
            return t
        op, launch = quantizer
        if scale is not None:
            scale = static_scales(scale, op.scale.shape, t, op.like.format)
        return launch(t, scale, stream, factors)

    def _first_input(self, t: Tensors, scale: Any, stream: int) -> Any:
        if not self.layer.spreads:
            return self.quantized(FIRST, t.x, scale, stream)
        factors = self.mover.factors(t.input_smooth, t.topk_weights, t.topk_ids, t.expert_map)
        if self.key.input_dtype:
            rows = t.x[:, None].expand(-1, t.topk_ids.shape[1], -1)
            return self.quantized(FIRST, rows, scale, stream, factors)
        rows = self.results[SECOND].empty()
        self.mover.spread((t.x, rows, factors), stream)
        return rows

    def _gemm(self, which: int, a: Any, weight: Tensor, rest: list[Any], *call: Any) -> Tensor:
        """`rest` are the result, the epilogue's tensors and the grouping's."""
        tensors = [a, weight, *rest] if self.dense[which] else in_kernel_order(a, weight, rest)
        self.launchers[which](tensors, *call)
        return rest[0]

    def first(self, t: Tensors, rows: Any, order: Any, numbers: Any, stream: int) -> Tensor:
        (_, tokens, _, _, tables), rest = order, [self.results[FIRST].empty()]
        if t.gate_up_bias is not None:
            num_accs = self.key.epilogue.num_accs
            rest += reference.halves(t.gate_up_bias, self.key.interleaved, num_accs)
        rest += [] if t.hidden_smooth is None else [t.hidden_smooth]
        rest += (tables[FIRST], tokens)
        return self._gemm(FIRST, rows, t.gate_up, rest, numbers, None, stream)

    def second(self, t: Tensors, rows: Any, order: Any, stream: int) -> Tensor:
        _, _, weights, _, tables = order
        rest = [self._out(t) if self.layer.merges[SECOND] else self.results[SECOND].empty()]
        rest += [] if t.down_bias is None else [t.down_bias]
        rest += [] if self.key.weight_on_input else [weights]
        return self._gemm(SECOND, rows, t.down, [*rest, tables[SECOND], None], (), None, stream)

    def combined(self, t: Tensors, rows: Tensor, order: Any, stream: int) -> Tensor:
        if self.layer.merges[SECOND]:
            return rows
        if not (self.key.summed or self.layer.sorts):
            return rows.unflatten(0, t.topk_ids.shape)
        self.mover.combine((rows, order[0], out := self._out(t)), stream)
        return out

    def order(self, t: Tensors, stream: int) -> tuple[Any, ...]:
        """Of the pairs, as `Sorted`."""
        if self.layer.sorts:
            return self.mover.sort(t.topk_ids, t.expert_map, t.topk_weights, stream)
        return t.topk_ids, None, t.topk_weights, None, (t.topk_ids, t.topk_ids)

    def launch(self, t: Tensors, numbers: Any, scales: Any, stream: int) -> Tensor:
        """Each step's input is freed before the next."""
        order = self.order(t, stream)
        rows = self.first(t, self._first_input(t, scales[FIRST], stream), order, numbers, stream)
        if isinstance(t.down, Quantized) and t.down.perm is not None:
            rows = rows.index_select(1, t.down.perm)
        rows = self.quantized(SECOND, rows, scales[SECOND], stream)
        rows = self.second(t, rows, order, stream)
        return self.combined(t, rows, order, stream)
