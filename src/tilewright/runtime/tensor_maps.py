"""TMA descriptors. They hold an address and no tensor, so keeping them keeps nothing alive."""

from functools import lru_cache
from typing import Any, NamedTuple

import triton

from tilewright.planning.hopper.tilings import Tiling, Variant
from tilewright.planning.product import Matrix, Product

MAP_TYPES = ("nvTmaDesc", "i32", "i64")  # Triton adds a size and a stride, which go unused here
UINT16 = 1  # the driver's name for the type; TMA only moves the bits
SWIZZLES = {16: 0, 32: 1, 64: 2, 128: 3}  # the driver's names, by the bytes of a box's line


class Geometry(NamedTuple):
    """A descriptor without its address. Dimensions come outermost first."""

    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    box: tuple[int, ...]
    lead_bytes: int = 0  # how far before the tensor's first element its origin lies


@lru_cache(maxsize=16384)
def tensor_map(address: int, geometry: Geometry) -> tuple[Any, int, int]:
    sizes, strides, box, lead_bytes = geometry
    encode = triton.runtime.driver.active.utils.fill_tma_descriptor_tiled
    swizzle = SWIZZLES[box[-1] * 2]
    return encode(address - lead_bytes, swizzle, 2, UINT16, box, sizes, strides, 0), 0, 0


def _batch(product: Product, matrix: Matrix) -> tuple[int, int]:
    return (product.batch, matrix.batch_stride) if matrix.batch_stride else (1, matrix.line_stride)


def _operand(
    product: Product, matrix: Matrix, rows: int, box_rows: int, k: int, slices: int, gated: bool
) -> Geometry:
    """Each of the `slices` CTAs that share an operand loads a part of each slab's lines."""
    line = matrix.line_stride
    if gated:
        box = (box_rows // slices // 16, 2, 8, 64)
        return Geometry((rows // 8, 2, 8, product.k), (8 * line, rows * line, line, 1), box)
    batch, batch_stride = _batch(product, matrix)
    if matrix.row_major:
        return Geometry((batch, rows, product.k), (batch_stride, line, 1), (1, box_rows // slices, 64))
    return Geometry((batch, product.k, rows), (batch_stride, line, 1), (1, k // slices, 64))


def geometries(product: Product, tiling: Tiling, variant: Variant) -> tuple[Geometry, ...]:
    """Those of P, Q and, if it is staged, the output."""
    sides = [(product.a, product.m), (product.b, product.n)]
    (p, p_size), (q, q_size) = reversed(sides) if tiling.swap else sides
    frame, cluster = tiling.frame, tiling.cluster
    found = (
        _operand(product, p, p_size, frame.rows, frame.k, cluster.q, variant.gated == "p"),
        _operand(product, q, q_size, tiling.width, frame.k, cluster.p, variant.gated == "q"),
    )
    if variant.store == "direct":
        return found
    # Q has two dimensions, an end and a window before it: see `store_staged`.
    batch, batch_stride = _batch(product, product.out)
    line, rows, window = product.out.line_stride, variant.out_rows, variant.out_cols
    if variant.store == "along_q":
        sizes, strides = (batch, p_size, q_size // 8 + 1, window), (batch_stride, line, 8, 1)
        return *found, Geometry(sizes, strides, (1, rows, 1, window), window * 2)
    sizes, strides = (batch, q_size + 1, window, p_size), (batch_stride, line, line, 1)
    return *found, Geometry(sizes, strides, (1, 1, window, rows), window * line * 2)
