"""A planned product, compiled and ready to run on one device."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from tilewright.planning.plan import Launch
from tilewright.runtime.counters import counters_for
from tilewright.runtime.devices import veto_hopper
from tilewright.runtime.memory import scratch
from tilewright.runtime.streams import on_stream

NO_WORKSPACE = (None, None)


class StalePlanError(RuntimeError):
    """The plan's family has just been vetoed. Nothing has been written, so plan again."""


def kernel_for(launch: Launch, device: int | None) -> Callable[..., None]:
    """Without a device it is only compiled. This is where Triton is first imported."""
    if launch.tiling.pipeline == "hopper":
        from tilewright.runtime.hopper import HopperKernel

        return HopperKernel(launch, device)
    from tilewright.runtime.portable import PortableKernel

    return PortableKernel(launch, device)


class Launcher:
    def __init__(self, launch: Launch, device: torch.device) -> None:
        self.index = device.index if device.type == "cuda" else None
        self.counters, self.workspace_bytes = launch.counters, launch.workspace_bytes
        try:
            self.kernel = kernel_for(launch, self.index)
        except Exception as error:
            if launch.tiling.pipeline != "hopper":
                raise
            veto_hopper(f"it did not compile ({error!r})")
            raise StalePlanError from error
        # A bound method is quicker to call than an object.
        self.launch: Callable[..., None] = self.kernel.__call__  # type: ignore[operator]

    def __call__(
        self,
        tensors: Sequence[Tensor],
        numbers: tuple[float, ...],
        workspace: Tensor | None,
        stream: int | None = None,
    ) -> None:
        """`tensors` are in the order that `Product` gives. Only `on_stream` gives a `stream`."""
        launch: Callable[..., None] = self._share_tiles if self.counters else self.launch
        given = workspace if self.counters else NO_WORKSPACE
        if stream is None:
            on_stream(self.index, launch, tensors, numbers, given)
        else:
            launch(tensors, numbers, given, stream)

    def _share_tiles(
        self,
        tensors: Sequence[Tensor],
        numbers: tuple[float, ...],
        workspace: Tensor | None,
        stream: int,
    ) -> None:
        if workspace is None:
            partials = scratch(self.workspace_bytes // 4, self.index)
        else:
            partials = workspace.view(-1)[: self.workspace_bytes].view(torch.float32)
        counters = counters_for(self.counters, self.index, stream)
        self.launch(tensors, numbers, (partials, counters), stream)
