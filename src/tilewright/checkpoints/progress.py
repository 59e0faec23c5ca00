from collections.abc import Iterable, Sequence
from typing import TypeVar

from rich.console import Console
from rich.progress import track

Step = TypeVar("Step")


def tracked(steps: Sequence[Step], description: str, shown: bool = True) -> Iterable[Step]:
    """With a bar on standard error."""
    return track(steps, description, console=Console(stderr=True), disable=not shown)
