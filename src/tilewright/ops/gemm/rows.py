"""The product, a row at a time: PyTorch's own orders its sums by the number of rows."""

from collections.abc import Sequence
from itertools import product as combinations

import torch
from torch import Tensor

from tilewright.formats.quantized import Quantized
from tilewright.ops.gemm import reference as whole
from tilewright.pointwise.expression import Epilogue


def product(
    a: Tensor,
    b: Tensor,
    out: Tensor,
    epilogue: Epilogue,
    aux: Sequence[Tensor],
    numbers: Sequence[float],
) -> None:
    """As `reference.product.product`."""
    a, b = (t.dequantize(torch.float32) if isinstance(t, Quantized) else t for t in (a, b))
    a = a.expand(*out.shape[:-1], -1)
    b = (b.float() if b.is_floating_point() else b).expand(*out.shape[:-2], -1, -1)
    for row in combinations(*map(range, out.shape[:-1])):
        of_row = [t.expand(out.shape)[row].clone() for t in aux]
        whole.product(a[row].clone(), b[row[:-1]], out[row], epilogue, of_row, numbers)
