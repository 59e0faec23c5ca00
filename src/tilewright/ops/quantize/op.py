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
    keeps = format.name == "mxfp4" and scale.dtype == torch.float8_e8m0fnu
    return (scale.detach() if keeps else scale.detach().float()).contiguous()


def unfilled(t: Tensor, kind: Format, block: Block, symmetric: bool) -> Parts:
    """The result's tensors, without a static scale. The sizes may be symbols."""
    shape = scale_shape(block, t.shape)
    if max(prod(t.shape[:-1]), t.shape[-1], prod(shape)) > MAX_COUNT:
        came = f"t is {list(t.shape)} and block is {block}"
        raise ValueError(f"{came}: want at most {MAX_COUNT} rows, columns and blocks")
    dtype = torch.float8_e8m0fnu if kind.name == "mxfp4" else torch.float32
    data = t.new_empty((*t.shape[:-1], t.shape[-1] * kind.bits // 8), dtype=kind.storage)
    zero = None if symmetric else t.new_empty(shape, dtype=kind.storage)
    return Parts(data, t.new_empty(shape, dtype=dtype), zero, None, block, kind)


class Quantize(Op):
    """It is run on a tensor and any `static_scales`, and gives `Parts`."""

    def prepare(
        self, source: Key, format: str, block: Block, symmetric: bool, static: torch.dtype | None
    ) -> None:
        self.source, self.static = Layout.of(source), static
        shape, _, dtype, self.device, _ = self.source
        t = torch.empty(shape, dtype=dtype, device="meta")
        self.like = unfilled(t, FORMATS[format], block, symmetric)
        data, scale, zero = self.like[:3]
        self.data, self.scale = (
            Layout.contiguous(x.shape, x.dtype, self.device) for x in (data, scale)
        )
        self.zero = None if zero is None else self.scale._replace(dtype=zero.dtype)
        self.idle = self.device.type == "meta" or not all(shape)

    def _results(self, static: Tensor | None) -> Parts:
        """If the format has a NaN, static scales become the result's own."""
        if static is None:
            scales = self.scale.empty().fill_(1) if self.idle else self.scale.empty()
        else:
            scales = static if self.like.format.has_nan else static.clone()
        return Parts(self.data.empty(), scales, self.zero and self.zero.empty(), *self.like[3:])

    def reference(self, t: Tensor, static: Tensor | None) -> Parts:
        parts = self._results(static)
        if not self.idle:
            reference.quantize(t.detach(), parts, dynamic=static is None)
        return parts

    def compile(self, factors: Any = None) -> Callable[..., Parts]:
        """Experts give stand-ins for the kernel's `Factors`, and those after a launch's stream."""
        if self.idle:
            return lambda t, static, stream: self._results(static)
        from tilewright.ops.quantize.launch import Quantizer

        self.kernel = Quantizer(self.source, self.like, self.static, factors, self.target, self.gpu)
        return self._launch

    def _launch(self, t: Tensor, static: Tensor | None, stream: int, factors: Any = None) -> Parts:
        parts = self._results(static)
        t = t.detach().reshape(-1, *t.shape[-2:]) if self.kernel.copies else t
        self.kernel.program((t, *parts[:3], static, factors), stream)
        return parts
