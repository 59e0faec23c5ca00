"""GPTQ (Frantar et al., 2022): each column is rounded so as to make up for those before it.

The columns with the largest inputs go first. Scales are fixed beforehand, so the result needs no
`perm`. It is the form of Chee et al., 2023, which takes one Cholesky factor and no inverse.
"""

import torch
from torch import Tensor

from tilewright.formats.numbers import Format, encode, nearest
from tilewright.formats.quantized import Block, Parts, Quantized, spread
from tilewright.formats.ranges import global_scale_of, search_for
from tilewright.ops.quantize.op import unfilled
from tilewright.ops.quantize.reference import choose_scales

RUN = 64  # columns that learn of all earlier errors in one product
LEAST_DAMPING = 0.01  # of each column's own sum of squares
DOUBT = 0.5  # more of that, times the columns over the tokens, since few tokens correlate by chance
FLOOR = 1e-3  # of the mean sum of squares, for columns that the data left at zero


def _feedback(hessian: Tensor, damping: Tensor) -> Tensor:
    """`[B, K, K]`: row `k` has the share of each earlier column's error that column `k` takes on.

    Any damping makes a singular Hessian definite. If float32 does not see that, it is raised.
    """
    diagonal = hessian.diagonal(dim1=1, dim2=2)
    squares = diagonal.clone()
    while True:
        diagonal.copy_(squares * (1 + damping))
        factor, failed = torch.linalg.cholesky_ex(hessian.flip(1, 2))
        if not failed.any():
            return factor.div_(factor.diagonal(dim1=1, dim2=2)[:, None].clone()).flip(1, 2).mT
        damping = damping * (1 + 9 * (failed > 0)[:, None])


def _rounded(columns: Tensor, feedback: Tensor, parts: Parts, groups: Tensor) -> Tensor:
    """`columns` are `[B, K, N]`, and become their errors. `groups` has each one's block."""

    def by_column(blocks: Tensor, run: slice) -> Tensor:
        own = blocks.mT.take_along_dim(groups[:, run, None], 1)
        return spread(own, (1, parts.sides[0]), columns.shape)

    codes, scales = torch.empty_like(columns), parts.full_scale
    for start in range(0, columns.shape[1], RUN):
        run = slice(start, start + RUN)
        errors, shares, scale = columns[:, run], feedback[:, run, run], by_column(scales, run)
        zero = None if parts.zero is None else by_column(parts.zero, run)
        aims = errors.baddbmm(feedback[:, run, :start], columns[:, :start])
        for k in range(aims.shape[1]):
            own = (slice(None), slice(k, k + 1))
            aim = aims[own].baddbmm(shares[:, k : k + 1, :k], errors[:, :k])
            code = nearest(aim.div_(scale[own]), parts.format, None if zero is None else zero[own])
            errors[own].addcmul_(code, scale[own], value=-1)
            codes[:, start + k : start + k + 1] = code
        codes[:, run] += parts.format.zero if zero is None else zero
    return codes


def gptq(
    weight: Tensor,
    hessian: Tensor,
    tokens: Tensor,
    format: Format,
    block: Block,
    symmetric: bool,
    global_scale: float | None = None,
) -> Quantized:
    """`weight [B, N, K]`, rounded for the least error in its products with some inputs.

    Args:
        hessian: `[B, K, K]`, the finite sum of `x.T @ x` over those inputs, in float32.
        tokens: `[B]`, how many rows they had.
    """
    values, parts = weight.detach().float(), unfilled(weight, format, block, symmetric)
    if parts.global_scale is not None:
        parts.global_scale[:] = global_scale or global_scale_of(weight)
    squares = hessian.diagonal(dim1=1, dim2=2)
    order = squares.argsort(dim=1, descending=True, stable=True)
    mean = squares.mean(1, keepdim=True).clamp(min=torch.finfo(torch.float32).tiny)
    search = search_for(format, symmetric) if format.bits == 4 else None
    choose_scales(values, parts, search, (squares / mean + FLOOR)[:, None])
    hessian = hessian.take_along_dim(order[:, :, None], 1).take_along_dim(order[:, None], 2)
    hessian.div_(mean[:, None]).diagonal(dim1=1, dim2=2).add_(FLOOR)
    feedback = _feedback(hessian, LEAST_DAMPING + DOUBT * order.shape[1] / tokens[:, None])
    columns = values.mT.take_along_dim(order[:, :, None], 1).contiguous()
    codes = _rounded(columns, feedback.contiguous(), parts, order // parts.sides[1])
    parts.data.copy_(encode(codes.take_along_dim(order.argsort(1)[:, :, None], 1).mT, format))
    return Quantized.of(parts, weight.dtype)
