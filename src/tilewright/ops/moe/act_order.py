"""Experts whose matrices each store their columns in an order of their own: GPTQ's act-order.

Each pair of a token and an expert counts as a token, whose row is gathered in that expert's order.
Gate and up may differ in it, so they are two grouped GEMMs. Nothing waits for the device.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewright.core.modes import mode
from tilewright.core.operands import uses_tf32
from tilewright.ops.moe.checks import Tensors, tensor_keys
from tilewright.ops.moe.op import Moe
from tilewright.ops.moe.plan import FIRST, MAX_TOKENS, SECOND
from tilewright.pointwise.expression import Epilogue

MOST_GATHERED = 2**25  # elements at a time, each of which takes an index of eight bytes
Activation = Callable[[Tensor], Tensor]  # of the first GEMMs' results, side by side


class Stack(NamedTuple):
    weight: Tensor  # `[E, N, K]`, as it is stored
    orders: Tensor  # `[E, K]`: the input that each stored column meets


class Experts(NamedTuple):
    first: Sequence[Stack]  # gate and up, laid out alike, or up alone
    down: Stack
    input_dtype: str | None


class ActOrder(Moe):
    """Its tokens are the pairs, and its first weight stands for each of the first stacks."""

    def launch(self, t: Tensors, inputs: Any, how: Any, stream: int) -> Tensor:
        (experts, activation, known), order = how, self.order(t, stream)
        if self.layer.sorts:  # Rows past the last live one hold anything.
            known = known[order[1].clamp(0, len(known) - 1)]
        sums = []
        for rows, (weight, _) in zip(inputs, experts.first, strict=True):
            rows = self.quantized(FIRST, rows, None, stream)
            sums.append(self.first(t._replace(gate_up=weight), rows, order, (), stream))
        rows = activation(torch.cat(sums, 1)).gather(1, experts.down.orders[known])
        rows = self.second(t, self.quantized(SECOND, rows, None, stream), order, stream)
        return self.combined(t, rows, order, stream)


def _pairs(
    experts: Experts, activation: Activation, x: Tensor, weights: Tensor, ids: Tensor
) -> Tensor:
    """`[pairs, H]`, weighted. `weights` and `ids` are `[pairs, 1]`."""
    down, first = experts.down.weight, experts.first
    known = ids.view(len(x), -1).clamp(0, len(down) - 1)
    spread = x[:, None].expand(-1, known.shape[1], -1)
    inputs = [spread.gather(2, stack.orders[known]).flatten(0, 1) for stack in first]
    t = Tensors(inputs[0], first[0].weight, down, weights, ids)
    options = ((False, False), uses_tf32(x.dtype), True, Epilogue(), experts.input_dtype)
    op = ActOrder.of(mode.now, *tensor_keys(t), *options)
    return op.run(t, inputs, (experts, activation, known.flatten()))


def run(
    experts: Experts, activation: Activation, x: Tensor, topk_weights: Tensor, topk_ids: Tensor
) -> Tensor:
    """As `fused_moe`, on the kernels, for at least one token."""
    top_k, widest = topk_ids.shape[1], max(experts.down.weight.shape[1:])
    most = max(min(MOST_GATHERED // widest, MAX_TOKENS) // top_k, 1)
    results = []
    for rows, *routing in zip(*(t.split(most) for t in (x, topk_weights, topk_ids)), strict=True):
        columns = (t.flatten().contiguous()[:, None] for t in routing)
        pairs = _pairs(experts, activation, rows, *columns)
        results.append(pairs.view(len(rows), top_k, -1).sum(1))
    return torch.cat(results) if results[1:] else results[0]
