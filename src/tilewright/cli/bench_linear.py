"""`tilewright bench linear`."""

from typing import Annotated, Any, NamedTuple

import torch
import torch.nn.functional as F
import typer
from torch import Tensor

from tilewright.cli import report
from tilewright.cli.layers import Gate, operands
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
from tilewright.cli.peers.linear import Problem, peers_for
from tilewright.cli.timing import Run, host_us, race
from tilewright.core.op import plan
from tilewright.formats.quantized import Block, Quantized
from tilewright.ops.gemm.api import linear
from tilewright.ops.quantize.api import quantize
from tilewright.pointwise.activations import ACTIVATIONS, trace_epilogue
from tilewright.runtime.devices import describe

LLAMA_3_8B = ((6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336))
GPU_SHAPES = [(m, n, k) for m in (1, 16, 128, 512, 4096) for n, k in LLAMA_3_8B]
CPU_SHAPES = [(m, 1536, 576) for m in (1, 16, 128)]


class Layer(NamedTuple):
    weights: str | None
    activations: str | None
    block: Block | None
    symmetric: bool = False
    prequantized: bool = False
    gate: str | None = None
    epilogue: str | None = None
    bias: bool = False
    residual: bool = False


def _activated(y: Tensor, layer: Layer, residual: Tensor | None) -> Tensor:
    if layer.gate:
        gates, ups = y.chunk(2, -1)
        y = ACTIVATIONS[layer.gate](gates) * ups
    y = ACTIVATIONS[layer.epilogue](y) if layer.epilogue else y
    return y if residual is None else y + residual


def _epilogue(name: str | None, residual: Tensor | None) -> dict[str, Any]:
    """As arguments of `linear`."""
    if residual is None:
        return {"epilogue": name}
    if name is None:
        return {"epilogue": torch.add, "aux": (residual,)}
    trace_epilogue(name, ())  # It refuses an unknown name.
    activation = ACTIVATIONS[name]
    return {"epilogue": lambda y, added: activation(y) + added, "aux": (residual,)}


def measure(
    shape: tuple[int, int, int],
    layer: Layer,
    dtype: torch.dtype,
    device: torch.device,
    with_peers: bool,
) -> dict[str, Any]:
    (m, n, k), label = shape, "x".join(map(str, shape))
    formats = layer.weights, layer.activations
    x, weights, layers = operands(shape, dtype, device, formats, layer.block, layer.symmetric)
    bias = x.new_empty(n).normal_() if layer.bias else None
    residual = x.new_empty(m, n // 2 if layer.gate else n).normal_() if layer.residual else None
    codes = None
    if layer.activations and isinstance(layers[0], Quantized):
        codes = quantize(x, layer.activations, block=(1, layers[0].block[1]))
    given, input_dtype = x, layer.activations
    if layer.prequantized and codes is not None:
        given, input_dtype = codes, None
    options = _epilogue(layer.epilogue, residual)
    options.update(bias=bias, gate=layer.gate, input_dtype=input_dtype)

    def finish(y: Tensor) -> Tensor:
        return _activated(y if bias is None else y + bias, layer, residual)

    ours = linear(given, layers[0], **options)
    exact = finish(F.linear(x.float(), weights[0].float()))
    runs: dict[str, Run] = {
        "pytorch": lambda i: _activated(F.linear(x, weights[i], bias), layer, residual),
        "tilewright": lambda i: linear(given, layers[i], **options),
    }
    pointwise = layer.gate or layer.epilogue or layer.bias or layer.residual
    problem = Problem(x, weights, codes, layers, finish if pointwise else None)
    peers = admitted(peers_for(problem), label, len(layers), ours, exact) if with_peers else {}
    us, host = race({**peers, **runs}, len(layers), device), host_us(runs, device)
    return report.row_of(label, us, ours, exact) | {
        "tflops": round(2 * m * n * k / us["tilewright"] / 1e6, 2),
        **{f"{name}_host_us": round(each, 2) for name, each in host.items()},
        "host_ratio": round(host["tilewright"] / host["pytorch"], 2),
        "plan": plan(linear, given, layers[0], **options).name,
    }


def bench(
    shapes: Annotated[
        list[str] | None,
        typer.Argument(metavar="[MxNxK]...", help="By default, on a GPU, Llama-3-8B's layers."),
    ] = None,
    dtype: DType = DType.bfloat16,
    gate: Gate = None,
    epilogue: Annotated[
        str | None, typer.Option(help="An activation to fuse, such as gelu.")
    ] = None,
    bias: Annotated[bool, typer.Option(help="Add a bias to the product.")] = False,
    residual: Annotated[bool, typer.Option(help="Add a whole tensor, last of all.")] = False,
    weights: Weights = None,
    activations: Activations = None,
    block: Blocks = None,
    symmetric: Annotated[bool, typer.Option(help="Give int4 weights no zero points.")] = False,
    prequantized: Annotated[
        bool, typer.Option(help="Quantize our inputs before the timing, as the peers' always are.")
    ] = False,
    with_peers: WithPeers = True,
    json_file: report.JsonFile = None,
    plot: report.Plot = None,
) -> None:
    """Time tw.linear beside PyTorch and its peers, for x of M x K and a weight of N x K.

    The peers are cuBLAS followed by Inductor, torch._scaled_mm, DeepGEMM and Humming.

    "host" is the time that an eager call takes to return, over PyTorch's.
    """
    device = best_device()
    sizes = [three_sizes("a shape", shape) for shape in shapes or ()]
    sizes = sizes or (GPU_SHAPES if device.type == "cuda" else CPU_SHAPES)
    if symmetric and weights != "int4":
        raise ValueError(f"--symmetric goes with --weights int4, got {weights}")
    if prequantized and not activations:
        raise ValueError("--prequantized goes with --activations, got none")
    formats = weights, activations, block_of(block), symmetric, prequantized
    layer = Layer(*formats, gate, epilogue, bias, residual)
    words = describe(device, dtype.torch, weights)
    rates = {"tflops": "TFLOP/s", "host_ratio": "host"}
    report.run(
        report.Subject("M x N x K", rates, words, layer._asdict()),
        lambda shape: measure(shape, layer, dtype.torch, device, with_peers),
        sizes,
        json_file,
        plot,
    )
