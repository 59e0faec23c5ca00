from collections.abc import Iterable
from typing import TypeVar

from rich.console import Console
from rich.progress import track

Step = TypeVar("Step")


def tracked(
    steps: Iterable[Step], description: str, shown: bool = True, total: int | None = None
) -> Iterable[Step]:
    """With a bar on standard error. `total` is for steps that have no length."""
    return track(steps, description, total, console=Console(stderr=True), disable=not shown)
