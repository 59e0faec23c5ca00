"""A planned product, compiled and ready to run on one device."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tilewright.ops.gemm.plan.hopper.gemv import Gemv
from tilewright.ops.gemm.plan.launches import Launch
from tilewright.runtime.counters import counters_for
from tilewright.runtime.devices import veto_hopper
from tilewright.runtime.memory import scratch
from tilewright.runtime.streams import on_stream

NO_WORKSPACE = (None, None)


class StalePlanError(RuntimeError):
    """The plan's family has just been vetoed. Nothing has been written, so plan again."""


def kernel_for(launch: Launch, device: int | None) -> Callable[..., None]:
    """Without a device it is only compiled. This is where Triton is first imported."""
    if isinstance(launch.tiling, Gemv):
        from tilewright.ops.gemm.launch.gemv import GemvKernel

        return GemvKernel(launch, device)
    if launch.tiling.family == "hopper":
        from tilewright.ops.gemm.launch.hopper import HopperKernel

        return HopperKernel(launch, device)
    from tilewright.ops.gemm.launch.portable import PortableKernel

    return PortableKernel(launch, device)


def is_compiled(device: torch.device, launch: Launch) -> bool:
    """Whether this process has its kernel."""
    from tilewright.runtime.triton.compiler import NotCompiledError, thread

    thread.only_looks = True
    try:
        kernel_for(launch, device.index)
    except NotCompiledError:
        return False
    finally:
        thread.only_looks = False
    return True


def _root_of(error: BaseException) -> str:
    """Triton wraps it once for each function on the way, with that one's source."""
    while error.__cause__:
        error = error.__cause__
    return f"{type(error).__name__}: {str(error).strip().rpartition(chr(10))[2]}"


def _addresses(tensors: Sequence[Tensor | None]) -> tuple[int | None, ...]:
    """What a kernel takes on a GPU. Of a tensor, Triton would ask the driver where it lies."""
    return tuple([None if t is None else t.data_ptr() for t in tensors])


class Launcher:
    def __init__(self, launch: Launch, device: torch.device) -> None:
        self.index = device.index if device.type == "cuda" else None
        self.counters, self.workspace_bytes = launch.counters, launch.workspace_bytes
        try:
            self.kernel = kernel_for(launch, self.index)
        except Exception as error:
            if launch.tiling.family != "hopper":
                raise
            veto_hopper(f"it did not compile ({_root_of(error)}); please report that")
            raise StalePlanError from error
        if self.index is not None and (refusal := on_stream(self.index, self._refusal)):
            veto_hopper(refusal)
            raise StalePlanError
        # A bound method is quicker to call than an object.
        self.launch: Callable[..., None] = self.kernel.__call__  # type: ignore[operator]

    def _refusal(self, stream: int) -> str:
        return getattr(self.kernel, "refusal", "")

    def __call__(
        self,
        tensors: Sequence[Any],
        numbers: tuple[float, ...],
        workspace: Any,
        stream: int | None = None,
    ) -> None:
        """`tensors` are in the order that `GemmProblem` gives.

        A caller that `on_stream` has called gives its `stream`, and addresses for all tensors.
        """
        if stream is None:
            on_stream(self.index, self._with_tensors, tensors, numbers, workspace)
        elif self.counters:
            counters = counters_for(self.counters, self.index, stream)
            self.launch(tensors, numbers, (workspace, counters.data_ptr()), stream)
        else:
            self.launch(tensors, numbers, NO_WORKSPACE, stream)

    def _with_tensors(
        self,
        tensors: Sequence[Tensor | None],
        numbers: tuple[float, ...],
        workspace: Tensor | None,
        stream: int,
    ) -> None:
        fixup = self._fixup(workspace, stream) if self.counters else NO_WORKSPACE
        if self.index is None:
            self.launch(tensors, numbers, fixup, stream)
        else:
            at = _addresses(fixup) if self.counters else NO_WORKSPACE
            self.launch(_addresses(tensors), numbers, at, stream)

    def _fixup(self, workspace: Tensor | None, stream: int) -> tuple[Tensor, Tensor]:
        if workspace is None:
            partials = scratch(self.workspace_bytes // 4, self.index)
        else:
            partials = workspace.view(-1)[: self.workspace_bytes].view(torch.float32)
        return partials, counters_for(self.counters, self.index, stream)
