"""TMA descriptors. They hold an address and no tensor, so keeping them keeps nothing alive."""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from tilewright.runtime.triton import driver

MAP_TYPES = ("nvTmaDesc", "i32", "i64")  # Triton adds a size and a stride, which go unused here


@dataclass(frozen=True, eq=False)
class Geometry:
    """Descriptors without their address, one for each box. Dimensions come outermost first."""

    sizes: tuple[int, ...]
    strides: tuple[int, ...]
    boxes: tuple[tuple[int, ...], ...]
    lead_bytes: int = 0  # how far before the tensor's first element its origin lies
    swizzled: bool = True


@lru_cache(maxsize=16384)
def tensor_maps(address: int, geometry: Geometry) -> tuple[tuple[Any, int, int], ...]:
    origin, how = (
        address - geometry.lead_bytes,
        (geometry.sizes, geometry.strides, geometry.swizzled),
    )
    return tuple((driver.tensor_map(origin, box, *how), 0, 0) for box in geometry.boxes)
