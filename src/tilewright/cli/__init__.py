"""The `tilewright` command."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import torch
import typer
from typer.core import TyperGroup

from tilewright import startup
from tilewright.cli import bench_attention, bench_linear, bench_model, bench_moe
from tilewright.cli.check import check
from tilewright.cli.generate import generate
from tilewright.cli.plan import plan
from tilewright.cli.quantize import quantize
from tilewright.cli.tune import tune

# The subjects of `tilewright bench`. The first is the default.
SUBJECTS: dict[str, Callable[..., None]] = {
    "linear": bench_linear.bench,
    "moe": bench_moe.bench,
    "attention": bench_attention.bench,
    "model": bench_model.bench,
}

app = typer.Typer(
    help="Fast GPU kernels for language models.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


def _reporting(command: Callable[..., None]) -> Callable[..., None]:
    """Bad input, a missing file or package and too little memory end it with one line."""

    @wraps(command)
    def run(*args: Any, **kwargs: Any) -> None:
        startup.finish()
        try:
            command(*args, **kwargs)
        except (ValueError, OSError, ImportError, MemoryError, torch.OutOfMemoryError) as error:
            typer.echo(f"error: {' '.join(str(error).split()) or repr(error)}", err=True)
            raise typer.Exit(1) from error

    return run


class _Subjects(TyperGroup):
    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        named = args and args[0] in (*SUBJECTS, "--help")
        return super().parse_args(ctx, args if named else [next(iter(SUBJECTS)), *args])


_bench = typer.Typer(
    cls=_Subjects, help="Time an operation beside its peers: linear, unless named."
)
for _name, _command in SUBJECTS.items():
    _bench.command(_name)(_reporting(_command))
for _command in (generate, quantize, plan, tune, check):
    app.command()(_reporting(_command))
app.add_typer(_bench, name="bench")
