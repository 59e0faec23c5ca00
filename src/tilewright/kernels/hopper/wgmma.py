"""`wgmma` at any width that is a multiple of 8.

Gluon's tensors have sides that are powers of two. So a group's sums are a tuple of chunks, each
`[64, chunk]`, block after block, and one instruction takes as many of their registers as it needs.
Each step jumps to the instructions for the launch's width.
"""

from typing import TypeAlias

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tilewright.planning.hopper.variants import Variant

Sums: TypeAlias = gl.tuple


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
def _products(v: Variant, width: int, blocks: list[str], p_operand: int, adds: bool) -> str:
    """One K step into the registers of each of `blocks`. Q is the operand after P."""
    frame = v.frame
    shape = f"m64n{width}k{32 // frame.itemsize}.f32.{v.types}"
    transposes = f", {1 - v.p_along_k}, {1 - v.q_along_k}" * (frame.itemsize == 2)
    lines = ["wgmma.fence.sync.aligned;"]
    for k in range(0, frame.k, 16):
        lines.append(_descriptor("q", p_operand + 1, v.q_along_k, width, frame.k, 0, k))
        for block, registers in enumerate(blocks):
            lines += [
                _descriptor("p", p_operand, v.p_along_k, frame.rows, frame.k, block * 64, k),
                f"wgmma.mma_async.sync.aligned.{shape}",
                f"{{{registers}}}, p, q, {int(adds or k > 0)}, 1, 1{transposes};",
            ]
    return "\n".join([*lines, "wgmma.commit_group.sync.aligned;"])


@gluon.constexpr_function
def _switch(operand: int, cases: list[str]) -> str:
    labels = ", ".join([f"case{i}" for i in range(len(cases))])
    lines = ["{ .reg .b32 low; .reg .b64 p, q;"]
    lines.append(f"cases: .branchtargets {labels}; brx.idx.uni ${operand}, cases;")
    lines += [f"case{i}: {case} bra.uni done;" for i, case in enumerate(cases)]
    return "\n".join([*lines, "done: }"])


@gluon.constexpr_function
def _issue_text(v: Variant) -> str:
    """The operands are the sums twice, then P, Q and the width's number."""
    count, cases = v.frame.sum_registers, []
    for width in v.widths:
        firsts = range(0, count, count // v.frame.blocks)
        blocks = [", ".join([f"${first + i}" for i in range(width // 2)]) for first in firsts]
        cases.append(_products(v, width, blocks, 2 * count, True))
    return _switch(2 * count + 2, cases) + "wgmma.wait_group.sync.aligned 1;"


@gluon.constexpr_function
def _scaled_text(v: Variant) -> str:
    """The operands are one block's sums twice, their scales, then P, Q and the width's number."""
    count, cases = v.frame.sum_registers // v.frame.blocks, []
    for width in v.widths:
        parts = ", ".join([f"part{i}" for i in range(width // 2)])
        lines = [_products(v, width, [parts], 3 * count, False), "wgmma.wait_group.sync.aligned 0;"]
        lines += [f"fma.rn.f32 ${i}, part{i}, ${2 * count + i}, ${i};" for i in range(width // 2)]
        cases.append("\n".join([f"{{ .reg .f32 part<{width // 2}>;", *lines, "}"]))
    return _switch(3 * count + 2, cases)


@gluon.jit
def _scalars(p: gl.tensor, q: gl.tensor, width: gl.tensor, V: gl.constexpr) -> gl.tuple:
    return (p & 0x3FFFF) >> 4, (q & 0x3FFFF) >> 4, (width - V.widths.start) // V.widths.step


@gluon.jit
def issue_step(sums: Sums, p: gl.tensor, q: gl.tensor, width: gl.tensor, V: gl.constexpr) -> Sums:
    """Start `sums += P @ Q.T` for the operands at these addresses, and wait for the step before."""
    KINDS: gl.constexpr = _in_place(V.frame.sum_registers, ",r,r,r")
    return gl.inline_asm(_issue_text(V), KINDS, sums + _scalars(p, q, width, V), sums.type.types)


@gluon.jit
def drain(sums: Sums, V: gl.constexpr) -> Sums:
    """Wait for the last step. The sums must not be read before."""
    KINDS: gl.constexpr = _in_place(V.frame.sum_registers, "")
    return gl.inline_asm("wgmma.wait_group.sync.aligned 0;", KINDS, sums, sums.type.types)


@gluon.jit
def add_scaled_step(
    sums: Sums, scales: Sums, p: gl.tensor, q: gl.tensor, width: gl.tensor, V: gl.constexpr
) -> Sums:
    """`sums + scales * (P @ Q.T)` for one block, added outside the tensor cores."""
    REGISTERS: gl.constexpr = V.frame.sum_registers // V.frame.blocks
    KINDS: gl.constexpr = _in_place(REGISTERS, ",f" * REGISTERS + ",r,r,r")
    operands = sums + scales + _scalars(p, q, width, V)
    return gl.inline_asm(_scaled_text(V), KINDS, operands, sums.type.types)
