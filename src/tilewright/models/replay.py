"""A function of tensors that never move, replayed from a CUDA graph."""

from collections.abc import Callable

import torch
from torch import Tensor

from tilewright.nn.ranks import Ranks


class Replay:
    """Each call runs `function` once. The next call may overwrite the result.

    The first runs it eagerly, since compiling cannot be captured, and the second captures it.
    """

    def __init__(self, device: torch.device, ranks: Ranks | None = None) -> None:
        """`ranks` are those that the function exchanges results with."""
        self.device, self.compiled = device, False
        self.captures = device.type == "cuda" and (ranks is None or ranks.can_be_captured)
        # NCCL has a thread that asks after earlier work, which must not end the capture.
        self.mode = "global" if ranks is None else "thread_local"
        self.captured: tuple[torch.cuda.CUDAGraph, Tensor] | None = None

    def __call__(self, function: Callable[[], Tensor]) -> Tensor:
        if not self.captures or not self.compiled:
            result, self.compiled = function(), True
            return result
        with torch.cuda.device(self.device):
            if self.captured is None:
                graph = torch.cuda.CUDAGraph()
                with torch.cuda.graph(
                    graph, stream=torch.cuda.Stream(), capture_error_mode=self.mode
                ):
                    result = function()
                self.captured = graph, result
            graph, result = self.captured
            graph.replay()
        return result
