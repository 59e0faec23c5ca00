"""Merging in plain PyTorch."""

import torch
from torch import Tensor


@torch.autocast("cpu", enabled=False)
def merge(outs: list[Tensor], lses: list[Tensor]) -> tuple[Tensor, Tensor]:
    own = torch.stack(lses)
    absent = own == -torch.inf
    shares = own.softmax(0).mT[..., None]
    terms = (shares * torch.stack(outs).float()).masked_fill(absent.mT[..., None], 0)
    return terms.sum(0), own.logsumexp(0)
