"""Experts that make no single stack: those in GPTQ's act-order, and those of differing formats."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tilewright.checkpoints import chunks
from tilewright.core.operands import autocast, unpermuted
from tilewright.formats.quantized import Quantized
from tilewright.models.calibration import Inputs, set_inputs
from tilewright.nn import Linear
from tilewright.ops.moe.api import act_order
from tilewright.runtime.devices import interpreting


def linear_on(weight: Tensor, inputs: Inputs) -> Linear:
    layer = Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
    layer.weight = torch.nn.Parameter(weight, requires_grad=False)
    if isinstance(weight, Quantized):
        set_inputs(layer, inputs)
    return layer


def _bare_parts(layer: Any) -> object:
    """Its codes, if calling it does no more than multiply by them. It runs for every layer."""
    own = vars(layer)
    if type(layer) is not Linear or own["_forward_hooks"] or own["_forward_pre_hooks"]:
        return None
    bare = "forward" not in own and "input_scale" not in own
    return getattr(own["_parameters"].get("weight"), "parts", None) if bare else None


def _stack(layers: Sequence[Any]) -> act_order.Stack:
    """The layers' weights become views of it."""
    weights = [layer.weight for layer in layers]
    whole: Any = chunks.stacked(map(unpermuted, weights), len(weights))
    columns = torch.arange(whole.shape[2], device=whole.device)
    orders = torch.stack([columns if w.perm is None else w.perm.long() for w in weights])
    for e, layer in enumerate(layers):
        parts = whole[e].parts._replace(perm=None if layer.weight.perm is None else orders[e])
        layer.weight = torch.nn.Parameter(Quantized.of(parts, whole.dtype), requires_grad=False)
    return act_order.Stack(whole, orders)


class SeparateExperts(torch.nn.Module):
    """Each matrix is a linear layer, so it has its own `perm` or format, and takes adapters.

    While all are bare and of one format, they lie end to end and run as grouped products.
    Otherwise, and for a gradient, they run one at a time, which waits for the device.

    Args:
        stock: The layer that it replaces, which still supplies the activation.
        experts: For each, its gate if it has one, its up and its down.
    """

    _laid: tuple[list[object], act_order.Experts | None] = ([], None)  # the codes, and their stacks

    def __init__(self, stock: Any, experts: Sequence[Sequence[Linear]]) -> None:
        super().__init__()
        vars(self)["replaced"] = stock  # for `unpatch`, and no submodule
        self.each: Any = torch.nn.ModuleList(map(torch.nn.ModuleList, experts))

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in super().__getstate__().items() if name != "_laid"}

    def _apply(self, *args: Any, **kwargs: Any) -> Any:
        vars(self).pop("_laid", None)  # It would hold the memory that the weights are leaving.
        return super()._apply(*args, **kwargs)

    def _activate(self, sums: Tensor) -> Tensor:
        stock = vars(self)["replaced"]
        return (stock._apply_gate if stock.has_gate else stock.act_fn)(sums)

    def _codes(self) -> list[object]:
        return [_bare_parts(layer) for expert in self.each for layer in expert]

    def stacks(self) -> act_order.Experts | None:
        """They are laid out on the first call, and again once a weight has been replaced."""
        codes, (before, stacks) = self._codes(), self._laid
        if list(map(id, codes)) == list(map(id, before)):
            return stacks
        *first, down = columns = list(zip(*self.each, strict=True))
        stacks = None
        if all(codes) and len({layer.input_dtype for column in columns for layer in column}) == 1:
            groups = ([layer for column in first for layer in column], down)
            if all(len({chunks.kind_of(unpermuted(x.weight)) for x in g}) == 1 for g in groups):
                with torch.inference_mode(down[0].weight.is_inference()), torch.no_grad():
                    laid = [*map(_stack, first)], _stack(down)
                stacks = act_order.Experts(*laid, down[0].input_dtype)
        self._laid = self._codes(), stacks
        return stacks

    @torch._disable_dynamo
    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        x = hidden_states
        trains = torch.is_grad_enabled() and (x.requires_grad or top_k_weights.requires_grad)
        on_kernels = not x.is_cpu or interpreting()
        if len(x) and on_kernels and not trains and (stacks := self.stacks()):
            inputs = (autocast(x), top_k_weights, top_k_index)
            return act_order.run(stacks, self._activate, *inputs).to(x.dtype)
        total = torch.zeros_like(x, dtype=torch.float32)
        for expert in top_k_index.unique().tolist():
            if not 0 <= expert < len(self.each):  # It is another rank's.
                continue
            tokens, slots = torch.where(top_k_index == expert)
            *first, down = self.each[expert]
            rows = x[tokens]
            y = down(self._activate(torch.cat([layer(rows) for layer in first], -1)))
            total[tokens] += y.float() * top_k_weights[tokens, slots, None]
        return total.to(x.dtype)
