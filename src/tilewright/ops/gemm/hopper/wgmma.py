"""`wgmma` at any width that is a multiple of 8.

Gluon's tensors have sides that are powers of two. So a group's sums are a tuple of chunks, each
`[64, chunk]`, block after block, and one instruction takes as many of their registers as it needs.
Each step jumps to the instructions for the launch's width.
"""

from collections.abc import Iterable
from typing import TypeAlias

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tilewright.ops.gemm.plan.hopper.configs import Variant
from tilewright.runtime.triton.v3_8 import inline_asm

Sums: TypeAlias = gl.tuple
WAIT_FOR_PREVIOUS = gl.constexpr("wgmma.wait_group.sync.aligned 1;")


@gluon.jit
def zeros(V: gl.constexpr) -> Sums:
    MMA: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, V.frame.chunk, 16])
    return (gl.zeros([64, V.frame.chunk], gl.float32, MMA),) * len(V.frame.all_chunks)


@gluon.constexpr_function
def _in_place(registers: int, others: str) -> str:
    """Constraints that tie each register of the sums to itself."""
    return ",".join(["=f"] * registers + [str(i) for i in range(registers)]) + others


@gluon.constexpr_function
def _descriptor(
    name: str, operand: int, along_k: bool, lines: int, step: int, row: int, k: int
) -> str:
    """An operand lies in slabs of 128-byte lines, swizzled, with 8 lines to each 1,024 bytes."""
    if along_k:  # a line is 64 k of one row, and a slab has a line for each row
        offset, slab_bytes = (k // 64 * lines + row) * 128 + k % 64 * 2, 16
    else:  # a line is 64 rows at one k, and a slab has a line for each k
        offset, slab_bytes = (row // 64 * step + k) * 128, step * 128
    low, high = slab_bytes // 16 << 16 | offset // 16, 1 << 30 | 1024 // 16
    return f"add.u32 low, ${operand}, {low}; mov.b64 {name}, {{low, {high}}};"


@gluon.constexpr_function
def _registers(operands: Iterable[int]) -> str:
    return "{" + ", ".join([f"${operand}" for operand in operands]) + "}"


@gluon.constexpr_function
def _products(v: Variant, width: int, blocks: int, ks: range, adds: bool) -> str:
    """The operands are the sums of `blocks` twice, Q, the width's number, and then P."""
    frame, each = v.frame, v.frame.sum_registers // v.frame.blocks
    q_operand, p_operand = 2 * blocks * each, 2 * blocks * each + 2
    shape = f"m64n{width}k{32 // frame.itemsize}.f32.{v.types}"
    transposes = [1 - v.p_along_k] * (not frame.code_bits) + [1 - v.q_along_k]
    flags = ", 1, 1" + "".join([f", {flag}" for flag in transposes if frame.itemsize == 2])
    q_lines = v.lines("q") if v.grouped else width
    lines = ["wgmma.fence.sync.aligned;"]
    for k in ks:
        lines.append(_descriptor("q", q_operand, v.q_along_k, q_lines, frame.k, 0, k))
        for block in range(blocks):
            p = "p"
            if frame.code_bits:
                first = p_operand + 4 * blocks * ks.index(k) + 2 * block
                p = _registers([first, first + 1, first + 2 * blocks, first + 2 * blocks + 1])
            else:
                lines.append(
                    _descriptor(p, p_operand, v.p_along_k, frame.rows, frame.k, block * 64, k)
                )
            sums = _registers(range(block * each, block * each + width // 2))
            keeps = 1 if adds or k > ks.start else 0 if len(v.widths) == 1 else "never"
            lines.append(f"wgmma.mma_async.sync.aligned.{shape} {sums}, {p}, q, {keeps}{flags};")
    return "\n".join([*lines, "wgmma.commit_group.sync.aligned;"])


@gluon.constexpr_function
def _text(v: Variant, blocks: int, k_begin: int, k_end: int, adds: bool) -> str:
    cases = [_products(v, width, blocks, range(k_begin, k_end, 16), adds) for width in v.widths]
    number = 2 * v.frame.sum_registers // v.frame.blocks * blocks + 1
    if len(cases) > 1:
        labels = ", ".join([f"case{i}" for i in range(len(cases))])
        cases = [f"case{i}: {case} bra.uni done;" for i, case in enumerate(cases)]
        cases = [f"cases: .branchtargets {labels}; brx.idx.uni ${number}, cases;", *cases, "done:"]
    # With a constant in place of `never`, `ptxas` would give each width sums of its own.
    start = f"{{ .reg .b32 low; .reg .b64 p, q; .reg .pred never; setp.lt.s32 never, ${number}, 0;"
    return "\n".join([start, *cases, "}"])


@gluon.jit
def _issue(
    TEXT: gl.constexpr, sums: Sums, p: gl.tuple, stage: gl.tensor, width: gl.tensor, V: gl.constexpr
) -> Sums:
    P_REGISTERS: gl.constexpr = 2 * len(p) if V.frame.code_bits else 1
    KINDS: gl.constexpr = _in_place(len(sums) * V.frame.chunk // 2, ",r" * (2 + P_REGISTERS))
    q, number = stage + V.frame.p_bytes // 16, (width - V.widths.start) // V.widths.step
    return inline_asm(TEXT, KINDS, sums + (q, number) + p, sums.type.types)


@gluon.jit
def issue_step(
    sums: Sums, stage: gl.tensor, top: gl.tensor, width: gl.tensor, V: gl.constexpr
) -> Sums:
    """Start `sums += P @ Q.T` for P's rows from `top` on, and wait for the step before.

    `stage` comes from `ring.operands_at`.
    """
    ROW_BYTES: gl.constexpr = 128 if V.p_along_k else 2 * V.frame.k
    TEXT: gl.constexpr = _text(V, V.frame.blocks, 0, V.frame.k, True) + WAIT_FOR_PREVIOUS
    return _issue(TEXT, sums, (stage + top * (ROW_BYTES // 16),), stage, width, V)


@gluon.jit
def issue_fresh(
    parts: Sums, stage: gl.tensor, top: gl.tensor, width: gl.tensor, V: gl.constexpr
) -> Sums:
    """Start `parts = P @ Q.T` for one block."""
    return _issue(_text(V, 1, 0, V.frame.k, False), parts, (stage + top * 8,), stage, width, V)


@gluon.jit
def issue_run(
    sums: Sums, p: gl.tuple, stage: gl.tensor, width: gl.tensor, K: gl.constexpr, V: gl.constexpr
) -> Sums:
    """Like `issue_step` for the run from `K` on, or like `issue_fresh` where units are scaled.

    P is in registers: for each 8 of K, a tensor for each block.
    """
    ADDS: gl.constexpr = V.decoding.scaling != "unit"
    TEXT: gl.constexpr = _text(V, V.frame.blocks, K, K + V.decoding.run, ADDS)
    return _issue(TEXT + WAIT_FOR_PREVIOUS if ADDS else TEXT, sums, p, stage, width, V)


@gluon.jit
def drain(sums: Sums, BUT_LAST: gl.constexpr = False) -> Sums:
    """Wait for the products that have been started. Their sums must not be read before."""
    KINDS: gl.constexpr = _in_place(len(sums) * sums[0].numel // 128, "")
    TEXT: gl.constexpr = WAIT_FOR_PREVIOUS if BUT_LAST else "wgmma.wait_group.sync.aligned 0;"
    return inline_asm(TEXT, KINDS, sums, sums.type.types)
