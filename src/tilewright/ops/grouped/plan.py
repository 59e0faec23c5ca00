"""A grouped product as the GEMM sees it, and the tiles of its weight's gradient."""

from typing import Any, NamedTuple

from tilewright.core.layouts import Layout, fold, matrix_of
from tilewright.core.operands import QuantKey
from tilewright.ops.gemm.plan.hopper import ragged
from tilewright.ops.gemm.plan.launches import Launch, launch_of
from tilewright.ops.gemm.plan.problem import GemmProblem, Grouping, RaggedK
from tilewright.ops.grouped.checks import GroupedKey
from tilewright.planning.matrix import LINE_BYTES, VECTOR_BYTES, Matrix, QuantLayout, Tile
from tilewright.planning.targets import Target

LONG_GROUPS = 2048  # rows, from which a tile's start and end no longer need another to hide them


def by_group(layout: Layout, step: int = 1, start: int = 0) -> Matrix:
    """`[E, cols]`, or every `step`th column from `start` on, as it broadcasts over the rows."""
    groups, col = layout.strides
    offset = (layout.offset_bytes + start * col * layout.dtype.itemsize) % LINE_BYTES
    return Matrix(layout.dtype, groups, 0, col * step, offset)


def coded_matrices(quant: QuantKey, batch_dims: int) -> tuple[Any, QuantLayout]:
    turned = [x.transposed() if x and quant.transposed else x for x in map(Layout.of, quant.stored)]
    matrices: Any = [x and fold(x, batch_dims) for x in turned]
    return matrices[0], quant.layout(quant.transposed, *matrices[1:])


def problem_of(key: GroupedKey, result: Layout) -> GemmProblem:
    """An empty one launches nothing, and is planned like the smallest real one."""
    x, weight, bias = (Layout.of(one) for one in (key.x, key.weight, key.bias))
    (a, a_quant), (b, b_quant) = (
        coded_matrices(quant, dims) if quant else (fold(layout, dims), None)
        for dims, (layout, quant) in enumerate(zip((x, weight), key.quants, strict=True))
    )
    (m, n), epilogue = (max(size, 1) for size in result.shape), key.options.epilogue
    aux = [by_group(bias, 1, half * n) for half in range(epilogue.num_accs) if bias]
    aux += [matrix_of(Layout.of(one).expanded(result.shape)) for one in key.aux]
    sizes, out = (weight.shape[0], m, n, x.shape[1]), Matrix(result.dtype, 0, n, 1)
    assert a and b
    return GemmProblem(
        *(*sizes, a, b, out, tuple(aux), epilogue, key.tf32, (a_quant, b_quant), x.dtype),
        grouping=Grouping(None, max(x.shape[0], 1), key.gathered is not None, settled=False),
    )


def ragged_launch(
    problem: GemmProblem, gathers: tuple[bool, bool], target: Target
) -> Launch | None:
    """A weight's gradient in the Hopper family, if that takes it. A gathered operand is `a`."""
    batch, m, n, rows, a, b, out = problem[:7]
    if gathers[1]:
        problem = GemmProblem(batch, n, m, rows, b, a, out._replace(row_stride=1, col_stride=n))
    found = ragged.options(problem._replace(ragged=RaggedK(any(gathers))), target)
    return launch_of(min(found, key=lambda x: x.us), target) if found and not all(gathers) else None


class Tiling(NamedTuple):
    """Of a weight's gradient in the portable family. Its K runs along a group's rows."""

    tile: Tile
    warps: int
    stages: int


def gradient_tiling(problem: GemmProblem, target: Target) -> Tiling:
    """`problem.k` counts the rows of all groups."""
    _, m, n, rows, a, b = problem[:6]
    stages = 2 if target.backend == "hip" else 3
    in_vectors = all(
        x.row_stride == 1 and x.alignment_bytes >= VECTOR_BYTES and size % 8 == 0
        for x, size in ((a, m), (b, n))
    )
    if problem.dtype.itemsize == 4 or not in_vectors or min(m, n) <= 64:
        return Tiling(Tile(64, 64, 32), 4, stages)
    if target.arch != 90:
        return Tiling(Tile(128, 128, 32), 4, stages)
    if rows >= LONG_GROUPS * problem.batch and n >= 256:
        return Tiling(Tile(128, 256, 64), 8, 4)
    return Tiling(Tile(128, 128, 64), 4, 3)  # Two fit an SM, so one multiplies while one stores.
