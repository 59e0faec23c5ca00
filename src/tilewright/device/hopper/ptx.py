"""Single instructions that Gluon lacks, or offers only for sizes fixed at compile time.

Addresses in shared memory are plain 32-bit integers here.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tilewright.runtime.triton.v3_8 import inline_asm

EVICT_NORMAL, EVICT_FIRST = gl.constexpr(0x1000), gl.constexpr(0x12F0)  # a policy's top 16 bits
MAP_BYTES = gl.constexpr(192)  # among the parameters: 128, a size and a stride, aligned to 64
_COPY = "cp.async.bulk.tensor.RANK.shared::cluster.global.mbarrier::complete_tx::bytes"
LOAD = gl.constexpr(f""".reg .pred alone, many; .reg .b16 ctas; cvt.u16.u32 ctas, $4;
    setp.eq.and.s32 alone, $4, 0, one; setp.gt.and.s32 many, $4, 0, one;
    @alone {_COPY}.L2::cache_hint [$1], BOX, [$2], $3;
    @many {_COPY}.multicast::cluster.L2::cache_hint [$1], BOX, [$2], ctas, $3;""")


@gluon.jit
def special(NAME: gl.constexpr) -> gl.tensor:
    """A special register, or the address of a symbol."""
    return inline_asm("mov.u32 $0, " + NAME + ";", "=r", [], gl.int32, is_pure=True)


@gluon.jit
def thread_in_group() -> gl.tensor:
    return special("%tid.x") & 127


@gluon.jit
def uniform(x: gl.tensor) -> gl.tensor:
    """Through a shuffle, which tells the assembler that the whole warp agrees."""
    return inline_asm("shfl.sync.idx.b32 $0, $1, 0, 31, -1;", "=r,r", [x], gl.int32)


@gluon.jit
def warp_in_group() -> gl.tensor:
    return uniform(thread_in_group() >> 5)


@gluon.jit
def elected() -> gl.tensor:
    """True in one thread of the warp."""
    return inline_asm("elect.sync _|$0, -1;", "=b", [], gl.int1)


@gluon.jit
def compute_now(integers: gl.tuple) -> None:
    """Keeps the compiler from putting off their arithmetic until after the main loop."""
    inline_asm("", "r," * len(integers) + "~{memory}", integers)


@gluon.jit
def divide_schedule() -> None:
    """`ptxas` moves no instruction across this event, which only a profiler would count."""
    inline_asm("pmevent 0;", "~{memory}")


@gluon.jit
def wait_for_previous_kernel() -> None:
    """The kernel may start early. Until this returns, it must not touch global memory."""
    inline_asm("griddepcontrol.wait;", "~{memory}")


@gluon.jit
def let_next_kernel_start(really: gl.tensor) -> None:
    """It starts once each CTA has said so, or has ended."""
    inline_asm("@$0 griddepcontrol.launch_dependents;", "b", [really])


@gluon.jit
def touch(parameter: gl.tensor) -> None:
    """Brings its line into the constant cache. A sleep of no length keeps the read alive."""
    inline_asm("{ .reg .pred p; setp.eq.u32 p, $0, -3; @p nanosleep.u32 0; }", "r", [parameter])


@gluon.jit
def leave() -> None:
    """Ends a role, where Triton would have all meet twice and hand their registers back."""
    inline_asm("exit;", "~{memory}")


@gluon.jit
def leave_unforeseen() -> None:
    """As `leave`, but `ptxas` cannot tell, since it does not know that the grid is one row.

    If it can for the loading role, a launch on its own takes up to 0.4 microseconds longer.
    """
    inline_asm("@$0 exit;", "b,~{memory}", [gl.num_programs(1) == 1])


@gluon.jit
def cluster_arrive() -> None:
    inline_asm("fence.mbarrier_init.release.cluster; barrier.cluster.arrive.relaxed;", "~{memory}")


@gluon.jit
def cluster_wait() -> None:
    """For every thread of the cluster to arrive. It then sees the barriers that those set up."""
    inline_asm("barrier.cluster.wait;", "~{memory}")


@gluon.jit
def in_cta(address: gl.tensor, rank: gl.tensor) -> gl.tensor:
    """The same address in the shared memory of another CTA of the cluster."""
    TEXT: gl.constexpr = "mapa.shared::cluster.u32 $0, $1, $2;"
    return inline_asm(TEXT, "=r,r,r", [address, rank], gl.int32, is_pure=True)


@gluon.jit
def barrier_init(barrier: gl.tensor, count: gl.tensor, really: gl.tensor) -> None:
    inline_asm("@$2 mbarrier.init.shared.b64 [$0], $1;", "r,r,b", [barrier, count, really])


@gluon.jit
def barrier_wait(barrier: gl.tensor, phase: gl.tensor) -> None:
    TEXT: gl.constexpr = """{ .reg .pred done;
        again: mbarrier.try_wait.parity.shared.b64 done, [$0], $1; @!done bra again; }"""
    inline_asm(TEXT, "r,r,~{memory}", [barrier, phase])


@gluon.jit
def barrier_test(barrier: gl.tensor, phase: gl.tensor) -> gl.tensor:
    """Whether `barrier_wait` would return at once. If so, this has done all that it does."""
    TEXT: gl.constexpr = "mbarrier.test_wait.parity.shared.b64 $0, [$1], $2;"
    return inline_asm(TEXT, "=b,r,r,~{memory}", [barrier, phase], gl.int1)


@gluon.jit
def barrier_arrive(barrier: gl.tensor, really: gl.tensor) -> None:
    """The barrier may be in any CTA of the cluster."""
    inline_asm("@$1 mbarrier.arrive.shared::cluster.b64 _, [$0];", "r,b", [barrier, really])


@gluon.jit
def barrier_expect(barrier: gl.tensor, nbytes: gl.tensor, really: gl.tensor) -> None:
    """Arrive, and keep the phase open until `nbytes` have landed."""
    TEXT: gl.constexpr = "@$2 mbarrier.arrive.expect_tx.shared.b64 _, [$0], $1;"
    inline_asm(TEXT, "r,r,b", [barrier, nbytes, really])


@gluon.constexpr_function
def _boxed(text: str, rank: int, first: int) -> str:
    """In `text`, `one` is true in one thread. The box's coordinates are the operands from `first`.

    The whole warp runs the code around it: a branch to one thread would cost the uniform registers.
    """
    coordinates = ", ".join([f"${first + i}" for i in range(rank)])
    text = text.replace("RANK", f"{rank}d").replace("BOX", f"[$0, {{{coordinates}}}]")
    return f"{{ .reg .pred one; elect.sync _|one, -1; {text} }}"


@gluon.jit
def policy_of(evict_first: gl.tensor) -> gl.tensor:
    """What is `evict_first` is the first to leave L2."""
    return gl.where(evict_first > 0, EVICT_FIRST, EVICT_NORMAL).to(gl.int64) << 48


@gluon.jit
def tma_load(
    tensor_map: gl.tensor,
    at: gl.tuple,
    into: gl.tensor,
    barrier: gl.tensor,
    ctas: gl.tensor,
    evict_first: gl.tensor,
) -> None:
    """Load a box into each CTA of the bit mask `ctas`: with 0 into this one, with -1 into none.

    Branches in place of the predicates would more than double the time that a step takes to ask.
    """
    operands = (tensor_map, into, barrier, policy_of(evict_first), gl.to_tensor(ctas)) + at
    inline_asm(_boxed(LOAD, len(at), 5), "l,r,r,l,r" + ",r" * len(at), operands)


@gluon.jit
def tma_prefetch(tensor_map: gl.tensor, at: gl.tuple, evict_first: gl.tensor) -> None:
    """Pull a box into L2. That is coherent, so it is safe while the previous kernel still runs."""
    TEXT: gl.constexpr = "@one cp.async.bulk.prefetch.tensor.RANK.L2.global.L2::cache_hint BOX, $1;"
    operands = (tensor_map, policy_of(evict_first)) + at
    inline_asm(_boxed(TEXT, len(at), 2), "l,l" + ",r" * len(at), operands)


@gluon.jit
def prefetch_bytes(address: gl.tensor, nbytes: gl.tensor, evict_first: gl.tensor) -> None:
    """Likewise. Both numbers are multiples of 16."""
    TEXT: gl.constexpr = "@one cp.async.bulk.prefetch.L2.global.L2::cache_hint [$0], $1, $2;"
    inline_asm(_boxed(TEXT, 0, 0), "l,r,l", [address, nbytes, policy_of(evict_first)])


@gluon.jit
def tma_store(tensor_map: gl.tensor, at: gl.tuple, source: gl.tensor) -> None:
    COPY: gl.constexpr = "@one cp.async.bulk.tensor.RANK.global.shared::cta.bulk_group BOX, [$1];"
    TEXT: gl.constexpr = _boxed(COPY + "cp.async.bulk.commit_group;", len(at), 2)
    inline_asm(TEXT, "l,r" + ",r" * len(at), (tensor_map, source) + at)


@gluon.jit
def map_at(KERNEL: gl.constexpr, NUMBER: gl.constexpr) -> gl.tensor:
    """Where one of the TMA descriptors lies, which are the first parameters of the `KERNEL`.

    Gluon would hold its box to a type, with sides that are powers of two. Through its address, the
    box is whatever the host has put there.
    """
    TEXT: gl.constexpr = "cvta.param.u64 $0, " + KERNEL + "_param_0;"
    return inline_asm(TEXT, "=l", [], gl.int64, is_pure=True) + NUMBER * MAP_BYTES


@gluon.jit
def prefetch_map(tensor_map: gl.tensor) -> None:
    inline_asm("prefetch.tensormap [$0];", "l", [tensor_map])
