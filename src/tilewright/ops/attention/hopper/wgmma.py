"""The two products of a step, for one group. Operands in shared memory come from `operand_at`."""

from typing import TypeAlias

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tilewright.device.hopper import ptx
from tilewright.ops.attention.hopper import warp
from tilewright.ops.attention.hopper.warp import filled, listed
from tilewright.ops.attention.plan.hopper.configs import Product
from tilewright.runtime.triton.v3_8 import inline_asm

Matrix: TypeAlias = gl.tuple  # a thread's upper row and its lower


@gluon.jit
def zeros(COLUMNS: gl.constexpr) -> Matrix:
    return ((gl.to_tensor(0.0),) * (COLUMNS // 4),) * 2


@gluon.constexpr_function
def _tied(count: int, kind: str, others: str) -> str:
    return ",".join([f"={kind}"] * count + [str(i) for i in range(count)]) + others


@gluon.constexpr_function
def _descriptor(name: str, operand: int, offset: int, slab_bytes: int, eight_bytes: int) -> str:
    """Lines of 128 bytes, swizzled. The last two are the steps to the next slab and 8 lines."""
    low, high = slab_bytes // 16 << 16 | offset // 16, 1 << 30 | eight_bytes // 16
    return f"add.u32 low, ${operand}, {low}; mov.b64 {name}, {{low, {high}}};"


@gluon.constexpr_function
def _product(columns: int, dtype: str, operands: str) -> str:
    """Its sums are the first operands, row after row."""
    each = columns // 4
    sums = listed(i + row * each + j for i in range(0, each, 2) for row in (0, 1) for j in (0, 1))
    return f"wgmma.mma_async.sync.aligned.m64n{columns}k16.f32.{dtype}.{dtype} {sums}, {operands};"


@gluon.constexpr_function
def _batch(lines: list[str]) -> str:
    start = "{ .reg .b32 low; .reg .b64 a, b; wgmma.fence.sync.aligned;"
    return "\n".join([start, *lines, "wgmma.commit_group.sync.aligned; }"])


@gluon.constexpr_function
def _scoring(how: Product) -> str:
    """After the scores, the operands are the tile, the block, and the tile's held words."""
    first, lines = how.block // 2, []
    for k in range(0, how.channels, 16):
        slab, within, keeps = k // 64, k % 64 * 2, int(k > 0)
        offset = slab * how.slab_bytes + within
        lines.append(_descriptor("b", first + 1, offset, 16, how.eight_bytes))
        if k < how.held:
            a = listed(range(first + 2 + k // 4, first + 6 + k // 4))
            lines.append(_product(how.block, how.dtype, f"{a}, b, {keeps}, 1, 1, 0"))
        else:
            lines.append(_descriptor("a", first, slab * how.rows * 128 + within, 16, 1024))
            lines.append(_product(how.block, how.dtype, f"a, b, {keeps}, 1, 1, 0, 0"))
    return _batch(lines)


@gluon.constexpr_function
def _weighing(how: Product) -> str:
    """After the sums twice, the operands are the block, `adds`, and the weights' words."""
    block, each, steps = how.channels, how.block // 8, (how.slab_bytes, how.eight_bytes)
    lines = [f".reg .pred adds; setp.ne.b32 adds, ${block + 1}, 0;"]
    for eight in range(0, each, 2):
        a = listed(block + 2 + eight + j + row * each for j in (0, 1) for row in (0, 1))
        lines.append(_descriptor("b", block, eight * how.eight_bytes, *steps))
        keeps = 1 if eight else "adds"
        lines.append(_product(how.channels, how.dtype, f"{a}, b, {keeps}, 1, 1, 1"))
    return _batch(lines)


@gluon.jit
def _rows_of(numbers: gl.tuple) -> Matrix:
    return numbers[: len(numbers) // 2], numbers[len(numbers) // 2 :]


@gluon.jit
def hold(tile: gl.tensor, HOW: gl.constexpr) -> gl.tuple:
    """The words of the first channels of the 64 rows at this address. They alternate by row."""
    HELD: gl.constexpr = HOW.held
    lane, words = warp.lane(), ()
    line = tile + ((ptx.thread_in_group() >> 5) * 16 + (lane & 15)) * 128
    for k in gl.static_range(0, HELD, 16):
        at = line + k // 64 * HOW.rows * 128 + (((lane >> 4) + k % 64 // 8 ^ lane & 7) << 4)
        words += warp.load_matrices(at)
    return words


@gluon.jit
def start_scoring(tile: gl.tensor, held: gl.tuple, block: gl.tensor, HOW: gl.constexpr) -> Matrix:
    KINDS: gl.constexpr = "=f," * (HOW.block // 2) + "r," * len(held) + "r,r"
    like = (gl.to_tensor(0.0),) * (HOW.block // 2)
    return _rows_of(inline_asm(_scoring(HOW), KINDS, (tile, block) + held, like.type.types))


@gluon.jit
def start_weighing(
    acc: Matrix, adds: gl.tensor, weights: Matrix, block: gl.tensor, HOW: gl.constexpr
) -> Matrix:
    """`weights @ block`, added to `acc` unless `adds` is 0."""
    KINDS: gl.constexpr = _tied(HOW.channels // 2, "f", ",r" * (2 + HOW.block // 4))
    sums = acc[0] + acc[1]
    operands = sums + (block, adds) + weights[0] + weights[1]
    return _rows_of(inline_asm(_weighing(HOW), KINDS, operands, sums.type.types))


@gluon.jit
def _through(TEXT: gl.constexpr, matrix: Matrix) -> Matrix:
    numbers = matrix[0] + matrix[1]
    KINDS: gl.constexpr = _tied(len(numbers), "f" if numbers[0].dtype == gl.float32 else "r", "")
    return _rows_of(inline_asm(TEXT, KINDS, numbers, numbers.type.types))


@gluon.jit
def drain(matrix: Matrix, PENDING: gl.constexpr) -> Matrix:
    """Waits for all products but the last `PENDING`. Their sums must not be read before."""
    return _through(filled("wgmma.wait_group.sync.aligned #;", PENDING), matrix)


@gluon.jit
def pinned(matrix: Matrix) -> Matrix:
    """Worked out by here, and used from here on. LLVM might move either across a `wgmma`."""
    return _through("", matrix)
