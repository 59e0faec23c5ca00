"""`tilewright bench linear`."""

from typing import Annotated, Any

import torch
import torch.nn.functional as F
import typer
from torch import Tensor

from tilewright.cli import report
from tilewright.cli.layers import Gate, operands
from tilewright.cli.options import Activations, DType, Weights, best_device, three_sizes
from tilewright.cli.timing import Run, host_us, race
from tilewright.ops.product import linear, plan
from tilewright.pointwise.activations import ACTIVATIONS
from tilewright.runtime.devices import describe

LLAMA_3_8B = ((6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336))
GPU_SHAPES = [(m, n, k) for m in (1, 16, 128, 512, 4096) for n, k in LLAMA_3_8B]
CPU_SHAPES = [(m, 1536, 576) for m in (1, 16, 128)]


def _stock(x: Tensor, weight: Tensor, gate: str | None, epilogue: str | None) -> Tensor:
    y = F.linear(x, weight)
    if gate:
        gates, ups = y.chunk(2, -1)
        y = ACTIVATIONS[gate](gates) * ups
    return ACTIVATIONS[epilogue](y) if epilogue else y


def measure(
    shape: tuple[int, int, int],
    dtype: torch.dtype,
    device: torch.device,
    formats: tuple[str | None, str | None],
    **fused: Any,
) -> dict[str, Any]:
    m, n, k = shape
    x, weights, layers = operands(shape, dtype, device, formats)
    options = {"input_dtype": formats[1], **fused}
    ours = linear(x, layers[0], **options)
    exact = _stock(x.float(), weights[0].float(), **fused)
    runs: dict[str, Run] = {
        "pytorch": lambda i: _stock(x, weights[i], **fused),
        "tilewright": lambda i: linear(x, layers[i], **options),
    }
    us, host = race(runs, len(layers), device), host_us(runs, device)
    return report.row_of(f"{m}x{n}x{k}", us, ours, exact) | {
        "tflops": round(2 * m * n * k / us["tilewright"] / 1e6, 2),
        **{f"{name}_host_us": round(each, 2) for name, each in host.items()},
        "host_ratio": round(host["tilewright"] / host["pytorch"], 2),
        "plan": plan(linear, x, layers[0], **options).name,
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
    weights: Weights = None,
    activations: Activations = None,
    json_file: report.JsonFile = None,
    plot: report.Plot = None,
) -> None:
    """Time tw.linear beside PyTorch, for x of M x K and a weight of N x K.

    "host" is the time that an eager call takes to return, over PyTorch's.
    """
    device = best_device()
    sizes = [three_sizes("a shape", shape) for shape in shapes or ()]
    sizes = sizes or (GPU_SHAPES if device.type == "cuda" else CPU_SHAPES)
    settings = {"activations": activations, "gate": gate, "epilogue": epilogue}
    words = describe(device, dtype.torch, weights)
    report.run(
        report.Subject("M x N x K", {"tflops": "TFLOP/s", "host_ratio": "host"}, words, settings),
        lambda shape: measure(
            shape, dtype.torch, device, (weights, activations), gate=gate, epilogue=epilogue
        ),
        sizes,
        json_file,
        plot,
    )
