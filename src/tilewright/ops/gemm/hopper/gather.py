"""Rows that lie anywhere in `a`. TMA cannot load those, so the whole loading warpgroup does.

Eight threads copy a line, 16 bytes each, to where TMA would have put it.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tilewright.device.groups import Span
from tilewright.device.hopper import ptx
from tilewright.runtime.triton.v3_8 import inline_asm


class Scattered(NamedTuple):
    address: gl.tensor
    row_bytes: gl.tensor  # from one row to the next
    words: gl.tensor  # of 16 bits, in a row


@gluon.jit
def rows_of(tokens: gl.tensor, span: Span, CFG: gl.constexpr) -> gl.tuple:
    """This thread's rows of `a`, with -1 past the tile's end."""
    FIRSTS: gl.constexpr = CFG.gathered_lines
    row = span.first + (ptx.thread_in_group() >> 3)
    return [gl.load(tokens + row + first, row + first < span.end, -1) for first in FIRSTS]


@gluon.constexpr_function
def _copies(count: int) -> str:
    """In one work item, or the compiler would keep each row's address in registers of its own."""
    lines = [
        f"""setp.ge.s32 real, ${4 + i}, 0; mad.wide.u32 source, ${4 + i}, $2, $1;
        @real cp.async.cg.shared.global [$0 + {16 * 128 * i}], [source], 16, $3;"""
        for i in range(count)
    ]
    return "\n".join(["{ .reg .pred real; .reg .b64 source;", *lines, "}"])


@gluon.jit
def own_vector(into: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    """Which one of a line this thread copies, and its swizzled place in the thread's first line."""
    line, vector = ptx.thread_in_group() >> 3, ptx.thread_in_group() & 7
    return vector, into + line * 128 + ((vector ^ line & 7) << 4)


@gluon.jit
def arrive_once_landed(full: gl.tensor) -> None:
    inline_asm("cp.async.mbarrier.arrive.noinc.shared.b64 [$0];", "r", [full])


@gluon.jit
def fill(
    a: Scattered, rows: gl.tuple, k: gl.tensor, into: gl.tensor, full: gl.tensor, CFG: gl.constexpr
) -> None:
    """Start one step's copies."""
    SLABS: gl.constexpr = CFG.tile.k // 64
    vector, into = own_vector(into)
    for slab in gl.static_range(SLABS):
        word = k + slab * 64 + vector * 8
        nbytes = gl.where(word < a.words, 16, 0)  # The rest is filled with zeros.
        place, start = into + slab * CFG.lines(CFG.grouped) * 128, a.address.to(gl.int64) + word * 2
        operands = (place, start, a.row_bytes, nbytes) + rows
        inline_asm(_copies(len(rows)), "r,l,r,r" + ",r" * len(rows), operands)
    arrive_once_landed(full)
