"""A GEMM in plain PyTorch, with the kernels' meaning: summed in float32, and rounded once."""

from collections.abc import Sequence
from itertools import product
from typing import Any

import torch
from torch import Tensor

from tilewright.formats.quantized import Quantized
from tilewright.formats.values import values_of, weight_values_of
from tilewright.pointwise.expression import Epilogue


def _values(operand: Tensor) -> Tensor:
    if isinstance(operand, Quantized):
        return values_of(operand)
    return operand.float() if operand.is_floating_point() else operand.double()


def gemm(
    a: Tensor,
    b: Tensor,
    out: Tensor,
    epilogue: Epilogue,
    aux: Sequence[Tensor],
    numbers: Sequence[float],
) -> None:
    """`b` is `[..., K, N]`."""
    with torch.autocast("cpu", enabled=False):
        total = _values(a) @ (weight_values_of(b) if isinstance(b, Quantized) else _values(b))
        if out.dtype == torch.int32:
            out.copy_(total.long())
        else:
            out.copy_(
                epilogue.evaluate(total.float().tensor_split(epilogue.num_accs, -1), aux, numbers)
            )


def gemm_by_rows(a: Tensor, b: Tensor, out: Tensor, epilogue: Epilogue, *rest: Any) -> None:
    """For `batch_invariant`: PyTorch's own GEMM orders its sums by the number of rows."""
    aux, numbers = rest
    a, b = (t.dequantize(torch.float32) if isinstance(t, Quantized) else t for t in (a, b))
    a = a.expand(*out.shape[:-1], -1)
    b = (b.float() if b.is_floating_point() else b).expand(*out.shape[:-2], -1, -1)
    for row in product(*map(range, out.shape[:-1])):
        of_row = [t.expand(out.shape)[row].clone() for t in aux]
        gemm(a[row].clone(), b[row[:-1]], out[row], epilogue, of_row, numbers)
