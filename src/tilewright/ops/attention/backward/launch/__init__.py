"""Launches the kernels of a backward pass."""

from typing import Any

from tilewright.core.layouts import Layout
from tilewright.ops.attention.backward.launch.portable import portable_kernels
from tilewright.ops.attention.backward.plan.tilings import Gradients
from tilewright.ops.attention.launch import hopper_or_veto
from tilewright.ops.attention.plan.problem import Problem
from tilewright.planning.targets import Target


def kernels_of(
    problem: Problem,
    for_hopper: tuple[Layout, ...] | None,
    layouts: Gradients,
    target: Target,
    gpu: int | None,
) -> list[Any]:
    """Each takes the forward pass's tensors, the `Gradients` and a stream."""
    if not for_hopper:
        return portable_kernels(problem, layouts, target, gpu)
    with hopper_or_veto():
        from tilewright.ops.attention.backward.launch.hopper import HopperKernels

        return [HopperKernels(problem, for_hopper, layouts, target, gpu)]
