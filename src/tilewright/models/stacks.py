"""Layers of experts that do not use transformers' experts interface, on our products."""

from functools import partial

import torch
from torch import Tensor
from transformers.models.jetmoe import modeling_jetmoe as jetmoe
from transformers.models.llama4 import modeling_llama4 as llama4

from tilewright.formats.quantized import Quantized
from tilewright.ops.gemm.api import gemm, linear
from tilewright.ops.quantize.api import quantize


class Llama4TextExperts(llama4.Llama4TextExperts):
    """Every expert gets every token, as zeros unless it was chosen."""

    matrices, is_transposed = ("gate_up_proj", "down_proj"), True
    input_dtype: str | None = None
    input_scale: float | None = None
    hidden_scale: float | None = None

    def _product(self, x: Tensor, weight: Tensor, scale: float | None) -> Tensor:
        if (format := self.input_dtype) is None or not isinstance(weight, Quantized):
            return gemm(x, weight)
        if torch.is_grad_enabled() and x.requires_grad:  # Only `linear` passes it through rounding.
            product = partial(linear, input_dtype=format, input_scale=scale)
            return torch.stack([product(rows, weight[e].T) for e, rows in enumerate(x)])
        block = (1, weight.block[0] if scale is None else -1)
        return gemm(quantize(x, format, block=block, scale=scale), weight)

    def forward(self, hidden_states: Tensor) -> Tensor:
        x = hidden_states.view(len(self.gate_up_proj), -1, self.hidden_size)
        gate, up = self._product(x, self.gate_up_proj, self.input_scale).chunk(2, -1)
        y = self._product(self.act_fn(gate) * up, self.down_proj, self.hidden_scale)
        return y.view(-1, self.hidden_size)


class JetMoeParallelExperts(jetmoe.JetMoeParallelExperts):
    """The rows come sorted by expert."""

    input_dtype: str | None = None
    input_scale: float | None = None

    def forward(self, inputs: Tensor, expert_size: list[int]) -> Tensor:
        product = partial(linear, input_dtype=self.input_dtype, input_scale=self.input_scale)
        each = enumerate(inputs.split(expert_size))
        return torch.cat([product(rows, self.weight[e]) for e, rows in each])


CLASSES = {ours.__bases__[0]: ours for ours in (Llama4TextExperts, JetMoeParallelExperts)}
