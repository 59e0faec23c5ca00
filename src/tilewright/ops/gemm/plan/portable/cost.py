"""The portable family's cost model. It is fitted on an H100, and scaled by each card's rates."""

from typing import NamedTuple

import numpy as np

from tilewright.ops.gemm.plan.portable.dequant import SCALED_ROWS
from tilewright.ops.gemm.plan.portable.tilings import MMA_ROWS, Tiling, by_warpgroups, loads_of
from tilewright.ops.gemm.plan.problem import GemmProblem
from tilewright.ops.gemm.plan.waves import Array, waves
from tilewright.planning.matrix import LINE_BYTES, VECTOR_BYTES, Matrix
from tilewright.planning.schedules import Schedule, SplitK
from tilewright.planning.targets import Target

SCALAR_LOADS = 5  # how much longer an operand takes if it cannot be loaded in vectors
BYTEWISE = 16  # likewise to decode, if it is not done in words


class Constants(NamedTuple):
    """`tools/fit_portable.py` rewrites them. Times are in microseconds."""

    start: float = 0.562
    tile: float = 1.31  # to start and to end
    stage: float = 0.129  # of a step's loads, that each stage adds to the start
    store: float = 0.0785  # 8,192 results, or to read as many elements of an epilogue's tensor
    spill: float = 3.04  # more for such a tensor, beside 128 sums in each thread
    instruction: float = 0.0961  # of the epilogue, for 8,192 results
    exposed: float = 0.607  # of all that, in later rounds beside another worker's products
    fixup: float = 0.896
    stream: float = 2.14  # for Stream-K, whose workers each begin one more tile
    sharer: float = 0.172
    partial: float = 0.823  # for 8,192 sums of each sharer
    narrow: float = 7.19  # more of the tensor cores' time, with fewer than `MMA_ROWS`
    fragments: float = 0.00253  # for 1,024 bytes that warps read from shared memory
    promote: float = 0.0151  # for 8,192 sums
    decode: float = 0.133  # for 8,192 elements
    decode_values: float = 0.393  # likewise, where each is scaled too
    swapped: float = 0.0316  # for a step whose sums are transposed
    drain: float = 0.0781  # that a lone worker waits for each step's sums, where it scales them
    latency: float = 0.932  # of a load
    l2: float = 0.164  # the time for a byte from there, over one from memory
    across_lines: float = 0.711  # more of that, for rows that do not start on a cache line
    across_sectors: float = 0.917  # and more again, if not even on 32 bytes
    apart: float = 0.0586  # more of that in a wave of shared tiles, which read different steps
    traffic: float = 0.493  # of all loads' time, that SMs lose to each other and to the power limit
    memory: float = 0.74
    short_reads: float = 0.0835  # more of that, where a step reads 128 bytes of each row
    softness: float = 4.2  # the power of the norm that stands for the larger of two times


FITTED = Constants()


class Job(NamedTuple):
    """What does not depend on the constants, for many tilings. Work is that of one step."""

    rounds: Array
    steps: Array
    mean_steps: Array  # of an SM, over the whole product
    crowd: Array  # workers that share an SM
    sharers: Array
    meetings: Array  # fix-ups that an SM does one after the other
    streams: Array
    sums: Array  # in units of 8,192, as are the next two
    promoted: Array
    decoded: Array
    scales_values: Array
    swapped: Array
    stages: Array
    narrow: Array
    fragments: Array
    tensor_us: Array
    loads_us: Array
    across_lines: Array  # the part of them whose rows do so, as is the next
    across_sectors: Array
    stored: Array  # for a whole tile, in units of 8,192, as are the next two
    spilled: Array
    instructions: Array
    memory_us: Array  # of the whole product
    read_bytes: Array


def _load_weight(matrix: Matrix, line: int) -> int:
    whole_vectors = line * matrix.dtype.itemsize % VECTOR_BYTES == 0
    return 1 if matrix.alignment_bytes >= VECTOR_BYTES and whole_vectors else SCALAR_LOADS


def job_of(problem: GemmProblem, tilings: list[Tiling], schedule: Schedule, target: Target) -> Job:
    (batch, m, n, k, a, b), quants = problem[:6], problem.quants
    fields = [(*t.shape, t.resident, t.stages, t.swap_ab, t.threads) for t in tilings]
    rows, cols, depth, resident, stages, swapped, threads = np.array(fields, float).T
    tiles = np.maximum(batch * np.ceil(m / rows) * np.ceil(n / cols), 1)
    steps = np.maximum(np.ceil(k / depth), 1)
    rounds, busy, sharers = waves(schedule, tiles, steps, target.sms * resident)
    splits = isinstance(schedule, SplitK)
    whole_groups = by_warpgroups(target) and problem.dtype.itemsize < 4
    n, cols = (x * problem.epilogue.num_accs for x in (n, cols))
    narrow = whole_groups & (swapped * cols + (1 - swapped) * rows < MMA_ROWS)
    sums, loads = rows * cols / 8192, loads_of(problem, tilings[0].shape, target)
    itemsize = 1 if "direct" in loads else problem.dtype.itemsize
    slowdown = np.full_like(rows, itemsize / 2)
    if itemsize == 4 and not problem.tf32:  # Splitting floats costs most in thin or crowded tiles.
        slowdown = 11 * np.maximum(64 / rows, 1) * np.maximum(sums, 1)
    a_size, b_size = (
        quant.format.bits / 8 if quant else x.dtype.itemsize
        for x, quant in zip((a, b), quants, strict=True)
    )
    a_work, b_work = (
        {"direct": 0, "words": 1}.get(load, BYTEWISE) if quant else 0
        for load, quant in zip(loads, quants, strict=True)
    )
    a_weight = _load_weight(a, k if a.row_major else m)
    b_weight = _load_weight(b, k if b.row_major else n)
    of_a, of_b = np.minimum(rows, m) * a_weight * a_size, cols * b_weight * b_size
    across_lines, across_sectors = (
        sum(x * (VECTOR_BYTES <= y.alignment_bytes < unit) for x, y in ((of_a, a), (of_b, b)))
        / (of_a + of_b)
        for unit in (LINE_BYTES, 32)
    )
    # Each element of a scalar load holds an address of its own, and a large tile's would spill.
    scalars = (rows * (a_weight > 1) + cols * (b_weight > 1)) * depth
    loaded = (of_a + of_b) * depth * np.maximum(scalars / 8192, 1) ** 2
    tall, wide = np.where(swapped, cols, rows), np.where(swapped, rows, cols)
    results = sums / problem.epilogue.num_accs
    matrices = sum(x.varies_both_ways for x in problem.read_aux)
    return Job(
        rounds=rounds,
        steps=steps,
        mean_steps=tiles * steps / target.sms,
        crowd=np.ceil(busy / target.sms),
        sharers=sharers,
        meetings=np.ceil(tiles * sharers / busy) if splits else np.sign(sharers),
        streams=np.sign(sharers) * (not splits),
        sums=sums,
        promoted=sums * any(quants) * (rows < SCALED_ROWS),
        decoded=(rows * a_work + cols * b_work) * depth / 8192,
        scales_values=rows >= SCALED_ROWS,
        swapped=swapped,
        stages=stages,
        narrow=narrow,
        fragments=(tall + wide * np.ceil(tall / MMA_ROWS)) * depth * itemsize / 1024,
        tensor_us=2 * rows * cols * depth * slowdown * target.sms / target.flops_per_us,
        loads_us=loaded * target.sms / target.bytes_per_us,
        across_lines=across_lines,
        across_sectors=across_sectors,
        stored=results * np.minimum(m / rows, 1) * (1 + matrices),
        spilled=results * matrices * (rows * cols >= 128 * threads),
        instructions=results * problem.epilogue.instructions,
        memory_us=np.full_like(rows, batch * (m * a_size + n * b_size) * k / target.bytes_per_us),
        read_bytes=depth * b_size,
    )


def estimate(job: Job, c: Constants = FITTED) -> Array:
    def larger(*times: Array) -> Array:
        return sum(time**c.softness for time in times) ** (1 / c.softness)

    tensor = larger(job.tensor_us * (1 + c.narrow * job.narrow), c.fragments * job.fragments)
    decoding = np.where(job.scales_values, c.decode_values, c.decode) * job.decoded
    arithmetic = c.promote * job.promoted + decoding + c.swapped * job.swapped
    across = 1 + c.across_lines * job.across_lines + c.across_sectors * job.across_sectors
    loads = job.loads_us * (c.l2 * across + c.apart * np.minimum(job.meetings / job.rounds, 1))
    busy = larger(tensor + arithmetic, loads)
    alone = tensor + arithmetic + c.drain * (job.promoted > 0)
    step = np.max([job.crowd * busy, alone, c.latency / (job.stages - 1)], 0)
    epilogue = c.store * job.stored + c.spill * job.spilled + c.instruction * job.instructions
    tiles = 1 + (np.ceil(job.rounds) - 1) * np.where(job.crowd > 1, c.exposed, 1)
    ends = tiles * (c.tile + c.stage * job.stages * loads + epilogue) + c.stream * job.streams
    memory = job.memory_us * (c.memory + c.short_reads * 128 / job.read_bytes)
    fixup = job.meetings * (c.fixup + job.sharers * (c.sharer + c.partial * job.sums))
    traffic = c.traffic * job.mean_steps * loads
    return c.start + larger(job.rounds * job.steps * step + ends, memory) + fixup + traffic
