"""Integer codes packed into int32 words, with the first code in the lowest bits."""

import torch
import torch.nn.functional as F
from torch import Tensor


def bytes_of(words: Tensor) -> Tensor:
    return words.contiguous().flatten().view(torch.uint8).view(len(words), -1)


def words_of(data: Tensor) -> Tensor:
    """Each row is padded to whole words."""
    return F.pad(data, (0, -data.shape[1] % 4)).flatten().view(torch.int32).view(len(data), -1)


def split(data: Tensor, bits: int) -> Tensor:
    """A byte for each code."""
    return data if bits == 8 else torch.stack([data & 15, data >> 4], -1).flatten(-2)


def join(codes: Tensor, bits: int) -> Tensor:
    """The inverse of `split`."""
    if bits == 8:
        return codes
    codes = F.pad(codes, (0, 1)) if codes.shape[-1] % 2 else codes
    return (codes[..., 0::2] | codes[..., 1::2] << 4).contiguous()


def from_unsigned(data: Tensor, bits: int) -> Tensor:
    """Packed codes count from 0, as our int4 does. Our int8 counts from -128."""
    return data if bits == 4 else (data ^ 128).view(torch.int8)


def to_unsigned(data: Tensor, bits: int) -> Tensor:
    return data if bits == 4 else data.view(torch.uint8) ^ 128
