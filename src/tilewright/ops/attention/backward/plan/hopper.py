"""What the Hopper kernel of the backward pass is compiled for, and its shared memory."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from tilewright.core.layouts import Layout
from tilewright.ops.attention.backward.plan.tilings import Order, Tiling, key_order, order_of
from tilewright.ops.attention.plan.hopper.configs import (
    DTYPES,
    EIGHT_LINES,
    ITEMS_AT,
    MAX_STAGES,
    SLAB,
    TILES_AT,
    Product,
    Ring,
)
from tilewright.ops.attention.plan.problem import Problem
from tilewright.planning.matrix import LINE_BYTES, VECTOR_BYTES, cdiv, round_up
from tilewright.planning.targets import Target

TILING = Tiling(held=128, block=64, warps=8, stages=MAX_STAGES)
WIDEST = 128  # head, whose dK and dV fit a group's registers beside a block's scores


class Item(NamedTuple):
    """A held tile, and the tokens that stream past it. In memory each field is an int32.

    Tiles and blocks are counted from the end, so it is the first of them that may be cut.
    """

    rows: Any  # The tile's last so many exist. With none it is skipped, or ends the work.
    first: Any  # token of the whole tile
    batch: Any  # 0 if the tokens are packed
    head: Any  # of the gradient
    own: Any  # the streamed token at which `first` stands
    begin: Any
    stop: Any
    blocks: Any


@dataclass(frozen=True)
class Config:
    """One launch holds queries, for dQ, and the other keys, for dK and dV.

    A tile and a block each have two parts: Q and dO, or K and V.
    """

    dtype: str
    sizes: tuple[int, int]  # of the two parts' heads
    group: int
    of_keys: bool
    members: int = 1  # query heads that one head of the gradient sums over

    @property
    def pingpong(self) -> bool:
        """Whether the groups take turns to start their products. Only there does it pay."""
        return not self.of_keys and max(self.sizes) > SLAB

    @property
    def holds(self) -> bool:
        """Whether the tile stays in registers, which halves what scores read of shared memory."""
        return not self.of_keys or max(self.sizes) <= SLAB

    @property
    def slabs(self) -> tuple[int, ...]:
        """Of each part. After a tile of queries comes a third, with their results."""
        return tuple(cdiv(size, SLAB) for size in (*self.sizes, self.sizes[1]))

    @property
    def held_parts(self) -> tuple[int, ...]:
        return (0, 1) if self.of_keys else (0, 1, 2)

    @property
    def summed_parts(self) -> tuple[int, ...]:
        """Those of the tile that get their gradient."""
        return (0, 1) if self.of_keys else (0,)

    @property
    def columns(self) -> tuple[int, ...]:
        """The numbers of those that a thread has of a block."""
        return tuple(range(TILING.block // 4))

    def offset(self, part: int, rows: int) -> int:
        return sum(self.slabs[:part]) * rows * LINE_BYTES

    def _product(self, channels: int, *tile: int) -> Product:
        steps = (TILING.block * LINE_BYTES, EIGHT_LINES)
        return Product(self.dtype, TILING.block, channels, *steps, *tile)

    @property
    def scoring(self) -> tuple[Product, ...]:
        depths = (round_up(size, 16) for size in self.sizes)
        return tuple(self._product(depth, TILING.held, depth * self.holds) for depth in depths)

    @property
    def weighing(self) -> tuple[Product, ...]:
        return tuple(self._product(round_up(size, SLAB)) for size in self.sizes)

    @property
    def item_ring(self) -> Ring:
        return Ring(0, ITEMS_AT, 4 * len(Item._fields), MAX_STAGES, 1, TILING.warps + 1)

    @property
    def tile_ring(self) -> Ring:
        stage_bytes = self.offset(len(self.held_parts), TILING.held)
        return Ring(1, TILES_AT, stage_bytes, 1, 1, TILING.warps)

    @property
    def block_ring(self) -> Ring:
        stage_bytes = self.offset(2, TILING.block)
        return Ring(2, self.tile_ring.end, stage_bytes, TILING.stages, 1, TILING.warps)

    @property
    def number_ring(self) -> Ring:
        """The shifts and deltas of a block of queries. The block's barriers serve them too."""
        return Ring(2, self.block_ring.end, 8 * TILING.block * self.of_keys, TILING.stages, 0, 0)

    @property
    def pace_ring(self) -> Ring:
        """It holds nothing, and is released when the next item is due."""
        return Ring(3, 0, 0, 1, 1, 1)

    @property
    def rings(self) -> tuple[Ring, ...]:
        return self.item_ring, self.tile_ring, self.block_ring, self.pace_ring


def _suits_tma(x: Layout) -> bool:
    vector = VECTOR_BYTES // x.dtype.itemsize
    steps = (stride for size, stride in zip(x.shape[:-1], x.strides, strict=False) if size > 1)
    whole = x.strides[-1] == 1 and not (x.shape[-1] % vector or x.offset_bytes % VECTOR_BYTES)
    return whole and all(0 < step < 2**39 and not step % vector for step in steps)


def can_run(problem: Problem, read: tuple[Layout, ...], target: Target) -> bool:
    return (
        target.runs_hopper
        and problem.dtype in DTYPES
        and max(problem.key_size, problem.value_size) <= WIDEST
        and not (problem.options.softcap or problem.views.slopes)
        and all(map(_suits_tma, read))
    )


def configs_of(problem: Problem, splits: int) -> tuple[Config, Config]:
    shared = (DTYPES[problem.dtype], (problem.key_size, problem.value_size), problem.group)
    return Config(*shared, False), Config(*shared, True, problem.group // splits)


def orders_of(problem: Problem, splits: int, target: Target) -> tuple[Order, Order]:
    rows = problem.rows if problem.packed else problem.queries
    of_queries = order_of(problem, rows, problem.kv_heads * problem.group, TILING, target)
    return of_queries, key_order(problem, splits, TILING, target)
