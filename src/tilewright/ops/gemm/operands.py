"""Quantized operands on their way into a GEMM."""

from typing import Any

import torch
from torch import Tensor

from tilewright.core.aliasing import overlap
from tilewright.core.operands import check_static_scale, unpermuted
from tilewright.formats.numbers import FORMATS, INPUT_FORMATS, named_format
from tilewright.formats.quantized import Quantized
from tilewright.ops.gemm.options import Options
from tilewright.ops.quantize.op import static_scales


def in_kernel_order(a: Tensor | tuple[Any, ...], b: Tensor, others: list[Any]) -> list[Any]:
    """The data of both operands, the others, and then the operands' scales and extras."""
    of_a = a if isinstance(a, tuple) else a.parts if isinstance(a, Quantized) else (a, None, None)
    of_b = b.parts if isinstance(b, Quantized) else (b, None, None)
    return [of_a[0], of_b[0], *others, of_a[1], of_a[2], of_b[1], of_b[2]]


def result_dtype(a: Tensor, b: Tensor) -> torch.dtype:
    coded_a = isinstance(a, Quantized) and not isinstance(b, Quantized)
    return torch.int32 if a.dtype == b.dtype == torch.int8 else b.dtype if coded_a else a.dtype


def check_apart(workspace: Tensor, *others: Tensor | None) -> None:
    if any(overlap(workspace, t) for t in others):
        raise ValueError("workspace shares memory with another argument: want memory of its own")


def check_input_dtype(x: Tensor, weight: Tensor, input_dtype: object, input_scale: object) -> None:
    usual = type(x) is Tensor and type(weight) is Quantized and input_dtype in INPUT_FORMATS
    if usual and input_scale is None:
        return
    if input_scale is not None:
        check_static_scale("input_scale", input_scale, x, input_dtype)
    named_format("input_dtype", input_dtype, INPUT_FORMATS)
    if isinstance(x, Quantized) or not isinstance(weight, Quantized):
        came = f"x is a {type(x).__name__} and weight a {type(weight).__name__}"
        raise TypeError(f"{came}: with input_dtype, want a plain x and a Quantized weight")


def lined_up(
    options: Options, a: Tensor, b: Tensor, input_scale: Tensor | float | None, out: Tensor | None
) -> tuple[Tensor, Tensor, Tensor | None, Tensor | None]:
    """The same four, with `a` in `b`'s column order, and a static scale for each of its rows.

    Codes have at least two dimensions, so a vector to be quantized becomes a row, as does `out`.
    """
    if type(a) is Tensor and input_scale is None and a.dim() > 1:  # Most calls end here.
        if not isinstance(b, Quantized) or b.parts.perm is None:
            return a, b, None, out
    elif isinstance(a, Quantized) and a.parts.perm is not None:
        name = "x" if options.linear else "a"
        raise ValueError(f"{name} has a perm: only the second operand may")
    if not isinstance(b, Quantized):
        return a, b, None, out
    if (perm := b.parts.perm) is not None and isinstance(a, Tensor):
        if isinstance(a, Quantized) or b.transposed == options.linear:
            wanted = "a plain first operand, and the perm along K"
            raise ValueError(f"{'weight' if options.linear else 'b'} has a perm: want {wanted}")
        if a.shape[-1:] == perm.shape:  # If not, the checks will say so.
            a, b = a.index_select(-1, perm), unpermuted(b)
    if (format := options.input_dtype) is None or not isinstance(a, Tensor):
        return a, b, None, out
    if a.dim() == 1:
        a, out = a[None], out[None] if isinstance(out, Tensor) else out
    if input_scale is None:
        return a, b, None, out
    return a, b, static_scales(input_scale, (*a.shape[:-1], 1), a, FORMATS[format]), out
