"""Allocations that cost the host little."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

# Inductor's way to allocate on the current GPU. It skips the dispatcher, which is most of the cost.
empty_on_gpu = torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]


def bare_allocator() -> tuple[Callable[[int, int], int], Callable[[int], None]]:
    """To take bytes for a stream of the current GPU, and to free that address, with no tensor."""
    c: Any = torch._C
    return c._cuda_cudaCachingAllocator_raw_alloc, c._cuda_cudaCachingAllocator_raw_delete


def scratch(floats: int, gpu: int | None) -> Tensor:
    """For partial results, on a `gpu` that is current, or else for the interpreter."""
    if gpu is None:
        return torch.empty(floats, dtype=torch.float32, device="cpu")
    return empty_on_gpu((floats,), (1,), torch.float32)
