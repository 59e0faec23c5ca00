"""Which kernels a call on a KV cache launches, and their grids."""

from typing import NamedTuple

from tilewright.ops.attention.plan import tilings
from tilewright.ops.attention.plan.hopper import work
from tilewright.ops.attention.plan.hopper.work import Persistent
from tilewright.ops.attention.plan.problem import Problem, width_of
from tilewright.ops.attention.plan.tilings import MERGED_FLOATS, AppendTiling, Tiling
from tilewright.planning.matrix import cdiv, power_of_two, round_up
from tilewright.planning.targets import Target

FEW_TOKENS = 16  # of a sequence, that decoding takes and appends itself
BRIEF_BLOCKS = 3  # of a worker, which leave memory free for the static weights that follow
SCANS = (1, 32, 256)  # lengths that are read at a time: by a thread, a warp, or all
LEAST_SCORES = 2**23  # of a call for which the Hopper family's schedule is worth its launch
SEGMENT_KEYS = 256  # the fewest in a segment of batch-invariant decoding
SEGMENTS = (16, 64)  # the bounds of how many a long sequence has


class Append(NamedTuple):
    tiling: AppendTiling
    heads: int  # of q in one program
    parts: int  # programs for one token
    grid: int


class Prefill(NamedTuple):
    tiling: Tiling
    grid: int
    decoded: int = 0  # Packed sequences of up to so many queries are left out.


class Decode(NamedTuple):
    """`portable/arguments.py` explains these, as `Split`."""

    tiling: Tiling
    lanes: int
    workers: int
    each: int
    least_blocks: int
    brief: int
    scan: int
    appended: int  # 0 if there is no append, or it is a launch of its own
    partial_rows: int
    partial_floats: int
    merged: int
    counters: int
    partials: int
    segments: int | None = None
    slots: int | None = None
    most_queries: int | None = None

    @property
    def grid(self) -> int:
        return self.lanes * self.workers

    @property
    def scans_again(self) -> bool:
        return self.scan == SCANS[-1]

    @property
    def workspace_floats(self) -> int:
        return self.partials * self.partial_floats


class Launches(NamedTuple):
    """They run in this order."""

    append: Append | None = None
    decode: Decode | None = None
    prefill: Prefill | Persistent | None = None


def append_of(problem: Problem, target: Target) -> Append:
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


def takes_hopper(problem: Problem, target: Target) -> bool:
    """The one choice between the families. Under `batch_invariant`, it is for prompts only."""
    if not work.can_run(problem, target):
        return False
    if problem.invariant:
        return True
    if problem.latent:
        return problem.options.splits <= 1
    scores = problem.tokens * problem.kv_heads * problem.group * problem.capacity
    return problem.queries > FEW_TOKENS and scores >= LEAST_SCORES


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
    scan = next((scan for scan in SCANS[problem.packed :] if problem.batch <= scan), SCANS[-1])
    fused = problem.views.k is not None and 0 < problem.new <= FEW_TOKENS
    appended = 0 if not fused else 1 if problem.new == 1 else 4
    partial_rows, width = min(power_of_two(rows), tiling.rows), width_of(problem.value_size)
    floats = partial_rows * width + round_up(partial_rows, 32)  # whole cache lines
    merged = MERGED_FLOATS * tiling.warps * target.warp_size // (partial_rows * width)
    merged = min(max(merged, 1), 16)
    each = 0 if splits or problem.invariant else workers // problem.batch
    blocks = (each, least_blocks, BRIEF_BLOCKS * problem.static_weights)
    partials = (partial_rows, floats, merged, lanes * workers, 2 * lanes * workers)
    return Decode(tiling, lanes, workers, *blocks, scan, appended, *partials)


def _by_segments(problem: Problem, target: Target) -> Decode:
    """Nothing that shapes a sequence's segments may depend on the batch or the cache's size."""
    decode = _decode(problem, target)
    segments = min(max(target.sms // decode.lanes, SEGMENTS[0]), SEGMENTS[1])
    least_blocks = cdiv(SEGMENT_KEYS, decode.tiling.keys)
    slots = min(segments, cdiv(max(problem.capacity, 1), least_blocks * decode.tiling.keys))
    places = min(problem.batch, 2 * decode.workers) * decode.lanes
    return decode._replace(
        least_blocks=least_blocks,
        counters=places,
        partials=places * slots,
        segments=segments,
        slots=slots,
    )


def _invariant(problem: Problem, prefill: Prefill | Persistent, target: Target) -> Launches:
    """A sequence's own queries pick its kernel, so a packed batch may need both."""
    few = min(max(tilings.decode_tiling(problem, target).rows // problem.group, 1), FEW_TOKENS)
    if problem.queries <= few:
        return Launches(decode=_by_segments(problem, target))
    if not problem.packed:
        return Launches(prefill=prefill)
    decode = _by_segments(problem._replace(queries=few), target)
    decode = decode._replace(appended=0, most_queries=few)
    return Launches(None, decode, prefill._replace(decoded=few))


def _attention(problem: Problem, target: Target) -> Launches:
    prefill = (work.persistent if takes_hopper(problem, target) else _prefill)(problem, target)
    if problem.invariant and problem.options.splits != 1:
        return _invariant(problem, prefill, target)
    if problem.options.splits == 1 or isinstance(prefill, Persistent):
        return Launches(prefill=prefill)
    # A short prompt after a long past has too few tiles to fill the card.
    starved = 2 * prefill.grid <= target.sms and problem.capacity >= 8 * problem.queries
    if problem.queries <= FEW_TOKENS or starved:
        return Launches(decode=_decode(problem, target))
    return Launches(prefill=prefill)


def launches_of(problem: Problem, target: Target) -> Launches:
    if not problem.tokens or not problem.batch:
        return Launches()
    if not problem.options.attends:
        return Launches(append_of(problem, target))
    launches = _attention(problem, target) if problem.queries else Launches()
    if isinstance(launches.prefill, Persistent) and problem.pairs:
        return launches._replace(append=append_of(problem.turning, target))
    fused = launches.decode and launches.decode.appended
    apart = problem.views.k is not None and problem.new and not fused
    return launches._replace(append=append_of(problem, target)) if apart else launches
