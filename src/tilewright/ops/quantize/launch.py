"""Launches the quantizing kernel."""

from typing import Any, NamedTuple

import torch
import triton.language as tl
from torch import Tensor

from tilewright.device.arguments import pointer_to, strides_of
from tilewright.formats.numbers import Format, kernel_dtype
from tilewright.formats.quantized import Block, Parts
from tilewright.ops.quantize.portable import Plane, tilewright_quantize
from tilewright.planning.matrix import LINE_BYTES, Matrix, cdiv, power_of_two
from tilewright.planning.targets import Target
from tilewright.runtime.triton.compiler import Pointer, folded, hinted
from tilewright.runtime.triton.program import Program

ELEMENTS = 2048  # that a program holds at a time


class Job(NamedTuple):
    shape: tuple[int, ...]  # `[batch, rows, cols]`
    source: Matrix
    block: Block
    format: Format
    dtypes: tuple[torch.dtype | None, ...]  # of the data, the scales, the zeros and given scales


def job_of(t: Tensor, parts: Parts, given: Tensor | None) -> Job:
    strides = (t.stride(0) * (len(t) > 1), *t.stride()[1:])
    source = Matrix(t.dtype, *strides, t.data_ptr() % LINE_BYTES)  # type: ignore[call-arg]
    dtypes = tuple([None if x is None else x.dtype for x in (*parts[:3], given)])
    return Job(t.shape, source, parts.sides, parts.format, dtypes)


def program_for(job: Job, factors: Any, target: Target, device: int | None) -> Program:
    (batch, rows, cols), block, static = job.shape, job.block, job.dtypes[-1] is not None
    part_cols = min(max(power_of_two(cols if static else block[1]), 16), ELEMENTS)
    part_rows, rowwise = ELEMENTS // part_cols, block[0] == 1
    patch = (part_rows, part_cols) if static else (part_rows if rowwise else block[0], block[1])
    planes = (Plane(down, hinted(across, 16)) for down, across in ((rows, cols), block, patch))
    converts = target.arch == 90 and job.format.name == "fp8"
    constants = map(tl.constexpr, (part_rows, part_cols, rowwise, job.format, converts))
    others = [x and Pointer(kernel_dtype(x), aligned=i == 0) for i, x in enumerate(job.dtypes)]
    stand_ins = (pointer_to(job.source), *others, factors)
    down, across = cdiv(rows, patch[0]), cdiv(cols, patch[1])
    parts = Plane(*map(folded, (cdiv(patch[0], part_rows), cdiv(patch[1], part_cols))))
    kept = (strides_of(job.source), *planes, Plane(down, folded(across)), parts, *constants)
    grid = batch * down * across
    warps = 16 if grid <= target.sms else 4  # With SMs to spare, only a thread's own time counts.
    return Program(tilewright_quantize, stand_ins, kept, grid, target, device, num_warps=warps)


class Quantizer:
    """For every call whose tensors are laid out as these are.

    `factors` are the kernel's `Factors`, and what stands for them when it is compiled.
    """

    def __init__(
        self, t: Tensor, parts: Parts, given: Tensor | None, target: Target, factors: Any
    ) -> None:
        seen, (block_rows, block_cols) = t.reshape(-1, *t.shape[-2:]), parts.sides
        self.copies = seen.data_ptr() != t.data_ptr()
        if block_rows == 1 and t.shape[-1] % block_cols == 0 and seen.is_contiguous():
            # Then a program's blocks lie side by side.
            seen = seen if factors[0] else seen.view(1, -1, block_cols)
        device = t.device.index if t.is_cuda else None
        self.program = program_for(job_of(seen, parts, given), factors[1], target, device)

    def __call__(
        self, t: Tensor, into: tuple[Any, ...], given: Tensor | None, factors: Any
    ) -> None:
        """`into` are the data, the scales and the zero points."""
        t = t.reshape(-1, *t.shape[-2:]) if self.copies else t
        self.program((t, *into, given, factors))
