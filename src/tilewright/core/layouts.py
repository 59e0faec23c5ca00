"""Tensors described without their data, and their many dimensions folded into a GEMM's three."""

from collections.abc import Sequence
from functools import cache
from itertools import accumulate, pairwise
from math import prod
from operator import mul
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad

from tilewright.formats.quantized import Quantized
from tilewright.planning.matrix import LINE_BYTES, Matrix, round_up
from tilewright.runtime import memory
from tilewright.runtime.devices import interpreting

PLAIN, STRIDED = (Tensor, torch.nn.Parameter), torch.strided


@cache
def _gpu_index(device: torch.device) -> int | None:
    """Reading a device's `type` costs more than looking this up."""
    return device.index if device.type == "cuda" else None


class Layout(NamedTuple):
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    offset_bytes: int = 0  # from the start of a cache line

    @staticmethod
    def of(key: "Key | None") -> Any:
        return key and Layout(tuple(key[0]), *key[1:])

    @staticmethod
    def contiguous(shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> "Layout":
        strides = list(accumulate((max(size, 1) for size in reversed(shape)), mul, initial=1))
        return Layout(tuple(shape), tuple(reversed(strides[:-1])), dtype, device)

    def empty(self) -> Tensor:
        shape, strides, dtype, device, _ = self
        if (index := _gpu_index(device)) is not None and index == torch._C._cuda_getDevice():
            return memory.empty_on_gpu(shape, strides, dtype)
        return torch.empty_strided(shape, strides, dtype=dtype, device=device)

    def transposed(self) -> "Layout":
        shape, strides = ((*x[:-2], x[-1], x[-2]) for x in (self.shape, self.strides))
        return self._replace(shape=shape, strides=strides)

    def expanded(self, shape: Sequence[int]) -> "Layout":
        own = [stride * (size > 1) for size, stride in zip(self.shape, self.strides, strict=True)]
        return self._replace(
            shape=tuple(shape), strides=(0,) * (len(shape) - len(own)) + tuple(own)
        )

    @property
    def span_bytes(self) -> int:
        """From its first byte to its last."""
        steps = sum(
            (size - 1) * stride for size, stride in zip(self.shape, self.strides, strict=True)
        )
        return (steps + 1) * self.dtype.itemsize if all(self.shape) else 0

    @property
    def is_contiguous(self) -> bool:
        packed = Layout.contiguous(self.shape, self.dtype, self.device)
        return not all(self.shape) or self.expanded(self.shape)[1] == packed.expanded(self.shape)[1]

    @property
    def may_overlap_itself(self) -> bool:
        reach = 0
        for stride, size in sorted(zip(self.strides, self.shape, strict=True)):
            if size > 1 and stride <= reach:
                return all(self.shape)
            reach += (size - 1) * stride
        return False


Key = tuple[tuple[int, ...], tuple[int, ...], torch.dtype, torch.device, int]


def check_dense(argument: str, tensor: object) -> None:
    if not isinstance(tensor, Tensor) or tensor.layout is not torch.strided:
        came = tensor.layout if isinstance(tensor, Tensor) else type(tensor).__name__
        raise TypeError(f"{argument} must be a dense tensor, got {came}")
    if isinstance(tensor, Quantized):
        raise TypeError(f"{argument} is Quantized: want a plain tensor")
    dual = forward_ad._current_level >= 0 and forward_ad.unpack_dual(tensor).tangent is not None
    if dual and (not tensor.is_cpu or interpreting()):  # Only the reference carries it along.
        came = f"{argument} has a tangent, and the kernels have no forward-mode gradient"
        raise ValueError(f"{came}: want a tensor without one")


def key_of(argument: str, tensor: Tensor) -> Key:
    usual = type(tensor) in PLAIN and tensor.layout is STRIDED and forward_ad._current_level < 0
    if not usual:
        check_dense(argument, tensor)
    return bare_key(tensor)


def bare_key(t: Tensor) -> Key:
    """The fields of its `Layout`. Each call makes these, and a plain tuple is quickest."""
    return t.shape, t.stride(), t.dtype, t.device, t.data_ptr() % LINE_BYTES


def _one_stride(shape: Sequence[int], strides: Sequence[int]) -> int | None:
    """The stride of these dimensions taken as one, if they have one."""
    real = [(size, stride) for size, stride in zip(shape, strides, strict=True) if size > 1]
    if any(outer != size * inner for (_, outer), (size, inner) in pairwise(real)):
        return None
    return real[-1][1] if real else 0


def fold(layout: Layout, batch_dims: int, *, tidy: bool = True) -> Matrix | None:
    """As `[batch, rows, cols]`, if it can be seen so. The last dimension is the columns.

    A dimension of size 1 has no stride to speak of. `tidy` gives it the one that suits the kernels;
    without, it broadcasts.
    """
    shape, strides = layout.shape, layout.strides
    parts = (slice(0, batch_dims), slice(batch_dims, -1), slice(-1, None))
    batch, row, col = (_one_stride(shape[part], strides[part]) for part in parts)
    if batch is None or row is None or col is None:
        return None
    rows, cols = prod(shape[parts[1]]), shape[-1]
    if tidy and cols <= 1:
        col = round_up(rows, 64) if row == 1 else 1
    if tidy and rows <= 1:
        row = round_up(max(cols, 1), 64) if col == 1 else 1
    return Matrix(layout.dtype, batch, row, col, layout.offset_bytes)


def matrix_of(layout: Layout | None) -> Any:
    """For a vector or a matrix, which always folds."""
    return layout and fold(layout, 0, tidy=False)
