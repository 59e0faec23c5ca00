"""`quantize` and `prepack`."""

from numbers import Real
from typing import Any, TypeVar

import torch
from torch import Tensor

from tilewright.core import custom
from tilewright.core.layouts import bare_key
from tilewright.core.modes import mode
from tilewright.formats.numbers import FORMATS, SHUFFLE, Format, named_format
from tilewright.formats.quantized import (
    VALUE_DTYPES,
    Block,
    Parts,
    Quantized,
    block_sides,
    check_block,
    global_scales,
    scale_shape,
)
from tilewright.ops.quantize.gptq import gptq
from tilewright.ops.quantize.op import Quantize, static_scales, unfilled

__all__ = ["gptq", "prepack", "quantize", "quantize_checked"]
Weight = TypeVar("Weight", bound=Tensor)


def quantize(
    t: Tensor,
    format: str,
    *,
    block: Block,
    symmetric: bool = True,
    scale: Tensor | float | None = None,
    search: bool = False,
    global_scale: Tensor | float | None = None,
) -> Quantized:
    """`t` rounded to `format`, with a scale for each `block` of its last two dimensions.

    Scales come from each block's finite values. Infinities saturate, and a NaN stays a NaN: where
    the format has none, its whole block becomes NaN.

    Args:
        format: "fp8", "bf8", "int8", "int4", "mxfp4", "nvfp4" or "mxfp8".
        block: The `(rows, cols)` that share a scale; -1 is a whole dimension.
        symmetric: Without it, int8 and int4 get zero points.
        scale: A static scale to use instead. Values past it saturate.
        search: Try other ranges for each block too, and take that with the least squared error.
        global_scale: For nvfp4, one to use instead of that which each matrix would get.
    """
    kind, block = named_format("format", format), check_block(block)
    if not isinstance(t, Tensor) or isinstance(t, Quantized) or t.dtype not in VALUE_DTYPES:
        came = t.dtype if type(t) in (Tensor, torch.nn.Parameter) else type(t).__name__
        raise TypeError(f"t is {came}: want a plain tensor of float16, bfloat16 or float32")
    if t.dim() < 2:
        raise ValueError(f"t is {list(t.shape)}: want at least two dimensions")
    if kind.bits == 4 and (t.shape[-1] % 2 or (t.numel() and block_sides(block, t.shape)[1] % 2)):
        came = f"t is {list(t.shape)} and block is {block}"
        raise ValueError(f"{came}: {format} packs pairs of columns, so want even numbers of them")
    if not symmetric and (kind.lowest is None or scale is not None):
        came = f"format {format!r}" if scale is None else "a static scale"
        raise ValueError(f"symmetric=False needs 'int8' or 'int4' and scale=None, got {came}")
    if isinstance(scale, Real) and not 0 < scale < float("inf"):
        raise ValueError(f"scale must be positive and finite, got {scale}")
    if not isinstance(search, bool):
        raise TypeError(f"search must be True or False, got {search!r}")
    if scale is not None and (search or kind.has_global_scale):
        came = "search=True" if search else "'nvfp4', which takes a global_scale"
        raise ValueError(f"scale is given with {came}: want scale=None")
    if global_scale is not None:
        scale = global_scales(global_scale, kind, t.shape[:-2], t)
    if not custom.tracing():
        return quantize_checked(t, kind, block, bool(symmetric), scale, search)
    given = (list(block), bool(symmetric), custom.as_tensor(scale, t), search)
    data, scales, extra = _custom(t.detach(), format, *given)
    extras = (
        {"global_scale": extra} if kind.has_global_scale else {} if symmetric else {"zero": extra}
    )
    return Quantized(data, scales, block=block, format=format, dtype=t.dtype, **extras)


def quantize_checked(
    t: Tensor, kind: Format, block: Block, symmetric: bool, scale: Any, search: bool = False
) -> Quantized:
    """`scale` is a static one, or for a format that has them, a tensor of global scales."""
    dtype = None
    if scale is not None and kind.has_global_scale:
        scale = scale.detach().clone(memory_format=torch.contiguous_format)
    elif scale is not None:
        scale = static_scales(scale, scale_shape(block, t.shape), t, kind)
        dtype = scale.dtype
    op = Quantize.of(mode.now, bare_key(t), kind.name, block, symmetric, dtype, search)
    return Quantized.of(op.run(t, scale), t.dtype)


def prepack(weight: Weight) -> Weight:
    """`weight [..., N, K]` with the same value, laid out as the kernels read it fastest.

    Rows become contiguous, and so do the scales that one K step needs. Codes of 4 bits are
    reordered for the tensor cores. It copies only what moves.
    """
    if not isinstance(weight, Tensor) or weight.dim() < 2:
        came = list(weight.shape) if isinstance(weight, Tensor) else type(weight).__name__
        raise ValueError(f"weight is {came}: want a tensor of at least two dimensions")
    if not isinstance(weight, Quantized):
        return weight.contiguous()  # type: ignore[return-value]
    return torch.ops.tilewright.prepack(weight) if custom.tracing() else _prepack(weight)  # type: ignore[return-value]


def _prepack(weight: Quantized) -> Quantized:
    def along(part: Tensor, rows: bool) -> Tensor:
        return part.mT.contiguous().mT if rows != weight.transposed else part.contiguous()

    by_row = weight.block[0] == 1  # A block of many rows has few scales, which are read along K.
    parts = weight.parts.each(lambda part: along(part, by_row and part is not weight.parts.data))
    whole_runs = parts.format.bits == 4 and parts.shape[-1] % SHUFFLE == 0 and not weight.transposed
    parts = parts.ordered(whole_runs)
    return Quantized.of(parts, weight.dtype, weight.transposed)


def _real(t: Tensor, format: str, block: Any, symmetric: bool, scale: Any, search: bool) -> Any:
    made = quantize_checked(t, FORMATS[format], tuple(block), symmetric, scale, search)
    return _results(made.parts, scale)


def _fake(t: Tensor, format: str, block: Any, symmetric: bool, scale: Any, search: bool) -> Any:
    parts = unfilled(t, FORMATS[format], tuple(block), symmetric)
    if scale is not None and not parts.format.has_global_scale:
        parts = parts._replace(scale=static_scales(scale, parts.scale.shape, t, parts.format))
    return _results(parts, scale)


def _results(parts: Parts, given: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """An op's results are tensors of their own, so an absent extra is an empty one."""
    scale = parts.scale if given is None else parts.scale.clone()
    return parts.data, scale, parts.data.new_empty(0) if parts.extra is None else parts.extra


_custom = custom.define(
    "quantize",
    "Tensor t, str format, int[2] block, bool symmetric, Tensor? scale, bool search",
    "(Tensor, Tensor, Tensor)",
    _real,
    _fake,
)
# It is made of PyTorch's own operations, and a graph holds those.
torch.library.define("tilewright::prepack", "(Tensor weight) -> Tensor")
torch.library.impl("tilewright::prepack", "CompositeImplicitAutograd", _prepack)
