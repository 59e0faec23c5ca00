"""GPT-2's linear layer, which transformers calls Conv1D. Its weight is `[K, N]`."""

from torch import Tensor
from transformers.pytorch_utils import Conv1D as StockConv1D

from tilewright.ops.gemm.api import linear

__all__ = ["Conv1D", "StockConv1D"]


class Conv1D(StockConv1D):
    is_transposed = True
    input_dtype: str | None = None
    input_scale: float | None = None

    def forward(self, x: Tensor) -> Tensor:
        format, scale = self.input_dtype, self.input_scale
        return linear(x, self.weight.T, self.bias, input_dtype=format, input_scale=scale)
