"""RMSNorm in plain PyTorch."""

import torch
from torch import Tensor


def rms_norm(
    x: Tensor,
    weight: Tensor,
    later_weight: Tensor | None,
    addend: Tensor | None,
    total: Tensor | None,
    eps: float,
    first_heads: int,
) -> Tensor:
    if addend is not None:
        added = addend.unflatten(1, (x.shape[1], -1)).sum(2, dtype=torch.float32)
        x = (x if total is None else total).copy_(x + added)
    values = x.float()
    if later_weight is not None:
        weight = weight.where(torch.arange(x.shape[1])[:, None] < first_heads, later_weight)
    values = values * (values.square().mean(-1, keepdim=True) + eps).rsqrt()
    return (values * weight.float()).to(x.dtype)
