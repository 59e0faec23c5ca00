"""How long a Hopper tiling takes, in microseconds. `tools/fit_cost_model.py` fits the constants."""

from typing import NamedTuple

import numpy as np

from tilewright.ops.gemm.plan.hopper.candidates import Columns
from tilewright.ops.gemm.plan.hopper.configs import in_words, scales_units, span_of, writable
from tilewright.ops.gemm.plan.hopper.constants import FITTED, Constants
from tilewright.ops.gemm.plan.hopper.tilings import max_clusters
from tilewright.ops.gemm.plan.problem import GemmProblem
from tilewright.ops.gemm.plan.waves import Array, Waves, waves
from tilewright.planning.schedules import Schedule
from tilewright.planning.targets import Target


class Side(NamedTuple):
    """MMA-M or MMA-N of a GEMM under each tiling."""

    size: Array
    rows: Array  # that one CTA multiplies
    tiles: Array  # of clusters, along it
    sharers: Array  # CTAs of a cluster that have the same rows
    is_b: Array
    odd_sector: Array  # 1 if its lines start off a 32-byte sector
    odd_line: Array  # 1 if they start on a sector, but off a 128-byte line
    fill: Array  # the part of a line that its codes take

    def weight(self, odd_sector: float, odd_line: float) -> Array:
        """What a line costs, where one that starts at an odd place takes more requests."""
        return self.fill * (1 + odd_sector * self.odd_sector + odd_line * self.odd_line)


class Job(NamedTuple):
    """All that the model knows of a GEMM under each tiling."""

    tilings: Columns
    mma_m: Side
    mma_n: Side
    waves: Waves
    tiles: Array
    max_workers: Array
    batch: Array
    k: Array
    num_accs: Array
    instructions: Array
    step_scales: Array
    scales_values: Array  # whether each decoded value is scaled, rather than sums
    spans: Array  # sums of 8-bit values in a slab, each with its own scale
    odd_output: Array
    memory_us: Array

    @property
    def doubled(self) -> Array:
        """Whether SMs hold two of this kernel's CTAs."""
        return (self.tilings.per_sm > 1) & (self.tiles > self.max_workers)


class Times(NamedTuple):
    """An estimate, and what went into it. Those parts overlap."""

    total: Array
    loops: Array
    tensor: Array
    l2: Array
    memory: Array
    finish: Array
    start: Array
    fixup: Array


def _fills(problem: GemmProblem) -> list[float]:
    bits = 8 if all(problem.quants) else 16
    return [quant.format.bits / bits if quant else 1 for quant in problem.quants]


def _side(problem: GemmProblem, is_b: Array, rows: Array, along: Array, across: Array) -> Side:
    size = np.where(is_b, problem.n * problem.epilogue.num_accs, problem.m)
    alignment = np.where(is_b, problem.b.alignment_bytes, problem.a.alignment_bytes)
    odd = (alignment < 32, (alignment >= 32) & (alignment < 128))
    fill = np.where(is_b, *_fills(problem)[::-1])
    tiles = np.ceil(size / (rows * along))
    return Side(size, np.minimum(rows, size), tiles, across, is_b, *odd, fill)


def job_of(problem: GemmProblem, t: Columns, schedule: Schedule, target: Target) -> Job:
    step_scales = sum(x.block_k < problem.k for x in problem.quants if x)
    coded = problem.quants[1] or problem.quants[0]
    scales_values = step_scales * ~scales_units(problem, coded, t, t.widest) if coded else 0
    spans = 128 / span_of(problem, 128) if all(problem.quants) else 1
    problem = in_words(problem)
    batch, m, n, k = problem[:4]
    if not (writable(problem) or problem.rounding):
        t = t._replace(direct=np.ones_like(t.direct))
    mma_m = _side(problem, t.swap_ab > 0, t.rows, t.along_m, t.along_n)
    mma_n = _side(problem, t.swap_ab == 0, t.width, t.along_n, t.along_m)
    tiles = batch * mma_m.tiles * mma_n.tiles
    max_workers = max_clusters(t.along_m * t.along_n * t.along_k, target.sms)
    load = waves(schedule, tiles, np.ceil(k / (t.k * t.along_k)), max_workers)
    num_accs, odd_output = problem.epilogue.num_accs, problem.out.alignment_bytes < 32
    a_count, b_count = (
        fill * (batch if x.batch_stride else 1)
        for x, fill in zip((problem.a, problem.b), _fills(problem), strict=True)
    )
    results = batch * m * n * sum(x.varies_both_ways for x in (problem.out, *problem.read_aux))
    memory_us = 2 * (k * (a_count * m + b_count * n * num_accs) + results) / target.bytes_per_us
    scales = (step_scales, scales_values, spans)
    scalars = (batch, k, num_accs, problem.epilogue.instructions, *scales, odd_output, memory_us)
    return Job(t, mma_m, mma_n, load, tiles, max_workers, *map(np.array, scalars))


def _slowest(*times: Array | float) -> Array:
    """A soft maximum: units that are almost equally busy also hold each other up."""
    return np.sqrt(np.sqrt(sum(np.square(np.square(time)) for time in times)))


def _groupwise_us(job: Job, tensor: Array, c: Constants) -> tuple[Array, Array]:
    """A slab's time for one group on its own, and for an SM whose groups fill each other's gaps."""
    t = job.tilings
    column = c.groupwise_column + c.groupwise_scales * (job.step_scales > 1)
    span = c.groupwise_span + c.groupwise_pass * (t.passes - 1) + c.groupwise_jump * t.jumps
    each = c.groupwise_unpack * (t.code_bits < 8) + job.spans * (span + column * t.width)
    arithmetic = each * t.rows / 64
    exposed = np.where(t.passes > 1, c.groupwise_exposed_passes, c.groupwise_exposed)
    waits = c.groupwise_step * 64 / t.k + c.groupwise_wait * job.spans * (t.passes == 1)
    alone = c.groupwise_alone * (tensor + arithmetic) / t.warpgroups + waits
    busy = np.maximum(tensor, arithmetic) + exposed * np.minimum(tensor, arithmetic)
    return alone / (1 + job.doubled), busy


def _main_loop_us(job: Job, c: Constants) -> tuple[Array, Array]:
    """One tile's K steps on one SM, and the tensor cores' part in that."""
    t, sides = job.tilings, (job.mma_m, job.mma_n)
    tensor = c.tensor * np.ceil(t.rows / 64) * np.maximum(t.width, c.narrowest + t.width / 2)
    landing = sum(x.rows * x.weight(c.landing_odd_sector, c.landing_odd_line) for x in sides)
    asking = sum(
        x.rows / x.sharers * x.weight(c.asking_odd_sector, c.asking_odd_line) for x in sides
    )
    # Clusters that want the same lines at the same time queue at the same few slices of L2.
    readers = np.minimum(np.maximum(job.mma_m.tiles, job.mma_n.tiles), job.waves.busy)
    queueing = c.queueing * readers * job.mma_m.weight(c.queueing_odd_sector, 0)
    waiting = (c.latency / (t.stages - c.stages_held) + c.step) * 64 / t.k / (1 + job.doubled)
    tensor = tensor * (1 + c.shallow / t.stages)
    groupwise = _groupwise_us(job, tensor, c)
    # With fp8, a group's MMAs and additions take turns. Only another group fills the gaps.
    scales = job.step_scales * np.where(t.smem_scales, c.promotion_smem_scales, 1)
    in_turn = c.promotion_step + c.promotion_column * t.width + c.promotion_scales * scales
    in_turn = in_turn + c.promotion_sums * t.held + c.promotion_jump * t.jumps
    in_turn = t.promotes * t.blocks * in_turn / (1 + job.doubled)
    gaps = c.promotion_tensor + c.promotion_tensor_scales * scales
    gaps = gaps + c.promotion_one_block * (t.blocks == 1) + c.promotion_tensor_jump * t.jumps
    gaps = gaps + c.promotion_shared * (t.warpgroups - 1) * 64 / t.width
    tensor = tensor * (1 + t.promotes * gaps)
    # Decoding takes the SM's arithmetic. A group also waits for each step to start and to end.
    decodes = t.code_bits > 0
    each = c.dequant + c.dequant_scales * job.scales_values + c.dequant_column * t.width
    scales_sums = job.step_scales * (job.scales_values == 0)
    each = each + c.dequant_jump * t.jumps + c.dequant_sums * scales_sums * t.held
    dequant = decodes * (each + c.dequant_groups * (t.warpgroups > 1) * 64 / t.k) * t.rows / 64
    alone = t.blocks * each * c.dequant_alone + c.dequant_step * 64 / t.k
    in_turn = in_turn + decodes * alone / (1 + job.doubled)
    # CTAs that share loads also wait for each other's decoding.
    coupled = decodes * (t.along_m * t.along_n > 1)
    busy = _slowest(tensor, dequant) * (1 + c.dequant_cluster * coupled)
    in_turn, busy = (
        np.where(decodes * t.promotes, *x) for x in zip(groupwise, (in_turn, busy), strict=True)
    )
    slab = _slowest(in_turn, busy, c.landing * landing, c.asking * asking, queueing, waiting)
    exact = job.k / t.along_k / 64
    slabs = exact + c.padded_k * (np.ceil(exact * 64 / t.k) * t.k / 64 - exact)
    return slabs * slab, slabs * busy


def _l2_us(job: Job, c: Constants) -> Array:
    """All the loads, as L2 sees them. Those of B cost more, since they are the ones that miss."""
    lines = sum(
        x.size * other.tiles * x.weight(c.l2_odd_sector, c.l2_odd_line) * (1 + c.l2_b * x.is_b)
        for x, other in ((job.mma_m, job.mma_n), (job.mma_n, job.mma_m))
    )
    return c.l2 * lines * job.batch * job.k / 8192


def _memory_us(job: Job, c: Constants) -> Array:
    """Memory is fastest when all the SMs ask for it until the end."""
    idle = 1 - job.tiles / (job.waves.rounds * job.max_workers)
    return (c.memory + c.memory_idle * idle) * job.memory_us


def _finish_us(job: Job, c: Constants) -> Array:
    """One tile's epilogue, with the other SMs writing theirs at the same time."""
    t, width = job.tilings, job.mma_n.rows / job.num_accs
    side_by_side = np.where(t.pingpong, 1, 1 + c.crowded_groups * (t.warpgroups - 1))
    each = c.result + c.instruction * job.instructions + c.direct_swapped * t.direct * t.swap_ab
    chunks = np.ceil(job.mma_n.rows / t.chunk) * (1 - t.direct)
    issuing = t.blocks * (c.chunk * chunks + width * each * side_by_side)
    all_chunks = t.blocks * np.ceil(job.mma_n.rows / t.chunk)  # which a cluster deals out along K
    issuing = issuing * np.ceil(all_chunks / t.along_k) / all_chunks
    odd = job.odd_output | ((t.swap_ab == 0) & (t.width / job.num_accs % 16 > 0))
    short = np.where(t.swap_ab, 64, t.chunk) / job.num_accs < 64  # less than a cache line at a time
    weight = 1 + c.write_odd * odd + c.write_short * short + c.write_direct * t.direct
    results = job.batch * job.mma_m.size * job.mma_n.size / job.num_accs / np.ceil(job.waves.rounds)
    issuing = issuing * (1 + t.promotes * c.promotion_finish)
    return _slowest(c.finish + issuing, c.write * weight * results / 2**21)


def _start_us(job: Job, c: Constants) -> Array:
    """A kernel starts early, and hides its set-up, if it fits beside one like itself."""
    t = job.tilings
    beside = np.where(2 * job.tiles <= job.max_workers, c.late_beside, 1)
    late = np.where(t.resident > 1, c.late_doubled * job.doubled, beside)
    clustered = t.along_m * t.along_n * t.along_k > 1
    set_up = c.late + c.late_group * t.warpgroups + c.late_cluster * clustered
    # Quantized kernels have more code to fetch, and their scales.
    more = t.promotes * c.promotion_late + (t.code_bits > 0) * c.dequant_late
    return c.start + late * set_up + more * (t.resident == 1) * t.warpgroups


def _fixup_us(job: Job, c: Constants) -> Array:
    """Adding up partial sums, in a cluster or through the workspace."""
    t, sharers = job.tilings, job.waves.sharers
    sent = t.blocks * job.mma_n.rows * (1 - 1 / t.along_k)
    in_cluster = (1 + job.doubled) * (c.cluster_sum * sent + c.cluster_cta * t.along_k)
    in_cluster += (np.ceil(job.waves.rounds / t.resident) - 1) * c.relaunch
    num_accs = np.maximum(t.rows * job.mma_n.rows / 1024, c.fixup_least)
    in_workspace = c.fixup + (c.fixup_sum + c.fixup_sharer * sharers) * num_accs
    return (t.along_k > 1) * in_cluster + (sharers > 0) * in_workspace


def estimate(job: Job, c: Constants = FITTED) -> Times:
    t, rounds, doubled = job.tilings, job.waves.rounds, job.doubled
    rounds = rounds + c.uneven * doubled * (2 * np.ceil(rounds / 2) - rounds)
    (tile, tensor), l2, finish = _main_loop_us(job, c), _l2_us(job, c), _finish_us(job, c)
    loops, between = _slowest(rounds * tile, l2), (np.ceil(rounds) - 1) * finish
    in_turn = _slowest(loops, c.pingpong * between) + c.pingpong_exposed * between
    in_step = loops + np.where(doubled, c.exposed_doubled, c.exposed) * between
    busy, memory = np.where(t.pingpong, in_turn, in_step), _memory_us(job, c)
    body = (busy**c.overlap + memory**c.overlap) ** (1 / c.overlap)
    # Where two CTAs fit an SM, some SMs get two although others have none.
    clumping = (
        c.clumping * ((t.resident > 1) & ~doubled) * tensor * job.waves.busy / job.max_workers
    )
    # Workers that share tiles drift apart along K, and no longer meet in L2.
    drift = c.drift * (job.waves.sharers > 0) * l2 * np.minimum(2 / rounds, 1)
    power = c.l2_power * l2  # near the power limit, traffic costs clock speed
    start, fixup = _start_us(job, c), _fixup_us(job, c)
    total = start + body + clumping + drift + power + finish + fixup
    # Each CTA along K needs a step of its own.
    total = np.where(job.k > t.k * (t.along_k - 1), total, np.inf)
    return Times(total, rounds * tile, rounds * tensor, l2, memory, finish, start, fixup)


def among_others_us(job: Job) -> Array:
    """What a GEMM of few rows loses in a model, which timing it on its own does not show.

    It starts while an unlike kernel still holds some SMs. If two of its CTAs fit one SM, the free
    SMs get two each, and those finish late. Short steps lose up to a microsecond, as does a single
    wave of narrow tiles. All were timed in Llama's and Qwen's layers, in bfloat16 and int4.
    """
    t, rows = job.tilings, np.where(job.mma_m.is_b, job.mma_n.size, job.mma_m.size)
    clumps = ((t.resident > 1) & ~job.doubled) * 0.3 * np.maximum(job.memory_us - 5, 0)
    short_steps = np.log2(256 / t.k) * np.minimum(0.05 * job.memory_us, 1)
    narrow = job.mma_n.is_b & (t.width < 64) & (job.waves.rounds == 1)
    lost = clumps + short_steps + narrow * np.minimum(0.1 * job.memory_us, 0.8)
    return (rows <= 16) * (1 - t.promotes) * lost


def static_weights_us(job: Job, times: Times) -> Array:
    """Static weights keep memory busy between kernels, so little counts but idle SMs.

    They want long steps, and all of an SM's shared memory to wait in. As MMA-M they are quicker to
    use up, and as MMA-N they fill several waves more evenly. Timed in Llama's and Qwen's layers.
    """
    t, rounds = job.tilings, np.ceil(job.waves.rounds)
    as_m = job.mma_m.is_b & (t.width == np.ceil(job.mma_n.size / 8) * 8)
    as_n = job.mma_n.is_b & (t.width >= 32) & (rounds > 1)
    alone = (t.resident == 1) & (t.along_m * t.along_n == 1) & ((t.along_k == 1) | (rounds == 1))
    suits = (t.k == 256) & alone & (as_m | as_n) & np.isfinite(times.total)
    ctas = job.tiles * t.along_k / rounds
    idle = 1 - ctas / job.max_workers.max(initial=1)
    return np.where(suits, job.memory_us * (1 + 0.15 * idle), times.total + job.memory_us)
