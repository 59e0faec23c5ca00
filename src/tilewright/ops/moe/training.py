"""Experts that train: a forward pass that keeps the pre-activations, and the backward pass."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewright.core.layouts import bare_key
from tilewright.core.modes import mode, within
from tilewright.core.operands import keys_of
from tilewright.formats.numbers import FORMATS
from tilewright.formats.quantized import Quantized
from tilewright.ops.grouped import products
from tilewright.ops.grouped.checks import Options
from tilewright.ops.grouped.reference import Rows
from tilewright.ops.moe.checks import Scales, Tensors
from tilewright.ops.moe.reference import local_ids
from tilewright.ops.moe.steps import Activate, ActivateBackward, Combine, Hidden, Order, Sort
from tilewright.ops.quantize.api import quantize_checked
from tilewright.pointwise.activations import TIMES
from tilewright.pointwise.expression import Epilogue, Expression

TRAINED = ("x", "gate_up", "down", "topk_weights", "gate_up_bias", "down_bias")


class Recipe(NamedTuple):
    """The last fields of a `MoeKey`."""

    epilogue: Epilogue
    input_dtype: str | None
    weight_on_input: bool
    interleaved: bool

    @property
    def activation(self) -> Expression:
        found = self.epilogue.gate or self.epilogue.function
        assert found
        return found


def _keys(tensors: Sequence[Tensor | None]) -> list[Any]:
    return [None if t is None else bare_key(t) for t in tensors]


def _values(x: Tensor) -> Tensor:
    return x.dequantize() if isinstance(x, Quantized) else x


def _combined(rows: Tensor, order: Order, top_k: int) -> Tensor:
    return Combine.of(mode.now, bare_key(rows), top_k).run(order.places, rows)


class Routed:
    """A call's pairs, sorted. If it `spreads`, each has an input of its own, with its factors."""

    def __init__(self, t: Tensors, how: Recipe, order: Order | None = None) -> None:
        self.t, self.x, self.top_k = t, _values(t.x), t.topk_ids.shape[1]
        self.spreads = how.weight_on_input or t.input_smooth is not None
        routing = (t.topk_ids, t.expert_map, t.topk_weights)
        sizes = (len(t.down), 1 if self.spreads else self.top_k)
        self.order: Order = order or Sort.of(mode.now, *_keys(routing), *sizes).run(*routing)
        self.before = t.topk_weights[..., None].float() if how.weight_on_input else None
        self.after = None if how.weight_on_input else self.order.weights

    def experts(self) -> Tensor:
        """`[T, top_k]`, with anything for a pair that has none."""
        return local_ids(self.t.topk_ids, self.t.expert_map)

    def smoothed(self, rows: Tensor) -> Tensor:
        """`[T, top_k, H]` in float32."""
        if (smooth := self.t.input_smooth) is None:
            return rows.float().expand(-1, self.top_k, -1)
        return rows.float() * smooth[self.experts().clamp(0, len(smooth) - 1)]

    def inputs(self, dtype: torch.dtype) -> Rows:
        """`dtype` is for those that are spread."""
        if not self.spreads:
            return Rows(self.x, self.order.tokens)
        rows = self.smoothed(self.x[:, None])
        rows = rows if self.before is None else rows * self.before
        return Rows(rows.to(dtype).flatten(0, 1), self.order.tokens)

    def hidden(self, sums: Tensor, by_expert: bool = False) -> Hidden:
        smooth = self.t.hidden_smooth
        experts = self.experts().contiguous().view(-1) if by_expert or smooth is not None else None
        return Hidden(sums, self.order.pairs, self.order.ends, experts, smooth)


def _operands(
    rows: Rows, weight: Tensor, how: Recipe, scale: Any, dtype: torch.dtype
) -> tuple[Rows, Tensor]:
    """With the rows quantized to match the weight, if the call asks for that."""
    if how.input_dtype is None or not (quant := keys_of("weight", weight)[1]):
        return rows, weight
    x, weight = products.in_stored_order(rows.matrix, weight)
    block = quant.input_block(scale is not None)
    codes = quantize_checked(x, FORMATS[how.input_dtype], block, True, scale)
    return Rows(Quantized.of(codes.parts, dtype), rows.tokens), weight


def results_like(t: Tensors) -> tuple[Tensor, ...]:
    """The result, and what is kept for `backward`: the pre-activations and the `Order`."""
    empty, pairs = partial(torch.empty, device=t.x.device), t.topk_ids.numel()
    y, sums = (empty(shape, dtype=t.x.dtype) for shape in (t.x.shape, (pairs, t.gate_up.shape[1])))
    sizes = (pairs, pairs, pairs, t.down.shape[0])
    places, tokens, listed, ends = (empty(size, dtype=torch.int32) for size in sizes)
    return y, sums, *Order(places, tokens, empty(pairs, dtype=torch.float32), listed, ends)


def forward(
    t: Tensors, how: Recipe, numbers: tuple[float, ...], scales: Scales
) -> tuple[Tensor, ...]:
    """For checked arguments. Each step's input is freed before the next."""
    if not len(t.x):
        return results_like(t)
    routed, dtype = Routed(t, how), t.x.dtype
    order, rows = routed.order, routed.inputs(torch.float32 if how.input_dtype else dtype)
    rows, weight = _operands(rows, t.gate_up, how, scales[0], dtype)
    first = Options(Epilogue(t.gate_up_bias is not None))
    hidden = routed.hidden(products.product(first, rows, weight, order.ends, t.gate_up_bias))
    op = Activate.of(mode.now, Hidden(*_keys(hidden)), how.activation, how.interleaved)
    rows, weight = _operands(Rows(op.run(hidden, numbers)), t.down, how, scales[1], dtype)
    aux = () if routed.after is None else (routed.after[:, None],)
    second = Options(Epilogue(t.down_bias is not None, None, TIMES if aux else None), clears=False)
    results = products.product(second, rows, weight, order.ends, t.down_bias, aux)
    del rows
    return _combined(results, order, routed.top_k), hidden.sums, *order


def _through(grad: Rows, weight: Tensor, order: Order) -> Tensor:
    """The gradient of a product's sorted input."""
    times = partial(products.product, Options(clears=False), grad, offsets=order.ends)
    return products.input_gradient(times, weight)


def _of_inputs(routed: Routed, of_sums: Tensor) -> dict[str, Tensor]:
    """The gradient of `x`, and of routing weights that were applied to it."""
    order, x = routed.order, routed.x
    rows = _through(Rows(of_sums), routed.t.gate_up, order)
    if not routed.spreads:
        return {"x": _combined(rows, order, routed.top_k)}
    by_pair = routed.smoothed(_combined(rows, order, 1).view(len(x), routed.top_k, -1))
    live = order.places.view(len(x), -1, 1) >= 0
    if routed.before is None:
        return {"x": by_pair.where(live, 0).sum(1)}
    return {
        "x": (by_pair * routed.before).where(live, 0).sum(1),
        "topk_weights": (by_pair * x[:, None]).where(live, 0).sum(2),
    }


def gradients_like(t: Tensors, wanted: Sequence[str]) -> list[Tensor]:
    tensors = (getattr(t, name) for name in wanted)
    return [torch.empty(one.shape, dtype=one.dtype, device=one.device) for one in tensors]


@within(invariant=False, static_weights=False)
def backward(
    t: Tensors,
    kept: Sequence[Tensor],
    grad: Tensor,
    how: Recipe,
    numbers: tuple[float, ...],
    wanted: Sequence[str],
) -> list[Tensor]:
    """The gradients for the `wanted` of `TRAINED`. Quantizing an input counts as the identity."""
    if not len(t.x):
        return [one.zero_() for one in gradients_like(t, wanted)]
    sums, order = kept[0], Order(*kept[1:])
    routed, grad, ends, found = Routed(t, how, order), grad.contiguous(), order.ends, {}
    # A spread input has a row for each pair, but the result has one for each token.
    upstream = Rows(grad, order.tokens // routed.top_k if routed.spreads else order.tokens)
    biased = t.down_bias is not None and routed.after is not None and "topk_weights" in wanted
    hidden = routed.hidden(sums, by_expert=biased)
    given: Any = (_through(upstream, t.down, order), order.places, routed.after)
    given += (grad, t.down_bias) if biased else (None, None)
    keys = (Hidden(*_keys(hidden)), tuple(_keys(given)))
    op = ActivateBackward.of(mode.now, *keys, how.activation, how.interleaved, "down" in wanted)
    of_sums, weighted, of_weights = op.run(hidden, numbers, given)
    del given
    found["topk_weights"] = of_weights.view(t.topk_weights.shape)
    if "down" in wanted:
        found["down"] = products.weight_gradient(upstream, Rows(weighted), ends, t.down.dtype)
    del weighted
    if "down_bias" in wanted:
        found["down_bias"] = products.bias_gradient(upstream, routed.after, ends, t.down_bias.dtype)
    if "x" in wanted or (how.weight_on_input and "topk_weights" in wanted):
        found |= _of_inputs(routed, of_sums)
    if "gate_up" in wanted:
        inputs = routed.inputs(t.x.dtype)
        found["gate_up"] = products.weight_gradient(Rows(of_sums), inputs, ends, t.gate_up.dtype)
    if "gate_up_bias" in wanted:
        dtype = t.gate_up_bias.dtype
        found["gate_up_bias"] = products.bias_gradient(Rows(of_sums), None, ends, dtype)
    return [found[name].to(getattr(t, name).dtype).contiguous() for name in wanted]
