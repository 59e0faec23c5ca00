"""A planned GEMM, compiled and ready to run on one device."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch

from tilewright.core.modes import mode
from tilewright.ops.gemm.plan.hopper.gemv import Gemv
from tilewright.ops.gemm.plan.launches import Launch
from tilewright.runtime.counters import counters_for
from tilewright.runtime.devices import HopperVetoError, veto_hopper
from tilewright.runtime.memory import scratch

NO_WORKSPACE: tuple[Any, Any] = (None, None)


def kernel_for(launch: Launch, gpu: int | None) -> Any:
    """Without a GPU it is only compiled. This is where Triton is first imported."""
    if isinstance(launch.tiling, Gemv):
        from tilewright.ops.gemm.launch.gemv import GemvKernel

        return GemvKernel(launch, gpu)
    if launch.tiling.family == "hopper":
        from tilewright.ops.gemm.launch.hopper import HopperKernel

        return HopperKernel(launch, gpu)
    from tilewright.ops.gemm.launch.portable import PortableKernel

    return PortableKernel(launch, gpu)


def _is_compiled(gpu: int | None, launch: Launch) -> bool:
    """Whether this process has its kernel."""
    from tilewright.runtime.triton.compiler import NotCompiledError, thread

    thread.only_looks = True
    try:
        kernel_for(launch, gpu)
    except NotCompiledError:
        return False
    finally:
        thread.only_looks = False
    return True


def at_hand(gpu: int | None) -> Callable[[Launch], bool] | None:
    """For `choose`."""
    return partial(_is_compiled, gpu) if mode.precompiled else None


def _root_of(error: BaseException) -> str:
    """Triton wraps it once for each function on the way, with that one's source."""
    while error.__cause__:
        error = error.__cause__
    return f"{type(error).__name__}: {str(error).strip().rpartition(chr(10))[2]}"


class Launcher:
    """Its `gpu` must be current, both to make it and to call it."""

    def __init__(self, launch: Launch, gpu: int | None) -> None:
        self.gpu, self.counters, self.workspace_bytes = gpu, launch.counters, launch.workspace_bytes
        try:
            self.kernel = kernel_for(launch, gpu)
        except Exception as error:
            if launch.tiling.family != "hopper":
                raise
            veto_hopper(f"it did not compile ({_root_of(error)}); please report that")
            raise HopperVetoError from error
        if gpu is not None and (refusal := getattr(self.kernel, "refusal", "")):
            veto_hopper(refusal)
            raise HopperVetoError
        self.launch = self.kernel.__call__  # A bound method is quicker to call than an object.

    def __call__(
        self, tensors: Sequence[Any], numbers: tuple[float, ...], workspace: Any, stream: int
    ) -> None:
        """`tensors` are a list, in the order that `GemmProblem` gives, or a tuple of addresses.

        Those are what a kernel takes on a GPU: of a tensor, Triton would ask the driver.
        """
        fixup = NO_WORKSPACE
        if self.counters:
            if workspace is None:
                workspace = scratch(self.workspace_bytes // 4, self.gpu)
            counters = counters_for(self.counters, self.gpu, stream)
            if self.gpu is None:
                room = workspace.view(-1).view(torch.uint8)[: self.workspace_bytes]
                fixup = room.view(torch.float32), counters
            else:
                at = workspace if type(workspace) is int else workspace.data_ptr()
                fixup = at, counters.data_ptr()
        if self.gpu is not None and type(tensors) is list:
            tensors = tuple([None if t is None else t.data_ptr() for t in tensors])
        self.launch(tensors, numbers, fixup, stream)
