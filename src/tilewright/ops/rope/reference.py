"""Rotary embedding in plain PyTorch."""

import torch
import torch.nn.functional as F
from torch import Tensor


def rows_of(table: Tensor, positions: Tensor | None, tokens: int) -> Tensor:
    positions = torch.arange(tokens, device=table.device) if positions is None else positions
    known = (positions >= 0) & (positions < len(table))
    rows = table.new_full((tokens, table.shape[1]), torch.nan, dtype=torch.float32)
    rows[known] = table[positions[known]].float()
    return rows[:, None]


def rope(x: Tensor, weight: Tensor | None, cos: Tensor, sin: Tensor, eps: float) -> Tensor:
    values = x.float()
    if weight is not None:
        values = F.rms_norm(values, weight.shape, weight.float(), eps)
    cos, sin = (table.repeat(1, 1, x.shape[2] // table.shape[2]) for table in (cos, sin))
    first, second = values.chunk(2, -1)
    return (values * cos + torch.cat([-second, first], -1) * sin).to(x.dtype)
