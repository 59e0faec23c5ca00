"""Operands, plain or quantized, on their way into an operation."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from math import inf
from numbers import Real

import torch
from torch import Tensor

from tilewright.core.layouts import Key, bare_key, check_dense, key_of
from tilewright.formats.numbers import FORMATS
from tilewright.formats.quantized import (
    SCALE_DTYPES,
    VALUE_DTYPES,
    Block,
    Quantized,
    block_sides,
    check_blocks,
)
from tilewright.planning.matrix import Matrix, QuantLayout


@dataclass(frozen=True, eq=False)
class QuantKey:
    """What describes a `Quantized` beside its value's shape and dtype, all as stored.

    Equal ones are one object, which makes them quick to hash and to compare.
    """

    name: str  # of its format
    block: Block
    transposed: bool
    shuffled: bool
    stored: tuple[Key, Key, Key | None]  # the data, the scales, and an extra for each block

    @property
    def sides(self) -> Block:
        rows, cols = self.stored[0][0][-2:]
        return block_sides(self.block, (rows, cols * 8 // FORMATS[self.name].bits))

    def input_block(self, static: object) -> Block:
        """For quantizing a GEMM's input to match this weight, with a `static` scale or without."""
        return 1, -1 if static else self.block[0 if self.transposed else 1]

    def layout(self, flipped: bool, scale: Matrix, zero: Matrix | None) -> QuantLayout:
        """`flipped` says that the parts are stored as `[K, rows]`."""
        format, extra, along = FORMATS[self.name].codes, self.stored[2], ""
        if extra and format.has_global_scale:
            along = "k" if flipped and extra[0][-2] > 1 and extra[1][-2] else "rows"
        nibbles = "" if format.bits == 8 else "rows" if flipped else "k"
        rows, k = self.sides[::-1] if flipped else self.sides
        return QuantLayout(format, nibbles, rows, k, scale, zero, self.shuffled, along)


quant_key = lru_cache(maxsize=4096)(QuantKey)


def keys_of(argument: str, operand: Tensor) -> tuple[Key, QuantKey | None]:
    """A `Quantized` remembers its own, for as long as its parts stay where they are."""
    if not isinstance(operand, Quantized):
        return key_of(argument, operand), None
    parts, memo = operand.parts, operand.memo  # its parts, their addresses, and its keys
    data, scale, extra, _, block, format, _, shuffled = parts
    places = (data.data_ptr(), scale.data_ptr(), None if extra is None else extra.data_ptr())
    if memo is None or memo[0] is not parts or memo[1] != places:
        by_block = None if extra is None else bare_key(extra.expand(scale.shape))
        stored = (bare_key(data), bare_key(scale), by_block)
        coded = quant_key(format.name, block, operand.transposed, shuffled, stored)
        operand.memo = memo = parts, places, (bare_key(operand), coded)
    return memo[2]


def autocast(operand: Tensor) -> Tensor:
    plain = isinstance(operand, Tensor) and not isinstance(operand, Quantized)
    if not plain or operand.is_meta or operand.dtype not in VALUE_DTYPES:
        return operand
    kind = operand.device.type
    enabled = torch.is_autocast_enabled(kind)
    return operand.to(torch.get_autocast_dtype(kind)) if enabled else operand


def uses_tf32(*dtypes: torch.dtype) -> bool:
    return torch.float32 in dtypes and torch.backends.cuda.matmul.fp32_precision == "tf32"


def check_static_scale(argument: str, scale: object, x: Tensor, input_dtype: object) -> None:
    if input_dtype is None:
        raise ValueError(f"{argument} needs an input_dtype, such as 'fp8', got None")
    if not isinstance(x, Quantized):
        check_dense("x", x)
    if isinstance(scale, Tensor):
        check_dense(argument, scale)
        if scale.numel() != 1:
            raise ValueError(f"{argument} is {list(scale.shape)}: want one element")
        check_blocks(argument, scale, SCALE_DTYPES, scale.shape, x)
    elif not (isinstance(scale, Real) and 0 < float(scale) < inf):
        raise ValueError(f"{argument} must be positive and finite, or a tensor, got {scale!r}")


def unpermuted(t: Quantized) -> Quantized:
    """With its columns as they are stored."""
    return Quantized.of(t.parts._replace(perm=None), t.dtype, t.transposed)


def check_untracked(operation: str, names: Iterable[str], tensors: Iterable[object]) -> None:
    """For an operation that has no gradient."""
    for name, t in zip(names, tensors, strict=True) if torch.is_grad_enabled() else ():
        if t is not None and isinstance(t, Tensor) and t.requires_grad:
            came = f"{name} requires grad, and {operation} has no gradient"
            raise ValueError(f"{came}: want torch.no_grad(), or a detached tensor")


def check_dtype(argument: str, dtype: object, allowed: tuple[torch.dtype, ...]) -> None:
    if dtype not in allowed:
        wanted = ", ".join(str(one).removeprefix("torch.") for one in allowed)
        raise TypeError(f"{argument} is {dtype}: want one of {wanted}")


def check_count(argument: str, count: object, most: int, of: str = "") -> None:
    if type(count) is not int:
        raise TypeError(f"{argument} must be an int, got {count!r}")
    if not 1 <= count <= most:
        raise ValueError(f"{argument} is {count}: want 1 to {most}{of and ', the number of '}{of}")
