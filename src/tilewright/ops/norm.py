"""`rms_norm`, which the decoder runs between its products. It is not exported."""

from functools import lru_cache
from typing import Any

import torch
from torch import Tensor

from tilewright.formats.quantized import VALUE_DTYPES
from tilewright.ops.checks import check_dtype
from tilewright.ops.layouts import Key, Layout, key_of
from tilewright.planning.product import Matrix
from tilewright.reference import norm as reference
from tilewright.runtime.devices import interpreting, target_of

MAX_WIDTH = 32768
MAX_TERMS = 16
NAMES = ("x", "weight", "later_weight", "addend")


def _check(tensors: tuple[Tensor | None, ...], x: Tensor) -> None:
    if x.dim() != 3 or not 0 < x.shape[2] <= MAX_WIDTH or not x[:1].is_contiguous():
        came = f"x is {list(x.shape)} with strides {list(x.stride())}"
        wanted = f"[tokens, heads, 1 to {MAX_WIDTH}], with each token contiguous"
        raise ValueError(f"{came}: want {wanted}")
    (tokens, heads, width), addend = x.shape, tensors[-1]
    terms = 1 if addend is None or addend.dim() != 3 or heads != 1 else addend.shape[1]
    shapes = (x.shape, (width,), (width,), (tokens, heads * min(max(terms, 1), MAX_TERMS), width))
    for name, t, shape in zip(NAMES, tensors, shapes, strict=True):
        if t is None:
            continue
        check_dtype(name, t.dtype, VALUE_DTYPES)
        if t.shape != shape or t.device != x.device or not (t is x or t.is_contiguous()):
            came = f"{name} is {list(t.shape)} with strides {list(t.stride())} on {t.device}"
            raise ValueError(f"{came}: want a contiguous {list(shape)} on {x.device}")
        if t.requires_grad and torch.is_grad_enabled():
            raise ValueError(f"{name} requires grad, and rms_norm has none: want torch.no_grad()")


@lru_cache(maxsize=1024)
def _normalizer(*keys: Key | None) -> Any:
    from tilewright.runtime.norm import Normalizer

    layouts: list[Any] = [key and Layout(*key) for key in keys]
    shape, _, _, device, _ = layouts[0]
    matrices = [t and Matrix(t.dtype, t.strides[0], shape[2], 1, t.offset_bytes) for t in layouts]
    index = device.index if device.type == "cuda" else None
    terms = layouts[-1].shape[1] // shape[1] if layouts[-1] else 1
    return Normalizer(shape, terms, matrices, target_of(device), index)


def rms_norm(
    x: Tensor,
    weight: Tensor,
    eps: float,
    *,
    addend: Tensor | None = None,
    later_weight: Tensor | None = None,
    first_heads: int = 0,
) -> Tensor:
    """Each head of `x [tokens, heads, D]` over its root mean square, times `weight [D]`.

    Args:
        addend: Added to `x` first, in place. With one head, the sum of `[tokens, terms, D]`.
        later_weight: Stands in for `weight` after the `first_heads`.
    """
    tensors = (x, weight, later_weight, addend)
    keys = [None if t is None else key_of(name, t) for name, t in zip(NAMES, tensors, strict=True)]
    _check(tensors, x)
    if x.is_cpu and not interpreting():
        return reference.rms_norm(*tensors, eps, first_heads)
    out = x.new_empty(x.shape)
    if out.numel():
        _normalizer(*keys)(*tensors, out, float(eps), first_heads)
    return out
