"""The matrix product, with the kernels' meaning: summed in float32, and rounded once."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tilewright.pointwise.expression import Epilogue


def product(
    a: Tensor,
    b: Tensor,
    out: Tensor,
    epilogue: Epilogue,
    aux: Sequence[Tensor],
    numbers: Sequence[float],
) -> None:
    """`b` is `[..., K, N]`."""
    with torch.autocast("cpu", enabled=False):
        sums = (a.float() @ b.float()).tensor_split(epilogue.sums, -1)
        out.copy_(epilogue.evaluate(sums, aux, numbers))
