"""Programmatic dependent launch: a kernel is set up while the one before it in the stream ends."""

import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

AFTER = tl.constexpr("after")  # Triton 3.6 takes no bare string for a default.


@triton.jit
def await_inputs(DEPENDENT: tl.constexpr, NEXT: tl.constexpr = AFTER) -> None:
    """Every program calls this before it stores, or relies on what the kernel before may write.

    `DEPENDENT` is the kernel's last parameter, which `Program` fills in. The `NEXT` kernel may
    start "after" the wait, "later" at `let_next_start`, or "before": that is for a kernel so short
    that its successor should prefetch during it. A product never does that, since its successor
    may read, before its own wait, what the product has waited for.
    """
    if DEPENDENT:
        if NEXT == "before":
            gdc_launch_dependents()
        gdc_wait()
        if NEXT == "after":
            gdc_launch_dependents()


@triton.jit
def let_next_start(really: tl.tensor) -> None:
    TEXT: tl.constexpr = (
        "{ .reg .pred p; setp.ne.b32 p, $1, 0; @p griddepcontrol.launch_dependents; }"
    )
    tl.inline_asm_elementwise(TEXT, "=r,r", [really.to(tl.int32)], tl.int32, False, 1)


@triton.jit
def await_then_let(early: tl.tensor, DEPENDENT: tl.constexpr) -> None:
    """As `await_inputs`, where only the launch knows whether the next kernel may start `early`."""
    await_inputs(DEPENDENT, "later")
    if DEPENDENT:
        let_next_start(early)


@triton.jit
def prefetch_rows(
    starts: tl.tensor, stride: tl.tensor, live: tl.tensor, SIZE: tl.constexpr, WIDTH: tl.constexpr
) -> None:
    """Pulls rows into L2, which is safe before the wait. `WIDTH` pads `SIZE` to a power of two."""
    APART: tl.constexpr = min(512 // starts.dtype.element_ty.primitive_bitwidth, WIDTH)
    TEXT: tl.constexpr = "{ .reg .pred p; setp.ne.b32 p, $2, 0; @p prefetch.global.L2 [$1]; }"
    cols = tl.arange(0, WIDTH // APART)[None, :] * APART
    operands = [starts + cols.to(tl.int64) * stride, (live & (cols < SIZE)).to(tl.int32)]
    tl.inline_asm_elementwise(TEXT, "=r,l,r", operands, tl.int32, False, 1)
