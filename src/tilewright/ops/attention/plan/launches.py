"""Which kernels a call on a KV cache launches, and their grids."""

from typing import NamedTuple

from tilewright.ops.attention.plan import tilings
from tilewright.ops.attention.plan.problem import Problem, width_of
from tilewright.ops.attention.plan.tilings import MERGED_FLOATS, AppendTiling, Tiling
from tilewright.planning.matrix import Tile, cdiv, power_of_two, round_up
from tilewright.planning.plan import Plan
from tilewright.planning.schedules import DataParallel, StreamK
from tilewright.planning.targets import Target

FEW_TOKENS = 16  # of a sequence, that decoding takes and appends itself
BRIEF_BLOCKS = 3  # of a worker, which leave memory free for the static weights that follow
SCANS = (1, 32, 256)  # lengths that are read at a time: by a thread, a warp, or all
THREADS_PER_SM = 1024  # that every card holds


class Append(NamedTuple):
    tiling: AppendTiling
    heads: int  # of q in one program
    parts: int  # programs for one token
    grid: int


class Prefill(NamedTuple):
    tiling: Tiling
    grid: int


class Decode(NamedTuple):
    """`portable/decode.py` explains these."""

    tiling: Tiling
    lanes: int
    workers: int
    least_blocks: int
    brief: int
    scan: int
    appended: int  # 0 if there is no append, or it is a launch of its own
    partial_rows: int
    partial_floats: int
    merged: int

    @property
    def grid(self) -> int:
        return self.lanes * self.workers

    @property
    def workspace_floats(self) -> int:
        return 2 * self.grid * self.partial_floats


class Launches(NamedTuple):
    """They run in this order."""

    append: Append | None
    attention: Prefill | Decode | None


def _append(problem: Problem, target: Target) -> Append:
    tiling = tilings.append_tiling(problem, target)
    heads = tiling.kv_heads * min(power_of_two(problem.group), 4)
    parts = cdiv(problem.kv_heads, tiling.kv_heads)
    if problem.pairs and not problem.options.attends:
        parts = max(parts, cdiv(problem.kv_heads * problem.group, heads))
    return Append(tiling, heads, parts, problem.tokens * parts)


def _prefill(problem: Problem, target: Target) -> Prefill:
    tiling = tilings.prefill_tiling(problem, target)
    tiles = problem.batch * cdiv(problem.queries * problem.group, tiling.rows)
    if problem.packed:
        tiles = problem.rows * problem.group // tiling.rows + problem.batch
    return Prefill(tiling, tiles * problem.kv_heads)


def _workers(most: int, batch: int) -> int:
    """Nearly `most`. If it can be, no worker straddles two sequences of a batch of equal ones."""
    near = range(most, most * 7 // 8, -1)
    return next((count for count in near if count % batch == 0 or batch % count == 0), most)


def _decode(problem: Problem, target: Target) -> Decode:
    tiling, rows = tilings.decode_tiling(problem, target), problem.queries * problem.group
    lanes, splits = problem.kv_heads * cdiv(rows, tiling.rows), problem.options.splits
    workers = _workers(max(target.sms * tiling.per_sm // lanes, 1), problem.batch)
    workers = min(workers, problem.batch * cdiv(max(problem.capacity, 1), tiling.keys))
    if splits:
        workers = min(splits * problem.batch, max(16 * target.sms // lanes, 2))
    least_blocks = 1 if splits else cdiv(tiling.least_keys, tiling.keys)
    scan = next((scan for scan in SCANS if problem.batch <= scan), SCANS[-1])
    fused = problem.views.k is not None and 0 < problem.new <= FEW_TOKENS
    appended = 0 if not fused else 1 if problem.new == 1 else 4
    partial_rows, width = min(power_of_two(rows), tiling.rows), width_of(problem.value_size)
    floats = partial_rows * width + round_up(partial_rows, 32)  # whole cache lines
    merged = MERGED_FLOATS * tiling.warps * target.warp_size // (partial_rows * width)
    merged = min(max(merged, 1), 16)
    blocks = (least_blocks, BRIEF_BLOCKS * problem.static_weights)
    return Decode(tiling, lanes, workers, *blocks, scan, appended, partial_rows, floats, merged)


def _attention(problem: Problem, target: Target) -> Prefill | Decode:
    prefill, splits = _prefill(problem, target), problem.options.splits
    # A short prompt after a long past has too few tiles to fill the card.
    starved = 2 * prefill.grid <= target.sms and problem.capacity >= 8 * problem.queries
    shares_keys = problem.queries <= FEW_TOKENS or starved
    may_share = splits != 1 and not problem.invariant
    return _decode(problem, target) if shares_keys and may_share else prefill


def launches_of(problem: Problem, target: Target) -> Launches:
    if not problem.tokens or not problem.batch:
        return Launches(None, None)
    if not problem.options.attends:
        return Launches(_append(problem, target), None)
    attention = _attention(problem, target) if problem.queries else None
    fused = isinstance(attention, Decode) and attention.appended
    apart = problem.views.k is not None and problem.new and not fused
    return Launches(_append(problem, target) if apart else None, attention)


def plan_of(problem: Problem, launches: Launches, target: Target) -> Plan:
    """It describes the last launch. Its tile is `(query rows, keys, head width)`."""
    append, attention = launches
    width, workspace_bytes = width_of(problem.key_size), 0
    if attention is None:
        last = append or _append(problem, target)
        kind, tile = "append", Tile(last.heads, last.tiling.kv_heads, width)
        warps, grid = last.tiling.warps, append.grid if append else 0
        per_sm = min(THREADS_PER_SM // (warps * target.warp_size), 16)
        smem_bytes = last.heads * width_of(max(problem.key_size, problem.value_size)) * 4
    else:
        tiling = attention.tiling
        kind = "decode" if isinstance(attention, Decode) else "prompt"
        tile = Tile(tiling.rows, tiling.keys, width)
        warps, grid, per_sm = tiling.warps, attention.grid, tiling.per_sm
        smem_bytes = tilings.smem_bytes(tiling, problem, target)
    if isinstance(attention, Decode):
        workspace_bytes = 4 * attention.workspace_floats
    dtype = str(problem.dtype).removeprefix("torch.")
    words = ("portable", kind, dtype, problem.format and problem.format.name, tile)
    return Plan(
        name="_".join(str(word) for word in words if word),
        pipeline="portable",
        schedule=StreamK(grid) if kind == "decode" else DataParallel(),
        tile=tile,
        grid=grid,
        threads=warps * target.warp_size,
        max_workers=per_sm * target.sms,
        smem_bytes=smem_bytes,
        workspace_bytes=workspace_bytes,
        note="the append is a launch of its own, before this one" if append and attention else "",
        work=(),
    )
