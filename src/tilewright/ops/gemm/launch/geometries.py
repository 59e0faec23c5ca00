"""How TMA sees the tensors of a GEMM."""

from typing import cast

from tilewright.ops.gemm.plan.hopper.configs import Dequant, KernelConfig
from tilewright.ops.gemm.plan.hopper.tilings import Tiling
from tilewright.ops.gemm.plan.problem import GemmProblem
from tilewright.planning.matrix import Matrix, cdiv
from tilewright.runtime.triton.tensor_maps import Geometry


def _batch(problem: GemmProblem, matrix: Matrix) -> tuple[int, int]:
    return (problem.batch, matrix.batch_stride) if matrix.batch_stride else (1, matrix.line_stride)


def _operand(problem: GemmProblem, tiling: Tiling, cfg: KernelConfig, side: str) -> Geometry:
    """Each of the CTAs that share an operand loads a part of each slab's lines.

    The second box is that of the last slice, which the operand's end may cut short.
    """
    config, gated = tiling.config, cfg.gated == side
    matrix, size = (problem.b, problem.n) if cfg.b_side == side else (problem.a, problem.m)
    rows, slices = (
        (config.rows, tiling.cluster.mma_n) if side == "m" else (tiling.width, tiling.cluster.mma_m)
    )
    line, (batch, batch_stride) = matrix.line_stride, _batch(problem, matrix)
    if not matrix.row_major:
        boxes = ((1, config.k // slices, 64),) * 2
        if problem.ragged:  # K is found by a start and a window: see `ragged.py`.
            return Geometry((problem.k + 1, config.k, size), (line, line, 1), boxes)
        return Geometry((batch, problem.k, size), (batch_stride, line, 1), boxes)
    k, words = problem.k * config.row_bytes(side) // (2 * config.k), config.line_bytes(side) // 2
    if cfg.grouped == side and problem.grouping:
        return Geometry((1, problem.grouping.a_rows, k), (line, line, 1), ((1, cfg.strip, 64),) * 2)
    whole = rows // slices
    lines = whole, size * (1 + gated) % whole or whole
    if gated:
        to_up, line = (line, 2 * line) if problem.interleaved else (size * line, line)
        first = 0 if cfg.grouped else 1
        sizes, strides = (batch, size // 8, 2, 8, k), (batch_stride, 8 * line, to_up, line, 1)
        gated_boxes = tuple((1, count // 16, 2, 8, words)[first:] for count in lines)
        return Geometry(sizes[first:], strides[first:], gated_boxes)
    sizes3, strides3 = (batch, size, k), (batch_stride, line, 1)
    return Geometry(sizes3, strides3, tuple((1, count, words) for count in lines))


def _chunks(problem: GemmProblem, matrix: Matrix, cfg: KernelConfig) -> Geometry:
    """MMA-N has two dimensions, an end and a window before it: see `regions.box_of`."""
    mma_m, mma_n = (problem.n, problem.m) if cfg.swap_ab else (problem.m, problem.n)
    line, (batch, batch_stride) = matrix.line_stride, _batch(problem, matrix)
    rows, window = cfg.out_rows, cfg.out_cols
    if cfg.grouped == "m":
        sizes, strides = (mma_m + 1, rows, mma_n // 8 + 1, window), (line, line, 8, 1)
        return Geometry(sizes, strides, ((1, rows, 1, window),), (rows * line + window) * 2)
    if cfg.store == "along_n":
        sizes, strides = (batch, mma_m, mma_n // 8 + 1, window), (batch_stride, line, 8, 1)
        return Geometry(sizes, strides, ((1, rows, 1, window),), window * 2)
    sizes, strides = (batch, mma_n + 1, window, mma_m), (batch_stride, line, line, 1)
    return Geometry(sizes, strides, ((1, 1, window, rows),), window * line * 2)


def _rider(problem: GemmProblem, matrix: Matrix, cfg: KernelConfig) -> Geometry:
    """A line for each unit, which has two halves where gate rows and up rows lie apart."""
    size, units, halves = matrix.dtype.itemsize, cast(Dequant, cfg.dequant).units, cfg.weight_halves
    words = problem.n * problem.epilogue.num_accs // halves * size // 2
    batch, batch_stride = _batch(problem, matrix)
    sizes = (batch, cdiv(problem.k * units, cfg.tile.k), halves, words)
    strides = (batch_stride * size // 2, matrix.col_stride * size // 2, words, 1)
    box = (1, units, halves, cfg.tile.rows // halves * size // 2)
    return Geometry(sizes, strides, (box,), swizzled=False)


def geometries(
    problem: GemmProblem, tiling: Tiling, cfg: KernelConfig
) -> list[tuple[int, Geometry]]:
    """In the kernel's order, each with the place of its tensor in a call's."""
    found = [(int(cfg.b_side == side), _operand(problem, tiling, cfg, side)) for side in "mn"]
    if cfg.by_tma:
        found.append((2, _chunks(problem, problem.out, cfg)))
    if cfg.stages_aux:
        index = cfg.aux.index("staged")
        found.append((3 + index, _chunks(problem, problem.aux[index], cfg)))
    if quant := problem.quants[1]:
        riders = zip((-2, -1), (quant.scale, quant.zero), cfg.rider_bytes, strict=False)
        found += [(place, _rider(problem, x, cfg)) for place, x, _ in riders if x]
    return found
