"""Experts whose columns are each in an order of their own, as GPTQ's act-order leaves them."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from tilewright.nn import Linear


def linear_on(weight: Tensor, input_dtype: str | None) -> Linear:
    layer = Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
    layer.weight, layer.input_dtype = torch.nn.Parameter(weight, requires_grad=False), input_dtype
    return layer


class SeparateExperts(torch.nn.Module):
    """`fused_moe` takes one order for all experts, so these run one at a time on `linear`.

    Args:
        stock: The layer that it replaces, which still supplies the activation.
        experts: For each, its gate if it has one, its up and its down.
    """

    def __init__(self, stock: Any, experts: Sequence[Sequence[Linear]]) -> None:
        super().__init__()
        self.activation = stock._apply_gate if stock.has_gate else stock.act_fn
        vars(self)["replaced"] = stock  # for `unpatch`, and no submodule
        self.each: Any = torch.nn.ModuleList(map(torch.nn.ModuleList, experts))

    @torch._disable_dynamo
    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        total = torch.zeros_like(hidden_states, dtype=torch.float32)
        for expert in top_k_index.unique().tolist():
            if not 0 <= expert < len(self.each):  # It is another rank's.
                continue
            tokens, slots = torch.where(top_k_index == expert)
            *first, down = self.each[expert]
            x = hidden_states[tokens]
            y = down(self.activation(torch.cat([layer(x) for layer in first], -1)))
            total[tokens] += y.float() * top_k_weights[tokens, slots, None]
        return total.to(hidden_states.dtype)
