"""Shows what Stream-K buys: sizes across wave boundaries, under each schedule and on cuBLAS.

    python tools/waves.py measure waves.json
    python tools/waves.py draw waves.json waves.svg

Both schedules get the same pinned tile. A third contender takes the default plans.
"""

import json
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
import typer
from matplotlib.figure import Figure
from plot import save

import tilewright as tw
from tilewright.cli.layers import operands
from tilewright.cli.options import best_device
from tilewright.cli.timing import Run, race
from tilewright.runtime.devices import describe

TILE = (128, 256, 64)
PINS: dict[str, dict[str, Any]] = {
    "Stream-K": {"schedule": tw.StreamK(), "tile": TILE},
    "data-parallel": {"schedule": tw.DataParallel(persistent=True), "tile": TILE},
    "default": {},
}
app = typer.Typer(add_completion=False)


def _times(shape: tuple[int, int, int], device: torch.device) -> dict[str, float]:
    x, weights, _ = operands(shape, torch.bfloat16, device, (None, None))
    runs: dict[str, Run] = {"cuBLAS": lambda i: F.linear(x, weights[i])}
    for name, pins in PINS.items():
        runs[name] = lambda i, pins=pins: tw.linear(x, weights[i], **pins)
    return race(runs, len(weights), device, rounds=5, round_ms=4)


@app.command()
def measure(results: Path, n: int = 4096, k: int = 4096, most: int = 4096) -> None:
    device = best_device()
    us = {m: _times((m, n, k), device) for m in range(TILE[0], most + 1, TILE[0])}
    saved = {"device": describe(device, torch.bfloat16), "n": n, "k": k, "us": us}
    results.write_text(json.dumps(saved, indent=1) + "\n")


@app.command()
def draw(results: Path, picture: Path) -> None:
    saved = json.loads(results.read_text())
    figure = Figure(figsize=(8, 4), layout="constrained")
    axes, rows, flops = figure.subplots(), [*map(int, saved["us"])], 2 * saved["n"] * saved["k"]
    for name in ("cuBLAS", *PINS):
        rates = [m * flops / saved["us"][str(m)][name] / 1e6 for m in rows]
        axes.plot(rows, rates, marker=".", label=name)
    title = f"N = {saved['n']} and K = {saved['k']} on {saved['device']}"
    axes.set(title=title, xlabel="M", ylabel="TFLOP/s")
    axes.legend()
    save(figure, picture)


if __name__ == "__main__":
    app()
