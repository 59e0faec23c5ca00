"""Launches the kernels beside the grouped GEMM."""

from typing import Any

import triton.language as tl

from tilewright.core.layouts import Layout, matrix_of
from tilewright.device.arguments import FLOATS, INTEGERS, pointer_to, strides_of
from tilewright.device.groups import LINE
from tilewright.ops.gemm.launch.portable import _precision
from tilewright.ops.gemm.plan.launches import Launch
from tilewright.ops.gemm.plan.problem import GemmProblem
from tilewright.ops.grouped import portable
from tilewright.ops.grouped.plan import gradient_tiling
from tilewright.planning.matrix import cdiv, power_of_two
from tilewright.planning.schedules import Grid
from tilewright.planning.targets import Target
from tilewright.runtime.triton.compiler import Pointer, hinted
from tilewright.runtime.triton.program import Program

BAND = 16  # tile rows of a gradient that take their turns together, so that operands stay in L2
SUMMED_ROWS, SUMMED_COLS = 32, 128  # that a program of a bias's gradient loads at a time


def table_size(launch: Launch) -> int:
    return (1 + launch.grid.tiles_m) * LINE.value


def lister(launch: Launch, offsets: Layout, clears: bool, gpu: int | None) -> Program:
    problem, target = launch.problem, launch.target
    height = launch.tiling.tile(problem.epilogue.num_accs).m
    out = Pointer(problem.out.dtype) if clears else None
    stand_ins = (Pointer(offsets.dtype, aligned=False), INTEGERS, out)
    sizes = (problem.batch, offsets.strides[0], height, problem.m, hinted(problem.n, 8))
    kept = (*sizes, tl.constexpr(max(power_of_two(problem.batch), 64)))
    grid = min(cdiv(problem.m, 16), target.sms)
    return Program(portable.tilewright_list_groups, stand_ins, kept, grid, target, gpu, num_warps=4)


def _source(layout: Layout, gathers: bool) -> tuple[Any, portable.Side]:
    matrix = matrix_of(layout)
    side = portable.Side(hinted(layout.shape[1], 8), strides_of(matrix))
    return (pointer_to(matrix), INTEGERS if gathers else None), side


def weight_gradient(
    problem: GemmProblem,
    layouts: tuple[Layout, Layout],
    gathers: tuple[bool, bool],
    target: Target,
    gpu: int | None,
) -> Program:
    tile, warps, stages = gradient_tiling(problem, target)
    if any(gathers) and target.backend == "cuda":
        stages = 2 * stages - 1  # Triton shares them between the list's loads and the rows'.
    sources, sides = zip(*map(_source, layouts, gathers), strict=True)
    grid = Grid(problem.batch, cdiv(problem.m, tile.m), cdiv(problem.n, tile.n), 0, BAND)
    return Program(
        portable.tilewright_weight_gradient,
        (*sources, INTEGERS, Pointer(problem.out.dtype)),
        (*sides, grid, *map(tl.constexpr, (*tile, _precision(problem, target)))),
        grid.tiles,
        target,
        gpu,
        num_warps=warps,
        num_stages=stages,
    )


def bias_gradient(
    rows: Layout, gathers: bool, weighs: bool, out: Layout, target: Target, gpu: int | None
) -> Program:
    source, side = _source(rows, gathers)
    return Program(
        portable.tilewright_bias_gradient,
        (source, FLOATS if weighs else None, INTEGERS, Pointer(out.dtype)),
        (side, tl.constexpr(SUMMED_ROWS), tl.constexpr(SUMMED_COLS)),
        out.shape[0] * cdiv(out.shape[1], SUMMED_COLS),
        target,
        gpu,
        num_warps=4,
    )
