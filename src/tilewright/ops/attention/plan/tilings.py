"""Tile sizes, warps and pipeline depths, from the shape of a head and the size of an SM."""

from typing import NamedTuple

from tilewright.ops.attention.plan.problem import MAX_HEAD_SIZE, Problem, width_of
from tilewright.planning.matrix import VECTOR_BYTES, cdiv, power_of_two
from tilewright.planning.targets import Target

SPARE_BYTES = 2048  # of shared memory, for page numbers and reductions
BRIEF_BYTES = 32768  # of the keys and values in a window
MERGED_FLOATS = 64  # of partials that a thread holds at once
INVARIANT_QUERIES = 4  # of a sequence, that the one tile of batch-invariant decoding is made for


class AppendTiling(NamedTuple):
    kv_heads: int  # of one program
    warps: int


class Tiling(NamedTuple):
    rows: int
    keys: int
    warps: int
    buffers: int  # blocks of keys and values in shared memory
    per_sm: int = 1  # programs
    least_keys: int = 64  # that a worker takes, when decoding
    registers: int = 0  # the most for a thread, if the compiler is to be held to that


def stages_of(tiling: Tiling, problem: Problem, target: Target) -> int:
    """Triton's `num_stages`. It spends half of them on the page table, if the loop reads one."""
    # The block that is being read in place is not among those on their way.
    ahead = tiling.buffers - (_reads_in_place(tiling, target) and not problem.format)
    return 1 + ahead * (2 if problem.views.table and target.backend == "cuda" else 1)


def _reads_in_place(tiling: Tiling, target: Target) -> bool:
    """Whether the tensor cores take their operands from shared memory."""
    return (target.arch == 90 or target.has_tensor_memory) and tiling.rows >= 64


def key_width(problem: Problem) -> int:
    return sum(map(width_of, problem.key_parts))


def _is_wide(problem: Problem) -> bool:
    return max(problem.key_size, problem.value_size) > MAX_HEAD_SIZE


def _key_bytes(problem: Problem) -> int:
    """Of one key and its value in shared memory."""
    widths = key_width(problem) + width_of(problem.value_size) * (not problem.reads_once)
    return widths * problem.views.k_cache.dtype.itemsize


def smem_bytes(tiling: Tiling, problem: Problem, target: Target) -> int:
    """A bound: the buffers, the queries, and what changes its layout on the way."""
    width = max(key_width(problem), width_of(problem.value_size))
    itemsize = 6 if problem.dtype.itemsize == 4 else 2  # Float32 is three bfloat16 parts.
    loop = tiling.buffers * tiling.keys * _key_bytes(problem) + tiling.rows * width * itemsize
    if target.arch != 90 or tiling.rows < 64:  # The warps may exchange their probabilities.
        loop += tiling.rows * tiling.keys * itemsize
    if problem.format:  # Codes may be stored once more, converted.
        loop += 2 * tiling.keys * width * itemsize
    if problem.views.mask:  # It changes its layout too.
        loop += tiling.rows * tiling.keys * 4
    return max(loop, tiling.rows * width * 4) + SPARE_BYTES


def _fitted(tiling: Tiling, problem: Problem, target: Target) -> Tiling:
    """Gives up depth, then keys, then rows, until it fits. Then as many share an SM as can."""
    if target.backend == "hip":  # Its loads go through registers, which hold one block.
        tiling = tiling._replace(buffers=1, warps=min(tiling.warps, 4))
    while smem_bytes(tiling, problem, target) > target.smem_bytes:
        if not tiling.buffers:
            came = f"q is {problem.dtype} with heads of size {problem.key_size}"
            raise ValueError(f"{came}: want 16 bits for so wide a head on {target.name}")
        if tiling.buffers > 2 or (tiling.keys, tiling.rows) == (16, 16):
            tiling = tiling._replace(buffers=tiling.buffers - 1)
        elif tiling.keys > 16 and 2 * tiling.keys >= tiling.rows:
            tiling = tiling._replace(keys=tiling.keys // 2)
        else:
            tiling = tiling._replace(rows=tiling.rows // 2, warps=min(tiling.warps, 4))
    room = target.room_for(smem_bytes(tiling, problem, target))
    return tiling._replace(per_sm=min(tiling.per_sm, room))


def _tile_rows(problem: Problem, most: int) -> int:
    """Float32 and wide heads take so many registers that fewer rows fit."""
    if problem.dtype.itemsize == 4:
        most = 32 if max(problem.key_size, problem.value_size) <= 128 else 16
    if _is_wide(problem):
        most = 16
    if problem.invariant:  # The longest sequence of the batch must not shape the tile.
        return min(most, 64)
    return min(max(power_of_two(problem.queries * problem.group), 16), most)


def _one_block_each(tiling: Tiling, problem: Problem, target: Target) -> bool:
    """Then a pipeline would only delay it. An engine keeps to the kernels that it has rehearsed."""
    lanes = problem.kv_heads * cdiv(problem.queries * problem.group, tiling.rows)
    blocks = problem.batch * lanes * cdiv(problem.capacity, tiling.keys)
    free = not (problem.static_weights or problem.invariant or problem.options.splits)
    return free and target.backend == "cuda" and tiling.rows < 64 and blocks <= target.sms


def decode_tiling(problem: Problem, target: Target) -> Tiling:
    rows = _tile_rows(problem, 64 if problem.value_size <= 128 else 32)
    if problem.invariant:
        rows = min(max(power_of_two(INVARIANT_QUERIES * problem.group), 16), rows)
    keys = 32 if problem.dtype.itemsize == 4 or _key_bytes(problem) > 512 else 64
    if _is_wide(problem):
        return _fitted(Tiling(rows, keys, 4, 2, per_sm=2), problem, target)
    # While a worker multiplies, or its pipeline drains between sequences, others on its SM keep
    # memory busy. With few sequences, more than two only mean more partials.
    many = problem.batch * problem.kv_heads > target.sms and not problem.invariant
    if many and rows == 16 and keys == 64:
        # A window of narrow heads is so short that the number of steps counts most.
        brief = sum(problem.options.reach) * _key_bytes(problem) <= BRIEF_BYTES
        return _fitted(Tiling(rows, keys if brief else keys // 2, 2, 2, per_sm=4), problem, target)
    tiling = _fitted(Tiling(rows, keys, 4, 2, per_sm=2), problem, target)
    return tiling._replace(buffers=0) if _one_block_each(tiling, problem, target) else tiling


def prefill_tiling(problem: Problem, target: Target) -> Tiling:
    rows = _tile_rows(problem, 128)
    keys = 32 if problem.dtype.itemsize == 4 or _is_wide(problem) else 64
    tiling = Tiling(rows, keys, 8 if rows == 128 else 4, 3)
    plain = not (problem.format or problem.views.mask)
    if target.arch == 90 and rows == 128 and _key_bytes(problem) == 512 and plain:
        # One program's softmax hides behind another's products, if two fit an SM. Rotated queries
        # stay in registers, and leave too few for that.
        if problem.pairs:
            tiling = tiling._replace(keys=128)
        elif not (problem.options.softcap or problem.views.slopes or problem.value_size > 128):
            tiling = tiling._replace(buffers=2, per_sm=2, registers=128)
    return _fitted(tiling, problem, target)


def append_tiling(problem: Problem, target: Target) -> AppendTiling:
    """A thread takes 16 bytes of a key, and of each query in its group."""
    threads = cdiv(width_of(problem.key_size) * problem.dtype.itemsize, VECTOR_BYTES)
    kv_heads = min(power_of_two(problem.kv_heads), max(2 * target.warp_size // threads, 1))
    return AppendTiling(kv_heads, cdiv(kv_heads * threads, target.warp_size))
