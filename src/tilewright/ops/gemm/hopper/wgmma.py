"""`wgmma` at any width that is a multiple of 8.

Gluon's tensors have sides that are powers of two. So a group's sums are a tuple of chunks, each
`[64, chunk]`, block after block, and one instruction takes as many of their registers as it needs.
Each step jumps to the instructions for the launch's width. A and B are the instruction's operands.
"""

from collections.abc import Iterable
from typing import TypeAlias

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tilewright.ops.gemm.plan.hopper.configs import KernelConfig
from tilewright.runtime.triton.v3_8 import inline_asm

Acc: TypeAlias = gl.tuple
WAIT_FOR_PREVIOUS = gl.constexpr("wgmma.wait_group.sync.aligned 1;")


@gluon.jit
def zeros(CFG: gl.constexpr) -> Acc:
    MMA: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, CFG.tile.chunk, 16])
    return (gl.zeros([64, CFG.tile.chunk], gl.float32, MMA),) * len(CFG.tile.all_chunks)


@gluon.constexpr_function
def _in_place(registers: int, others: str, kind: str = "=f") -> str:
    """Constraints that tie each register of the sums to itself."""
    return ",".join([kind] * registers + [str(i) for i in range(registers)]) + others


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
def _products(cfg: KernelConfig, width: int, blocks: int, ks: range, adds: bool) -> str:
    """The operands are the sums of `blocks` twice, B, the width's number, and then A."""
    tile, each = cfg.tile, cfg.tile.product_registers
    b_operand, a_operand = 2 * blocks * each, 2 * blocks * each + 2
    cols, sums = width // tile.passes, "s32" if cfg.integer else "f32"
    shape = f"m64n{cols}k{32 // tile.itemsize}.{sums}.{cfg.types}"
    transposes = [1 - cfg.m_along_k] * (not tile.code_bits) + [1 - cfg.n_along_k]
    flags = "".join([f", {flag}" for flag in transposes if tile.itemsize == 2])
    flags = "" if cfg.integer else ", 1, 1" + flags
    n_lines = cfg.lines("n") if cfg.grouped else width
    lines = ["wgmma.fence.sync.aligned;"]
    for k in ks:
        lines.append(_descriptor("b", b_operand, cfg.n_along_k, n_lines, tile.k, 0, k))
        for block in range(blocks):
            a = "a"
            if tile.code_bits:
                first = a_operand + 4 * blocks * ks.index(k) + 2 * block
                a = _registers([first, first + 1, first + 2 * blocks, first + 2 * blocks + 1])
            else:
                lines.append(
                    _descriptor(a, a_operand, cfg.m_along_k, tile.rows, tile.k, block * 64, k)
                )
            acc = _registers(range(block * each, block * each + cols // 2))
            keeps = 1 if adds or k > ks.start else 0 if len(cfg.widths) == 1 else "never"
            lines.append(f"wgmma.mma_async.sync.aligned.{shape} {acc}, {a}, b, {keeps}{flags};")
    return "\n".join([*lines, "wgmma.commit_group.sync.aligned;"])


@gluon.constexpr_function
def _text(cfg: KernelConfig, blocks: int, k_begin: int, k_end: int, adds: bool) -> str:
    cases = [_products(cfg, width, blocks, range(k_begin, k_end, 16), adds) for width in cfg.widths]
    number = 2 * cfg.tile.product_registers * blocks + 1
    if len(cases) > 1:
        labels = ", ".join([f"case{i}" for i in range(len(cases))])
        cases = [f"case{i}: {case} bra.uni done;" for i, case in enumerate(cases)]
        cases = [f"cases: .branchtargets {labels}; brx.idx.uni ${number}, cases;", *cases, "done:"]
    # With a constant in place of `never`, `ptxas` would give each width sums of its own.
    start = f"{{ .reg .b32 low; .reg .b64 a, b; .reg .pred never; setp.lt.s32 never, ${number}, 0;"
    return "\n".join([start, *cases, "}"])


@gluon.jit
def _issue(
    TEXT: gl.constexpr, acc: Acc, a: gl.tuple, stage: gl.tensor, width: gl.tensor, CFG: gl.constexpr
) -> Acc:
    A_REGISTERS: gl.constexpr = 2 * len(a) if CFG.tile.code_bits else 1
    KINDS: gl.constexpr = _in_place(len(acc) * CFG.tile.chunk // 2, ",r" * (2 + A_REGISTERS))
    b, number = stage + CFG.tile.m_bytes // 16, (width - CFG.widths.start) // CFG.widths.step
    return inline_asm(TEXT, KINDS, acc + (b, number) + a, acc.type.types)


@gluon.jit
def issue_step(
    acc: Acc, stage: gl.tensor, top: gl.tensor, width: gl.tensor, CFG: gl.constexpr
) -> Acc:
    """Start `acc += A @ B.T` for A's rows from `top` on, and wait for the step before.

    `stage` comes from `ring.operands_at`.
    """
    ROW_BYTES: gl.constexpr = 128 if CFG.m_along_k else 2 * CFG.tile.k
    TEXT: gl.constexpr = _text(CFG, CFG.tile.blocks, 0, CFG.tile.k, True) + WAIT_FOR_PREVIOUS
    return _issue(TEXT, acc, (stage + top * (ROW_BYTES // 16),), stage, width, CFG)


@gluon.jit
def issue_fresh(
    parts: Acc, stage: gl.tensor, top: gl.tensor, width: gl.tensor, CFG: gl.constexpr
) -> Acc:
    """Start `parts = A @ B.T` for one block."""
    return _issue(_text(CFG, 1, 0, CFG.tile.k, False), parts, (stage + top * 8,), stage, width, CFG)


@gluon.jit
def issue_run(
    acc: Acc, a: gl.tuple, stage: gl.tensor, width: gl.tensor, K: gl.constexpr, CFG: gl.constexpr
) -> Acc:
    """Like `issue_step` for the run from `K` on, or like `issue_fresh` where units are scaled.

    A is in registers: for each 8 of K, a tensor for each block.
    """
    ADDS: gl.constexpr = CFG.dequant.scaling != "unit"
    TEXT: gl.constexpr = _text(CFG, CFG.tile.blocks, K, K + CFG.dequant.run, ADDS)
    return _issue(TEXT + WAIT_FOR_PREVIOUS if ADDS else TEXT, acc, a, stage, width, CFG)


@gluon.jit
def issue_part(
    parts: Acc,
    a: gl.tuple,
    stage: gl.tensor,
    width: gl.tensor,
    K: gl.constexpr,
    ADDS: gl.constexpr,
    CFG: gl.constexpr,
) -> Acc:
    """Start the products of `a`, which is as for `issue_run`, from `K` on, with no wait."""
    END: gl.constexpr = K + 8 * len(a) // CFG.tile.blocks
    return _issue(_text(CFG, CFG.tile.blocks, K, END, ADDS), parts, a, stage, width, CFG)


@gluon.jit
def _tied(TEXT: gl.constexpr, acc: Acc) -> Acc:
    return inline_asm(TEXT, _in_place(len(acc) * acc[0].numel // 128, ""), acc, acc.type.types)


@gluon.jit
def drain(acc: Acc, BUT_LAST: gl.constexpr = False) -> Acc:
    """Wait for the products that have been started. Their sums must not be read before."""
    return _tied(WAIT_FOR_PREVIOUS if BUT_LAST else "wgmma.wait_group.sync.aligned 0;", acc)


@gluon.jit
def pinned(acc: Acc) -> Acc:
    """Worked out by here. LLVM might put that off past the next `wgmma`, and spill its inputs."""
    return _tied("", acc)


@gluon.jit
def pinned_codes(a: gl.tuple) -> gl.tuple:
    return inline_asm("", _in_place(2 * len(a), "", "=r"), a, a.type.types)


@gluon.jit
def as_floats(chunk: gl.tensor, CFG: gl.constexpr) -> gl.tensor:
    """Integer sums lie in the same registers as any others."""
    return chunk.to(gl.int32, bitcast=True).to(gl.float32) if CFG.integer else chunk
