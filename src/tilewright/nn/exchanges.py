"""How a linear layer that holds part of its weight gets the whole result from the other ranks."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from tilewright.core.operands import autocast
from tilewright.nn.ranks import Ranks
from tilewright.ops.gemm.api import linear


def refuse_gradient(*tensors: Tensor | None) -> None:
    if torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors):
        came = "a sharded model has no gradient, and an input or a parameter requires one"
        raise ValueError(f"{came}: want torch.no_grad()")


class Gather(NamedTuple):
    """Each rank has some of the weight's rows, and so some of the outputs."""

    ranks: Ranks

    def __call__(self, layer: Any, x: Tensor) -> Tensor:
        refuse_gradient(x, layer.weight, layer.bias)
        format, scale = layer.input_dtype, layer.input_scale
        own = linear(x, layer.weight, layer.bias, input_dtype=format, input_scale=scale)
        return self.ranks.side_by_side(own)


class Sum(NamedTuple):
    """Each rank has some of the columns. Their sums are added in float32, and rounded once."""

    ranks: Ranks
    whole_input: bool  # or else each rank is given its own run of the inputs
    columns: Tensor | None = None  # the inputs that its columns meet, if not that run (act-order)

    def _own(self, x: Tensor) -> Tensor:
        if self.columns is not None:
            whole = x if self.whole_input else self.ranks.side_by_side(x)
            return whole.index_select(-1, self.columns.to(x.device))
        return x.chunk(self.ranks.count, -1)[self.ranks.rank] if self.whole_input else x

    def __call__(self, layer: Any, x: Tensor, residual: Tensor | None = None) -> Tensor:
        refuse_gradient(x, layer.weight, layer.bias)
        x, once = autocast(x), dict[str, Any]()
        if self.ranks.rank == 0:
            once = {} if residual is None else {"epilogue": torch.add, "aux": (residual,)}
            once["bias"] = layer.bias
        own = linear(
            self._own(x),
            layer.weight,
            input_dtype=layer.input_dtype,
            input_scale=layer.input_scale,
            out_dtype=torch.float32,
            **once,
        )
        return self.ranks.sum(own).to(x.dtype)
