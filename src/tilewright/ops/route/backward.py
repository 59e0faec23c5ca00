"""What the backward passes of routing and of experts have in common."""

from collections.abc import Sequence
from typing import Any

import torch


def refuse_second_derivative(operation: str) -> None:
    """In a backward pass, gradients are tracked only for `create_graph`."""
    if torch.is_grad_enabled():
        came = f"create_graph is True, and {operation} has no second derivative"
        raise ValueError(f"{came}: want create_graph=False")


def no_gradients(needs: Sequence[Any]) -> list[Any]:
    """For these arguments of a custom op. A list of tensors takes a list."""
    return [[None] * len(one) if isinstance(one, list) else None for one in needs]
