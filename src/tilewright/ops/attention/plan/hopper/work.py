"""How the Hopper kernel's work is dealt. `portable/schedule.py` does it, by the lengths."""

from math import gcd
from typing import Any, NamedTuple

from tilewright.ops.attention.plan.hopper import configs
from tilewright.ops.attention.plan.hopper.configs import ITEM_BYTES, Config
from tilewright.ops.attention.plan.problem import MAX_HEAD_SIZE, Problem, View
from tilewright.planning.matrix import VECTOR_BYTES, cdiv, round_up
from tilewright.planning.targets import Target

L2_BYTES = 20 * 2**20  # of keys and values that the tiles which run together may have
# In the time of a block of keys:
ITEM_COST = 1  # starting and finishing an item
SHARING_COST = 3  # storing and combining a worker's partials
LEAST_STRETCH = 2
TOLERANCE = 16  # Tiles stay whole where that loses less than this part of the time.


class Item(NamedTuple):
    """A tile of queries and a range of its blocks of keys. In memory each field is an int32."""

    block: Any
    blocks: Any  # 0 says that no work is left
    next: Any  # the entry that its worker takes after it, or 0 for whichever is due
    sequence: Any
    begin: Any  # `[begin, stop)` are the keys that may be read
    stop: Any
    page: Any  # where there is no page table
    kv_head: Any
    row: Any  # of its first token in q
    tokens: Any
    head: Any  # its first query head
    position: Any  # of its first token among the keys
    token: Any  # and among the sequence's queries
    slot: Any  # for its partial, or -1 if it has all the tile's keys
    rank: Any  # among the tile's items
    size: Any  # how many those are


class Lists(NamedTuple):
    """The parts of the scratch memory."""

    partials: Any
    items: Any
    ticket: Any  # the entry that is due
    faults: Any  # for each sequence, NaN or 0


class Persistent(NamedTuple):
    """The launches of a schedule, the Hopper kernel and, if tiles may be shared, their sums."""

    config: Config
    workers: int
    tiles: int  # a bound, over all heads
    batch: int
    shares: bool
    section_blocks: int  # of keys that stay in L2
    decoded: int = 0  # Packed sequences of up to so many queries are left out.

    @property
    def entries(self) -> int:
        return self.tiles + 2 * self.workers

    @property
    def words(self) -> Lists:
        """The size of each part, in 32 bits."""
        partials = 2 * self.workers * self.config.partial_floats * self.shares
        return Lists(partials, self.entries * ITEM_BYTES // 4, 32, round_up(self.batch, 4))


def unit_of(cache: View) -> int:
    """Keys are found by offsets of 32 bits, in units of so many elements."""
    return gcd(*cache.strides[:3], 4096)


def _in_vectors(view: View, size: int) -> bool:
    steps = gcd(*view.strides[:3], size) * view.dtype.itemsize
    return view.aligned and view.strides[3] == 1 and steps % VECTOR_BYTES == 0 and view.span > 0


def q_sizes(problem: Problem) -> tuple[int, ...]:
    outer = (1, problem.rows) if problem.packed else (problem.batch, problem.queries)
    return (*outer, problem.kv_heads * problem.group, problem.key_size)


def can_run(problem: Problem, target: Target) -> bool:
    views = problem.turned.views
    caches = ((views.k_cache, problem.key_size), (views.v_cache, problem.value_size))
    q_sides = zip(q_sizes(problem), views.q.strides, strict=True)
    return (
        target.runs_hopper
        and problem.dtype in configs.DTYPES
        and (problem.latent or max(problem.key_size, problem.value_size) <= MAX_HEAD_SIZE)
        and all(_in_vectors(*operand) for operand in ((views.q, problem.key_size), *caches))
        and all(cache.span // unit_of(cache) < 2**31 - 1 for cache, _ in caches)
        and all(0 < stride < 2**39 for size, stride in q_sides if size > 1)
        and configs.config_of(problem).smem_bytes <= target.smem_bytes
    )


def _sharing_may_pay(problem: Problem, cfg: Config, tiles: int, workers: int) -> bool:
    """If the sizes already say that the device would share nothing, a launch is spared."""
    fewest = max(problem.tokens - (problem.batch - 1) * problem.queries, 0)
    left, right = problem.options.reach
    keys = min(problem.capacity, left + right + cfg.tokens)
    if tiles >= workers:  # Then a sequence's shortest tile counts.
        keys = min(keys, problem.capacity - fewest + cfg.tokens + right)
    blocks, idle = cdiv(keys, cfg.keys), 1.0
    if fewest == problem.queries:
        own = cdiv(fewest, cfg.tokens) * cfg.head_tiles * problem.kv_heads
        idle = -own % workers / workers - cdiv(own, workers) / TOLERANCE
    steps = (problem.batch + tiles // workers) * workers * (problem.capacity // cfg.keys + 8)
    return blocks * idle > SHARING_COST and steps < 2**31


def persistent(problem: Problem, target: Target) -> Persistent:
    cfg = configs.config_of(problem)
    tiles = problem.batch * cdiv(problem.queries, cfg.tokens)
    tiles = min(tiles, problem.tokens // cfg.tokens + problem.batch)
    tiles *= cfg.head_tiles * problem.kv_heads
    may_share = problem.options.splits != 1 and not problem.invariant
    shares = may_share and _sharing_may_pay(problem, cfg, tiles, target.sms)
    block_bytes = cfg.keys * (cfg.k.row_bytes + cfg.v.row_bytes * (not cfg.latent))
    workers = target.sms if shares else min(target.sms, tiles)
    return Persistent(cfg, workers, tiles, problem.batch, shares, L2_BYTES // block_bytes)
