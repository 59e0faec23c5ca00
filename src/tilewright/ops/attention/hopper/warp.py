"""Instructions for a thread's own numbers, and for those of its warp."""

from collections.abc import Iterable

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tilewright.device.hopper import ptx
from tilewright.runtime.triton.v3_8 import inline_asm


@gluon.constexpr_function
def listed(operands: Iterable[int]) -> str:
    return "{" + ", ".join([f"${operand}" for operand in operands]) + "}"


@gluon.constexpr_function
def vector(count: int) -> str:
    """Of the first operands."""
    return listed(range(count))


@gluon.constexpr_function
def filled(text: str, *values: object) -> str:
    """With each value in place of a `#`."""
    for value in values:
        text = text.replace("#", str(value), 1)
    return text


@gluon.jit
def tensor_map_at(NUMBER: gl.constexpr) -> gl.tensor:
    """The TMA descriptors of q and of the two caches are the kernel's first parameters."""
    return ptx.map_at("tilewright_hopper_attention", NUMBER)


@gluon.jit
def lane() -> gl.tensor:
    return ptx.special("%tid.x") & 31


@gluon.jit
def upper_row() -> gl.tensor:
    """Among its group's 64."""
    thread = ptx.thread_in_group()
    return (thread >> 5) * 16 + (thread >> 2 & 7)


@gluon.jit
def sync() -> None:
    inline_asm("bar.warp.sync -1;", "~{memory}")


@gluon.jit
def meet(BARRIER: gl.constexpr, group: gl.tensor) -> None:
    """Waits at a named barrier until another group has come by."""
    inline_asm("bar.sync $0, 256;", "r,~{memory}", [BARRIER + group])


@gluon.jit
def come_by(BARRIER: gl.constexpr, group: gl.tensor) -> None:
    inline_asm("bar.arrive $0, 256;", "r,~{memory}", [BARRIER + group])


@gluon.jit
def show_to_wgmma() -> None:
    """What threads store or copy goes through the generic proxy, and `wgmma` does not."""
    inline_asm("fence.proxy.async.shared::cta;", "~{memory}")


@gluon.jit
def from_lane(x: gl.tensor, LANE: gl.constexpr, LANES: gl.constexpr) -> gl.tensor:
    """An integer of one lane, in each run of `LANES`."""
    TEXT: gl.constexpr = filled("shfl.sync.idx.b32 $0, $1, #, #, -1;", LANE, 32 - LANES << 8 | 31)
    return inline_asm(TEXT, "=r,r", [x], gl.int32)


@gluon.jit
def from_partner(x: gl.tensor, BIT: gl.constexpr) -> gl.tensor:
    TEXT: gl.constexpr = filled("shfl.sync.bfly.b32 $0, $1, #, 31, -1;", BIT)
    word = inline_asm(TEXT, "=r,r", [x.to(gl.int32, bitcast=True)], gl.int32)
    return word.to(x.dtype, bitcast=True)


@gluon.jit
def in_any_lane(holds: gl.tensor) -> gl.tensor:
    return inline_asm("vote.sync.any.pred $0, $1, -1;", "=b,b", [holds], gl.int1)


@gluon.jit
def exp2(x: gl.tensor) -> gl.tensor:
    return inline_asm("ex2.approx.ftz.f32 $0, $1;", "=f,f", [x], gl.float32, is_pure=True)


@gluon.jit
def packed(row: gl.tuple, DTYPE: gl.constexpr) -> gl.tuple:
    """Rounded to 16 bits, with two neighbours in each word."""
    TEXT: gl.constexpr = filled("cvt.rn.#x2.f32 $0, $2, $1;", DTYPE)
    words: gl.tuple = ()
    for i in gl.static_range(0, len(row), 2):
        words += (inline_asm(TEXT, "=r,f,f", row[i : i + 2], gl.int32, is_pure=True),)
    return words


@gluon.jit
def load_words(address: gl.tensor, COUNT: gl.constexpr) -> gl.tuple:
    """Two or four, from shared memory."""
    TEXT: gl.constexpr = filled("ld.shared.v#.b32 #, [$#];", COUNT, vector(COUNT), COUNT)
    return inline_asm(
        TEXT, "=r," * COUNT + "r,~{memory}", [address], ((address,) * COUNT).type.types
    )


@gluon.jit
def load_matrices(address: gl.tensor) -> gl.tuple:
    """A word of each of four matrices of 8 by 8. Each lane has the address of one row."""
    TEXT: gl.constexpr = "ldmatrix.sync.aligned.m8n8.x4.shared.b16 {$0, $1, $2, $3}, [$4];"
    like: gl.tuple = (address,) * 4
    return inline_asm(TEXT, "=r,=r,=r,=r,r,~{memory}", [address], like.type.types)


@gluon.jit
def store_words(address: gl.tensor, words: gl.tuple) -> None:
    COUNT: gl.constexpr = len(words)
    TEXT: gl.constexpr = filled("st.shared.v#.b32 [$#], #;", COUNT, COUNT, vector(COUNT))
    inline_asm(TEXT, "r," * COUNT + "r,~{memory}", words + (address,))


@gluon.jit
def store_global(pointer: gl.tensor, words: gl.tuple, really: gl.tensor) -> None:
    """Of a scalar, Triton would store only the first thread's."""
    COUNT: gl.constexpr = len(words)
    SHAPE: gl.constexpr = "" if COUNT == 1 else filled(".v#", COUNT)
    TEXT: gl.constexpr = filled(
        "@$# st.global#.b32 [$#], #;", COUNT + 1, SHAPE, COUNT, vector(COUNT)
    )
    operands: gl.tuple = [word.to(gl.int32, bitcast=True) for word in words]
    inline_asm(TEXT, "r," * COUNT + "l,b", operands + (pointer.to(gl.int64), really))
