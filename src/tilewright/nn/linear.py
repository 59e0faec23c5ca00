import torch
from torch import Tensor

from tilewright.ops.product import linear


class Linear(torch.nn.Linear):
    """A `torch.nn.Linear` whose product is `tw.linear`. Its weight may be `Quantized`."""

    input_dtype: str | None = None  # the format that its input is quantized to

    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias, input_dtype=self.input_dtype)
