"""GPT-2's linear layer, which transformers calls Conv1D. Its weight is `[K, N]`."""

from torch import Tensor
from transformers.pytorch_utils import Conv1D as StockConv1D

from tilewright.ops.product import linear

__all__ = ["Conv1D", "StockConv1D"]


class Conv1D(StockConv1D):
    input_dtype: str | None = None

    def forward(self, x: Tensor) -> Tensor:
        return linear(x, self.weight.T, self.bias, input_dtype=self.input_dtype)
