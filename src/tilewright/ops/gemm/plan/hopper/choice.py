"""Whether the Hopper family can run a product, and its best way to."""

import numpy as np

from tilewright.ops.gemm.plan.hopper import candidates as tables
from tilewright.ops.gemm.plan.hopper.configs import DECODED, FP8_TYPES, PTX_TYPES, addressable
from tilewright.ops.gemm.plan.hopper.cost import (
    among_others_us,
    estimate,
    job_of,
    resting_us,
    sheets_gain_us,
)
from tilewright.ops.gemm.plan.hopper.ranking import knows, refined
from tilewright.ops.gemm.plan.launches import Option, Pins
from tilewright.ops.gemm.plan.problem import Product
from tilewright.planning.matrix import Coding, Matrix, Tile, cdiv, round_up
from tilewright.planning.schedules import DataParallel, Schedule, StreamK
from tilewright.planning.targets import Target

TILES = (
    "its tiles are 64, 128, 192 or 256 by a multiple of 8 up to 256 (192 beside the last two), "
    "either way round, with a K of 64, 128 or 256 where two stages fit shared memory; "
    "up to 16 rows also take 16 by 16 to 64 by 256; a gate halves N, "
    "a side that is contiguous in memory must be a multiple of 64, "
    "and quantized operands allow only some of these, which `tw.plan` shows"
)


def _loadable(product: Product, matrix: Matrix, coding: Coding, unit: int) -> bool:
    """Whether TMA can load the codes, and a unit of K finds its scale by a shift."""
    blocks, k = cdiv(product.k, coding.block_k), product.k
    near = all(x.col_stride * blocks < 2**31 for x in (coding.scale, coding.zero) if x)
    even = blocks == 1 or (coding.block_k >= unit and coding.block_k.bit_count() == 1)
    in_words = coding.nibbles != "rows" and k * coding.format.bits % 16 == 0
    return matrix.row_major and addressable(matrix) and near and even and in_words


def _quantized_veto(product: Product) -> str:
    pairs = [(x, c) for x, c in zip((product.a, product.b), product.codings, strict=True) if c]
    if unknown := {coding.format.name for _, coding in pairs} - set(DECODED):
        return f"it does not decode {unknown.pop()}"
    if not all(_loadable(product, *pair, 32 if len(pairs) == 1 else 128) for pair in pairs):
        return (
            "it takes codes in aligned rows along K, in blocks that span K or a power of two of "
            "it from 32 on, or from 128 on if both operands are quantized"
        )
    if any(coding.zero and coding.format.name != "int4" for _, coding in pairs):
        return "it takes zero points only for int4"
    if len(pairs) == 2 and not all(matrix.dtype in FP8_TYPES for matrix, _ in pairs):
        return "it takes two quantized operands only in fp8 or bf8"
    return ""


def veto(product: Product, target: Target) -> str:
    """Why it cannot, or nothing."""
    if target.arch != 90:
        return f"it needs an sm_90 GPU, and this is {target.name}"
    if reason := _quantized_veto(product):
        return reason
    if not all(product.codings) and product.dtype not in PTX_TYPES:
        return f"it takes float16 and bfloat16, and this is {product.dtype}"
    if not product.k:
        return "K is 0"
    if product.epilogue.gate and product.n % 8:
        return f"with a gate it needs a multiple of 8 outputs, and there are {product.n}"
    return target.hopper_veto


def with_copies(product: Product) -> Product:
    """The product after each operand that TMA cannot read is copied into aligned rows."""

    def aligned(matrix: Matrix, rows: int) -> Matrix:
        line = round_up(product.k, 64)
        return Matrix(matrix.dtype, rows * line if matrix.batch_stride else 0, line, 1)

    a, b = product.a, product.b
    b_fits = addressable(b) and (b.row_major or not product.epilogue.gate)
    return product._replace(
        a=a if addressable(a) else aligned(a, product.m),
        b=b if b_fits else aligned(b, product.n * product.epilogue.sums),
        resting=product.resting and b_fits,
    )


def searches(
    product: Product, schedule: Schedule | None, tile: Tile | None
) -> list[tuple[Schedule, tables.Table]]:
    """The schedules to try, each with its tilings."""
    layouts = tables.Layouts.of(product)
    use = "any" if schedule is None else "whole" if isinstance(schedule, DataParallel) else "shared"
    whole, sharing = tables.WHOLE_TILE_KERNELS, tables.SHARING_KERNELS
    if not product.dense:
        whole, sharing = tables.quantized_kernels(product)
        if tile and not tables.candidates(whole, layouts, use, tile).tilings:
            whole = tables.reserve_kernels(product)
        sharing = whole if tile else sharing
    elif tile is not None:
        whole = sharing = tables.ALL_KERNELS
    few_rows = product.dense and product.m <= tables.FLAT.rows and product.a.row_major
    if few_rows and (schedule is None or isinstance(schedule, DataParallel)):
        whole = (*whole, (tables.FLAT, False))
    if schedule is None:
        return [
            (DataParallel(persistent=True), tables.candidates(whole, layouts, use, tile)),
            (StreamK(), tables.candidates(sharing, layouts, "shared", tile)),
        ]
    return [(schedule, tables.candidates(whole, layouts, use, tile))]


def _invariant_search(product: Product) -> tuple[Schedule, tables.Table]:
    """Widths and clusters may vary, since they leave the order of each sum as it is."""
    kernels, layouts = (tables.invariant_kernel(product),), tables.Layouts.of(product)
    return DataParallel(persistent=True), tables.candidates(kernels, layouts, "whole", None)


def _reserve_search(product: Product) -> tuple[Schedule, tables.Table]:
    kernels, layouts = tables.reserve_kernels(product), tables.Layouts.of(product)
    return DataParallel(persistent=True), tables.candidates(kernels, layouts, "any", None)


def options(product: Product, target: Target, pins: Pins, every: bool = False) -> list[Option]:
    """The best tiling under each schedule that has one, or `every` one."""
    schedule, tile, *_ = pins
    open_to = [_invariant_search(product)] if pins.invariant else searches(product, schedule, tile)
    ranked = not (schedule or tile or pins.invariant) and knows(product)

    def rated(tried: Schedule, table: tables.Table) -> list[Option]:
        job = job_of(product, table.columns, tried, target)
        times = estimate(job)
        if tried is not schedule and isinstance(tried, StreamK):
            times.total[job.waves.sharers == 0] = np.inf  # It would compile for nothing.
        if product.resting and ranked:
            us = resting_us(job, times)
        else:
            us = (refined(job, times) if ranked else times.total) + among_others_us(job)
        tilings = table.tilings
        if isinstance(tried, DataParallel) and tables.suits_sheets(product):
            twins = tables.with_sheets(table)
            tilings += tuple(twins.values())
            us = np.append(us, (us - sheets_gain_us(times))[list(twins)])
        legal = np.flatnonzero(np.isfinite(us))
        kept = legal if every or not len(legal) else [us.argmin()]
        return [Option(float(us[i]), product, tilings[i], tried) for i in kept]

    found = [option for search in open_to for option in rated(*search)]
    if pins.pick and not product.dense and all(x.identity != pins.pick for x in found):
        found += [x for x in rated(*_reserve_search(product)) if x.identity == pins.pick]
    return found
