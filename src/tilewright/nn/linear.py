import torch
from torch import Tensor

from tilewright.nn.exchanges import Gather, Sum
from tilewright.nn.joint import Joint
from tilewright.ops.gemm.api import linear


class Linear(torch.nn.Linear):
    """A `torch.nn.Linear` whose product is `tw.linear`. Its weight may be `Quantized`."""

    input_dtype: str | None = None  # the format that its input is quantized to
    input_scale: float | None = None  # a static scale for that
    joint: Joint | None = None  # the layers that it is merged with
    exchange: Gather | Sum | None = None  # if other ranks have a part in its result

    def forward(self, input: Tensor) -> Tensor:
        if self.exchange is not None:
            return self.exchange(self, input)
        if self.joint is not None and (result := self.joint.result_for(self, input)) is not None:
            return result
        format, scale = self.input_dtype, self.input_scale
        return linear(input, self.weight, self.bias, input_dtype=format, input_scale=scale)
