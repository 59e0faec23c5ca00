"""How a kernel quantizes its own results."""

from dataclasses import dataclass

from tilewright.formats.numbers import Format
from tilewright.planning.targets import Target


@dataclass(frozen=True)
class Rounding:
    format: Format
    block: int  # columns of a row that share a scale, padded to a power of two
    static: bool  # whether the scale is given
    converts: bool  # whether the card rounds to the format itself

    @staticmethod
    def of(format: Format, block: int, static: bool, target: Target) -> "Rounding":
        return Rounding(format, block, static, target.arch == 90 and format.name == "fp8")
