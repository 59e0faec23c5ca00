"""Quantized operands on their way into a product."""

from dataclasses import dataclass
from functools import lru_cache
from math import inf
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from tilewright.formats.numbers import FORMATS, INPUT_FORMATS, named_format
from tilewright.formats.quantized import (
    SCALE_DTYPES,
    VALUE_DTYPES,
    Block,
    Quantized,
    block_sides,
    check_blocks,
)
from tilewright.ops.layouts import Key, bare_key, check_dense, key_of
from tilewright.ops.quantize import Quantizing, quantizing, static_scales
from tilewright.ops.recipes import Recipe
from tilewright.planning.product import Coding, Matrix


@dataclass(frozen=True, eq=False)
class CodedKey:
    """What describes a `Quantized` beside its value's shape and dtype, all as stored.

    Equal ones are one object, which makes them quick to hash and to compare.
    """

    name: str  # of its format
    block: Block
    transposed: bool
    shuffled: bool
    stored: tuple[Key, Key, Key | None]  # the data, the scales and the zero points

    @property
    def sides(self) -> Block:
        rows, cols = self.stored[0][0][-2:]
        return block_sides(self.block, (rows, cols * 8 // FORMATS[self.name].bits))

    def coding(self, flipped: bool, scale: Matrix, zero: Matrix | None) -> Coding:
        """`flipped` says that the parts are stored as `[K, rows]`."""
        format = FORMATS[self.name]
        nibbles = "" if format.bits == 8 else "rows" if flipped else "k"
        rows, k = self.sides[::-1] if flipped else self.sides
        return Coding(format, nibbles, rows, k, scale, zero, self.shuffled)


_coded_key = lru_cache(maxsize=4096)(CodedKey)


def keys_of(argument: str, operand: Tensor) -> tuple[Key, CodedKey | None]:
    """A `Quantized` remembers its own, for as long as its parts stay where they are."""
    if not isinstance(operand, Quantized):
        return key_of(argument, operand), None
    parts, memo = operand.parts, operand.memo  # its parts, their addresses, and its keys
    data, scale, zero, _, block, format, _, shuffled = parts
    places = (data.data_ptr(), scale.data_ptr(), None if zero is None else zero.data_ptr())
    if memo is None or memo[0] is not parts or memo[1] != places:
        stored = (bare_key(data), bare_key(scale), None if zero is None else bare_key(zero))
        coded = _coded_key(format.name, block, operand.transposed, shuffled, stored)
        operand.memo = memo = parts, places, (bare_key(operand), coded)
    return memo[2]


def in_kernel_order(a: Tensor | tuple[Any, ...], b: Tensor, others: list[Any]) -> list[Any]:
    """The data of both operands, the others, and then the operands' scales and zero points."""
    of_a = a if isinstance(a, tuple) else a.parts if isinstance(a, Quantized) else (a, None, None)
    of_b = b.parts if isinstance(b, Quantized) else (b, None, None)
    return [of_a[0], of_b[0], *others, of_a[1], of_a[2], of_b[1], of_b[2]]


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
        check_dense(argument, scale)
        if scale.numel() != 1:
            raise ValueError(f"{argument} is {list(scale.shape)}: want one element")
        check_blocks(argument, scale, SCALE_DTYPES, scale.shape, x)
    elif scale is not None and not (isinstance(scale, Real) and 0 < float(scale) < inf):
        raise ValueError(f"{argument} must be positive and finite, or a tensor, got {scale!r}")


def input_block(weight: Quantized, static_scale: object) -> Block:
    """For quantizing a product's input on the fly."""
    return 1, weight.block[1] if static_scale is None else -1


def input_quantizing(
    x: Key, format: str, weight: CodedKey, static: Key | None
) -> tuple[Quantizing, CodedKey]:
    """How a product's input is quantized, and what then describes it."""
    block = (1, -1 if static else weight.block[0 if weight.transposed else 1])
    step = quantizing(x, format, block, True)
    scale = static if static and step.format.has_nan else step.scale
    return step, _coded_key(format, block, False, False, (step.data, scale, None))


def check_input_dtype(x: Tensor, weight: Tensor, input_dtype: object, input_scale: object) -> None:
    if input_dtype is None:
        raise ValueError("input_scale needs an input_dtype, 'fp8' or 'int8', got None")
    named_format("input_dtype", input_dtype, INPUT_FORMATS)
    if isinstance(x, Quantized) or not isinstance(weight, Quantized):
        came = f"x is a {type(x).__name__} and weight a {type(weight).__name__}"
        raise TypeError(f"{came}: with input_dtype, want a plain x and a Quantized weight")
    check_dense("x", x)
    if x.dtype not in VALUE_DTYPES:
        raise TypeError(f"x is {x.dtype}: with input_dtype, want float16, bfloat16 or float32")
    if not x.dim():
        raise ValueError("x is []: want [..., K]")
    check_static_scale("input_scale", input_scale, x)


def unpermuted(t: Quantized) -> Quantized:
    """With its columns as they are stored."""
    return Quantized.of(t.parts._replace(perm=None), t.dtype, t.transposed)


def lined_up(
    recipe: Recipe, a: Tensor, b: Tensor, input_scale: Tensor | float | None, out: Tensor | None
) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
    """The same four, with `a` in `b`'s column order, and a static scale for each of its rows.

    Codes have at least two dimensions, so a vector to be quantized becomes a row, as does `out`.
    """
    if isinstance(a, Quantized) and a.parts.perm is not None:
        raise ValueError(f"{'x' if recipe.linear else 'a'} has a perm: only the second operand may")
    if not isinstance(b, Quantized):
        return a, b, None, out
    if (perm := b.parts.perm) is not None and isinstance(a, Tensor):
        if isinstance(a, Quantized) or b.transposed == recipe.linear:
            wanted = "a plain first operand, and the perm along K"
            raise ValueError(f"{'weight' if recipe.linear else 'b'} has a perm: want {wanted}")
        if a.shape[-1:] == perm.shape:  # If not, the checks will say so.
            a, b = a.index_select(-1, perm), unpermuted(b)
    if recipe.input_dtype is None:
        return a, b, None, out
    if a.dim() == 1:
        a, out = a[None], out[None] if isinstance(out, Tensor) else out
    if input_scale is None:
        return a, b, None, out
    return a, b, static_scales(input_scale, (*a.shape[:-1], 1), a, FORMATS[recipe.input_dtype]), out
