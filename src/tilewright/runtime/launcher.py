"""A planned product, compiled and ready to run on one device."""

import threading
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from tilewright.planning.plan import Launch
from tilewright.runtime.counters import counters_for
from tilewright.runtime.devices import veto_hopper

NO_WORKSPACE = (None, None)


class StalePlanError(RuntimeError):
    """The plan's family has just been vetoed. Nothing has been written, so plan again."""


class _Thread(threading.local):
    has_context = False


_thread = _Thread()


def current_stream(device: int | None) -> int:
    """That of the current device, whose index is given, or 0 in the interpreter."""
    if device is None:
        return 0
    if not _thread.has_context:  # A new thread has none, and the driver's calls need one.
        torch.cuda.set_device(device)
        _thread.has_context = True
    return torch._C._cuda_getCurrentRawStream(device)


def kernel_for(launch: Launch, device: int | None) -> Callable[..., None]:
    """Without a device it is only compiled. This is where Triton is first imported."""
    if launch.tiling.pipeline == "hopper":
        from tilewright.runtime.hopper import HopperKernel

        return HopperKernel(launch, device)
    from tilewright.runtime.portable import PortableKernel

    return PortableKernel(launch, device)


class Launcher:
    def __init__(self, launch: Launch, device: torch.device) -> None:
        self.device, self.index = device, device.index if device.type == "cuda" else None
        self.counters, self.workspace_bytes = launch.counters, launch.workspace_bytes
        try:
            with torch.cuda.device(-1 if self.index is None else self.index):
                self.kernel = kernel_for(launch, self.index)
        except Exception as error:
            if launch.tiling.pipeline != "hopper":
                raise
            veto_hopper(f"it did not compile ({error!r})")
            raise StalePlanError from error

    def __call__(
        self, tensors: Sequence[Tensor], numbers: tuple[float, ...], workspace: Tensor | None
    ) -> None:
        """`tensors` are in the order that `Product` gives."""
        if self.index is not None and self.index != torch._C._cuda_getDevice():
            with torch.cuda.device(self.index):
                return self(tensors, numbers, workspace)
        stream = current_stream(self.index)
        if not self.counters:
            return self.kernel(tensors, numbers, NO_WORKSPACE, stream)
        if workspace is None:
            workspace = torch.empty(self.workspace_bytes, dtype=torch.uint8, device=self.device)
        partials = workspace.view(-1)[: self.workspace_bytes].view(torch.float32)
        counters = counters_for(self.counters, self.device, stream)
        return self.kernel(tensors, numbers, (partials, counters), stream)
