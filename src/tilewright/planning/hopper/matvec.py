"""Where the pairs are not sorted, an experts' product may run as matrices times vectors."""

from dataclasses import dataclass
from typing import ClassVar, cast

from tilewright.formats.numbers import FORMATS, Format
from tilewright.planning.decoding import SCALE_FORMATS
from tilewright.planning.hopper.variants import scale_use
from tilewright.planning.product import VECTOR_BYTES, Grouping, Product, Tile, cdiv, power_of_two
from tilewright.planning.targets import Target

MAX_SLOTS = 16
INPUT_BLOCK = 128  # the one length in which the kernel quantizes `a`
RESIDENT_THREADS = {8: 1024, 16: 640}  # about what an SM holds, by a vector's elements
MOST_STEPS = 16  # that a program should take, since short ones leave memory less idle at the end


@dataclass(frozen=True)
class Matvec:
    """A program's loads in one step. All are powers of two."""

    slots: int
    rows: int  # of the weights, for each sum
    vectors: int  # along K, a thread for each
    vector: int  # its elements
    registers: int | None = None  # at most

    pipeline: ClassVar = "hopper"
    label: ClassVar = "matvec"
    parts: ClassVar = 1
    partial_floats: ClassVar = 0
    one_tile_each: ClassVar = True

    @property
    def k(self) -> int:
        return self.vectors * self.vector

    @property
    def threads(self) -> int:
        return self.slots * self.vectors

    @property
    def loading(self) -> tuple[int, ...]:
        """The threads along slots, rows and vectors."""
        return self.slots, 1, self.vectors

    @property
    def finishing(self) -> tuple[int, ...]:
        """Likewise, once they have traded their partial sums."""
        rows = min(self.rows, self.vectors)
        return self.slots, rows, self.vectors // rows

    @property
    def smem_bytes(self) -> int:
        return self.threads * self.rows * 4

    def tile(self, sums: int) -> Tile:
        return Tile(1, self.rows, self.k)

    def max_workers(self, target: Target) -> int:
        return target.sms * (RESIDENT_THREADS[self.vector] // self.threads)


@dataclass(frozen=True)
class Variant:
    """What the kernel is compiled for, beside its epilogue and the types of its arguments."""

    tiling: Matvec
    all_sums: tuple[int, ...]
    all_aux: tuple[int, ...]
    settled: bool
    interleaved: bool
    input_format: Format | None
    scale_format: Format | None  # of scales that are fp8 themselves
    scaled_rows: int  # 1 if the rows share their scales


def variant_of(product: Product, tiling: Matvec) -> Variant:
    how, coding = cast(Grouping, product.grouping), product.codings[1]
    return Variant(
        tiling,
        all_sums=tuple(range(product.epilogue.sums)),
        all_aux=tuple(range(len(product.aux))),
        settled=how.settled,
        interleaved=product.interleaved,
        input_format=how.quantizes[0] if how.quantizes else None,
        scale_format=SCALE_FORMATS.get(coding.scale.dtype) if coding else None,
        scaled_rows=tiling.rows if coding and scale_use(product, coding) != "chunk" else 1,
    )


def suits(product: Product) -> bool:
    """Given that the Hopper family can run it. Of the formats, the card itself decodes fp8."""
    how, (of_a, of_b), fp8 = cast(Grouping, product.grouping), product.codings, FORMATS["fp8"]
    return (
        not (how.sorted or of_a)
        and how.summed <= MAX_SLOTS
        and how.quantizes in (None, (fp8, INPUT_BLOCK))
        and (of_b is None or of_b.format == fp8)
        and product.b.row_major
        and product.k * product.b.dtype.itemsize % VECTOR_BYTES == 0
    )


def tiling_of(product: Product, target: Target) -> Matvec:
    """A thread loads four vectors of 16 bits at a time, or eight of fp8, which take more work.

    The first product reads whole rows of 16 bits at once, as memory likes best. The second's rows
    are short, so it gets as many threads as put all its programs on the card at once.
    """
    how, vector = cast(Grouping, product.grouping), VECTOR_BYTES // product.b.dtype.itemsize
    slots, rows = power_of_two(how.summed), vector // 2 // product.epilogue.sums
    in_row, lean = product.k // vector, product.dense and not how.settled
    programs = product.m // how.summed * cdiv(product.n, rows)
    room = power_of_two(target.sms * RESIDENT_THREADS[vector] // programs + 1) // 2
    threads = 512 if lean else max(room, 128, slots * power_of_two(cdiv(in_row, MOST_STEPS)))
    vectors = min(min(threads, 512) // slots, power_of_two(in_row))
    least = max(INPUT_BLOCK // vector if how.quantizes else 1, 32 // slots)
    return Matvec(slots, rows, max(vectors, least), vector, 48 if lean else None)
