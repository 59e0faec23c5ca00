"""The `tilewright` command."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import typer

from tilewright.cli.bench import bench
from tilewright.cli.generate import generate
from tilewright.cli.plan import plan

app = typer.Typer(
    help="Fast GPU kernels for language models.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)


def _reporting(command: Callable[..., None]) -> Callable[..., None]:
    """Bad input and missing files end a command with their message, and no traceback."""

    @wraps(command)
    def run(*args: Any, **kwargs: Any) -> None:
        try:
            command(*args, **kwargs)
        except (ValueError, OSError) as error:
            typer.echo(f"error: {error}", err=True)
            raise typer.Exit(1) from error

    return run


for _command in (generate, bench, plan):
    app.command()(_reporting(_command))
