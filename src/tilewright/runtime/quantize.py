"""Launches the quantizing kernel."""

from typing import Any

import torch
import triton.language as tl
from torch import Tensor

from tilewright.formats.numbers import for_kernel, kernel_dtype
from tilewright.formats.quantized import Parts
from tilewright.kernels.portable.quantize import Plane, tilewright_quantize
from tilewright.planning.product import LINE_BYTES, Matrix, cdiv
from tilewright.planning.targets import Target
from tilewright.runtime.arguments import pointer_to, strides_of
from tilewright.runtime.compiler import Pointer, hinted
from tilewright.runtime.program import Program

ELEMENTS = 2048  # that a program holds at a time


def program_for(
    t: Tensor, parts: Parts, given: Tensor | None, target: Target, device: int | None
) -> Program:
    """`t` is `[batch, rows, cols]`."""
    (batch, rows, cols), block = t.shape, parts.sides
    width = cols if given is not None else block[1]
    part_cols = min(max(1 << (width - 1).bit_length(), 16), ELEMENTS)
    part_rows, rowwise = ELEMENTS // part_cols, block[0] == 1
    patch = (part_rows if rowwise else block[0], block[1])
    if given is not None:
        patch = (part_rows, part_cols)
    planes = (Plane(down, hinted(across, 16)) for down, across in ((rows, cols), block, patch))
    source = Matrix(
        t.dtype, t.stride(0) * (batch > 1), t.stride(1), t.stride(2), t.data_ptr() % LINE_BYTES
    )
    constants = map(tl.constexpr, (part_rows, part_cols, rowwise, parts.format))
    others: list[Any] = [
        None if x is None else Pointer(kernel_dtype(x.dtype), aligned=x is parts.data)
        for x in (parts.data, parts.scale, parts.zero, given)
    ]
    grid = batch * cdiv(rows, patch[0]) * cdiv(cols, patch[1])
    kept = (strides_of(source), *planes, *constants)
    return Program(tilewright_quantize, (pointer_to(source), *others), kept, grid, target, device)


def quantize(t: Tensor, parts: Parts, given: Tensor | None, target: Target) -> None:
    t = t.reshape(-1, *t.shape[-2:])
    index = t.device.index if t.is_cuda else None
    with torch.cuda.device(-1 if index is None else index):
        stream = 0 if index is None else torch.cuda.current_stream().cuda_stream
        fresh = (t, *map(for_kernel, (parts.data, parts.scale, parts.zero, given)))
        program_for(t, parts, given, target, index)(fresh, stream)
