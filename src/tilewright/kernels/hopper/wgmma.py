"""`wgmma` at any width that is a multiple of 8.

Gluon's tensors have sides that are powers of two. So a group's sums are a tuple of chunks, each
`[64, chunk]`, block after block, and one instruction takes as many of their registers as it needs.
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
def _in_place(variant: Variant, scalars: str) -> str:
    """Constraints that tie each register of the sums to itself."""
    count = variant.frame.sum_registers
    return ",".join(["=f"] * count + [str(i) for i in range(count)]) + scalars


@gluon.constexpr_function
def _step_text(variant: Variant) -> str:
    """One K step at each width. The operands are the sums twice, P, Q, and the width's number."""
    frame, count = variant.frame, variant.frame.sum_registers

    def descriptor(name: str, base: int, along_k: bool, lines: int, row: int, k: int) -> str:
        # An operand lies in slabs of 128-byte lines, swizzled, with 8 lines to each 1,024 bytes.
        if along_k:  # a line is 64 k of one row, and a slab has a line for each row
            offset, slab_bytes = (k // 64 * lines + row) * 128 + k % 64 * 2, 16
        else:  # a line is 64 rows at one k, and a slab has a line for each k
            offset, slab_bytes = (row // 64 * frame.k + k) * 128, frame.k * 128
        low, high = slab_bytes // 16 << 16 | offset // 16, 1 << 30 | 1024 // 16
        return f"add.u32 low, ${base}, {low}; mov.b64 {name}, {{low, {high}}};"

    labels = ", ".join([f"width{width}" for width in variant.widths])
    lines = ["{ .reg .b32 low; .reg .b64 p, q;", f"widths: .branchtargets {labels};"]
    lines.append(f"brx.idx.uni ${2 * count + 2}, widths;")
    for width in variant.widths:
        lines.append(f"width{width}: wgmma.fence.sync.aligned;")
        for k in range(0, frame.k, 16):
            lines.append(descriptor("q", 2 * count + 1, variant.q_along_k, width, 0, k))
            for block in range(frame.blocks):
                first = block * count // frame.blocks
                sums = ", ".join([f"${first + i}" for i in range(width // 2)])
                lines += [
                    descriptor("p", 2 * count, variant.p_along_k, frame.rows, block * 64, k),
                    f"wgmma.mma_async.sync.aligned.m64n{width}k16.f32{2 * f'.{variant.dtype}'}",
                    f"{{{sums}}}, p, q, 1, 1, 1, {1 - variant.p_along_k}, {1 - variant.q_along_k};",
                ]
        lines.append("wgmma.commit_group.sync.aligned; bra.uni issued;")
    return "\n".join([*lines, "issued: wgmma.wait_group.sync.aligned 1; }"])


@gluon.jit
def issue_step(sums: Sums, p: gl.tensor, q: gl.tensor, width: gl.tensor, V: gl.constexpr) -> Sums:
    """Start `sums += P @ Q.T` for the operands at these addresses, and wait for the step before."""
    operands = sums + (
        (p & 0x3FFFF) >> 4,
        (q & 0x3FFFF) >> 4,
        (width - V.widths.start) // V.widths.step,
    )
    return gl.inline_asm(_step_text(V), _in_place(V, ",r,r,r"), operands, sums.type.types)


@gluon.jit
def drain(sums: Sums, V: gl.constexpr) -> Sums:
    """Wait for the last step. The sums must not be read before."""
    return gl.inline_asm(
        "wgmma.wait_group.sync.aligned 0;", _in_place(V, ""), sums, sums.type.types
    )
