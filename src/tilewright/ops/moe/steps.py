"""The steps between the products of experts that train, each with its meaning in plain PyTorch.

Their arguments have been checked. Sorted rows past the last expert's hold anything.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from tilewright.core.layouts import Key, Layout
from tilewright.core.op import Op
from tilewright.ops.moe import reference
from tilewright.ops.moe.derivatives import derived
from tilewright.pointwise.expression import Expression


class Order(NamedTuple):
    places: Tensor  # for each pair its sorted row, or -1
    tokens: Tensor  # for each sorted row, the input's
    weights: Tensor  # likewise, in float32
    pairs: Tensor  # likewise
    ends: Tensor  # of each expert's rows


class Sort(Op):
    """It is run on the ids, the map and the weights. `repeats` pairs in a run share an input."""

    def prepare(
        self, ids: Key, table: Key | None, weights: Key, experts: int, repeats: int
    ) -> None:
        self.layouts, self.device = [Layout.of(key) for key in (ids, table, weights)], ids[3]
        self.experts, self.repeats = experts, repeats

    def reference(self, ids: Tensor, expert_map: Tensor | None, weights: Tensor) -> Order:
        chosen = reference.local_ids(ids, expert_map).flatten()
        live = (chosen >= 0) & (chosen < self.experts)
        chosen = chosen.where(live, self.experts)
        pairs = chosen.argsort(stable=True)
        ends = chosen.bincount(minlength=self.experts)[: self.experts].cumsum(0)
        places, tokens = pairs.argsort().where(live, -1), pairs // self.repeats
        weights = weights.flatten()[pairs].float()
        return Order(places.int(), tokens.int(), weights, pairs.int(), ends.int())

    def compile(self) -> Callable[..., Order]:
        from tilewright.ops.moe.launch import Sorter

        ends = [(None, self.experts)]
        sizes = (self.experts, self.repeats, ends)
        self.sorter = Sorter(self.layouts, *sizes, self.target, self.gpu, lists_pairs=True)

        def launch(*arguments: Any) -> Order:
            places, tokens, weights, pairs, (ends,) = self.sorter.sort(*arguments)
            return Order(places, tokens, weights, cast(Tensor, pairs), ends)

        return launch


class Combine(Op):
    """It adds up each run of `top_k` pairs. It is run on their places, and rows that it spends."""

    def prepare(self, rows: Key, top_k: int) -> None:
        (pairs, width), _, dtype, self.device, _ = rows
        self.out, self.top_k = Layout.contiguous((pairs // top_k, width), dtype, self.device), top_k

    def reference(self, places: Tensor, rows: Tensor) -> Tensor:
        each = rows[places].where(places[:, None] >= 0, 0).unflatten(0, (-1, self.top_k))
        return self.out.empty().copy_(each.sum(1, dtype=torch.float32))

    def compile(self) -> Callable[..., Tensor]:
        from tilewright.ops.moe.launch import sorted_combiner

        self.program = sorted_combiner(self.out, self.top_k, self.target, self.gpu)

        def launch(places: Tensor, rows: Tensor, stream: int) -> Tensor:
            self.program((rows, places, out := self.out.empty()), stream)
            return out

        return launch


class Hidden(NamedTuple):
    """What makes the hidden values: tensors, or their keys or layouts."""

    sums: Any
    pairs: Any  # and the next, as in `Order`
    ends: Any
    experts: Any  # of each pair, if a later tensor has a row for each expert
    smooth: Any


def _by_row(t: Hidden, table: Tensor) -> Tensor:
    """The row of `table` for each sorted row's expert."""
    return table[t.experts[t.pairs].clamp(0, len(table) - 1)].float()


class Activate(Op):
    """It is run on `Hidden` and the activation's numbers."""

    def prepare(self, keys: Hidden, activation: Expression, interleaved: bool) -> None:
        self.layouts, self.device = Hidden._make(map(Layout.of, keys)), keys.sums[3]
        self.activation, self.interleaved = activation, interleaved
        (pairs, width), _, dtype, *_ = keys.sums
        self.out = Layout.contiguous((pairs, width // activation.inputs), dtype, self.device)

    def reference(self, t: Hidden, numbers: tuple[float, ...]) -> Tensor:
        halves = reference.halves(t.sums, self.interleaved, self.activation.inputs)
        hidden = self.activation.evaluate(halves, numbers)
        return self.out.empty().copy_(hidden if t.smooth is None else hidden * _by_row(t, t.smooth))

    def compile(self) -> Callable[..., Tensor]:
        from tilewright.ops.moe.launch import activator

        how = (self.activation, self.interleaved, self.target, self.gpu)
        self.program = activator(self.layouts, *how)

        def launch(t: Hidden, numbers: tuple[float, ...], stream: int) -> Tensor:
            self.program((*t, numbers, out := self.out.empty()), stream)
            return out

        return launch


class ActivateBackward(Op):
    """It is run on `Hidden`, the numbers and the kernel's `Upstream`, and gives its `Gradients`."""

    def prepare(self, keys: Hidden, upstream: tuple[Any, ...], *rest: Any) -> None:
        activation, self.interleaved, weighted = rest
        self.layouts, self.device = Hidden._make(map(Layout.of, keys)), keys.sums[3]
        self.upstream, self.derived = [Layout.of(key) for key in upstream], derived(activation)
        of_weights = Layout.contiguous(keys.pairs[0], torch.float32, self.device)
        self.outs: Any = (self.layouts.sums, self.upstream[0] if weighted else None, of_weights)

    def reference(self, t: Hidden, numbers: tuple[float, ...], given: tuple[Any, ...]) -> Any:
        (grad, places, weights, of_result, bias), (value, slopes, constants) = given, self.derived
        of_sums, weighted, of_weights = (out and out.empty() for out in self.outs)
        halves, of_halves = (
            reference.halves(sums, self.interleaved, len(slopes)) for sums in (t.sums, of_sums)
        )
        numbers, weights = numbers + constants, 1 if weights is None else weights[:, None]
        factors = 1 if t.smooth is None else _by_row(t, t.smooth)
        hidden = value.evaluate(halves, numbers) * factors
        for half, slope in zip(of_halves, slopes, strict=True):
            half.copy_(grad.float() * weights * factors * slope.evaluate(halves, numbers))
        dots, live = (hidden * grad).sum(1)[places], places >= 0
        if bias is not None:
            by_pair = of_result.repeat_interleave(len(dots) // len(of_result), 0).float()
            dots += (by_pair * bias[t.experts.where(live, 0)]).sum(1)
        if weighted is not None:
            weighted.copy_(hidden * weights)
        return of_sums, weighted, of_weights.copy_(dots.where(live, 0))

    def compile(self) -> Callable[..., Any]:
        from tilewright.ops.moe.launch import Gradients, Upstream, backward_activator

        how = (self.derived, self.interleaved, self.target, self.gpu)
        self.program = backward_activator(self.layouts, self.upstream, self.outs, *how)

        def launch(t: Hidden, numbers: tuple[float, ...], given: Any, stream: int) -> Any:
            outs = Gradients._make(out and out.empty() for out in self.outs)
            self.program((*t, numbers + self.derived.constants, Upstream(*given), outs), stream)
            return outs

        return launch
