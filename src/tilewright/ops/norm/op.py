"""RMSNorm, checked and planned."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tilewright.core.layouts import Key, Layout
from tilewright.core.op import Op
from tilewright.core.operands import check_dtype
from tilewright.formats.numbers import INPUT_FORMATS, Format, named_format
from tilewright.formats.quantized import VALUE_DTYPES, Block, Parts, Quantized, scale_shape
from tilewright.ops.norm import reference
from tilewright.ops.quantize.reference import quantize

MAX_WIDTH = 32768
MAX_TERMS = 16
NAMES = ("x", "weight", "later_weight", "addend", "total", "scale")


def _check(layouts: Sequence[Any], block: Block) -> None:
    x, addend = layouts[0], layouts[3]
    token = x._replace(shape=x.shape[1:], strides=x.strides[1:])
    if len(x.shape) != 3 or not 0 < x.shape[2] <= MAX_WIDTH or not token.is_contiguous:
        came = f"x is {list(x.shape)} with strides {list(x.strides)}"
        wanted = f"[tokens, heads, 1 to {MAX_WIDTH}], with each token contiguous"
        raise ValueError(f"{came}: want {wanted}")
    tokens, heads, width = x.shape
    terms = addend.shape[1] if addend and len(addend.shape) == 3 and heads == 1 else 1
    added = (tokens, heads * min(max(terms, 1), MAX_TERMS), width)
    shapes = (x.shape, (width,), (width,), added, x.shape, (1, 1))
    dtypes = {"total": (x.dtype,), "scale": (torch.float32,)}
    for name, t, shape in zip(NAMES, layouts, shapes, strict=True):
        if t is None:
            continue
        check_dtype(name, t.dtype, dtypes.get(name, VALUE_DTYPES))
        if t.shape != shape or t.device != x.device or not (t is x or t.is_contiguous):
            came = f"{name} is {list(t.shape)} with strides {list(t.strides)} on {t.device}"
            raise ValueError(f"{came}: want a contiguous {list(shape)} on {x.device}")
    if block[0] != 1 or not (block[1] == -1 or (block[1] > 0 and block[1].bit_count() == 1)):
        raise ValueError(f"block is {block}: want (1, -1) or (1, a power of two)")


class Norm(Op):
    """Its tensors are those in `NAMES`. With a `format`, the result is quantized.

    A static scale is the result's own, unless each row needs one in which to show a NaN.
    """

    def prepare(self, format: str | None, block: Block, *keys: Key | None) -> None:
        self.layouts = [Layout.of(key) for key in keys]
        _check(self.layouts, block)
        (tokens, heads, width), _, self.dtype, self.device, _ = self.layouts[0]
        self.out = Layout.contiguous((tokens, heads, width), self.dtype, self.device)
        self.format = kind = named_format("format", format, INPUT_FORMATS) if format else None
        self.block = block
        if kind:
            if self.layouts[-1]:
                self.block = (-1 if kind.has_nan else 1, -1)
            self.out = Layout.contiguous((tokens * heads, width), kind.storage, self.device)
            shape = scale_shape(self.block, self.out.shape)
            self.scale = Layout.contiguous(shape, torch.float32, self.device)

    def _parts(self, format: Format, static: Any) -> Parts:
        scale = static if self.block[0] == -1 else self.scale.empty()
        return Parts(self.out.empty(), scale, None, None, self.block, format)

    def reference(self, tensors: Sequence[Any], eps: float, first_heads: int) -> Tensor:
        out = reference.rms_norm(*tensors[:-1], eps, first_heads)  # type: ignore[call-arg]
        if not self.format:
            return out
        parts = self._parts(self.format, static := tensors[-1])
        if static is not None and parts.scale is not static:
            parts.scale.copy_(static)
        if out.numel():
            quantize(out.flatten(0, 1), parts, dynamic=static is None)
        return Quantized.of(parts, self.dtype)

    def compile(self) -> Callable[..., Tensor]:
        from tilewright.ops.norm.launch import normalizer

        format, idle = self.format, not all(self.out.shape)
        program = normalizer(self.layouts, format, self.block[1], self.target, self.gpu)
        self.program = program

        def launch(tensors: Sequence[Any], eps: float, first_heads: int, stream: int) -> Tensor:
            parts = self._parts(format, tensors[-1]) if format else None
            results = parts[:2] if parts else (self.out.empty(), None)
            if not idle:
                program((*tensors, *results, eps, first_heads), stream)
            return Quantized.of(parts, self.dtype) if parts else results[0]

        return launch
