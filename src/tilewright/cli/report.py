"""What every subject of `tilewright bench` shares: its table, its JSON and its plot."""

import json
import statistics
import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import torch
import typer
from rich.console import Console
from rich.progress import track
from rich.table import Table
from torch import Tensor

PLOT_SUFFIXES = (".png", ".svg", ".pdf")
JsonFile = Annotated[
    Path | None, typer.Option("--json", help="Write the results here; - prints them.")
]
Plot = Annotated[Path | None, typer.Option(help="Draw them in this .png, .svg or .pdf.")]


class Subject(NamedTuple):
    heading: str  # over the shapes
    rates: dict[str, str]  # further columns: the heading of each of a row's keys
    device: str  # in words
    settings: dict[str, Any]


def error_of(result: Tensor, exact: Tensor) -> float:
    """Relative, over as much of the first dimension as `exact` has."""
    return float((result[: len(exact)] - exact).norm() / exact.norm())


def row_of(shape: str, us: Mapping[str, float], ours: Tensor, exact: Tensor) -> dict[str, Any]:
    """`us` has the times of "pytorch", "tilewright" and any peers. PyTorch may be the fastest."""
    others = {name: time for name, time in us.items() if name != "tilewright"}
    fastest = min(others, key=others.__getitem__)
    return {
        "shape": shape,
        "pytorch_us": round(us["pytorch"], 2),
        "peers_us": {name: round(time, 2) for name, time in others.items() if name != "pytorch"},
        "tilewright_us": round(us["tilewright"], 2),
        "speedup": round(us["pytorch"] / us["tilewright"], 3),
        "fastest": fastest,
        "speedup_over_fastest": round(us[fastest] / us["tilewright"], 3),
        "error": float(f"{error_of(ours, exact):.2g}"),
    }


def _table(report: dict[str, Any], subject: Subject) -> Table:
    peers, ratios = report["peers"], {"speedup": "speedup"}
    mean = f"{report['speedup']:.2f}x"
    if peers:
        ratios["speedup_over_fastest"] = "over fastest"
        mean += f" over PyTorch, {report['speedup_over_fastest']:.2f}x over the fastest"
    caption = f"geometric mean {mean}; error is relative to float32"
    table = Table(title=report["device"], caption=caption, box=None)
    timed = (f"{name} us" for name in ("PyTorch", *peers, "tilewright"))
    for heading in (subject.heading, *timed, *ratios.values(), *subject.rates.values(), "error"):
        table.add_column(heading, justify="right")
    for row in report["rows"]:
        times = (row["pytorch_us"], *map(row["peers_us"].get, peers), row["tilewright_us"])
        table.add_row(
            row["shape"],
            *("-" if time is None else f"{time:.1f}" for time in times),
            *(f"{row[name]:.2f}x" for name in ratios),
            *(f"{row[name]:.4g}" for name in subject.rates),
            f"{row['error']:.1e}",
        )
    return table


def _draw(report: dict[str, Any], subject: Subject, path: Path) -> None:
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
    axes.set(xlabel="speed beside PyTorch", ylabel=subject.heading)
    figure.suptitle(report["device"], fontsize=10)
    figure.savefig(path)


def check_paths(json_file: Path | None, plot: Path | None) -> None:
    if plot and plot.suffix.lower() not in PLOT_SUFFIXES:
        raise ValueError(f"--plot must end in one of {', '.join(PLOT_SUFFIXES)}, got {plot.name}")
    for option, path in (("--json", json_file), ("--plot", plot)):
        if path and (path.is_dir() or not path.parent.is_dir()):
            raise ValueError(f"{option} must name a file in a folder that exists, got {path}")


def run(
    subject: Subject,
    measure: Callable[[Any], dict[str, Any]],
    shapes: Sequence[Any],
    json_file: Path | None,
    plot: Path | None,
) -> None:
    """Measures each shape, and reports the rows."""
    json_file, plot = (path and path.expanduser() for path in (json_file, plot))
    check_paths(json_file, plot)
    torch.manual_seed(0)
    console = Console(stderr=True)
    steps = track(
        shapes, "Timing", console=console, transient=True, disable=not console.is_terminal
    )
    with redirect_stdout(sys.stderr):  # Some peers log to stdout, where the JSON may go.
        rows = [measure(shape) for shape in steps]
    packages = [name for name in ("torch", "triton") if name in sys.modules]
    speedups = (row["pytorch_us"] / row["tilewright_us"] for row in rows)
    fastest_us = [min([row["pytorch_us"], *row["peers_us"].values()]) for row in rows]
    over_fastest = (us / row["tilewright_us"] for us, row in zip(fastest_us, rows, strict=True))
    report = {
        "device": subject.device,
        "versions": {name: str(sys.modules[name].__version__) for name in packages},
        **subject.settings,
        "speedup": round(statistics.geometric_mean(speedups), 3),
        "peers": list(dict.fromkeys(name for row in rows for name in row["peers_us"])),
        "speedup_over_fastest": round(statistics.geometric_mean(over_fastest), 3),
        "rows": rows,
    }
    if str(json_file) == "-":
        typer.echo(json.dumps(report, indent=1))
    else:
        # With the peers' columns, fitting a narrow terminal would cut the numbers short.
        Console(width=200 if report["peers"] else None).print(_table(report, subject))
        if json_file:
            json_file.write_text(json.dumps(report, indent=1) + "\n")
    if plot:
        _draw(report, subject, plot)
