"""An experts' product in which each row of `a` meets a matrix of its own, so only memory counts.

Threads load the weights straight into registers, and a program ends after a few rows of them.
Tensors are `[slot, row, vector]`. A slot is a row of `a` with its expert, a row is one of that
expert's, and a vector is 16 bytes of it. Loads have a fourth dimension, for a vector's elements.
"""

from typing import Any, NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tilewright.device.arguments import Strides
from tilewright.device.codes import widen_scale
from tilewright.device.epilogue import Block, Output, Result, finish, load_aux, store
from tilewright.device.groups import Groups
from tilewright.device.partition import divide
from tilewright.device.pdl import await_inputs
from tilewright.device.rounding import finite_sizes
from tilewright.device.scales import choose_scales, divided


class Sizes(NamedTuple):
    rows: gl.tensor  # of the result
    k: gl.tensor
    steps: gl.tensor
    slots: gl.tensor  # that are real
    a_stride: gl.tensor
    b: Strides


class Blocks(NamedTuple):
    """The layout of the weights' scales."""

    strides: Strides
    rows: gl.tensor
    k_bits: gl.tensor  # the logarithm of a block's length, rounded up


@gluon.constexpr_function
def layout_of(threads: tuple[int, ...], elements: int = 0) -> gl.BlockedLayout:
    """For so many threads along each dimension, which hold a vector's `elements` if it has any."""
    lanes, left = [1, 1, 1], 32
    for dim in (2, 0, 1):
        lanes[dim] = min(threads[dim], left)
        left //= lanes[dim]
    warps = [count // in_warp for count, in_warp in zip(threads, lanes, strict=True)]
    if elements:
        return gl.BlockedLayout([1, 1, 1, elements], [*lanes, 1], [*warps, 1], [3, 2, 0, 1])
    return gl.BlockedLayout([1, 1, 1], lanes, warps, [2, 0, 1])


@gluon.constexpr_function
def along(dim: int, layout: gl.BlockedLayout) -> Any:
    for other in reversed(range(len(layout.order))):
        layout = layout if other == dim else gl.SliceLayout(other, layout)
    return layout


@gluon.jit
def indices(SLOTS: gl.constexpr, ROWS: gl.constexpr, LAYOUT: gl.constexpr) -> gl.tuple:
    slots, rows = gl.arange(0, SLOTS, along(0, LAYOUT)), gl.arange(0, ROWS, along(1, LAYOUT))
    return slots[:, None, None], rows[None, :, None]


@gluon.jit
def experts_of(groups: Groups, first: gl.tensor, slots: gl.tensor, sizes: Sizes) -> gl.tuple:
    """Each slot's expert, and whether it has one."""
    ids = gl.load(groups.table + first + slots, slots < sizes.slots, -1)
    known = (ids >= 0) & (ids < groups.experts)
    return gl.where(known, ids, 0).to(gl.int32), known


@gluon.jit
def rows_of_b(cols: gl.tensor, n: gl.tensor, CFG: gl.constexpr) -> gl.tuple:
    """For these columns of the result, those of each sum. A column past the end gets the last's."""
    ACCS: gl.constexpr = CFG.all_accs
    cols = gl.minimum(cols, n - 1)
    return [len(ACCS) * cols + i if CFG.interleaved else cols + i * n for i in ACCS]


@gluon.jit
def load_vectors(
    starts: gl.tensor, live: gl.tensor, COUNT: gl.constexpr, POLICY: gl.constexpr, CFG: gl.constexpr
) -> gl.tensor:
    LAYOUT: gl.constexpr = layout_of(CFG.tiling.loading, COUNT)
    starts = gl.convert_layout(starts, gl.SliceLayout(3, LAYOUT), True)[:, :, :, None]
    live = gl.convert_layout(live, gl.SliceLayout(3, LAYOUT), True)[:, :, :, None]
    at = starts + gl.arange(0, COUNT, along(3, LAYOUT))[None, None, None, :]
    return gl.load(at, live, 0, eviction_policy=POLICY)


@gluon.jit
def quantized(values: gl.tensor, CFG: gl.constexpr) -> gl.tuple:
    """The codes and scales that `tilewright_quantize` gives. Eight lanes in a run hold a block."""
    TEXT: gl.constexpr = "shfl.sync.bfly.b32 $0, $1, $2, 31, -1;"
    size = gl.max(finite_sizes(values), 3)
    for level in gl.static_range(3):
        other = gl.inline_asm_elementwise(TEXT, "=r,r,r", [size, 1 << level], gl.float32, False, 1)
        size = gl.maximum(size, other)
    scale = choose_scales(size, None, CFG.input_format)[0]
    return divided(values, scale[:, :, :, None]).to(gl.float8e4nv).to(gl.float32), scale


@gluon.jit
def add_up(total: gl.tensor, terms: gl.tensor) -> gl.tensor:
    """One after the other, so that each addition fuses with its product."""
    COUNT: gl.constexpr = terms.shape[3]
    if COUNT == 1:
        return total + gl.convert_layout(terms.reshape(total.shape), total.type.layout, True)
    else:
        low, high = gl.split(terms.reshape(*total.shape, 2, COUNT // 2).permute(0, 1, 2, 4, 3))
        return add_up(add_up(total, low), high)


@gluon.jit
def multiply(
    a: gl.tensor,
    b: gl.tensor,
    sources: gl.tuple,
    groups: Groups,
    sizes: Sizes,
    layouts: gl.tuple,
    corner: gl.tuple,
    n: gl.tensor,
    CFG: gl.constexpr,
    DEPENDENT: gl.constexpr,
) -> gl.tuple:
    """Each thread's part of the sums. With settled ids, the first weights precede the wait."""
    T: gl.constexpr = CFG.tiling
    ACCS: gl.constexpr = CFG.all_accs
    LAYOUT: gl.constexpr = layout_of(T.loading)
    first, left = corner
    slots, rows = indices(T.slots, T.rows, LAYOUT)
    ks = gl.arange(0, T.vectors, along(2, LAYOUT))[None, None, :] * T.vector
    experts, known = experts_of(groups, first, slots, sizes)
    a += divide(first + slots, groups.repeats)[0].to(gl.int64) * sizes.a_stride
    b += experts.to(gl.int64) * sizes.b.batch
    starts = [b + row.to(gl.int64) * sizes.b.row for row in rows_of_b(left + rows, n, CFG)]
    if len(sources) > 0:
        scales, blocks = sources[0], layouts[0]
        scaled = rows_of_b(left + indices(T.slots, CFG.scaled_rows, LAYOUT)[1], n, CFG)
        scales += experts.to(gl.int64) * blocks.strides.batch
        lines = [divide(row, blocks.rows)[0].to(gl.int64) * blocks.strides.row for row in scaled]
    acc = [gl.zeros([T.slots, T.rows, T.vectors], gl.float32, LAYOUT) for _ in ACCS]
    gl.assume(sizes.steps > 0)
    for step in range(sizes.steps):
        k = step * T.k + ks
        live = known & (k < sizes.k)
        if not CFG.settled:
            x = load_vectors(a + k, live, T.vector, "", CFG)
        ws = [load_vectors(start + k, live, T.vector, "evict_first", CFG) for start in starts]
        if len(sources) > 0:
            at = scales + (k >> blocks.k_bits) * blocks.strides.col
            factors = [gl.load(at + line, live, 0) for line in lines]
        await_inputs(DEPENDENT)
        if CFG.settled:
            x = load_vectors(a + k, live, T.vector, "", CFG)
        x, scale = x.to(gl.float32), 1.0
        if CFG.input_format is not None:
            x, scale = quantized(x, CFG)
            scale = gl.convert_layout(scale, LAYOUT, True)
        if len(sources) == 0:
            acc = [add_up(acc[i], ws[i].to(gl.float32) * x) for i in ACCS]
        else:
            terms = [w.to(gl.float8e4nv, bitcast=True).to(gl.float32) * x for w in ws]
            parts = [add_up(gl.zeros_like(acc[i]), terms[i]) for i in ACCS]
            factors = [widen_scale(factor, CFG.scale_format) * scale for factor in factors]
            acc = [acc[i] + parts[i] * factors[i] for i in ACCS]
    return acc


@gluon.jit
def tilewright_hopper_gemv(
    a: gl.tensor,
    b: gl.tensor,
    scales: gl.tuple,
    out: gl.tensor,
    aux: gl.tuple,
    numbers: gl.tuple,
    groups: Groups,
    sizes: Sizes,
    blocks: gl.tuple,
    result: Result,
    MAINLOOP: gl.constexpr,
    EPILOGUE: gl.constexpr,
    CFG: gl.constexpr,
    DEPENDENT: gl.constexpr,
) -> None:
    """Each slot's results are rounded to `a`'s dtype, as a tile's are, and then added up.

    `scales` are the weights' scales and zero points, if they have any, and `blocks` their layouts.
    """
    LAYOUT: gl.constexpr = layout_of(CFG.tiling.finishing)
    AUX: gl.constexpr = CFG.all_aux
    col, row = divide(gl.program_id(0), sizes.rows)  # Rows with the same expert meet in L2.
    first, left, output = (
        row * sizes.slots,
        col * CFG.tiling.rows,
        Output(out, aux, numbers, result),
    )
    if not CFG.settled:
        await_inputs(DEPENDENT)
    slots, cols = indices(CFG.tiling.slots, CFG.tiling.rows, LAYOUT)
    experts, known = experts_of(groups, first, slots, sizes)
    block = Block(experts, first, left, slots, cols, first + sizes.slots, result.n)
    early = [load_aux(output, i, block) for i in AUX]
    parts = MAINLOOP(a, b, scales, groups, sizes, blocks, (first, left), result.n, CFG, DEPENDENT)
    acc = [gl.sum(gl.convert_layout(part, LAYOUT), 2, keep_dims=True) for part in parts]
    values = finish(acc, early, Output(a, aux, numbers, result), EPILOGUE).to(gl.float32)
    total = gl.sum(gl.where(known, values, 0.0), 0, keep_dims=True)
    block = Block(row * 0, row, left, indices(1, 1, LAYOUT)[0], cols, row + 1, result.n)
    store(output, block, total.to(out.dtype.element_ty))
