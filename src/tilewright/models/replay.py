"""A function of tensors that never move, replayed from a CUDA graph."""

from collections.abc import Callable

import torch
from torch import Tensor


class Replay:
    """Each call runs `function` once. The next call may overwrite the result.

    The first runs it eagerly, since compiling cannot be captured, and the second captures it.
    """

    def __init__(self, device: torch.device) -> None:
        self.device, self.compiled = device, False
        self.captured: tuple[torch.cuda.CUDAGraph, Tensor] | None = None

    def __call__(self, function: Callable[[], Tensor]) -> Tensor:
        if self.device.type != "cuda" or not self.compiled:
            result, self.compiled = function(), True
            return result
        with torch.cuda.device(self.device):
            if self.captured is None:
                graph = torch.cuda.CUDAGraph()
                with torch.cuda.graph(graph, stream=torch.cuda.Stream()):
                    result = function()
                self.captured = graph, result
            graph, result = self.captured
            graph.replay()
        return result
