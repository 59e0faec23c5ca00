"""`tilewright bench`."""

import json
import statistics
import sys
from pathlib import Path
from typing import Annotated, Any

import torch
import torch.nn.functional as F
import typer
from rich.console import Console
from rich.progress import track
from rich.table import Table
from torch import Tensor

from tilewright.cli.options import Activations, DType, Weights, best_device, three_sizes
from tilewright.cli.timing import copies_for, race
from tilewright.models.patch import patch
from tilewright.ops.product import linear, plan
from tilewright.pointwise.activations import ACTIVATIONS
from tilewright.runtime.devices import describe

LLAMA_3_8B = ((6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336))
GPU_SHAPES = [(m, n, k) for m in (1, 16, 128, 512, 4096) for n, k in LLAMA_3_8B]
CPU_SHAPES = [(m, 1536, 576) for m in (1, 16, 128)]
PLOT_SUFFIXES = (".png", ".svg", ".pdf")


def _stock(x: Tensor, weight: Tensor, gate: str | None, epilogue: str | None) -> Tensor:
    y = F.linear(x, weight)
    if gate:
        gates, ups = y.chunk(2, -1)
        y = ACTIVATIONS[gate](gates) * ups
    return ACTIVATIONS[epilogue](y) if epilogue else y


def _layer(weight: Tensor, weights: str | None, activations: str | None) -> Tensor:
    """The weight as `tw.patch` would leave it in a model."""
    layer = torch.nn.Linear(weight.shape[1], weight.shape[0], bias=False, device="meta")
    layer.weight = torch.nn.Parameter(weight, requires_grad=False)
    return patch(layer, weights=weights, activations=activations).weight


def measure(
    shape: tuple[int, int, int],
    dtype: torch.dtype,
    device: torch.device,
    formats: tuple[str | None, str | None],
    **fused: Any,
) -> dict[str, Any]:
    m, n, k = shape
    calls = copies_for(n * k * dtype.itemsize, device)
    x = torch.randn(m, k, dtype=dtype, device=device)
    weights = torch.empty(calls, n, k, dtype=dtype, device=device).normal_(0, k**-0.5).unbind()
    layers = [_layer(weight, *formats) for weight in weights]
    options = {"input_dtype": formats[1], **fused}
    ours = linear(x, layers[0], **options)
    exact = _stock(x.float(), weights[0].float(), **fused)
    us = race(
        {
            "pytorch": lambda i: _stock(x, weights[i], **fused),
            "tilewright": lambda i: linear(x, layers[i], **options),
        },
        calls,
        device,
    )
    return {
        "shape": f"{m}x{n}x{k}",
        "pytorch_us": round(us["pytorch"], 2),
        "tilewright_us": round(us["tilewright"], 2),
        "speedup": round(us["pytorch"] / us["tilewright"], 3),
        "tflops": round(2 * m * n * k / us["tilewright"] / 1e6, 2),
        "error": float(f"{(ours - exact).norm() / exact.norm():.2g}"),
        "plan": plan(linear, x, layers[0], **options).name,
    }


def _table(report: dict[str, Any]) -> Table:
    caption = f"geometric mean {report['speedup']:.2f}x; error is relative to float32"
    table = Table(title=report["device"], caption=caption, box=None)
    for heading in ("M x N x K", "PyTorch us", "tilewright us", "speedup", "TFLOP/s", "error"):
        table.add_column(heading, justify="right")
    for row in report["rows"]:
        times = (f"{row[name]:.1f}" for name in ("pytorch_us", "tilewright_us"))
        rest = (f"{row['speedup']:.2f}x", f"{row['tflops']:.4g}", f"{row['error']:.1e}")
        table.add_row(row["shape"], *times, *rest)
    return table


def draw(report: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure

    speedups = [row["speedup"] for row in report["rows"]]
    figure = Figure(figsize=(7, 1.4 + 0.26 * len(speedups)), dpi=130, layout="constrained")
    axes = figure.subplots()
    colors = ["tab:blue" if speedup >= 1 else "tab:red" for speedup in speedups]
    labels = [row["shape"] for row in report["rows"]]
    bars = axes.barh(range(len(labels)), speedups, color=colors, tick_label=labels)
    axes.bar_label(bars, fmt="%.2fx", padding=3)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.margins(x=0.1, y=0.01)
    axes.invert_yaxis()
    axes.set(xlabel="speed beside PyTorch", ylabel="M x N x K")
    figure.suptitle(report["device"], fontsize=10)
    figure.savefig(path)


def bench(
    shapes: Annotated[
        list[str] | None,
        typer.Argument(metavar="[MxNxK]...", help="By default, on a GPU, Llama-3-8B's layers."),
    ] = None,
    dtype: DType = DType.bfloat16,
    gate: Annotated[
        str | None, typer.Option(help="A gated activation to fuse, such as silu.")
    ] = None,
    epilogue: Annotated[
        str | None, typer.Option(help="An activation to fuse, such as gelu.")
    ] = None,
    weights: Weights = None,
    activations: Activations = None,
    json_file: Annotated[
        Path | None, typer.Option("--json", help="Write the results here; - prints them.")
    ] = None,
    plot: Annotated[Path | None, typer.Option(help="Draw them in this .png, .svg or .pdf.")] = None,
) -> None:
    """Time tw.linear beside PyTorch, for x of M x K and a weight of N x K."""
    device = best_device()
    sizes = [three_sizes("a shape", shape) for shape in shapes or ()]
    sizes = sizes or (GPU_SHAPES if device.type == "cuda" else CPU_SHAPES)
    if plot and plot.suffix.lower() not in PLOT_SUFFIXES:
        raise ValueError(f"--plot must end in one of {', '.join(PLOT_SUFFIXES)}, got {plot.name}")
    for option, path in (("--json", json_file), ("--plot", plot)):
        if path and (path.is_dir() or not path.parent.is_dir()):
            raise ValueError(f"{option} must name a file in a folder that exists, got {path}")
    torch.manual_seed(0)
    progress = Console(stderr=True)
    rows = [
        measure(shape, dtype.torch, device, (weights, activations), gate=gate, epilogue=epilogue)
        for shape in track(
            sizes, "Timing", console=progress, transient=True, disable=not progress.is_terminal
        )
    ]
    report = {
        "device": describe(device, dtype.torch, weights),
        "versions": {
            name: str(sys.modules[name].__version__)
            for name in ("torch", "triton")
            if name in sys.modules
        },
        "activations": activations,
        "gate": gate,
        "epilogue": epilogue,
        "speedup": round(
            statistics.geometric_mean(row["pytorch_us"] / row["tilewright_us"] for row in rows), 3
        ),
        "rows": rows,
    }
    if str(json_file) == "-":
        typer.echo(json.dumps(report, indent=1))
    else:
        Console().print(_table(report))
        if json_file:
            json_file.write_text(json.dumps(report, indent=1) + "\n")
    if plot:
        draw(report, plot)
