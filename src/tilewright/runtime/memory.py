"""Allocations that cost the host little."""

import torch
from torch import Tensor

# Inductor's way to allocate on the current GPU. It skips the dispatcher, which is most of the cost.
empty_on_gpu = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]


def scratch(floats: int, gpu: int | None) -> Tensor:
    """For partial results, on a `gpu` that is current, or else for the interpreter."""
    if gpu is None:
        return torch.empty(floats, dtype=torch.float32, device="cpu")
    return empty_on_gpu((floats,), (1,), torch.float32)
