"""RMSNorm, of whole rows or of each head in them."""

import triton
import triton.language as tl

from tilewright.kernels.dependent import await_inputs, prefetch_rows
from tilewright.kernels.interpreter import narrow, widen


@triton.jit
def tilewright_norm(
    x: tl.tensor,
    weight: tl.tensor,
    later_weight: tl.tensor,
    addend: tl.tensor,
    out: tl.tensor,
    eps: tl.tensor,
    first_heads: tl.tensor,
    token_stride: tl.tensor,
    HEADS: tl.constexpr,
    TERMS: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED_WIDTH: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """A program takes one head of one token. Only the tokens of `x` may lie apart."""
    if DEPENDENT:
        prefetch_rows(weight, 1, True, WIDTH, PADDED_WIDTH)
        if later_weight is not None:
            prefetch_rows(later_weight, 1, True, WIDTH, PADDED_WIDTH)
    await_inputs(DEPENDENT, "before")
    row, cols = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED_WIDTH)
    token, head, real = row // HEADS, row % HEADS, cols < WIDTH
    at = x + token * token_stride + head * WIDTH + cols
    # Every load comes before the sum, so that their waits overlap.
    values, scales = widen(tl.load(at, real, 0.0)), widen(tl.load(weight + cols, real, 0.0))
    if later_weight is not None:
        later = widen(tl.load(later_weight + cols, real, 0.0))
        scales = tl.where(head < first_heads, scales, later)
    if addend is not None:
        added = tl.zeros([PADDED_WIDTH], tl.float32)
        for term in tl.static_range(TERMS):
            added += widen(tl.load(addend + (row * TERMS + term) * WIDTH + cols, real, 0.0))
        values += added
        total = narrow(values, x.dtype.element_ty)
        # A row that is shorter than the program is read by several warps, and stored by one.
        tl.debug_barrier()
        tl.store(at, total, real)
        values = widen(total)
    values *= tl.rsqrt(tl.sum(values * values) / WIDTH + eps)
    tl.store(out + row * WIDTH + cols, narrow(values * scales, out.dtype.element_ty), real)
