"""What the Hopper kernel is compiled for, and its shared memory, which follows from that."""

from dataclasses import dataclass, replace
from math import gcd

import torch

from tilewright.ops.attention.plan.problem import Problem
from tilewright.planning.matrix import LINE_BYTES, cdiv, round_up

DTYPES = {torch.bfloat16: "bf16", torch.float16: "f16"}
CODES = {"fp8": "e4m3", "bf8": "e5m2"}
# Where things start in shared memory. What lies before is the compiler's.
BARRIERS_AT, ITEMS_AT, TILES_AT = 1024, 1536, 2048
ITEM_BYTES = 64
MAX_STAGES = 4
SLAB = 64  # channels in a line
EIGHT_LINES = 8 * LINE_BYTES


@dataclass(frozen=True)
class Ring:
    """Stages that are filled and read in turn, each with a barrier for either."""

    number: int
    offset: int
    stage_bytes: int
    stages: int
    writers: int  # warps, like the readers
    readers: int

    @property
    def end(self) -> int:
        return self.offset + self.stages * self.stage_bytes

    @property
    def full(self) -> int:
        return BARRIERS_AT + 16 * MAX_STAGES * self.number

    @property
    def empty(self) -> int:
        return self.full + 8 * MAX_STAGES


@dataclass(frozen=True)
class Product:
    """A group's, with a block in shared memory. Scores sum its channels, and weighing its rows."""

    dtype: str
    block: int  # rows
    channels: int
    slab_bytes: int  # from one slab of a row to the next
    eight_bytes: int  # from eight rows to the next eight
    rows: int = 0  # of the whole tile that is scored, which lies slab after slab
    held: int = 0  # channels of that tile that come from registers


@dataclass(frozen=True)
class Side:
    """The keys or the values, as one of the warps that load them sees them.

    A stage has eight keys' lines of the first slab, then their lines of the next, and so on.
    """

    ring: Ring
    size: int
    dtype: str
    codes: str
    rows: int  # of a block, that the warp loads
    box_rows: int  # that TMA loads at a time, or 0

    @property
    def slabs(self) -> int:
        return cdiv(self.size, SLAB)

    @property
    def row_bytes(self) -> int:
        """In the cache."""
        return self.size * (1 if self.codes else 2)

    @property
    def lines(self) -> int:
        """Of a row as it is copied."""
        return cdiv(self.row_bytes, LINE_BYTES)

    @property
    def raw_bytes(self) -> int:
        """Of its codes of a block. After the ring, each warp has room for two of those."""
        return self.rows * self.lines * LINE_BYTES * bool(self.codes)

    @property
    def raw_end(self) -> int:
        return self.ring.end + 2 * self.ring.writers * self.raw_bytes

    @property
    def lane_rows(self) -> tuple[int, ...]:
        """A lane looks up one of each 32 rows."""
        return tuple(range(0, self.rows, 32))


@dataclass(frozen=True)
class Config:
    dtype: str
    key_size: int
    value_size: int
    latent: bool
    codes: str  # the type of an 8-bit cache
    group: int
    page_rows: int  # 0 without a page table
    plain: bool  # whether logits are scores times a positive number
    by_tma: bool  # whether the blocks that no end of a sequence cuts may come by TMA
    warpgroups: int = 2  # that multiply
    keys: int = 128  # of a block
    q_stages: int = 2
    k_stages: int = 2
    v_stages: int = 3
    held: int = 0  # channels of the queries that stay in registers
    pingpong: bool = True  # whether the groups take turns to start their products
    overlaps: bool = True  # whether a group's softmax runs beside its own second product
    slack: float = 8.0  # by which a logit may pass its row's maximum before that moves

    @property
    def rows(self) -> int:
        """Of a tile. Latent attention's groups have the same rows, and half the channels each."""
        return 64 if self.latent else 64 * self.warpgroups

    @property
    def heads(self) -> int:
        """Of one token in a tile."""
        return min(self.group, self.rows)

    @property
    def tokens(self) -> int:
        return self.rows // self.heads

    @property
    def head_tiles(self) -> int:
        return cdiv(self.group, self.heads)

    @property
    def depth(self) -> int:
        """The channels that a score sums over."""
        return round_up(self.key_size, 16)

    @property
    def holds_all(self) -> bool:
        return self.held == self.depth

    @property
    def width(self) -> int:
        """The channels of the result that one group sums."""
        return round_up(cdiv(self.value_size, 2 if self.latent else 1), SLAB)

    @property
    def partial_width(self) -> int:
        return round_up(self.value_size, 32)

    @property
    def partial_floats(self) -> int:
        return self.rows * (self.partial_width + 1)

    @property
    def item_ring(self) -> Ring:
        return Ring(0, ITEMS_AT, ITEM_BYTES, MAX_STAGES, 1, 4 * self.warpgroups + 4)

    @property
    def q_ring(self) -> Ring:
        stage_bytes = cdiv(self.key_size, SLAB) * self.rows * LINE_BYTES
        return Ring(1, self.v.raw_end, stage_bytes, self.q_stages, 1, self.rows // 16)

    def _side(self, number: int, offset: int, size: int, dtype: str, stages: int) -> Side:
        writers, stage_bytes = 4 if self.latent else 2, self.keys * round_up(size, SLAB) * 2
        ring = Ring(number, offset, stage_bytes, stages, writers, 4 * self.warpgroups)
        box_rows = gcd(self.page_rows, self.keys // writers)
        boxed = self.by_tma and not (self.codes or box_rows % 8 or size % SLAB)
        return Side(ring, size, dtype, self.codes, self.keys // writers, box_rows * boxed)

    @property
    def k(self) -> Side:
        return self._side(2, TILES_AT, self.key_size, self.dtype, self.k_stages)

    @property
    def v(self) -> Side:
        """Codes become float16 in one instruction, and probabilities lose nothing by that."""
        if self.latent:
            return self.k
        dtype = "f16" if self.codes else self.dtype
        return self._side(3, self.k.raw_end, self.value_size, dtype, self.v_stages)

    @property
    def scoring(self) -> Product:
        steps = (EIGHT_LINES, self.k.slabs * EIGHT_LINES)
        return Product(self.dtype, self.keys, self.depth, *steps, self.rows, self.held)

    @property
    def weighing(self) -> Product:
        return Product(self.v.dtype, self.keys, self.width, EIGHT_LINES, self.v.slabs * EIGHT_LINES)

    @property
    def rings(self) -> tuple[Ring, ...]:
        return (self.item_ring, self.q_ring, self.k.ring, self.v.ring)[: 4 - self.latent]

    @property
    def mail_offset(self) -> int:
        """Of what latent attention's first group hands to the second."""
        return self.q_ring.end

    @property
    def smem_bytes(self) -> int:
        return self.mail_offset + self.latent * 128 * (self.keys + 8)

    @property
    def registers(self) -> int:
        """Of each thread at launch."""
        return {1: 136, 2: 168, 3: 128}[self.warpgroups]

    @property
    def role_registers(self) -> tuple[int, ...]:
        """Of the roles after the first, which gets what is left. The last one loads."""
        if self.latent:
            return 200, 56
        return (160, 32) if self.warpgroups == 3 else (56 if self.codes else 40,)


def tuned(cfg: Config) -> Config:
    """Its tiles and stages. With the turns of two groups, values need a third stage most."""
    widest = max(cfg.key_size, cfg.value_size)
    if cfg.latent:
        keys = 32 if cfg.codes else 64
        return replace(cfg, keys=keys, q_stages=1, held=128)
    if cfg.codes and widest > 128:
        return replace(cfg, keys=48, q_stages=1, v_stages=2)
    if cfg.codes:
        return replace(cfg, q_stages=1, v_stages=2, held=cfg.depth * cfg.plain)
    if widest <= 64:
        return replace(cfg, warpgroups=3 if cfg.plain else 2, k_stages=4, v_stages=4)
    if widest <= 128:
        return replace(cfg, held=cfg.depth, q_stages=1, k_stages=3) if cfg.plain else cfg
    if cfg.value_size <= 128 and cfg.key_size <= 192:
        return replace(cfg, q_stages=1, v_stages=2)
    return replace(cfg, keys=64, q_stages=1)


def config_of(problem: Problem) -> Config:
    views = problem.views
    cfg = Config(
        DTYPES[problem.dtype],
        problem.key_size,
        problem.value_size,
        problem.latent,
        CODES[problem.format.name] if problem.format else "",
        problem.group,
        problem.page_rows if views.table else 0,
        problem.plain,
        by_tma=bool(views.k_cache.strides[1] and views.v_cache.strides[1]),
    )
    return tuned(cfg)
