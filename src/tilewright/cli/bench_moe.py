"""`tilewright bench moe`."""

from collections.abc import Callable
from typing import Annotated, Any, NamedTuple

import torch
import torch.nn.functional as F
import typer
from torch import Tensor

from tilewright.cli import report
from tilewright.cli.layers import stored_bytes
from tilewright.cli.options import (
    Activations,
    Blocks,
    DType,
    Weights,
    best_device,
    block_of,
    three_sizes,
)
from tilewright.cli.peers.entry import WithPeers, admitted
from tilewright.cli.peers.moe import Problem, peers_for
from tilewright.cli.timing import copies_for, race
from tilewright.core.op import plan
from tilewright.formats.quantized import Block
from tilewright.models.patch import patch
from tilewright.nn import MoE
from tilewright.ops.moe.api import fused_moe
from tilewright.ops.route.api import route
from tilewright.runtime.devices import describe, target_of

GPU_SHAPES = [(tokens, 2048, 768) for tokens in (1, 16, 128, 1024, 4096)]
CPU_SHAPES = [(tokens, 256, 96) for tokens in (1, 16, 128)]
Stock = Callable[[Tensor, Tensor, Tensor], Tensor]  # of x, gate_up and down, for one routing


class Layer(NamedTuple):
    experts: int
    top_k: int
    weights: str | None
    activations: str | None
    block: Block | None
    route: bool


def _swiglu(both: Tensor) -> Tensor:
    gate, up = both.chunk(2, -1)
    return F.silu(gate) * up


def grouped(weights: Tensor, ids: Tensor) -> Stock:
    def run(x: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
        experts, order = ids.flatten().sort()
        borders = torch.arange(len(down), dtype=ids.dtype, device=x.device)
        ends = torch.searchsorted(experts, borders, right=True, out_int32=True)
        hidden = _swiglu(F.grouped_mm(x[order // ids.shape[1]], gate_up.mT, offs=ends))
        rows = F.grouped_mm(hidden, down.mT, offs=ends)
        rows = torch.empty_like(rows).index_copy_(0, order, rows).view(*ids.shape, -1)
        return (weights[:, None].to(x.dtype) @ rows)[:, 0]

    return run


def looped(weights: Tensor, ids: Tensor) -> Stock:
    """It finds each expert's tokens beforehand, since a CUDA graph cannot wait for them."""
    shares = [(e, (ids == e).nonzero()[:, 0], weights[ids == e]) for e in ids.unique().tolist()]

    def run(x: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
        total = torch.zeros_like(x, dtype=torch.float32)
        for e, tokens, share in shares:
            hidden = _swiglu(F.linear(x[tokens], gate_up[e].to(x.dtype)))
            total.index_add_(0, tokens, F.linear(hidden, down[e].to(x.dtype)) * share[:, None])
        return total.to(x.dtype)

    return run


def _stock_for(x: Tensor, inner: int) -> Callable[[Tensor, Tensor], Stock]:
    """Elsewhere `grouped_mm` is a loop too, and one that waits for the device."""
    aligned = x.dtype == torch.bfloat16 and not (x.shape[1] % 8 or inner % 8)
    return grouped if aligned and target_of(x.device).arch in (90, 100) else looped


@torch.no_grad()
def measure(
    shape: tuple[int, int, int],
    layer: Layer,
    dtype: torch.dtype,
    device: torch.device,
    with_peers: bool,
) -> dict[str, Any]:
    (tokens, hidden, inner), (experts, top_k, *_) = shape, layer
    expert_bytes = stored_bytes(3 * hidden * inner, dtype, layer.weights)
    copies = copies_for(experts * expert_bytes, device)
    calls = copies_for(min(tokens * top_k, experts) * expert_bytes, device)
    x = torch.randn(tokens, hidden, dtype=dtype, device=device)
    plain: list[tuple[Tensor, Tensor]] = []
    ours: list[tuple[Tensor, Tensor]] = []
    for _ in range(copies):
        module = MoE(hidden, inner, experts, top_k, device=device, dtype=dtype)
        plain.append((module.gate_up, module.down))
        patch(module, weights=layer.weights, activations=layer.activations, block=layer.block)
        ours.append((module.gate_up, module.down))
    logits = [torch.randn(tokens, experts, device=device) for _ in range(calls)]
    routings = [route(each, top_k) for each in logits]
    stock, inputs = _stock_for(x, inner), layer.activations
    stocks = [stock(*routing) for routing in routings]

    def fused(i: int) -> Tensor:
        routing = route(logits[i], top_k) if layer.route else routings[i]
        return fused_moe(x, *ours[i % copies], *routing, input_dtype=inputs)

    runs = {"pytorch": lambda i: stocks[i](x, *plain[i % copies]), "tilewright": fused}
    result, exact = fused(0), looped(*routings[0])(x.float(), *plain[0])
    label = f"{tokens}x{hidden}x{inner}"
    problem = Problem(x, ours, inputs, logits, routings, layer.route)
    peers = admitted(peers_for(problem), label, calls, result, exact) if with_peers else {}
    us = race({**peers, **runs}, calls, device)
    return report.row_of(label, us, result, exact) | {
        "tflops": round(6 * tokens * top_k * hidden * inner / us["tilewright"] / 1e6, 2),
        "peer": stock.__name__,
        "plan": plan(fused_moe, x, *ours[0], *routings[0], input_dtype=inputs).name,
    }


def bench(
    shapes: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[TxHxI]...",
            help="Tokens, hidden and intermediate sizes. By default, on a GPU, Qwen3-30B-A3B's.",
        ),
    ] = None,
    dtype: DType = DType.bfloat16,
    experts: Annotated[int, typer.Option(min=1)] = 128,
    top_k: Annotated[int, typer.Option(min=1)] = 8,
    weights: Weights = None,
    activations: Activations = None,
    block: Blocks = None,
    routed: Annotated[
        bool,
        typer.Option("--route", help="Start from the logits. PyTorch and vLLM still skip top-k."),
    ] = False,
    with_peers: WithPeers = True,
    json_file: report.JsonFile = None,
    plot: report.Plot = None,
) -> None:
    """Time tw.fused_moe beside PyTorch and its peers, vLLM and triton_kernels.

    PyTorch's is grouped_mm, or without one, a loop over the experts.
    """
    device = best_device()
    layer = Layer(experts, top_k, weights, activations, block_of(block), routed)
    sizes = [three_sizes("a shape", shape) for shape in shapes or ()]
    words = describe(device, dtype.torch, weights)
    report.run(
        report.Subject("T x H x I", {"tflops": "TFLOP/s"}, words, layer._asdict()),
        lambda shape: measure(shape, layer, dtype.torch, device, with_peers),
        sizes or (GPU_SHAPES if device.type == "cuda" else CPU_SHAPES),
        json_file,
        plot,
    )
