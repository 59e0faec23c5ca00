"""Whether a stored tensor fits the parameter that it is for."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tilewright.checkpoints.readers.stored import Stored
from tilewright.formats.quantized import WIDE_FLOATS, Quantized


def _check_range(t: Tensor, dtype: torch.dtype) -> None:
    """A finite value must not become infinite."""
    most = torch.finfo(dtype).max
    if isinstance(t, Quantized):
        reach = 2 * t.parts.format.largest + 1
        if dtype != torch.float16 or t.parts.full_scale.abs().max() * reach <= most:
            return
        t = t.dequantize(torch.float32)
    elif dtype == t.dtype or (dtype != torch.float16 and t.dtype != torch.float64) or not t.numel():
        return
    if not max(map(abs, map(float, t.aminmax()))) <= most:
        lost = t[t.isfinite() & t.to(dtype).isinf()]
        if len(lost):
            came = f"it holds {float(lost[0]):g}, past the range of {dtype}"
            raise ValueError(f"{came}: want a wider dtype, such as torch.bfloat16")


def fitted(t: Tensor, like: Tensor, shape: Sequence[int]) -> Tensor:
    """In the dtype of `like`."""
    if like.is_floating_point() and t.dtype not in WIDE_FLOATS:
        raise ValueError(f"it is {t.dtype}: want floats, or scales and a quantization config")
    if t.shape != tuple(shape):
        raise ValueError(f"it is {list(t.shape)}: want {list(shape)}, as config.json has it")
    if like.is_floating_point():
        _check_range(t, like.dtype)
    if isinstance(t, Quantized):
        return Quantized.of(t.parts, like.dtype, t.transposed)
    return t.to(like.dtype)


def one_of(stored: Sequence[Stored]) -> Stored:
    """Several may stand for one parameter, if they agree."""
    first, *others = stored
    for other in others:
        if first.keys or other.keys or not torch.equal(first.read(), other.read()):
            names = [one.keys[0] if one.keys else one.name for one in (first, other)]
            raise ValueError(f"the checkpoint has both {' and '.join(names)}: want one of them")
    return first
