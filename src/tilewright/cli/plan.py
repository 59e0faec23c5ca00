"""`tilewright plan`."""

from enum import StrEnum
from itertools import cycle
from typing import Annotated

import torch
import typer
from rich.console import Console
from rich.text import Text

from tilewright.cli.options import DType, check_size, three_sizes
from tilewright.core import op
from tilewright.ops.gemm.api import linear
from tilewright.planning.matrix import cdiv
from tilewright.planning.plan import Plan
from tilewright.planning.schedules import DataParallel, Schedule, SplitK, StreamK, WorkItem
from tilewright.planning.targets import TARGETS

SHOWN_WORKERS = 24


class ScheduleName(StrEnum):
    data_parallel = "data-parallel"
    split_k = "split-k"
    stream_k = "stream-k"


def _schedule(
    name: ScheduleName | None, workers: int | None, splits: int | None
) -> Schedule | None:
    name = name or (ScheduleName.stream_k if workers else ScheduleName.split_k if splits else None)
    if workers and name != ScheduleName.stream_k:
        raise ValueError(f"--workers goes with --schedule stream-k, got {name}")
    if splits and name != ScheduleName.split_k:
        raise ValueError(f"--splits goes with --schedule split-k, got {name}")
    schedules: dict[ScheduleName | None, Schedule] = {
        ScheduleName.data_parallel: DataParallel(),
        ScheduleName.split_k: SplitK(splits or 2),
        ScheduleName.stream_k: StreamK(workers),
    }
    return schedules.get(name)


def _bar(pieces: list[WorkItem], steps: int, scale: float) -> Text:
    """A worker's time, left to right. Each piece starts with its tile's number, if that fits."""
    bar, done = Text(), 0
    for piece, shade in zip(pieces, cycle(("", "bright_"))):
        whole = piece.k_end - piece.k_begin == steps
        done += piece.k_end - piece.k_begin
        cells = round(done * scale) - len(bar)
        label = f"|{piece.tile}" if len(str(piece.tile)) < cells else "|"
        text = label.ljust(cells, "=" if whole else "~")[:cells]
        bar.append(text, style=shade + ("blue" if whole else "magenta"))
    return bar


def draw(found: Plan, k: int, console: Console, shown: int) -> None:
    steps, workers = cdiv(k, found.tile.k), range(found.grid)
    if len(workers) > shown:  # the first and the last, where schedules differ
        work = {w: found.work[w] for w in (*workers[: shown // 2], *workers[-(shown // 2) :])}
    else:
        work = dict(enumerate(found.work))
    loads = {w: sum(end - begin for _, begin, end in pieces) for w, pieces in work.items()}
    scale = max(console.width - 18, 10) / max(loads.values())
    console.print(f"\nA tile is {steps} K steps: |7=== is all of tile 7, and |7~~~ a part of it.\n")
    console.print("worker  steps", style="bold")
    for worker, pieces in work.items():
        if worker and worker - 1 not in work:
            console.print(f"{'...':>6}  ({found.grid - len(work)} more; --all shows them)")
        console.print(Text(f"{worker:6} {loads[worker]:6}  ") + _bar(pieces, steps, scale))


def plan(
    m: Annotated[int, typer.Argument(min=1, metavar="M", help="Rows of x.")],
    n: Annotated[int, typer.Argument(min=1, metavar="N", help="Rows of the weight.")],
    k: Annotated[int, typer.Argument(min=1, metavar="K", help="Columns of both.")],
    target: Annotated[str, typer.Option(help=f"One of {', '.join(TARGETS)}.")] = "h100",
    dtype: DType = DType.bfloat16,
    schedule: Annotated[ScheduleName | None, typer.Option(help="By default the fastest.")] = None,
    workers: Annotated[int | None, typer.Option(min=1, help="Of stream-k.")] = None,
    splits: Annotated[int | None, typer.Option(min=1, help="Of split-k.")] = None,
    tile: Annotated[str | None, typer.Option(metavar="MxNxK")] = None,
    pipeline: Annotated[str | None, typer.Option(help="portable or hopper.")] = None,
    everyone: Annotated[bool, typer.Option("--all", help="Draw every worker.")] = False,
) -> None:
    """Draw how the work of a linear layer is shared out. It needs no GPU."""
    for name, size in zip("MNK", (m, n, k), strict=True):
        check_size(name, size)
    if max(m, n) * k * dtype.torch.itemsize >= 2**63:
        raise ValueError(f"M, N and K are {m}, {n} and {k}: want operands of under 2^63 bytes")
    x, weight = (torch.empty(rows, k, dtype=dtype.torch, device="meta") for rows in (m, n))
    found = op.plan(
        linear,
        x,
        weight,
        target=target,
        schedule=_schedule(schedule, workers, splits),
        tile=None if tile is None else three_sizes("--tile", tile),
        pipeline=pipeline,
    )
    console = Console(highlight=False, markup=False)
    console.print(str(found))
    draw(found, k, console, found.grid if everyone else SHOWN_WORKERS)
