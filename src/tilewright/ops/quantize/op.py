"""Quantizing, checked and planned. GEMMs and experts make one for their inputs."""

from collections.abc import Callable
from math import prod
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from tilewright.core.layouts import Key, Layout
from tilewright.core.op import Op
from tilewright.formats.numbers import FORMATS, Format
from tilewright.formats.quantized import SCALE_DTYPES, Block, Parts, check_blocks, scale_shape
from tilewright.formats.ranges import global_scale_of, search_for
from tilewright.ops.quantize import reference
from tilewright.planning.matrix import MAX_COUNT


def static_scales(
    scale: Tensor | float, shape: tuple[int, ...], t: Tensor, format: Format
) -> Tensor:
    """One for each block of `t`, as the kernel reads them."""
    if isinstance(scale, Real):
        return torch.full(shape, float(scale), dtype=torch.float32, device=t.device)
    if isinstance(scale, Tensor) and scale.numel() == 1:
        scale = (scale.reshape(()) if scale.dim() > len(shape) else scale).expand(shape)
    check_blocks("scale", scale, SCALE_DTYPES, shape, t)
    assert isinstance(scale, Tensor)
    keeps = format.has_exponent_scales and scale.dtype == torch.float8_e8m0fnu
    return (scale.detach() if keeps else scale.detach().float()).contiguous()


def unfilled(t: Tensor, kind: Format, block: Block, symmetric: bool) -> Parts:
    """The result's tensors, without a static scale. The sizes may be symbols."""
    shape = scale_shape(block, t.shape)
    if max(prod(t.shape[:-1]), t.shape[-1], prod(shape)) > MAX_COUNT:
        came = f"t is {list(t.shape)} and block is {block}"
        raise ValueError(f"{came}: want at most {MAX_COUNT} rows, columns and blocks")
    data = t.new_empty((*t.shape[:-1], t.shape[-1] * kind.bits // 8), dtype=kind.storage)
    extra = None if symmetric else t.new_empty(shape, dtype=kind.storage)
    if kind.has_global_scale:
        extra = t.new_empty((*shape[:-2], 1, 1), dtype=torch.float32)
    return Parts(data, t.new_empty(shape, dtype=kind.scale_dtype), extra, None, block, kind)


class Quantize(Op):
    """It is run on a tensor and any `static_scales`, and gives `Parts`.

    A format with global scales has no static ones, and may be given those in their place.
    """

    def prepare(
        self,
        source: Key,
        format: str,
        block: Block,
        symmetric: bool,
        static: torch.dtype | None,
        search: bool = False,
    ) -> None:
        self.source, self.static = Layout.of(source), static
        self.search = search_for(FORMATS[format], symmetric) if search else None
        shape, _, dtype, self.device, _ = self.source
        t = torch.empty(shape, dtype=dtype, device="meta")
        self.like = unfilled(t, FORMATS[format], block, symmetric)
        data, scale, zero = self.like.data, self.like.scale, self.like.zero
        self.has_global_scale = self.like.format.has_global_scale
        self.data, self.scale = (
            Layout.contiguous(x.shape, x.dtype, self.device) for x in (data, scale)
        )
        self.zero = None if zero is None else self.scale._replace(dtype=zero.dtype)
        self.idle = self.device.type == "meta" or not all(shape)

    def _results(self, t: Tensor, static: Tensor | None) -> Parts:
        """If the format has a NaN, static scales become the result's own."""
        extra = self.zero and self.zero.empty()
        if self.has_global_scale:
            extra, static = global_scale_of(t) if static is None else static, None
        if static is None:
            scales = self.scale.empty().fill_(1) if self.idle else self.scale.empty()
        else:
            scales = static if self.like.format.has_nan else static.clone()
        return Parts(self.data.empty(), scales, extra, *self.like[3:])

    def reference(self, t: Tensor, static: Tensor | None) -> Parts:
        parts = self._results(t, static)
        if not self.idle:
            reference.quantize(t.detach(), parts, self.static is None, self.search)
        return parts

    def compile(self, factors: Any = None) -> Callable[..., Parts]:
        """Experts give stand-ins for the kernel's `Factors`, and those after a launch's stream."""
        if self.idle:
            return lambda t, static, stream: self._results(t, static)
        from tilewright.ops.quantize.launch import Quantizer

        how = (self.like, self.static, self.search, factors)
        self.kernel = Quantizer(self.source, *how, self.target, self.gpu)
        return self._launch

    def _launch(self, t: Tensor, static: Tensor | None, stream: int, factors: Any = None) -> Parts:
        parts, static = self._results(t, static), None if self.has_global_scale else static
        t = t.detach().reshape(-1, *t.shape[-2:]) if self.kernel.copies else t
        self.kernel.program((t, *parts[:3], static, factors), stream)
        return parts
