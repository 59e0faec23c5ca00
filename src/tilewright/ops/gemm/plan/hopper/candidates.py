"""The Hopper tilings to choose among, as a table that the cost model reads all at once."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import lru_cache
from itertools import product as combinations
from typing import NamedTuple

import numpy as np

from tilewright.ops.gemm.plan.hopper.configs import scale_use, stageable_aux, unit_of
from tilewright.ops.gemm.plan.hopper.pipelines import code_bits, decodes_b, pipeline_of
from tilewright.ops.gemm.plan.hopper.tilings import Cluster, TileConfig, Tiling, fits
from tilewright.ops.gemm.plan.problem import GemmProblem
from tilewright.ops.gemm.plan.waves import Array
from tilewright.planning.matrix import Tile


def _up_to(width: int) -> range:
    return range(8, width + 1, 8)


# `wgmma` must fit the registers that a thread has at launch, which caps the widths.
THIN = TileConfig(1, 1, _up_to(32), k=256, chunk=16, slots=0, resident=2, cluster_split_k=True)
TINY = TileConfig(1, 1, _up_to(64), k=128, chunk=16, slots=0, resident=2, cluster_split_k=True)
SMALL = TileConfig(1, 1, _up_to(128), k=64, chunk=32, slots=2, resident=2, cluster_split_k=True)
MEDIUM = TileConfig(1, 2, _up_to(128), k=64, chunk=64, slots=2, resident=2, cluster_split_k=True)
WIDE = TileConfig(2, 1, _up_to(256), k=64, chunk=64, slots=2)
PING_PONG = TileConfig(2, 2, _up_to(192), k=64, chunk=64, slots=2, pingpong=True)
TRIPLE = TileConfig(3, 1, _up_to(192), k=64, chunk=32, slots=2)
TALL = TileConfig(2, 2, _up_to(192), k=64, chunk=64, slots=2)
TILE_CONFIGS = (THIN, TINY, SMALL, MEDIUM, WIDE, PING_PONG, TRIPLE, TALL)
FLAT = replace(THIN, widths=range(16, 65, 8), few_rows=16)

# The kernels that a free choice may compile, as (tile config, swap). Each was added for the largest
# gain over a sweep of shapes, until the next gained about 0.1%.
Kernel = tuple[TileConfig, bool]
WHOLE_TILE_KERNELS: tuple[Kernel, ...] = (
    *combinations((TINY, MEDIUM, WIDE, PING_PONG), (False, True)),
    (THIN, True),
    (SMALL, False),
    (TRIPLE, True),
    (TALL, False),
)
SHARING_KERNELS: tuple[Kernel, ...] = ((WIDE, True),)
GROUPED_KERNELS: tuple[Kernel, ...] = tuple(
    (config, True) for config in (TINY, MEDIUM, PING_PONG, replace(TALL, chunk=32), TALL, TRIPLE)
)
ALL_KERNELS: tuple[Kernel, ...] = tuple(combinations(TILE_CONFIGS, (False, True)))

# With fp8, each block's sums take their registers twice, and a step adds all of the widest tile's.
FP8_TINY, FP8_NARROW, FP8_SMALL, FP8_WIDE, FP8_WIDEST, FP8_TRIPLE, FP8_TALL = FP8_CONFIGS = (
    replace(THIN, k=64, itemsize=1),
    replace(SMALL, widths=_up_to(64), itemsize=1),
    replace(SMALL, itemsize=1),
    TileConfig(2, 1, _up_to(160), k=64, chunk=32, slots=4, cluster_split_k=True, itemsize=1),
    TileConfig(2, 1, range(192, 193, 8), k=64, chunk=64, slots=1, itemsize=1),
    TileConfig(3, 1, _up_to(128), k=64, chunk=64, slots=1, itemsize=1),
    TileConfig(2, 2, _up_to(128), k=64, chunk=64, slots=2, itemsize=1),
)
FP8_KERNELS: tuple[Kernel, ...] = (
    *combinations((FP8_TINY, FP8_NARROW, FP8_SMALL, FP8_WIDE, FP8_TALL), (False, True)),
    (FP8_WIDEST, False),
)
# The others would spill registers, or are never the best.
FP8_GROUPED_KERNELS: tuple[Kernel, ...] = (
    (FP8_TINY, True),
    (replace(FP8_TINY, blocks=2, widths=_up_to(16), slots=2), True),
    *combinations((FP8_SMALL, FP8_WIDE, FP8_TRIPLE), (False,)),
)

# For a quantized MMA-M and a plain MMA-N.
_COMMON_MIXED = (
    TileConfig(1, 1, range(16, 17, 8), k=256, chunk=16, slots=0, resident=2, cluster_split_k=True),
    TileConfig(1, 2, range(16, 17, 8), k=256, chunk=16, slots=0, resident=2, cluster_split_k=True),
    TileConfig(1, 1, range(32, 49, 16), k=256, chunk=16, slots=0, resident=2, cluster_split_k=True),
    TileConfig(1, 1, _up_to(96), k=128, chunk=32, slots=2, resident=2, cluster_split_k=True),
    TileConfig(
        1, 1, range(128, 129, 8), k=128, chunk=32, slots=2, resident=2, cluster_split_k=True
    ),
    TileConfig(2, 1, _up_to(128), k=128, chunk=32, slots=2, cluster_split_k=True),
    TileConfig(2, 1, _up_to(256), k=64, chunk=64, slots=2),
    TileConfig(2, 2, range(128, 129, 8), k=128, chunk=64, slots=1),
)
MIXED_CONFIGS = (
    *_COMMON_MIXED,
    TileConfig(1, 1, range(64, 65, 8), k=256, chunk=32, slots=2, resident=2, cluster_split_k=True),
    TileConfig(2, 1, range(64, 65, 8), k=256, chunk=32, slots=2, cluster_split_k=True),
    TileConfig(2, 1, range(152, 225, 8), k=128, chunk=32, slots=2, cluster_split_k=True),
    TileConfig(3, 1, range(128, 193, 8), k=128, chunk=32, slots=2),
)
MIXED_SHARING_CONFIGS = tuple(
    x for x in MIXED_CONFIGS if (x.warpgroups, x.blocks) == (2, 1) and x.widths[-1] >= 128
)
MIXED_GROUPED_CONFIGS = (
    *_COMMON_MIXED,
    replace(MIXED_CONFIGS[0], widths=_up_to(8)),
    TileConfig(1, 2, range(16, 65, 16), k=128, chunk=32, slots=2, resident=2),
)


def _by_16(width: int, least: int = 16) -> range:
    """Past 32, integer products have only these widths."""
    return range(least, width + 1, 16)


_THIN = TileConfig(1, 1, _by_16(16), k=128, chunk=16, slots=0, resident=2, cluster_split_k=True)
_SMALL = replace(_THIN, widths=_by_16(96), k=64, chunk=32, slots=2)
_LARGE = TileConfig(2, 1, _by_16(128), k=64, chunk=32, slots=2, cluster_split_k=True)
GROUPWISE_CONFIGS = tuple(
    replace(config, itemsize=1)
    for config in (
        replace(_THIN, k=256),
        replace(_THIN, blocks=2),
        replace(_THIN, widths=_by_16(32, 32)),
        replace(_THIN, widths=_by_16(64, 64), chunk=32, slots=2),
        _SMALL,
        replace(_SMALL, widths=_by_16(128, 128)),
        _LARGE,
        replace(_LARGE, widths=_by_16(128, 128), k=128),
        TileConfig(2, 1, _by_16(192, 192), k=64, chunk=64, slots=2, passes=3),
        TileConfig(2, 1, _by_16(256, 256), k=64, chunk=64, slots=2, passes=4),
    )
)


def _mixed_kernels(problem: GemmProblem, configs: Iterable[TileConfig]) -> tuple[Kernel, ...]:
    bits = code_bits(problem)
    return tuple((replace(config, code_bits=bits), decodes_b(problem)) for config in configs)


def _groupwise_kernels(problem: GemmProblem, configs: Iterable[TileConfig]) -> tuple[Kernel, ...]:
    """The widest have no registers for scales of MMA-N along K, nor the next for zero points."""
    of_n = problem.quants[not decodes_b(problem)]
    widest = 192 if of_n and of_n.block_k < problem.k else 256
    widest = 128 if any(x and x.zero for x in problem.quants) else widest
    staging = (
        replace(config, staged_units=max(2 * config.k // unit_of(problem, config.step), 4))
        for config in configs
        if config.widths[-1] <= widest
    )
    return _mixed_kernels(problem, staging)


def _int8_kernels(kernels: Iterable[Kernel]) -> tuple[Kernel, ...]:
    def of(config: TileConfig) -> TileConfig:
        widths = config.widths if config.widths[-1] <= 32 else _by_16(config.widths[-1])
        return replace(config, widths=widths, itemsize=1, int32_sums=True)

    return tuple((of(config), swap_ab) for config, swap_ab in kernels)


def _spills(problem: GemmProblem, config: TileConfig) -> bool:
    """With zero points, a thin tile's second block spills registers in the main loop."""
    zeros = any(quant and quant.zero_points for quant in problem.quants)
    return zeros and config.blocks > 1 and config.resident > 1


def quantized_kernels(problem: GemmProblem) -> tuple[tuple[Kernel, ...], ...]:
    """Those for whole tiles, and those for shared ones."""
    pipeline = pipeline_of(problem)
    if pipeline == "fp8":
        return FP8_GROUPED_KERNELS if problem.grouping else FP8_KERNELS, ()
    if pipeline == "int8":
        whole_tiles = GROUPED_KERNELS if problem.grouping else WHOLE_TILE_KERNELS
        return _int8_kernels(whole_tiles), _int8_kernels(SHARING_KERNELS)
    if pipeline == "groupwise":
        return _groupwise_kernels(problem, GROUPWISE_CONFIGS), ()
    listed = MIXED_GROUPED_CONFIGS if problem.grouping else MIXED_CONFIGS
    whole = [config for config in listed if not _spills(problem, config)]
    return _mixed_kernels(problem, whole), _mixed_kernels(problem, MIXED_SHARING_CONFIGS)


def reserve_kernels(problem: GemmProblem) -> tuple[Kernel, ...]:
    """Slower ones, for a pinned tile or a tuned plan that none of those makes up."""
    if all(problem.quants):
        return ((replace(FP8_TALL, widths=range(64, 65, 8)), False),) * (
            pipeline_of(problem) == "fp8"
        )
    return _mixed_kernels(problem, (config for config in MIXED_CONFIGS if _spills(problem, config)))


def suits_smem_scales(problem: GemmProblem) -> bool:
    """Whether each row of A has its scales, within 32 bits' reach, and B has blocks of 128 rows."""
    a, b = problem.quants
    if not (a and b) or problem.epilogue.gate or scale_use(problem, b) != "chunk":
        return False
    if pipeline_of(problem) != "fp8" or problem.rounding or problem.grouping:
        return False
    return a.block_rows == 1 and b.block_rows % 128 == 0 and problem.m * a.scale.row_stride < 2**31


def invariant_kernel(problem: GemmProblem) -> Kernel:
    """It serves every M under `batch_invariant`. By the cost model, it loses little."""
    weights, pipeline = problem.quants[1], pipeline_of(problem)
    if pipeline == "dense":
        return MEDIUM, True
    if pipeline == "int8":
        return _int8_kernels([(MEDIUM, True)])[0]
    if pipeline == "groupwise":
        return _groupwise_kernels(problem, [replace(_SMALL, itemsize=1)])[0]
    if weights and pipeline == "fp8":
        return (FP8_TINY, True) if scale_use(problem, weights) == "row" else (FP8_SMALL, False)
    return _mixed_kernels(problem, [MIXED_CONFIGS[3]])[0]


CLUSTERS = tuple(
    Cluster(mma_m, mma_n, k)
    for mma_m, mma_n, k in combinations((1, 2, 4, 8), repeat=3)
    if mma_m * mma_n * k <= 8 and mma_n < 8 and (k == 1 or mma_m * mma_n <= 2)
)
PINNED_KS = (64, 128, 256)


class Layouts(NamedTuple):
    """What of a GEMM decides which tilings are legal."""

    a_along_k: bool
    b_along_k: bool
    num_accs: int
    stages_aux: bool
    scales: tuple[str, ...]
    codes: bool  # whether the result is quantized
    out_block: int
    smem_scales: bool  # whether they may be used

    @staticmethod
    def of(problem: GemmProblem) -> "Layouts":
        staged = stageable_aux(problem) is not None
        scales = tuple(scale_use(problem, quant) for quant in problem.quants if quant)
        majors = (problem.a.row_major, problem.b.row_major)
        result = (problem.rounding is not None, problem.out_block)
        num_accs, twins = problem.epilogue.num_accs, suits_smem_scales(problem)
        return Layouts(*majors, num_accs, staged, scales, *result, twins)


class Columns(NamedTuple):
    """Tilings, field by field."""

    swap_ab: Array
    rows: Array
    width: Array
    k: Array
    warpgroups: Array
    blocks: Array
    pingpong: Array
    chunk: Array
    direct: Array
    promotes: Array  # whether each step is added outside the tensor cores
    smem_scales: Array
    code_bits: Array
    passes: Array
    widest: Array
    jumps: Array
    held: Array  # columns of sums that its main loop works on
    along_m: Array
    along_n: Array
    along_k: Array
    resident: Array
    per_sm: Array
    stages: Array


class Table(NamedTuple):
    tilings: tuple[Tiling, ...]
    columns: Columns


def tabulate(tilings: Iterable[Tiling]) -> Table:
    def row(tiling: Tiling) -> tuple[int, ...]:
        config = tiling.config
        shape = (
            tiling.swap_ab,
            config.rows,
            tiling.width,
            config.k,
            config.warpgroups,
            config.blocks,
        )
        launch = (*tiling.cluster, tiling.resident, tiling.per_sm, tiling.stages)
        pipeline = (
            config.promotes,
            config.smem_scales,
            config.code_bits,
            config.passes,
            config.widths[-1],
            tiling.jumps,
            config.widths[-1] if tiling.jumps else tiling.width,
        )
        return *shape, config.pingpong, config.chunk, not config.slots, *pipeline, *launch

    kept = tuple(tilings)
    rows = np.array([row(tiling) for tiling in kept], float).reshape(-1, len(Columns._fields))
    return Table(kept, Columns(*rows.T.copy()))


def _with_room_for_aux(config: TileConfig) -> TileConfig:
    """A staged aux needs a slot for each chunk. Past 128 sums a thread, too few stages are left."""
    widths = config.widths
    narrowed = replace(
        config, widths=range(widths.start, min(widths.stop, 256 // config.blocks + 1), widths.step)
    )
    return replace(narrowed, slots=len(narrowed.all_chunks)) if config.slots else config


def _encodes(tiling: Tiling, layouts: Layouts) -> bool:
    """Whether codes leave in whole vectors, and a block is whole chunks of one CTA or two."""
    config, sums = tiling.config, layouts.out_block * layouts.num_accs
    if tiling.swap_ab or not sums:
        return not sums and (tiling.swap_ab or tiling.width % 32 == 0)
    together = tiling.width * min(tiling.cluster.mma_n, 2)
    spills = config.promotes and config.acc_registers > 64
    return (
        config.slots > 0
        and not spills
        and config.warpgroups <= 2
        and config.chunk <= sums <= together
    )


def with_slot_for_each(tiling: Tiling, smem_scales: bool = False) -> Iterator[Tiling]:
    """The twin of a large fp8 tiling. It trades a stage for more slots."""
    config = tiling.config
    if config.warpgroups == 2 and tiling.width >= 96 and not tiling.swap_ab:
        config = replace(config, slots=len(config.all_chunks), smem_scales=smem_scales)
        if (twin := replace(tiling, config=config)).stages >= 3:
            yield twin


def _tilings(kernels: Iterable[Kernel], layouts: Layouts) -> Iterator[Tiling]:
    for plain, swap_ab in kernels:
        config = _with_room_for_aux(plain) if layouts.stages_aux else plain
        n_along_k = layouts.a_along_k if swap_ab else layouts.b_along_k
        gated = "" if layouts.num_accs == 1 else "m" if swap_ab else "n"
        in_registers = len(layouts.scales) == 2 and not config.staged_units
        n_scales = layouts.scales[not swap_ab] if in_registers else "sum"
        if n_scales == "row" and config.acc_registers > 16:
            continue  # Each step would need too many scales of MMA-N.
        if n_scales == "chunk":  # A second loop, for another width, would spill the largest sums.
            widest = config.widths[-1]
            least = widest if config.chunk == 64 else config.chunk
            config = replace(config, widths=range(least, widest + 1, config.chunk))
        if layouts.out_block:
            widest = 1 << config.widths[-1].bit_length() - 1
            if widest not in config.widths:
                continue
            config = replace(config, widths=range(widest, widest + 1, 8), cluster_split_k=False)
        for launch in combinations(config.widths, CLUSTERS, range(1, config.resident + 1)):
            tiling = Tiling(config, swap_ab, *launch)
            if fits(tiling, n_along_k, gated) and (not layouts.codes or _encodes(tiling, layouts)):
                yield tiling
                if layouts.smem_scales:
                    yield from with_slot_for_each(tiling, smem_scales=True)


@lru_cache(maxsize=256)
def candidates(kernels: tuple[Kernel, ...], layouts: Layouts, use: str, tile: Tile | None) -> Table:
    """The legal tilings of `kernels`, or those of them that make up `tile`.

    `use` is "shared" where workers share tiles, which groups that alternate cannot. It is "whole"
    where the caller wants K in one work item, and "any" where a cluster may split it.
    """
    if tile is not None and tile.k in PINNED_KS and not layouts.scales:
        # With few rows, a shorter step would leave `wgmma` too little of MMA-N to read on into.
        deepened = [(replace(f, k=tile.k), swap_ab) for f, swap_ab in kernels if not f.few_rows]
        kernels = tuple(dict.fromkeys([*kernels, *deepened]))
    return tabulate(
        tiling
        for tiling in _tilings(kernels, layouts)
        if not (use == "shared" and (tiling.config.pingpong or tiling.config.smem_scales))
        and not (use == "shared" and layouts.out_block)
        and (use == "any" or tiling.cluster.k == 1)
        and tile in (None, tiling.tile(layouts.num_accs))
    )
