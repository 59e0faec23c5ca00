"""The portable family's tiles, and what each takes of an SM."""

from dataclasses import dataclass
from typing import ClassVar, NamedTuple

import torch

from tilewright.ops.gemm.plan.portable.dequant import SCALED_ROWS, Dequant, dequants, step_for
from tilewright.ops.gemm.plan.problem import GemmProblem
from tilewright.planning.matrix import Tile
from tilewright.planning.targets import Target

SIDES = (16, 32, 64, 128, 256)
MAX_ACCS = 128 * 256
TILES = (
    f"its tiles have sides among {', '.join(map(str, SIDES))}, at most {MAX_ACCS} sums, "
    "and two stages that fit shared memory"
)
MMA_ROWS = 64  # the fewest that Hopper's and Blackwell's tensor cores take at full speed
REGISTERS = 65536  # of an SM


class Config(NamedTuple):
    tile: Tile
    warps: int = 0  # or as many as its sums need
    stages: int = 4  # at most
    swap_ab: bool = False


# For any operands. Those of 32 bits take half the K, and a gate half the N.
PLAIN_CONFIGS = tuple(
    Config(Tile(*sides))
    for sides in (
        (16, 32, 256),
        (16, 64, 128),
        (32, 64, 128),
        (64, 64, 64),
        (64, 128, 64),
        (128, 128, 64),
        (128, 256, 64),
    )
)
# The winners of a sweep: for 16 bits, for 8 bits by 8, and for 4-bit weights by 16 bits.
DENSE_CONFIGS = (
    Config(Tile(16, 32, 256)),
    Config(Tile(16, 64, 128), stages=6, swap_ab=True),
    Config(Tile(32, 128, 64), stages=5, swap_ab=True),
    Config(Tile(64, 32, 128), stages=5),
    Config(Tile(64, 64, 128)),
    Config(Tile(64, 128, 64), stages=3),
    Config(Tile(64, 128, 64)),
    Config(Tile(64, 128, 64), stages=8),
    Config(Tile(128, 128, 64), stages=6),
    Config(Tile(128, 128, 64), warps=4, stages=3),
    Config(Tile(128, 256, 64)),
)
EIGHT_BIT_CONFIGS = (
    Config(Tile(16, 64, 128), stages=8, swap_ab=True),
    Config(Tile(16, 128, 128), swap_ab=True),
    Config(Tile(32, 128, 128), swap_ab=True),
    Config(Tile(64, 64, 128), stages=8),
    Config(Tile(64, 128, 128)),
    Config(Tile(128, 64, 128), warps=8),
    Config(Tile(128, 128, 128), stages=5),
)
NIBBLE_CONFIGS = (
    Config(Tile(16, 64, 128), swap_ab=True),
    Config(Tile(16, 128, 128), swap_ab=True),
    Config(Tile(32, 64, 128), swap_ab=True),
    Config(Tile(32, 128, 128), swap_ab=True),
    Config(Tile(64, 64, 128), stages=3, swap_ab=True),
    Config(Tile(64, 128, 128), stages=3, swap_ab=True),
    Config(Tile(64, 128, 128), warps=8, swap_ab=True),
    Config(Tile(128, 64, 128), stages=3, swap_ab=True),
    Config(Tile(128, 128, 128), swap_ab=True),
    Config(Tile(SCALED_ROWS, 128, 64), swap_ab=True),
)


@dataclass(frozen=True)
class Tiling:
    shape: Tile
    num_accs: int  # of each result
    warps: int
    stages: int
    threads: int
    smem_bytes: int
    resident: int
    swap_ab: bool = False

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
        return f"{'swapped_' * self.swap_ab}warps{self.warps}_stages{self.stages}"


def _itemsize(problem: GemmProblem) -> int:
    """Of an element that is not `direct`."""
    return problem.dtype.itemsize if problem.dense else max(problem.dtype.itemsize, 2)


def loads_of(problem: GemmProblem, tile: Tile, target: Target) -> tuple[str, str]:
    """Each operand's `Dequant.load`."""
    a, b = dequants(problem, tile, target) if any(problem.quants) else (Dequant(), Dequant())
    return a.load, b.load


def by_warpgroups(target: Target) -> bool:
    """Whether its tensor cores read shared memory themselves, which spares registers."""
    return target.arch == 90 or target.has_tensor_memory


def configs_for(problem: GemmProblem, target: Target, plain: bool = False) -> list[Config]:
    num_accs, itemsize = problem.epilogue.num_accs, _itemsize(problem)
    step = 0 if problem.dense else step_for(problem, 256 // itemsize)
    configs = PLAIN_CONFIGS if problem.dense else PLAIN_CONFIGS[:-1]
    if itemsize == 2 and not plain:
        tuned = {("direct", "direct"): EIGHT_BIT_CONFIGS, ("", "words"): NIBBLE_CONFIGS}
        loads = loads_of(problem, Tile(1, 1, step), target)
        configs = DENSE_CONFIGS if problem.dense else tuned.get(loads, configs)
        if all(problem.quants) and "direct" not in loads:
            step = min(step, 64)  # Two decoded operands crowd the registers.

    def fitted(tile: Tile) -> Tile:
        n = max(tile.n // num_accs, problem.out_block, 32)
        longest = tile.k * 2 // itemsize
        return Tile(tile.m, n, min(step, longest) if tile.m == SCALED_ROWS else step or longest)

    kept = (one for one in configs if one.tile.m < SCALED_ROWS or by_warpgroups(target))
    return [config._replace(tile=fitted(config.tile)) for config in kept]


def invariant_config(problem: GemmProblem, target: Target) -> Config:
    """The one that serves every M under `batch_invariant`."""
    return next(config for config in configs_for(problem, target, True) if config.tile.m == 64)


def tiling_of(config: Config, problem: GemmProblem, target: Target) -> Tiling | None:
    """None if the tile is not legal."""
    tile, num_accs, itemsize = config.tile, problem.epilogue.num_accs, _itemsize(problem)
    floats, lines = tile.m * tile.n * num_accs, (tile.m, tile.n * num_accs)
    if not set(tile) <= set(SIDES) or floats > MAX_ACCS or tile.n < problem.out_block:
        return None
    loads = loads_of(problem, tile, target)
    bits = [{"direct": 8, "words": 4}.get(load, 8 * itemsize) for load in loads]
    stage_bytes = sum(rows * tile.k * each // 8 for rows, each in zip(lines, bits, strict=True))
    stage_bytes += 8 * sum(lines) * any(loads)  # Beside other codes, scales have room already.
    # Triton pads the rows on gfx950, and adds barriers on Blackwell.
    stage_bytes += stage_bytes // 16 if target.arch == "gfx950" else 64 * target.has_tensor_memory
    # Decoded nibbles may pass through shared memory once more.
    decoded = sum(rows * tile.k for rows, load in zip(lines, loads, strict=True) if load == "words")
    buffers = min((target.smem_bytes - 2 * decoded) // stage_bytes, config.stages)
    if buffers < 2 or (problem.dtype == torch.int8 and tile.k < 32):
        return None
    stages = buffers = 2 if target.backend == "hip" else buffers
    if target.backend == "cuda" and not by_warpgroups(target):
        stages = max(stages, 3)  # `mma.sync` reads one of them from registers.
    warps = config.warps or (8 if floats >= 128 * 128 else 4)
    threads = warps * target.warp_size
    # So may the sums in the epilogue, a part at a time.
    smem_bytes = max(buffers * stage_bytes + 2 * decoded, min(4 * floats, target.smem_bytes, 65536))
    held = floats * (1 + (any(problem.quants) and tile.m < SCALED_ROWS)) + decoded // 2
    registers = threads * min(held // threads * 3 // 2 + 56, 255)
    in_registers = config.swap_ab and target.backend == "cuda" and loads[1] == "words"
    taken = smem_bytes - 2 * decoded * in_registers
    resident = max(min(target.room_for(taken), REGISTERS // registers), 1)
    return Tiling(tile, num_accs, warps, stages, threads, smem_bytes, resident, config.swap_ab)
