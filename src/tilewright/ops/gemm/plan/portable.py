"""The portable family's tiles, and a rough cost for each."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import torch

from tilewright.ops.gemm.plan.dequant import step_for
from tilewright.ops.gemm.plan.launches import Option
from tilewright.ops.gemm.plan.problem import GemmProblem
from tilewright.ops.gemm.plan.waves import waves
from tilewright.planning.matrix import VECTOR_BYTES, Matrix, Tile
from tilewright.planning.schedules import DataParallel, Schedule, SplitK, StreamK
from tilewright.planning.targets import Target

# For 16-bit operands. Those of 32 bits take half the K, and a gate half the N.
DEFAULT_TILES = (
    Tile(16, 32, 256),
    Tile(16, 64, 128),
    Tile(32, 64, 128),
    Tile(64, 64, 64),
    Tile(64, 128, 64),
    Tile(128, 128, 64),
    Tile(128, 256, 64),
)
SIDES = (16, 32, 64, 128, 256)
MAX_ACCS = 128 * 256
TILES = (
    f"its tiles have sides among {', '.join(map(str, SIDES))}, at most {MAX_ACCS} sums, "
    "and two stages that fit shared memory"
)
START_US, FIXUP_US, STEP_US = 3.0, 2.0, 0.25
DEQUANT_STEP_US = 0.8  # A step that decodes waits for more of its loads.
SCALAR_LOADS = 5  # how much longer an operand takes if it cannot be loaded in vectors


@dataclass(frozen=True)
class Tiling:
    shape: Tile
    num_accs: int  # of each result
    warps: int
    stages: int
    threads: int
    smem_bytes: int
    resident: int

    family: ClassVar = "portable"
    parts: ClassVar = 1
    one_tile_each: ClassVar = False

    def tile(self, num_accs: int) -> Tile:
        return self.shape

    def max_workers(self, target: Target) -> int:
        return target.sms * self.resident

    @property
    def partial_floats(self) -> int:
        return self.shape.m * self.shape.n * self.num_accs

    @property
    def label(self) -> str:
        return f"warps{self.warps}_stages{self.stages}"


def _itemsize(problem: GemmProblem) -> int:
    """Of an element in a stage. Decoded operands pass through shared memory too."""
    return problem.dtype.itemsize if problem.dense else max(problem.dtype.itemsize, 2)


def default_tiles(problem: GemmProblem) -> list[Tile]:
    num_accs, itemsize = problem.epilogue.num_accs, _itemsize(problem)
    tiles = [t._replace(k=t.k * 2 // itemsize) for t in DEFAULT_TILES]
    if not problem.dense:
        step = step_for(problem, 256 // itemsize)
        tiles = [t._replace(k=step) for t in tiles if t.m * t.n < MAX_ACCS]
    return [t._replace(n=max(t.n // num_accs, problem.out_block)) for t in tiles]


def invariant_tile(problem: GemmProblem) -> Tile:
    """The one that serves every M under `batch_invariant`."""
    return next(tile for tile in default_tiles(problem) if tile.m == 64)


def tiling_of(tile: Tile, problem: GemmProblem, target: Target) -> Tiling | None:
    """None if the tile is not legal."""
    num_accs, itemsize = problem.epilogue.num_accs, _itemsize(problem)
    floats = tile.m * tile.n * num_accs
    stage_bytes = (tile.m + tile.n * num_accs) * tile.k * itemsize
    # Triton pads the rows on gfx950, and adds barriers on Blackwell.
    stage_bytes += stage_bytes // 16 if target.arch == "gfx950" else 64 * target.has_tensor_memory
    if (problem.dtype == torch.int8 and tile.k < 32) or tile.n < problem.out_block:
        return None
    if not set(tile) <= set(SIDES) or floats > MAX_ACCS or 2 * stage_bytes > target.smem_bytes:
        return None
    stages = min(target.smem_bytes // stage_bytes, 2 if target.backend == "hip" else 4)
    warps = 8 if floats >= 128 * 128 else 4
    threads = warps * target.warp_size
    # The epilogue may pass the sums through shared memory too, a part at a time.
    smem_bytes = max(stages * stage_bytes, min(4 * floats, target.smem_bytes, 65536))
    registers = threads * (floats // threads + 96)
    resident = max(min(target.smem_bytes // smem_bytes, 65536 // registers), 1)
    return Tiling(tile, num_accs, warps, stages, threads, smem_bytes, resident)


def _load_weight(matrix: Matrix, line: int) -> int:
    whole_vectors = line * matrix.dtype.itemsize % VECTOR_BYTES == 0
    return 1 if matrix.alignment_bytes >= VECTOR_BYTES and whole_vectors else SCALAR_LOADS


def _estimate(
    problem: GemmProblem, tilings: list[Tiling], schedule: Schedule, target: Target
) -> np.ndarray:
    batch, m, n, k, a, b = problem[:6]
    itemsize, num_accs = _itemsize(problem), problem.epilogue.num_accs
    rows, cols, depth = np.array([tiling.shape for tiling in tilings], float).T
    resident = np.array([tiling.resident for tiling in tilings], float)
    tiles = np.maximum(batch * np.ceil(m / rows) * np.ceil(n / cols), 1)
    steps = np.maximum(np.ceil(k / depth), 1)
    rounds, busy, sharers = waves(schedule, tiles, steps, target.sms * resident)
    crowd = np.ceil(busy / target.sms)  # workers that share an SM
    slowdown = np.full_like(rows, itemsize // 2)
    if itemsize == 4 and not problem.tf32:  # Splitting floats costs most in thin or crowded tiles.
        slowdown = 11 * np.maximum(64 / rows, 1) * np.maximum(rows * cols * num_accs / 8192, 1)
    tensor = (
        2 * rows * cols * num_accs * depth * slowdown / (0.85 * target.flops_per_us / target.sms)
    )
    a_weight = _load_weight(a, k if a.row_major else m)
    b_weight = _load_weight(b, k if b.row_major else n)
    lines = np.minimum(rows, m) * a_weight + cols * num_accs * b_weight
    # Each element of a scalar load holds an address of its own, and a large tile's would spill.
    scalars = (rows * (a_weight > 1) + cols * num_accs * (b_weight > 1)) * depth
    lines = lines * np.maximum(scalars / 8192, 1) ** 2
    loads = lines * depth * itemsize / (2.5 * target.bytes_per_us / target.sms)
    step_us = STEP_US if problem.dense else DEQUANT_STEP_US
    step = np.maximum(crowd * np.maximum(tensor, loads) + 0.2 * np.minimum(tensor, loads), step_us)
    memory = batch * (m + n * num_accs) * k * itemsize / target.bytes_per_us
    fixup = (sharers > 0) * (FIXUP_US + (1 + sharers) * rows * cols * num_accs / 8192)
    return START_US + np.maximum(rounds * steps * step, memory) + fixup


def options(
    problem: GemmProblem,
    target: Target,
    schedule: Schedule | None,
    tile: Tile | None,
    every: bool = False,
) -> list[Option]:
    """The best tiling under each schedule, or `every` one. An illegal pinned tile has none."""
    legal = [tiling_of(t, problem, target) for t in ([tile] if tile else default_tiles(problem))]
    tilings = [tiling for tiling in legal if tiling]
    free: list[Schedule] = [DataParallel(), StreamK(), SplitK(2), SplitK(4), SplitK(8)]
    found = []
    for tried in ([schedule] if schedule else free) if tilings else []:
        us = _estimate(problem, tilings, tried, target)
        kept = range(len(tilings)) if every else [int(us.argmin())]
        found += [Option(float(us[i]), problem, tilings[i], tried) for i in kept]
    return found
