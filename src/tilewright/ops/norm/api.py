"""`rms_norm`, which the decoder and the vLLM plugin run between products. It is not exported."""

from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from tilewright.core.layouts import Key, Layout, key_of
from tilewright.core.operands import check_dtype
from tilewright.formats.numbers import FORMATS
from tilewright.formats.quantized import (
    VALUE_DTYPES,
    Block,
    Parts,
    Quantized,
    check_blocks,
    scale_shape,
)
from tilewright.ops.norm import reference
from tilewright.ops.quantize.reference import quantize
from tilewright.planning.matrix import Matrix
from tilewright.runtime.devices import interpreting, target_of

MAX_WIDTH = 32768
MAX_TERMS = 16
NAMES = ("x", "weight", "later_weight", "addend", "total")


def _check(tensors: tuple[Tensor | None, ...], x: Tensor) -> None:
    if x.dim() != 3 or not 0 < x.shape[2] <= MAX_WIDTH or not x[:1].is_contiguous():
        came = f"x is {list(x.shape)} with strides {list(x.stride())}"
        wanted = f"[tokens, heads, 1 to {MAX_WIDTH}], with each token contiguous"
        raise ValueError(f"{came}: want {wanted}")
    (tokens, heads, width), addend = x.shape, tensors[3]
    terms = 1 if addend is None or addend.dim() != 3 or heads != 1 else addend.shape[1]
    added = (tokens, heads * min(max(terms, 1), MAX_TERMS), width)
    shapes = (x.shape, (width,), (width,), added, x.shape)
    for name, t, shape in zip(NAMES, tensors, shapes, strict=True):
        if t is None:
            continue
        check_dtype(name, t.dtype, (x.dtype,) if name == "total" else VALUE_DTYPES)
        if t.shape != shape or t.device != x.device or not (t is x or t.is_contiguous()):
            came = f"{name} is {list(t.shape)} with strides {list(t.stride())} on {t.device}"
            raise ValueError(f"{came}: want a contiguous {list(shape)} on {x.device}")
        if t.requires_grad and torch.is_grad_enabled():
            raise ValueError(f"{name} requires grad, and rms_norm has none: want torch.no_grad()")


def _check_fp8(block: Block, scale: Tensor | None, x: Tensor) -> None:
    if scale is not None:
        check_blocks("scale", scale, (torch.float32,), (1, 1), x)
    by_rows = block[0] == 1 and (block[1] == -1 or block[1].bit_count() == 1)
    if not (by_rows if scale is None else block == (-1, -1)):
        wanted = "(1, -1) or (1, a power of two), or (-1, -1) with a scale"
        raise ValueError(f"fp8_block is {block}: want {wanted}")


@lru_cache(maxsize=1024)
def _normalizer(block: Block | None, *keys: Key | None) -> Any:
    from tilewright.ops.norm.launch import Normalizer

    layouts: list[Any] = [key and Layout(*key) for key in keys]
    shape, _, _, device, _ = layouts[0]
    matrices = [t and Matrix(t.dtype, t.strides[0], shape[2], 1, t.offset_bytes) for t in layouts]
    index = device.index if device.type == "cuda" else None
    terms = layouts[3].shape[1] // shape[1] if layouts[3] else 1
    return Normalizer(shape, terms, matrices, target_of(device), index, block)


def rms_norm(
    x: Tensor,
    weight: Tensor,
    eps: float,
    *,
    addend: Tensor | None = None,
    total: Tensor | None = None,
    later_weight: Tensor | None = None,
    first_heads: int = 0,
    fp8_block: Block | None = None,
    scale: Tensor | None = None,
) -> Tensor:
    """Each head of `x [tokens, heads, D]` over its root mean square, times `weight [D]`.

    Args:
        addend: Added to `x` first, in place. With one head, the sum of `[tokens, terms, D]`.
        total: Takes that sum, in place of `x`.
        later_weight: Stands in for `weight` after the `first_heads`.
        fp8_block: Quantize the result, as `[tokens * heads, D]`, with this block.
        scale: A static scale for that, `[1, 1]`.
    """
    tensors = (x, weight, later_weight, addend, total)
    keys = [None if t is None else key_of(name, t) for name, t in zip(NAMES, tensors, strict=True)]
    _check(tensors, x)
    parts = None
    if fp8_block:
        _check_fp8(fp8_block, scale, x)
        parts = _unfilled(x, fp8_block, scale)
    if x.is_cpu and not interpreting():
        out = reference.rms_norm(*tensors, eps, first_heads)
        if parts and out.numel():
            quantize(out.flatten(0, 1), parts, dynamic=scale is None)
    else:
        out = parts.data if parts else x.new_empty(x.shape)
        if out.numel():
            results = (out, parts and parts.scale)
            _normalizer(fp8_block, *keys)(*tensors, *results, float(eps), first_heads)
    return Quantized.of(parts, x.dtype) if parts else out


def _unfilled(x: Tensor, block: Block, scale: Tensor | None) -> Parts:
    format, shape = FORMATS["fp8"], (x.shape[0] * x.shape[1], x.shape[2])
    if scale is None:
        scale = x.new_empty(scale_shape(block, shape), dtype=torch.float32)
    return Parts(x.new_empty(shape, dtype=format.storage), scale, None, None, block, format)
