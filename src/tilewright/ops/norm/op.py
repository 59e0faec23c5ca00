"""RMSNorm, checked and planned."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from tilewright.core.layouts import Key, Layout
from tilewright.core.op import Op
from tilewright.core.operands import check_dtype
from tilewright.formats.numbers import FORMATS
from tilewright.formats.quantized import VALUE_DTYPES, Block, Parts, Quantized, scale_shape
from tilewright.ops.norm import reference
from tilewright.ops.quantize.reference import quantize

MAX_WIDTH = 32768
MAX_TERMS = 16
NAMES = ("x", "weight", "later_weight", "addend", "total", "scale")
FP8 = FORMATS["fp8"]


def _check(layouts: Sequence[Any], block: Block | None) -> None:
    x, _, _, addend, _, scale = layouts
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
    by_rows = block and block[0] == 1 and (block[1] == -1 or block[1].bit_count() == 1)
    if block and not (block == (-1, -1) if scale else by_rows):
        wanted = "(1, -1) or (1, a power of two), or (-1, -1) with a scale"
        raise ValueError(f"fp8_block is {block}: want {wanted}")


class Norm(Op):
    """Its tensors are those in `NAMES`. With a `block`, the result is quantized."""

    def prepare(self, block: Block | None, *keys: Key | None) -> None:
        self.layouts, self.block = [Layout.of(key) for key in keys], block
        _check(self.layouts, block)
        (tokens, heads, width), _, self.dtype, self.device, _ = self.layouts[0]
        self.out = Layout.contiguous((tokens, heads, width), self.dtype, self.device)
        if block:
            self.out = Layout.contiguous((tokens * heads, width), FP8.storage, self.device)
            shape = scale_shape(block, self.out.shape)
            self.scale = Layout.contiguous(shape, torch.float32, self.device)

    def _parts(self, block: Block, static: Tensor | None) -> Parts:
        scale = self.scale.empty() if static is None else static
        return Parts(self.out.empty(), scale, None, None, block, FP8)

    def reference(self, tensors: Sequence[Any], eps: float, first_heads: int) -> Tensor:
        out = reference.rms_norm(*tensors[:-1], eps, first_heads)  # type: ignore[call-arg]
        if not self.block:
            return out
        parts = self._parts(self.block, tensors[-1])
        if out.numel():
            quantize(out.flatten(0, 1), parts, dynamic=tensors[-1] is None)
        return Quantized.of(parts, self.dtype)

    def compile(self) -> Callable[..., Tensor]:
        from tilewright.ops.norm.launch import normalizer

        block, idle = self.block, not all(self.out.shape)
        self.program = program = normalizer(self.layouts[:-1], block, self.target, self.gpu)

        def launch(tensors: Sequence[Any], eps: float, first_heads: int, stream: int) -> Tensor:
            parts = self._parts(block, tensors[-1]) if block else None
            results = parts[:2] if parts else (self.out.empty(), None)
            if not idle:
                program((*tensors[:-1], *results, eps, first_heads), stream)
            return Quantized.of(parts, self.dtype) if parts else results[0]

        return launch
