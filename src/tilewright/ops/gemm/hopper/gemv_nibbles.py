"""The GEMV's pipeline for prepacked 4-bit weights, of which a vector holds 32.

Multiplying them one by one would take longer than loading them. So `mma` does, although each
thread has a part of K of its own: the diagonal of its result has the sums of four lanes each.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from tilewright.device.codes import widen_scale
from tilewright.device.groups import Groups
from tilewright.device.hopper import ptx
from tilewright.device.partition import divide
from tilewright.device.pdl import await_inputs
from tilewright.ops.gemm.hopper import dequant
from tilewright.ops.gemm.hopper.gemv import (
    Blocks,
    Sizes,
    along,
    experts_of,
    layout_of,
    load_vectors,
)


@gluon.jit
def words_of(vectors: gl.tensor, LAYOUT: gl.constexpr) -> gl.tuple:
    """A tensor for each place along the last dimension."""
    COUNT: gl.constexpr = vectors.shape[3]
    if COUNT == 1:
        return (gl.convert_layout(vectors.reshape(vectors.shape[:3]), LAYOUT, True),)
    else:
        low, high = gl.split(
            vectors.reshape(*vectors.shape[:3], 2, COUNT // 2).permute(0, 1, 2, 4, 3)
        )
        return words_of(low, LAYOUT) + words_of(high, LAYOUT)


@gluon.jit
def load_words(
    starts: gl.tensor, live: gl.tensor, COUNT: gl.constexpr, POLICY: gl.constexpr, CFG: gl.constexpr
) -> gl.tuple:
    starts = gl.multiple_of(starts.to(gl.pointer_type(gl.int32), bitcast=True), [16, 16, 16])
    return words_of(load_vectors(starts, live, COUNT, POLICY, CFG), starts.type.layout)


@gluon.jit
def rows_of_b(left: gl.tensor, n: gl.tensor, LAYOUT: gl.constexpr, CFG: gl.constexpr) -> gl.tensor:
    """Those of all the sums, in one tensor. The compiler is told which of them are neighbours."""
    ROWS: gl.constexpr = CFG.tiling.rows
    ALL: gl.constexpr = ROWS * len(CFG.all_accs)
    own = gl.arange(0, ALL, along(1, LAYOUT))
    if CFG.interleaved or ALL == ROWS:
        return (left * len(CFG.all_accs) + own)[None, :, None]
    else:
        rows = left + own % ROWS + own // ROWS * n
        return gl.max_contiguous(gl.multiple_of(rows, ROWS), ROWS)[None, :, None]


@gluon.jit
def load_scales(
    first: gl.tensor, blocks: Blocks, rows: gl.tensor, k: gl.tensor, live: gl.tensor
) -> gl.tensor:
    """Prepacked ones lie along the rows, so a thread's are one vector."""
    at = first + (k >> blocks.k_bits) * blocks.strides.col + rows.to(gl.int64) * blocks.strides.row
    LAYOUT: gl.constexpr = at.type.layout
    IN_RUNS: gl.constexpr = gl.BlockedLayout(
        [1, rows.shape[1], 1], LAYOUT.threads_per_warp, LAYOUT.warps_per_cta, [1, 2, 0]
    )
    at, live = gl.convert_layout(at, IN_RUNS, True), gl.convert_layout(live, IN_RUNS, True)
    return gl.convert_layout(gl.load(at, live, 0), LAYOUT, True)


@gluon.jit
def dot(words: gl.tuple, factors: dequant.Factors, x: gl.tuple, CFG: gl.constexpr) -> gl.tensor:
    """Of 32 codes with their part of `a`. One lane of each four gets the sum, and the rest 0."""
    HALF: gl.constexpr = CFG.dequant.type
    MMA: gl.constexpr = "mma.sync.aligned.m16n8k16.row.col.f32." + HALF + "." + HALF + ".f32"
    TEXT: gl.constexpr = (
        MMA + " {$0, $2, $1, $3}, {$4, $5, $6, $7}, {$8, $10}, {$12, $14, $13, $15};"
    )
    KINDS: gl.constexpr = "=f,=f,=f,=f,r,r,r,r,r,r,r,r,f,f,f,f"
    even = gl.zeros(words[0].shape, gl.float32, words[0].type.layout)
    odd, lane = even, ptx.special("%laneid")
    for word in gl.static_range(4):
        pairs = dequant.pairs_in(words[word], CFG)
        for i in gl.static_range(0, 4, 2):
            values = [dequant.values_of(pair, factors, 8 * i, CFG) for pair in pairs[i : i + 2]]
            operands = [values[0], values[1], x[4 * i + word], x[4 * i + 4 + word], even, odd]
            even, odd = gl.inline_asm_elementwise(
                TEXT, KINDS, operands, (gl.float32, gl.float32), False, 2
            )
    return gl.where((lane & 3) == lane >> 3, gl.where(lane & 4 == 0, even, odd), 0.0)


@gluon.jit
def multiply(
    a: gl.tensor,
    b: gl.tensor,
    scales: gl.tuple,
    groups: Groups,
    sizes: Sizes,
    blocks: gl.tuple,
    corner: gl.tuple,
    n: gl.tensor,
    CFG: gl.constexpr,
    DEPENDENT: gl.constexpr,
) -> gl.tuple:
    """As `gemv.multiply`. Each row has scales of its own, and `n` is whole programs."""
    T: gl.constexpr = CFG.tiling
    LAYOUT: gl.constexpr = layout_of(T.loading)
    SOURCES: gl.constexpr = (0, 1)[: len(scales)]
    first, left = corner
    slots, rows = (
        gl.arange(0, T.slots, along(0, LAYOUT))[:, None, None],
        rows_of_b(left, n, LAYOUT, CFG),
    )
    ks = gl.arange(0, T.vectors, along(2, LAYOUT))[None, None, :] * T.vector
    experts, known = experts_of(groups, first, slots, sizes)
    a += divide(first + slots, groups.repeats)[0].to(gl.int64) * sizes.a_stride
    b += experts.to(gl.int64) * sizes.b.batch + rows.to(gl.int64) * sizes.b.row
    lines = [scales[i] + experts.to(gl.int64) * blocks[i].strides.batch for i in SOURCES]
    acc = gl.zeros([T.slots, rows.shape[1], T.vectors], gl.float32, LAYOUT)
    gl.assume(sizes.steps > 0)
    for step in range(sizes.steps):
        k = step * T.k + ks
        live = known & (k < sizes.k)
        words = load_words(b + (k >> 1), live, 4, "evict_first", CFG)
        scaled = k & -128 if CFG.dequant.scaling == "unit" else k  # Any of four lanes gets the sum.
        stored = [
            load_scales(lines[i], blocks[i], rows, scaled, known & (scaled < sizes.k))
            for i in SOURCES
        ]
        await_inputs(DEPENDENT)
        x = load_words(a + k, live, 16, "", CFG)
        scale = widen_scale(stored[0], CFG.scale_format)
        factors = dequant.factors_of(
            scale, stored[-1].to(gl.float32) if CFG.dequant.zero else None, CFG
        )
        part = dot(words, factors, x, CFG)
        acc += part * scale if CFG.dequant.scaling == "unit" else part
    acc *= CFG.dequant.shrinkage
    if len(CFG.all_accs) == 1:
        return (acc,)
    elif CFG.interleaved:
        return gl.split(acc.reshape(T.slots, T.rows, 2, T.vectors).permute(0, 1, 3, 2))
    else:
        return gl.split(acc.reshape(T.slots, 2, T.rows, T.vectors).permute(0, 2, 3, 1))
