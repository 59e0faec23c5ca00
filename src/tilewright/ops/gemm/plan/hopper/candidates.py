"""The Hopper tilings to choose among, as a table that the cost model reads all at once."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import lru_cache
from itertools import product as combinations
from typing import NamedTuple

import numpy as np

from tilewright.ops.gemm.plan.hopper.configs import code_bits, scale_use, stageable_aux
from tilewright.ops.gemm.plan.hopper.tilings import Cluster, Frame, Tiling, fits
from tilewright.ops.gemm.plan.problem import Product
from tilewright.ops.gemm.plan.waves import Array
from tilewright.planning.matrix import Tile


def _up_to(width: int) -> range:
    return range(8, width + 1, 8)


# `wgmma` must fit the registers that a thread has at launch, which caps the widths.
THIN = Frame(1, 1, _up_to(32), k=256, chunk=16, slots=0, resident=2, gathers=True)
TINY = Frame(1, 1, _up_to(64), k=128, chunk=16, slots=0, resident=2, gathers=True)
SMALL = Frame(1, 1, _up_to(128), k=64, chunk=32, slots=2, resident=2, gathers=True)
MEDIUM = Frame(1, 2, _up_to(128), k=64, chunk=64, slots=2, resident=2, gathers=True)
WIDE = Frame(2, 1, _up_to(256), k=64, chunk=64, slots=2)
PING_PONG = Frame(2, 2, _up_to(192), k=64, chunk=64, slots=2, alternate=True)
TRIPLE = Frame(3, 1, _up_to(192), k=64, chunk=32, slots=2)
TALL = Frame(2, 2, _up_to(192), k=64, chunk=64, slots=2)
FRAMES = (THIN, TINY, SMALL, MEDIUM, WIDE, PING_PONG, TRIPLE, TALL)
FLAT = replace(THIN, widths=range(16, 65, 8), few_rows=16)

# The kernels that a free choice may compile, as (frame, swap). Each was added for the largest gain
# over a sweep of shapes, until the next gained about 0.1%.
Kernel = tuple[Frame, bool]
WHOLE_TILE_KERNELS: tuple[Kernel, ...] = (
    *combinations((TINY, MEDIUM, WIDE, PING_PONG), (False, True)),
    (THIN, True),
    (SMALL, False),
    (TRIPLE, True),
    (TALL, False),
)
SHARING_KERNELS: tuple[Kernel, ...] = ((WIDE, True),)
GROUPED_KERNELS: tuple[Kernel, ...] = tuple(
    (frame, True) for frame in (TINY, MEDIUM, PING_PONG, replace(TALL, chunk=32))
)
ALL_KERNELS: tuple[Kernel, ...] = tuple(combinations(FRAMES, (False, True)))

# With fp8, each block's sums take their registers twice.
FP8_TINY, FP8_SMALL, FP8_WIDE, FP8_WIDEST, FP8_TRIPLE, FP8_TALL = FP8_FRAMES = (
    Frame(1, 1, _up_to(32), k=64, chunk=16, slots=0, resident=2, gathers=True, itemsize=1),
    Frame(1, 1, _up_to(128), k=64, chunk=32, slots=2, resident=2, gathers=True, itemsize=1),
    Frame(2, 1, _up_to(160), k=64, chunk=32, slots=4, gathers=True, itemsize=1),
    Frame(2, 1, range(192, 193, 8), k=64, chunk=64, slots=1, itemsize=1),
    Frame(3, 1, _up_to(128), k=64, chunk=64, slots=1, itemsize=1),
    Frame(2, 2, _up_to(128), k=64, chunk=64, slots=2, itemsize=1),
)
FP8_KERNELS: tuple[Kernel, ...] = (
    *combinations((FP8_TINY, FP8_SMALL, FP8_WIDE, FP8_TALL), (False, True)),
    (FP8_WIDEST, False),
)
# The others would spill registers, or are never the best.
FP8_GROUPED_KERNELS: tuple[Kernel, ...] = (
    (FP8_TINY, True),
    (replace(FP8_TINY, blocks=2, widths=_up_to(16), slots=2), True),
    *combinations((FP8_SMALL, FP8_WIDE, FP8_TRIPLE), (False,)),
)

# For a quantized P and a plain Q.
MIXED_FRAMES = (
    Frame(1, 1, range(16, 17, 8), k=256, chunk=16, slots=0, resident=2, gathers=True),
    Frame(1, 2, range(16, 17, 8), k=256, chunk=16, slots=0, resident=2, gathers=True),
    Frame(1, 1, range(32, 49, 16), k=256, chunk=16, slots=0, resident=2, gathers=True),
    Frame(1, 1, _up_to(96), k=128, chunk=32, slots=2, resident=2, gathers=True),
    Frame(1, 1, range(128, 129, 8), k=128, chunk=32, slots=2, resident=2, gathers=True),
    Frame(2, 1, _up_to(128), k=128, chunk=32, slots=2, gathers=True),
    Frame(2, 1, _up_to(256), k=64, chunk=64, slots=2),
    Frame(2, 2, range(128, 129, 8), k=128, chunk=64, slots=1),
)
MIXED_SHARING_FRAMES = MIXED_FRAMES[5:6]


def _mixed_kernels(product: Product, frames: Iterable[Frame]) -> tuple[Kernel, ...]:
    swap, bits = bool(product.codings[1]), code_bits(product)
    return tuple((replace(frame, code_bits=bits), swap) for frame in frames)


def _spills(product: Product, frame: Frame) -> bool:
    """With zero points, a thin tile's second block spills registers in the main loop."""
    zeros = any(coding and coding.zero for coding in product.codings)
    return zeros and frame.blocks > 1 and not frame.slots


def quantized_kernels(product: Product) -> tuple[tuple[Kernel, ...], ...]:
    """Those for whole tiles, and those for shared ones."""
    if all(product.codings):
        return FP8_GROUPED_KERNELS if product.grouping else FP8_KERNELS, ()
    whole = [frame for frame in MIXED_FRAMES if not _spills(product, frame)]
    return _mixed_kernels(product, whole), _mixed_kernels(product, MIXED_SHARING_FRAMES)


def reserve_kernels(product: Product) -> tuple[Kernel, ...]:
    """Slower ones, for a pinned tile or a tuned plan that none of those makes up."""
    if all(product.codings):
        return ((replace(FP8_TALL, widths=range(64, 65, 8)), False),)
    return _mixed_kernels(product, (frame for frame in MIXED_FRAMES if _spills(product, frame)))


def suits_sheets(product: Product) -> bool:
    """Whether each row of A has its scales, within 32 bits' reach, and B has blocks of 128 rows."""
    a, b = product.codings
    if not (a and b) or product.epilogue.gate or scale_use(product, b) != "chunk":
        return False
    return a.block_rows == 1 and b.block_rows % 128 == 0 and product.m * a.scale.row_stride < 2**31


def with_sheets(table: "Table") -> dict[int, Tiling]:
    """The twins of its largest fp8 tilings, by their numbers. They trade a stage for more slots."""
    t, twins = table.columns, {}
    for i in np.flatnonzero((t.groups == 2) & (t.blocks * t.width >= 192) & (t.swap == 0)).tolist():
        frame = table.tilings[i].frame
        frame = replace(frame, slots=len(frame.all_chunks), sheets=True)
        twins[i] = replace(table.tilings[i], frame=frame)
    return twins


def invariant_kernel(product: Product) -> Kernel:
    """It serves every M under `batch_invariant`. By the cost model, it loses little."""
    weights = product.codings[1]
    if product.dense:
        return MEDIUM, True
    if weights and product.codings[0]:
        return (FP8_TINY, True) if scale_use(product, weights) == "row" else (FP8_SMALL, False)
    return _mixed_kernels(product, [MIXED_FRAMES[3]])[0]


CLUSTERS = tuple(
    Cluster(p, q, k)
    for p, q, k in combinations((1, 2, 4, 8), repeat=3)
    if p * q * k <= 8 and q < 8 and (k == 1 or p * q <= 2)
)
PINNED_KS = (64, 128, 256)


class Layouts(NamedTuple):
    """What of a product decides which tilings are legal."""

    a_along_k: bool
    b_along_k: bool
    sums: int
    stages_aux: bool
    scales: tuple[str, ...]

    @staticmethod
    def of(product: Product) -> "Layouts":
        staged = stageable_aux(product) is not None
        scales = tuple(scale_use(product, coding) for coding in product.codings if coding)
        majors = (product.a.row_major, product.b.row_major)
        return Layouts(*majors, product.epilogue.sums, staged, scales)


class Columns(NamedTuple):
    """Tilings, field by field."""

    swap: Array
    rows: Array
    width: Array
    k: Array
    groups: Array
    blocks: Array
    alternate: Array
    chunk: Array
    direct: Array
    promotes: Array  # whether each step is added outside the tensor cores
    code_bits: Array
    widest: Array
    jumps: Array
    along_p: Array
    along_q: Array
    along_k: Array
    resident: Array
    per_sm: Array
    stages: Array


class Table(NamedTuple):
    tilings: tuple[Tiling, ...]
    columns: Columns


def tabulate(tilings: Iterable[Tiling]) -> Table:
    def row(tiling: Tiling) -> tuple[int, ...]:
        frame = tiling.frame
        shape = (tiling.swap, frame.rows, tiling.width, frame.k, frame.groups, frame.blocks)
        launch = (*tiling.cluster, tiling.resident, tiling.per_sm, tiling.stages)
        pipeline = (frame.itemsize == 1, frame.code_bits, frame.widths[-1], tiling.jumps)
        return *shape, frame.alternate, frame.chunk, not frame.slots, *pipeline, *launch

    kept = tuple(tilings)
    rows = np.array([row(tiling) for tiling in kept], float).reshape(-1, len(Columns._fields))
    return Table(kept, Columns(*rows.T.copy()))


def _with_room_for_aux(frame: Frame) -> Frame:
    """A staged aux needs a slot for each chunk. Past 128 sums a thread, too few stages are left."""
    widths = frame.widths
    narrowed = replace(
        frame, widths=range(widths.start, min(widths.stop, 256 // frame.blocks + 1), 8)
    )
    return replace(narrowed, slots=len(narrowed.all_chunks)) if frame.slots else frame


def _tilings(kernels: Iterable[Kernel], layouts: Layouts) -> Iterator[Tiling]:
    for plain, swap in kernels:
        frame = _with_room_for_aux(plain) if layouts.stages_aux else plain
        q_along_k = layouts.a_along_k if swap else layouts.b_along_k
        gated = "" if layouts.sums == 1 else "p" if swap else "q"
        q_scales = layouts.scales[not swap] if len(layouts.scales) == 2 else "sum"
        if q_scales == "row" and frame.sum_registers > 16:
            continue  # Each step would need too many scales of Q.
        if q_scales == "chunk":  # A second loop, for another width, would spill the largest sums.
            widest = frame.widths[-1]
            least = widest if frame.chunk == 64 else frame.chunk
            frame = replace(frame, widths=range(least, widest + 1, frame.chunk))
        for launch in combinations(frame.widths, CLUSTERS, range(1, frame.resident + 1)):
            tiling = Tiling(frame, swap, *launch)
            if fits(tiling, q_along_k, gated):
                yield tiling


@lru_cache(maxsize=256)
def candidates(kernels: tuple[Kernel, ...], layouts: Layouts, use: str, tile: Tile | None) -> Table:
    """The legal tilings of `kernels`, or those of them that make up `tile`.

    `use` is "shared" where workers share tiles, which groups that alternate cannot. It is "whole"
    where the caller wants K in one piece, and "any" where a cluster may split it.
    """
    if tile is not None and tile.k in PINNED_KS and not layouts.scales:
        # With few rows, a shorter step would leave `wgmma` too little of Q to read on into.
        deepened = [(replace(f, k=tile.k), swap) for f, swap in kernels if not f.few_rows]
        kernels = tuple(dict.fromkeys([*kernels, *deepened]))
    return tabulate(
        tiling
        for tiling in _tilings(kernels, layouts)
        if not (use == "shared" and tiling.frame.alternate)
        and (use == "any" or tiling.cluster.k == 1)
        and tile in (None, tiling.tile(layouts.sums))
    )
