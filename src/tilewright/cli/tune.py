"""`tilewright tune`."""

from collections.abc import Callable
from functools import partial
from typing import Annotated, NamedTuple

import torch
import typer
from rich.console import Console
from rich.progress import Progress
from rich.table import Table
from torch import Tensor

from tilewright.cli.layers import Gate, operands
from tilewright.cli.options import Activations, DType, Weights, best_device, three_sizes
from tilewright.cli.timing import Run, race
from tilewright.core.op import op_of
from tilewright.formats.quantized import Quantized
from tilewright.ops.gemm.api import epilogue_of, multiply
from tilewright.ops.gemm.options import Options
from tilewright.ops.gemm.plan.launches import Pins
from tilewright.ops.gemm.plan.tuning import handicap_us, key_of, shortlist
from tilewright.ops.quantize.api import quantize
from tilewright.runtime import tuning
from tilewright.runtime.devices import interpreting, target_of

FINALISTS = 3
NOISE = 0.01  # A plan must gain more than this over the cost model's.


class Outcome(NamedTuple):
    key: str
    pick: str
    default_us: float
    us: float


def _agrees(got: Tensor, expected: Tensor) -> bool:
    """Plans differ in the order of their sums, which moves a result by a rounding or so."""
    return bool((got.float() - expected).norm() <= 2**-7 * expected.norm())


def search(
    options: Options,
    x: Tensor,
    weights: list[Tensor],
    aux: tuple[Tensor, ...],
    best: int,
    advance: Callable[[float], None],
) -> Outcome:
    """`advance` is told each fraction of the work as it is done."""
    if options.input_dtype and isinstance(weights[0], Quantized):  # Only the product is timed.
        x = quantize(x, options.input_dtype, block=(1, weights[0].block[1]))
    options, target = options._replace(input_dtype=None), target_of(x.device)
    op = op_of(multiply, options, x, weights[0], aux=aux, target=target)
    picks = {x.identity: handicap_us(x, target) for x in shortlist(op.problem, target, best)}
    default, out = next(iter(picks)), op.out.empty()

    def run(pick: str, i: int) -> Tensor:
        return multiply(options._replace(pins=Pins(pick=pick)), x, weights[i], aux=aux, out=out)

    expected = run(default, 0).to(torch.float32, copy=True)
    runs: dict[str, Run] = {}
    for pick in picks:
        out.fill_(torch.nan)
        if not _agrees(run(pick, 0), expected):
            raise RuntimeError(f"{pick} and {default} disagree on {key_of(op.problem)}")
        runs[pick] = partial(run, pick)
        advance(1 / (len(picks) + 1))
    heats = race(runs, len(weights), x.device, rounds=3, round_ms=1)
    finalists = (default, *sorted(heats, key=lambda pick: heats[pick] + picks[pick])[:FINALISTS])
    us = race({pick: runs[pick] for pick in finalists}, len(weights), x.device)
    winner = min(us, key=lambda pick: (us[pick] + picks[pick]) * (1 - NOISE * (pick == default)))
    advance(1 / (len(picks) + 1))
    return Outcome(key_of(op.problem), winner, us[default], us[winner])


def tune(
    shapes: Annotated[
        list[str], typer.Argument(metavar="MxNxK...", help="For x of M x K and a weight of N x K.")
    ],
    dtype: DType = DType.bfloat16,
    gate: Gate = None,
    residual: Annotated[bool, typer.Option(help="The epilogue adds a whole tensor.")] = False,
    weights: Weights = None,
    activations: Activations = None,
    best: Annotated[int, typer.Option(min=1, help="How many of the likeliest plans to try.")] = 24,
) -> None:
    """Time many plans of tw.linear on this GPU, and save the fastest for later runs.

    They go to the file that TILEWRIGHT_TUNING names, or ~/.cache/tilewright/tuning.json.
    """
    sizes = [three_sizes("a shape", shape) for shape in shapes]
    device, path = best_device(), tuning.location()
    if device.type != "cuda" and not interpreting():
        raise ValueError("PyTorch finds no GPU: want the one that is to be tuned for")
    if path is None:
        raise ValueError(f"{tuning.VARIABLE} is empty: want it unset, or the name of a file")
    tuning.read(path)  # What it cannot read, it must not overwrite.
    path.parent.mkdir(parents=True, exist_ok=True)
    table = Table("product", "cost model us", "tuned us", "speedup", box=None)
    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
        advance = partial(bar.advance, bar.add_task("Tuning", total=len(sizes)))
        for m, n, k in sizes:
            x, _, layers = operands((m, n, k), dtype.torch, device, (weights, activations))
            aux = (x.new_zeros(m, n // 2 if gate else n),) * residual
            fused, _ = epilogue_of(None, gate, torch.add if residual else None, aux, False)
            options = Options(True, fused, input_dtype=activations)
            key, pick, before, after = search(options, x, layers, aux, best, advance)
            tuning.save(path, target_of(device), {key: pick})
            table.add_row(key, f"{before:.1f}", f"{after:.1f}", f"{before / after:.2f}x")
    Console(markup=False).print(table)
    typer.echo(f"Saved in {path}")
