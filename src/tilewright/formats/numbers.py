"""The number formats: what each code means, and how codes lie in bytes."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Format:
    """An integer format has a `lowest` code. A float has a sign, an exponent and a mantissa."""

    name: str
    bits: int
    storage: torch.dtype
    largest: float  # that symmetric quantizing uses, on either side of zero
    lowest: int | None = None
    zero: int = 0  # the zero point, where none is given
    mantissa_bits: int = 0
    bias: int = 0
    has_nan: bool = False

    # Saved files hold the fields, so all else follows from the name.
    @property
    def has_exponent_scales(self) -> bool:
        return self.name in ("mxfp4", "mxfp8")

    @property
    def has_global_scale(self) -> bool:
        return self.name == "nvfp4"

    @property
    def scale_dtype(self) -> torch.dtype:
        """Of the scales that quantizing finds."""
        if self.has_exponent_scales:
            return torch.float8_e8m0fnu
        return torch.float8_e4m3fn if self.has_global_scale else torch.float32

    @property
    def codes(self) -> "Format":
        """What it is to a product, which tells the kind of a scale by its dtype."""
        return FORMATS["fp8"] if self.name == "mxfp8" else self


FORMATS = {
    format.name: format
    for format in (
        Format("fp8", 8, torch.float8_e4m3fn, 448.0, mantissa_bits=3, bias=7, has_nan=True),
        Format("bf8", 8, torch.float8_e5m2, 57344.0, mantissa_bits=2, bias=15, has_nan=True),
        Format("int8", 8, torch.int8, 127.0, lowest=-128),
        Format("int4", 4, torch.uint8, 7.0, lowest=0, zero=8),
        Format("mxfp4", 4, torch.uint8, 6.0, mantissa_bits=1, bias=1),
        Format("nvfp4", 4, torch.uint8, 6.0, mantissa_bits=1, bias=1),
        Format("mxfp8", 8, torch.float8_e4m3fn, 448.0, mantissa_bits=3, bias=7, has_nan=True),
    )
}
SCALE_FORMATS = {FORMATS[name].storage: FORMATS[name] for name in ("fp8", "bf8")}
INPUT_FORMATS = ("fp8", "bf8", "int8")  # that a plain input can be quantized to on each call
SHUFFLE = 32  # nibbles that `shuffle` reorders among themselves
E2M1 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)


def named_format(argument: str, name: object, allowed: tuple[str, ...] = tuple(FORMATS)) -> Format:
    if not isinstance(name, str) or name not in allowed:
        raise ValueError(f"{argument} must be one of {', '.join(map(repr, allowed))}, got {name!r}")
    return FORMATS[name]


def decode(data: Tensor, format: Format) -> Tensor:
    """The codes as float32, before their zero point and scale. Nibbles run along the last side."""
    if format.bits == 8:
        return data.float()
    codes = torch.stack([data & 15, data >> 4], -1).flatten(-2)
    if format.lowest is not None:
        return codes.float()
    return data.new_tensor([*E2M1, *(-x for x in E2M1)], dtype=torch.float32)[codes.int()]


def encode(values: Tensor, format: Format) -> Tensor:
    """The nearest codes, ties to even. Values past the range saturate."""
    if format.lowest is not None:
        codes = (
            values.nan_to_num(0).round().clamp(format.lowest, format.lowest + 2**format.bits - 1)
        )
    elif format.bits == 8:
        codes = values.clamp(-format.largest, format.largest)
    else:
        size = values.abs().nan_to_num(0).clamp(max=format.largest)
        binade = (size >= 2).float() + (size >= 4)
        codes = (size * 2 ** (1 - binade)).round() + 2 * binade + 8 * (values < 0)
    codes = codes.to(format.storage)
    return codes if format.bits == 8 else codes[..., 0::2] | codes[..., 1::2] << 4


def nearest(values: Tensor, format: Format, zero: Tensor | None = None) -> Tensor:
    """What the nearest codes mean, less their zero point, in float32 and in few steps."""
    if format.lowest is not None:
        lowest = format.lowest - (format.zero if zero is None else zero)
        return values.round().clamp_min_(lowest).clamp_max_(lowest + (2**format.bits - 1))
    held = values.clamp(-format.largest, format.largest)
    binade = (held.view(torch.int32) & 0x7F800000).view(torch.float32)
    # Beside this number, float32 has just the format's precision left.
    large = binade.clamp_min_(2.0 ** (1 - format.bias)).mul_(1.5 * 2 ** (23 - format.mantissa_bits))
    return held.add_(large).sub_(large)


def _reversed(data: Tensor, sizes: tuple[int, int, int]) -> Tensor:
    codes = torch.stack([data & 15, data >> 4], -1).reshape(-1, *sizes)
    pairs = codes.transpose(1, 3).reshape(*data.shape, 2)
    return pairs[..., 0] | pairs[..., 1] << 4


def shuffle(data: Tensor) -> Tensor:
    """Within each 32 nibbles, number `16 * h + 8 * i + j` moves to `4 * j + 2 * i + h`.

    Then a thread's part of a 16-bit operand of the tensor cores is one word, and two codes are a
    mask away. Its part of an 8-bit operand is every other byte of two words.
    """
    return _reversed(data, (2, 2, 8))


def unshuffle(data: Tensor) -> Tensor:
    return _reversed(data, (8, 2, 2))


def kernel_dtype(dtype: torch.dtype) -> torch.dtype:
    """Kernels take 8-bit floats as uint8, since not every card has a type for them."""
    return torch.uint8 if dtype.is_floating_point and dtype.itemsize == 1 else dtype


def for_kernel(t: Tensor | None) -> Tensor | None:
    return t if t is None or kernel_dtype(t.dtype) is t.dtype else t.view(torch.uint8)
