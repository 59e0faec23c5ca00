import torch
from torch import Tensor

from tilewright.ops.product import linear


class Linear(torch.nn.Linear):
    """A `torch.nn.Linear` whose product is `tw.linear`."""

    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)
