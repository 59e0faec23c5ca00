"""The matrix product, with the kernels' meaning: summed in float32, and rounded once."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tilewright.formats.quantized import Quantized
from tilewright.formats.values import values_of, weight_values_of
from tilewright.pointwise.expression import Epilogue


def _values(operand: Tensor) -> Tensor:
    if isinstance(operand, Quantized):
        return values_of(operand)
    return operand.float() if operand.is_floating_point() else operand.double()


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
        total = _values(a) @ (weight_values_of(b) if isinstance(b, Quantized) else _values(b))
        if out.dtype == torch.int32:
            out.copy_(total.long())
        else:
            out.copy_(
                epilogue.evaluate(total.float().tensor_split(epilogue.num_accs, -1), aux, numbers)
            )
