"""A quantized weight as parameters of a vLLM layer, under the names that it was loaded by.

The layer holds the only copy. When vLLM reloads weights, it lays the new ones out through the same
code and copies them into these parameters, so nothing here may keep a tensor.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from vllm.model_executor.utils import replace_parameter

from tilewright.formats.numbers import FORMATS, decode, encode
from tilewright.formats.quantized import Block, Parts, Quantized

AWQ_ORDER = [0, 4, 1, 5, 2, 6, 3, 7]  # where in a word each of eight columns lies
INT4 = FORMATS["int4"]


class Verdict(NamedTuple):
    """A layer's attribute `tilewright`."""

    kind: str
    obstacle: str = ""  # why it stays vLLM's


class Names(NamedTuple):
    data: str
    scale: str
    zero: str | None = None


class Stored(NamedTuple):
    """Where a weight is in its layer, and how to read it."""

    names: Names
    format: str
    block: Block
    shuffled: bool = False
    transposed: bool = False  # whether the layer holds the codes as `[K, N]`

    def tensors(self, layer: nn.Module) -> tuple[Tensor, Tensor, Tensor | None]:
        data, scale = getattr(layer, self.names.data), getattr(layer, self.names.scale)
        if scale.dim() < data.dim():  # one for each matrix, or for each row
            scale = scale.reshape(*data.shape[:-2], -1, 1)
        zero = getattr(layer, self.names.zero) if self.names.zero else None
        return data.mT if self.transposed else data, scale, zero

    def weight(self, layer: nn.Module, dtype: torch.dtype) -> Quantized:
        return joined(*self.tensors(layer), self.format, self.block, self.shuffled, dtype)


def joined(
    data: Tensor,
    scale: Tensor,
    zero: Tensor | None,
    format: str,
    block: Block,
    shuffled: bool,
    dtype: torch.dtype,
) -> Quantized:
    """From parts that have been checked. vLLM holds scales that are exponents as bytes."""
    scale = scale.view(torch.float8_e8m0fnu) if scale.dtype == torch.uint8 else scale
    return Quantized.of(
        Parts(data, scale, zero, None, block, FORMATS[format], False, shuffled), dtype
    )


def checked(weight: Quantized) -> Quantized:
    """Raises a `ValueError` or a `TypeError` unless its parts fit together."""
    data, scale, zero, _, block, format, *_ = weight.parts
    return Quantized(data, scale, block=block, format=format.name, zero=zero, dtype=weight.dtype)


def store(layer: nn.Module, names: Names, weight: Quantized) -> Stored:
    data, scale, zero, _, block, format, _, shuffled = weight.parts
    scale = scale.view(torch.uint8) if scale.dtype == torch.float8_e8m0fnu else scale
    for name, tensor in zip(names, (data, scale, zero), strict=True):
        if tensor is not None:
            replace_parameter(layer, name, tensor)
    names = names._replace(zero=None) if zero is None else names
    return Stored(names, format.name, block, shuffled)


def _bytes(words: Tensor) -> Tensor:
    return words.contiguous().flatten().view(torch.uint8).view(*words.shape[:-1], -1)


def _nibbles(words: Tensor) -> Tensor:
    return decode(_bytes(words), INT4).to(torch.uint8)


def _awq_nibbles(words: Tensor) -> Tensor:
    return _nibbles(words).unflatten(-1, (-1, 8))[..., AWQ_ORDER].flatten(-2)


def from_words(
    words: Tensor, scale: Tensor, zero_words: Tensor | None, bits: int, dtype: torch.dtype
) -> Quantized:
    """Unsigned codes in int32 `[..., N, words]`, scales `[..., N, groups]`, and zero points.

    Those are packed along N, as `[..., words, groups]`.
    """
    if bits not in (4, 8) or (bits == 8 and zero_words is not None):
        raise ValueError(f"codes of {bits} bits{'' if zero_words is None else ' with zero points'}")
    data = _bytes(words) if bits == 4 else (_bytes(words) ^ 128).view(torch.int8)
    zero = None if zero_words is None else _nibbles(zero_words.mT).mT
    return _in_groups(data, scale, zero, bits, dtype)


def from_awq(words: Tensor, scale: Tensor, zero_words: Tensor, dtype: torch.dtype) -> Quantized:
    """Experts as AWQ stores them: `[E, K, words]`, `[E, groups, N]` and `[E, groups, words]`."""
    data = torch.stack([encode(_awq_nibbles(one).mT.float(), INT4) for one in words])
    return _in_groups(data, scale.mT, _awq_nibbles(zero_words).mT, 4, dtype)


def _in_groups(
    data: Tensor, scale: Tensor, zero: Tensor | None, bits: int, dtype: torch.dtype
) -> Quantized:
    groups = scale.shape[-1]
    block = (1, -1 if groups == 1 else data.shape[-1] * 8 // bits // groups)
    return Quantized(data, scale, block=block, format=f"int{bits}", zero=zero, dtype=dtype)
