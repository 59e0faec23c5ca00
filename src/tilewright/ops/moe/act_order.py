"""Experts whose matrices each store their columns in an order of their own: GPTQ's act-order.

Each pair of a token and an expert counts as a token, whose row is gathered in that expert's order.
Gate and up may differ in it, so they are two grouped products. Nothing waits for the device.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from tilewright.core.modes import mode
from tilewright.ops.gemm.launch.launcher import StalePlanError
from tilewright.ops.moe.checks import Recipe, Tensors, request_of
from tilewright.ops.moe.op import prepare
from tilewright.ops.moe.plan import FIRST, MAX_TOKENS, SECOND
from tilewright.pointwise.expression import Epilogue

MOST_GATHERED = 2**25  # elements at a time, each of which takes an index of eight bytes
Activation = Callable[[Tensor], Tensor]  # of the first products' results, side by side


class Stack(NamedTuple):
    weight: Tensor  # `[E, N, K]`, as it is stored
    orders: Tensor  # `[E, K]`: the input that each stored column meets


class Experts(NamedTuple):
    first: Sequence[Stack]  # gate and up, laid out alike, or up alone
    down: Stack
    input_dtype: str | None


def _pairs(
    experts: Experts, activation: Activation, x: Tensor, weights: Tensor, ids: Tensor
) -> Tensor:
    """`[pairs, H]`, weighted. `weights` and `ids` are `[pairs, 1]`."""
    down, first = experts.down.weight, experts.first
    known = ids.view(len(x), -1).clamp(0, len(down) - 1)
    spread = x[:, None].expand(-1, known.shape[1], -1)
    inputs = [spread.gather(2, stack.orders[known]).flatten(0, 1) for stack in first]
    recipe = Recipe(Epilogue(), experts.input_dtype, False, False, mode.invariant)
    t = Tensors(inputs[0], first[0].weight, down, weights, ids)
    call = prepare(request_of(t, recipe, (None, None)))
    places, tokens, tables, known = ids, None, (ids, ids), known.flatten()
    if call.sorts:
        places, tokens, weights, tables = call.mover.sort(ids, None, weights)
        known = known[tokens.clamp(0, len(ids) - 1)]  # Rows past the last live one hold anything.
    sums = [
        call._multiply(FIRST, call._quantized(FIRST, rows, None), w, [tables[FIRST], tokens])
        for rows, (w, _) in zip(inputs, first, strict=True)
    ]
    rows = activation(torch.cat(sums, 1)).gather(1, experts.down.orders[known])
    rows, rest = call._quantized(SECOND, rows, None), [weights, tables[SECOND], None]
    if call.merges[SECOND]:
        return call._multiply(SECOND, rows, down, rest, out=call.output.empty())
    return call.mover.combine(call._multiply(SECOND, rows, down, rest), places, call.output.empty())


def run(
    experts: Experts, activation: Activation, x: Tensor, topk_weights: Tensor, topk_ids: Tensor
) -> Tensor:
    """As `fused_moe`, on the kernels, for at least one token."""
    top_k, widest = topk_ids.shape[1], max(experts.down.weight.shape[1:])
    most = max(min(MOST_GATHERED // widest, MAX_TOKENS) // top_k, 1)
    results = []
    for rows, *routing in zip(*(t.split(most) for t in (x, topk_weights, topk_ids)), strict=True):
        try:
            pairs = _pairs(
                experts, activation, rows, *(t.flatten().contiguous()[:, None] for t in routing)
            )
        except StalePlanError:
            prepare.cache_clear()
            return run(experts, activation, x, topk_weights, topk_ids)
        results.append(pairs.view(len(rows), top_k, -1).sum(1))
    return torch.cat(results) if results[1:] else results[0]
