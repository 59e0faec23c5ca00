"""What the Hopper kernel is compiled for, beside its epilogue and the types of its arguments."""

from dataclasses import dataclass, replace
from typing import Any

import torch

from tilewright.formats.numbers import Format
from tilewright.ops.gemm.plan.dequant import SCALE_FORMATS
from tilewright.ops.gemm.plan.hopper.tilings import Frame, width_unit
from tilewright.ops.gemm.plan.problem import Product
from tilewright.planning.matrix import VECTOR_BYTES, Coding, Matrix, round_up

PTX_TYPES = {torch.float16: "f16", torch.bfloat16: "bf16"}
FP8_TYPES = {torch.float8_e4m3fn: "e4m3", torch.float8_e5m2: "e5m2"}
DECODED = ("fp8", "bf8", "int8", "int4", "mxfp4")  # the formats that `kernels.hopper.decode` knows


@dataclass(frozen=True)
class Decoding:
    """How the codes of P become 16-bit values in registers.

    A scale is applied to the "sum", to each "unit"'s sum, or to each value: as "one term" or
    "two terms" of the values' own type, or in "float32". Each way rounds once.
    """

    format: Format
    shuffled: bool
    type: str  # of the values, as PTX names it
    scaling: str
    zero: bool
    units: int  # in a step. A unit is a stretch of K that lies within one block.
    run: int  # how much of K is decoded at a time

    @property
    def base(self) -> float:
        """The power of two whose last place is worth 1."""
        return 128.0 if self.type == "bf16" else 1024.0


@dataclass(frozen=True)
class Variant:
    """`aux` says how each tensor that the epilogue reads is fetched.

    "along_p" and "along_q" are vectors, and "early" is a small tile: these wait in registers.
    One "staged" tile comes by TMA into the output's slots. A "late" one is loaded on demand.
    """

    frame: Frame
    swap: bool
    types: str  # of P and Q, as `wgmma` names them
    p_along_k: bool  # whether the operand is contiguous along K, rather than along its rows
    q_along_k: bool
    gated: str  # the side whose rows alternate between gate and up, or ""
    store: str  # "direct", or staged for an output that is contiguous "along_p" or "along_q"
    by_tma: bool  # whether TMA empties the slots, rather than the threads
    aux: tuple[str, ...]
    scales: tuple[str, ...]  # for fp8, what those of P and Q scale: see `scale_use`
    scale_formats: tuple[Format | None, ...]  # of scales that are fp8 themselves
    decoding: Decoding | None
    grouped: str  # the side whose rows are an expert's, or ""
    gathered: bool  # whether threads gather those rows, rather than TMA loading them
    settled: bool  # as in `Grouping`, and true without one
    resting: bool  # as in `Product`
    strip: int  # how many of those rows TMA loads at a time
    interleaved: bool
    sharing: bool  # whether workers hand partial tiles over
    ring_offset: int  # a field, so that Triton's cache key holds it
    role_registers: tuple[int, ...]  # likewise

    @property
    def gathering(self) -> bool:
        return self.frame.gathers and not self.sharing

    @property
    def widths(self) -> range:
        widths = self.frame.widths
        step = max(widths.step, width_unit(self.q_along_k, self.gated))
        return range(round_up(widths.start, step), widths.stop, step)

    @property
    def widest(self) -> "Variant":
        last = self.frame.widths[-1]
        return replace(self, frame=replace(self.frame, widths=range(last, last + 1, 8)))

    def along_k(self, side: str) -> bool:
        return self.p_along_k if side == "p" else self.q_along_k

    @property
    def scales_steps(self) -> bool:
        return any(use != "sum" for use in self.scales)

    @property
    def chunk_scales(self) -> tuple[int, ...]:
        """The numbers of Q's scales in a step, if a chunk has one, or one for gate and up each."""
        return tuple(range(self.frame.chunks * (1 + (self.gated == "q"))))

    @property
    def spans_steps(self) -> bool:
        """Whether decoded values stay in flight past a step's end. `ptxas` lets one group do so."""
        return (
            self.frame.groups == 1 and self.decoding is not None and self.decoding.scaling != "unit"
        )

    def lines(self, side: str) -> int:
        """The most rows that a tile has."""
        return self.frame.rows if side == "p" else self.frame.widths[-1]

    @property
    def gathered_lines(self) -> tuple[int, ...]:
        """Those that the first thread copies."""
        return tuple(range(0, self.lines(self.grouped), 16))

    @property
    def a_side(self) -> str:
        return "q" if self.swap else "p"

    @property
    def b_side(self) -> str:
        return "p" if self.swap else "q"

    @property
    def out_rows(self) -> int:
        """The results of one chunk, along P."""
        return 32 if self.gated == "p" else 64

    @property
    def out_cols(self) -> int:
        return self.frame.chunk // (2 if self.gated == "q" else 1)

    @property
    def slot_bytes(self) -> int:
        return self.out_rows * self.out_cols * 2

    @property
    def all_aux(self) -> tuple[int, ...]:
        return tuple(range(len(self.aux)))

    @property
    def stages_aux(self) -> bool:
        return "staged" in self.aux


def addressable(matrix: Matrix) -> bool:
    """Whether TMA can read or write it."""
    return matrix.alignment_bytes >= VECTOR_BYTES and matrix.line_stride > 0


def writable(product: Product) -> bool:
    """Whether TMA can write the output. It would spill past a line that ends inside a vector."""
    line = product.n if product.out.row_major else product.m
    return addressable(product.out) and product.out.dtype.itemsize == 2 and line % 8 == 0


def stageable_aux(product: Product) -> int | None:
    """The first of the epilogue's tensors that is laid out like the output, such as a residual."""
    out = product.out
    for index, matrix in enumerate(product.aux if writable(product) else ()):
        alike = (matrix.dtype, matrix.row_major) == (out.dtype, out.row_major)
        if alike and addressable(matrix) and (matrix.batch_stride or product.batch == 1):
            return index
    return None


def scale_use(product: Product, coding: Coding) -> str:
    """A scale serves the whole "sum", or one step of a "row", or of a "chunk" of rows."""
    if coding.block_k >= product.k:
        return "sum"
    halves = product.epilogue.gate and not product.interleaved and coding is product.codings[1]
    up_rows = product.n if halves else 0
    return "row" if coding.block_rows % 64 or up_rows % 32 else "chunk"


def code_bits(product: Product) -> int:
    """Of the quantized operand, if the other is plain."""
    coded = [coding for coding in product.codings if coding]
    return coded[0].format.bits if len(coded) == 1 else 0


def unit_of(product: Product, coding: Coding, frame: Frame) -> int:
    step = min(frame.k * 2 // frame.itemsize, 128)
    return min(step, coding.block_k) if coding.block_k < product.k else step


def scales_units(product: Product, coding: Coding, widest: Any, k: Any) -> Any:
    """Whether a unit has fewer sums than pairs of values, in one frame or in arrays of them.

    A code less any other zero point than an unsigned byte might be rounded once more.
    """
    unit = min(coding.block_k, 128) if coding.block_k < product.k else 128
    whole = coding.zero is None or coding.zero.dtype == torch.uint8
    return whole & (2 * widest <= unit) & (unit < k)


def _decoding(product: Product, coding: Coding, frame: Frame) -> Decoding:
    bfloat16, scale = product.dtype == torch.bfloat16, coding.scale.dtype
    unit, run = unit_of(product, coding, frame), min(frame.k // 2, 64 // frame.blocks)
    if coding.block_k >= product.k and not coding.zero:
        scaling = "sum"
    elif scales_units(product, coding, frame.widths[-1], frame.k):
        scaling, run = "unit", unit
    elif scale == product.dtype or (bfloat16 and scale.itemsize == 1):
        scaling = "one term"
    else:
        scaling = "two terms" if bfloat16 else "float32"  # A second float16 would underflow.
    values = (PTX_TYPES[product.dtype], scaling, bool(coding.zero))
    return Decoding(coding.format, coding.shuffled, *values, frame.k // unit, run)


def in_words(product: Product) -> Product:
    """The product as TMA sees it, with each pair of bytes as one element. K is that of Q."""
    a, b = (
        Matrix(torch.float16, x.batch_stride // 2, x.row_stride // 2, 1, x.offset_bytes)
        if x.dtype.itemsize == 1
        else x
        for x in (product.a, product.b)
    )
    return product._replace(k=product.k // (1 + all(product.codings)), a=a, b=b)


def _grouping(product: Product, frame: Frame, swap: bool) -> tuple[str, bool, bool, int]:
    if (how := product.grouping) is None:
        return "", False, True, 0
    strip = 1 if not how.sorted else 8 if swap and frame.widths[-1] <= 32 else 32
    return "q" if swap else "p", how.scattered, how.settled, strip


def variant_of(product: Product, frame: Frame, swap: bool, sharing: bool) -> Variant:
    p, q = (product.b, product.a) if swap else (product.a, product.b)
    gated = "" if product.epilogue.gate is None else "p" if swap else "q"
    store = "direct"
    if frame.slots and product.out.dtype.itemsize == 2:
        store = "along_q" if product.out.row_major != swap else "along_p"
    by_tma = store != "direct" and writable(product)
    staged = stageable_aux(product) if frame.slot_for_each else None

    def fetch(index: int, matrix: Matrix) -> str:
        along_p, along_q = (matrix.row_stride, matrix.col_stride)[:: -1 if swap else 1]
        if not along_q or not along_p:
            return "along_q" if along_q else "along_p"
        return "staged" if index == staged else "early" if frame.sum_registers <= 32 else "late"

    aux = tuple(fetch(*numbered) for numbered in enumerate(product.aux))
    types = ".".join(
        (PTX_TYPES | FP8_TYPES)[matrix.dtype] for matrix in (q if frame.code_bits else p, q)
    )
    layouts = (types, p.row_major, q.row_major)
    codings = [coding for coding in product.codings[:: -1 if swap else 1] if coding]
    scales = (
        tuple(scale_use(product, coding) for coding in codings),
        tuple(SCALE_FORMATS.get(coding.scale.dtype) for coding in codings),
    )
    decoding = _decoding(product, codings[0], frame) if frame.code_bits else None
    grouped, gathered, settled, strip = _grouping(product, frame, swap)
    return Variant(
        *(frame, swap, *layouts, gated, store, by_tma, aux, *scales, decoding),
        grouped=grouped,
        gathered=gathered,
        settled=settled,
        resting=product.resting,
        strip=strip,
        interleaved=product.interleaved,
        sharing=sharing,
        ring_offset=frame.ring_offset,
        role_registers=frame.role_registers(gathered),
    )
