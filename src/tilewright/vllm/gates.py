"""Makes a gated MLP's activation one node of the graph, so that `fusion` can find it."""

import torch
from torch import Tensor, nn
from vllm.model_executor.layers.activation import GeluAndMul, SiluAndMul
from vllm.model_executor.layers.linear import LinearBase, MergedColumnParallelLinear

from tilewright.vllm.linear import is_ours
from tilewright.vllm.ops import GATE

GELUS = {"none": "gelu", "tanh": "gelu_tanh"}


class Gate(nn.Module):
    def __init__(self, stock: nn.Module) -> None:
        super().__init__()
        self.stock = stock
        self.activation = "silu" if isinstance(stock, SiluAndMul) else GELUS[str(stock.approximate)]

    def forward(self, x: Tensor) -> Tensor:
        return GATE(x, self.activation) if torch.compiler.is_compiling() else self.stock(x)


def mark(mlp: nn.Module) -> None:
    """If it is an MLP whose layers are all ours."""
    layers = [child for child in mlp.children() if isinstance(child, LinearBase)]
    gated = any(
        isinstance(x, MergedColumnParallelLinear) and x.output_size_per_partition % 16 == 0
        for x in layers
    )
    if not gated or not all(map(is_ours, layers)):
        return
    for name, module in list(mlp.named_modules(remove_duplicate=False)):
        if type(module) in (SiluAndMul, GeluAndMul):
            mlp.set_submodule(name, Gate(module))
