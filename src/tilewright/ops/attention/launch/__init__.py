"""Launches the kernels of a call. This is where Triton is first imported."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from tilewright.ops.attention.launch.portable import Kernel
from tilewright.ops.attention.plan.hopper.work import Persistent
from tilewright.ops.attention.plan.launches import launches_of
from tilewright.ops.attention.plan.problem import Problem
from tilewright.planning.targets import Target
from tilewright.runtime.devices import HopperVetoError, veto_hopper


@contextmanager
def hopper_or_veto() -> Iterator[None]:
    """Around the import and the compiling of that family's kernels."""
    try:
        yield
    except Exception as error:
        veto_hopper(f"its attention did not compile ({type(error).__name__}); please report that")
        raise HopperVetoError from error


def kernels_of(problem: Problem, target: Target, gpu: int | None) -> list[Any]:
    """Each takes the call's tensors, its length and a stream."""
    *before, last = launches_of(problem, target)
    if not isinstance(last, Persistent):
        return [Kernel(problem, one, target, gpu) for one in (*before, last) if one]
    with hopper_or_veto():
        from tilewright.ops.attention.launch.hopper import HopperKernels

        hopper = HopperKernels(problem, last, target, gpu)
    append, decode = before
    kernels: list[Any] = [Kernel(problem, decode, target, gpu)] if decode else []
    if append and problem.pairs:
        return [Turning(Kernel(problem.turning, append, target, gpu), kernels, hopper)]
    return [*([Kernel(problem, append, target, gpu)] if append else []), *kernels, hopper]


class Turning:
    """The Hopper kernel does not rotate. So the append does, into a copy of the queries."""

    def __init__(self, append: Kernel, others: list[Any], hopper: Any) -> None:
        self.append, self.others, self.hopper = append, others, hopper

    def __call__(self, tensors: list[Any], length: int, stream: int) -> None:
        turned = tensors[0].new_empty(tensors[0].shape)
        self.append([*tensors[:-2], turned, None], length, stream)
        for kernel in self.others:
            kernel(tensors, length, stream)
        self.hopper([turned, *tensors[1:]], length, stream)
