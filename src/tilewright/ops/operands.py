"""Quantized operands on their way into a product."""

from math import inf
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewright.formats.numbers import INPUT_FORMATS, Format, named_format
from tilewright.formats.quantized import SCALE_DTYPES, VALUE_DTYPES, Block, Quantized, check_blocks
from tilewright.ops.layouts import Key, key_of
from tilewright.ops.quantize import quantize
from tilewright.planning.product import Coding, Matrix


class CodedKey(NamedTuple):
    """What describes a `Quantized` beside its value's shape and dtype, all as stored."""

    format: Format
    sides: Block
    transposed: bool
    shuffled: bool
    stored: tuple[Key | None, ...]  # the data, the scales and the zero points

    def coding(self, flipped: bool, scale: Matrix, zero: Matrix | None) -> Coding:
        """`flipped` says that the parts are stored as `[K, rows]`."""
        nibbles = "" if self.format.bits == 8 else "rows" if flipped else "k"
        rows, k = self.sides[::-1] if flipped else self.sides
        return Coding(self.format, nibbles, rows, k, scale, zero, self.shuffled)


def coded_key(operand: Tensor) -> CodedKey | None:
    if not isinstance(operand, Quantized):
        return None
    parts = operand.parts
    stored = tuple([None if t is None else key_of("part", t) for t in stored_tensors(operand)])
    return CodedKey(parts.format, parts.sides, operand.transposed, parts.shuffled, stored)


def stored_tensors(operand: Tensor) -> tuple[Any, ...]:
    """The data, the scales and the zero points. A plain tensor has only the first."""
    return operand.parts[:3] if isinstance(operand, Quantized) else (operand, None, None)


def autocast(operand: Tensor) -> Tensor:
    plain = isinstance(operand, Tensor) and not isinstance(operand, Quantized)
    if not plain or operand.is_meta or operand.dtype not in VALUE_DTYPES:
        return operand
    kind = operand.device.type
    return (
        operand.to(torch.get_autocast_dtype(kind)) if torch.is_autocast_enabled(kind) else operand
    )


def uses_tf32(*dtypes: torch.dtype) -> bool:
    return torch.float32 in dtypes and torch.backends.cuda.matmul.fp32_precision == "tf32"


def check_static_scale(argument: str, scale: object, x: Tensor) -> None:
    if isinstance(scale, Tensor):
        if scale.numel() != 1:
            raise ValueError(f"{argument} is {list(scale.shape)}: want one element")
        check_blocks(argument, scale, SCALE_DTYPES, scale.shape, x)
    elif scale is not None and not (isinstance(scale, Real) and 0 < float(scale) < inf):
        raise ValueError(f"{argument} must be positive and finite, or a tensor, got {scale!r}")


def input_block(weight: Quantized, static_scale: object) -> Block:
    """For quantizing a product's input on the fly."""
    return 1, weight.block[1] if static_scale is None else -1


def paired(
    a: Tensor,
    b: Tensor,
    is_linear: bool,
    input_dtype: str | None,
    input_scale: Tensor | float | None,
) -> tuple[Tensor, Tensor]:
    """The operands, once `a` is in `b`'s column order and quantized as asked, a vector as a row."""
    if isinstance(b, Quantized) and b.perm is not None and isinstance(a, Tensor):
        if isinstance(a, Quantized) or b.transposed == is_linear:
            wanted = "a plain first operand, and the perm along K"
            raise ValueError(f"{'weight' if is_linear else 'b'} has a perm: want {wanted}")
        if a.shape[-1:] == b.perm.shape:  # If not, the checks will say so.
            a = a.index_select(-1, b.perm)
            b = Quantized.of(b.parts._replace(perm=None), b.dtype, b.transposed)
    if isinstance(a, Quantized) and a.perm is not None:
        raise ValueError(f"{'x' if is_linear else 'a'} has a perm: only the second operand may")
    if input_dtype is None:
        if input_scale is not None:
            raise ValueError("input_scale needs an input_dtype, 'fp8' or 'int8', got None")
        return a, b
    named_format("input_dtype", input_dtype, INPUT_FORMATS)
    if isinstance(a, Quantized) or not isinstance(b, Quantized):
        came = f"x is a {type(a).__name__} and weight a {type(b).__name__}"
        raise TypeError(f"{came}: with input_dtype, want a plain x and a Quantized weight")
    key_of("x", a)
    if torch.is_grad_enabled() and a.requires_grad:
        raise ValueError("input_dtype has no gradient, and x requires one: want torch.no_grad()")
    check_static_scale("input_scale", input_scale, a)
    if not a.dim():
        raise ValueError("x is []: want [..., K]")
    a = a[None] if a.dim() == 1 else a
    return quantize(a, input_dtype, block=input_block(b, input_scale), scale=input_scale), b
