"""The arguments that both families' GEMM kernels take."""

from typing import Any

import torch

from tilewright.device.arguments import WORKSPACE, pointer_to, strides_of
from tilewright.device.epilogue import Result
from tilewright.device.groups import Groups
from tilewright.ops.gemm.plan.launches import Launch
from tilewright.ops.gemm.plan.problem import GemmProblem
from tilewright.planning.matrix import VECTOR_BYTES, Matrix
from tilewright.runtime.triton.compiler import Pointer, hinted


def size_of(size: int, contiguous: list[Matrix]) -> int:
    """A size, hinted only if some matrices run along it, where it decides how wide loads can be."""
    if not contiguous:
        return size
    return hinted(size, VECTOR_BYTES // min(matrix.dtype.itemsize for matrix in contiguous))


def result_of(problem: GemmProblem) -> Result:
    blocks = [problem.out, *problem.aux]
    along_m = [x for x in (problem.a, *blocks) if x.row_stride == 1 and not x.row_major]
    along_n = [x for x in blocks if x.row_major] + [problem.b] * (not problem.b.row_major)
    return Result(
        size_of(problem.m, along_m),
        size_of(problem.n, along_n),
        strides_of(problem.out),
        tuple(strides_of(matrix, broadcast=None) for matrix in problem.aux),
    )


def group_sizes(problem: GemmProblem) -> tuple[Any, ...]:
    """The fields of `Groups` that follow its two tensors, or nothing without a grouping."""
    if problem.ragged:
        return None, 1
    how = problem.grouping
    return (None if how.sorted else problem.batch, problem.m // how.a_rows) if how else ()


def stand_ins(launch: Launch) -> tuple[Any, ...]:
    """For the output, the epilogue's tensors, its numbers, the workspace and the groups."""
    problem, workspace = launch.problem, WORKSPACE if launch.counters else (None, None)
    aux = tuple(pointer_to(matrix) for matrix in problem.aux)
    numbers, groups = (0.0,) * problem.epilogue.numbers, None
    if how := problem.grouping:
        table = Pointer(how.ids or torch.int32, aligned=how.sorted)
        tokens = Pointer(torch.int32) if how.scattered else None
        groups = Groups(table, tokens, *group_sizes(problem))
    if problem.ragged:
        tokens = Pointer(torch.int32) if problem.ragged.gathers else None
        groups = Groups(Pointer(torch.int32), tokens, *group_sizes(problem))
    return pointer_to(problem.out), aux, numbers, workspace, groups
