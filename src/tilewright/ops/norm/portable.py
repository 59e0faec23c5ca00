"""RMSNorm, of whole rows or of each head in them."""

import triton
import triton.language as tl

from tilewright.device.pdl import await_inputs, prefetch_rows
from tilewright.device.rounding import codes_of, finite_sizes
from tilewright.device.scales import choose_scales
from tilewright.runtime.triton.interpreter import narrow, widen

PREFETCHERS = tl.constexpr(8)  # Prefetches pass L1, so those of every row would queue for one line.


@triton.jit
def store_codes(
    values: tl.tensor,
    out: tl.tensor,
    scales: tl.tensor,
    static: tl.tensor,
    WIDTH: tl.constexpr,
    ROUNDING: tl.constexpr,
) -> None:
    """One row's codes and scales, as `tilewright_quantize` finds them."""
    BLOCK: tl.constexpr = ROUNDING.block
    FORMAT: tl.constexpr = ROUNDING.format
    BLOCKS: tl.constexpr = values.numel // BLOCK
    values, blocks = values.reshape(BLOCKS, BLOCK), tl.arange(0, BLOCKS)[:, None]
    if static is None:
        scale, _ = choose_scales(tl.max(finite_sizes(values), 1, keep_dims=True), None, FORMAT)
    else:
        scale = tl.load(static + blocks * 0)
    if not FORMAT.has_nan:
        spoiled = tl.max((values != values).to(tl.int32), 1, keep_dims=True) > 0
        tl.store(scales + blocks, tl.where(spoiled, float("nan"), scale), blocks * BLOCK < WIDTH)
    elif static is None:
        tl.store(scales + blocks, scale, blocks * BLOCK < WIDTH)
    codes = codes_of(values, scale, ROUNDING).to(out.dtype.element_ty)
    cols = blocks * BLOCK + tl.arange(0, BLOCK)[None, :]
    tl.store(out + cols, codes, cols < WIDTH)


@triton.jit
def tilewright_norm(
    x: tl.tensor,
    weight: tl.tensor,
    later_weight: tl.tensor,
    addend: tl.tensor,
    total: tl.tensor,
    static: tl.tensor,
    out: tl.tensor,
    out_scales: tl.tensor,
    eps: tl.tensor,
    first_heads: tl.tensor,
    token_stride: tl.tensor,
    HEADS: tl.constexpr,
    TERMS: tl.constexpr,
    WIDTH: tl.constexpr,
    PADDED_WIDTH: tl.constexpr,
    ROUNDING: tl.constexpr,
    DEPENDENT: tl.constexpr,
) -> None:
    """A program takes one head of one token. Only the tokens of `x` may lie apart."""
    if DEPENDENT:
        early = tl.program_id(0) < PREFETCHERS
        prefetch_rows(weight, 1, early, WIDTH, PADDED_WIDTH)
        if later_weight is not None:
            prefetch_rows(later_weight, 1, early, WIDTH, PADDED_WIDTH)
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
        summed = narrow(values + added, x.dtype.element_ty)
        if total is None:
            # A row that is shorter than the program is read by several warps, and stored by one.
            tl.debug_barrier()
            tl.store(at, summed, real)
        else:
            tl.store(total + row * WIDTH + cols, summed, real)
        values = widen(summed)
    values *= tl.rsqrt(tl.sum(values * values) / WIDTH + eps)
    normed = narrow(values * scales, x.dtype.element_ty)
    if ROUNDING is None:
        tl.store(out + row * WIDTH + cols, normed, real)
    else:
        out_scales += row * tl.cdiv(WIDTH, ROUNDING.block)
        store_codes(widen(normed), out + row * WIDTH, out_scales, static, WIDTH, ROUNDING)
