"""What a call launches."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from tilewright.planning.matrix import Tile
from tilewright.planning.schedules import Schedule, WorkItem


@dataclass(frozen=True)
class Plan:
    """What a call launches. A worker is one program of the grid: on Hopper, a cluster of CTAs."""

    name: str
    pipeline: str
    schedule: Schedule
    tile: Tile
    grid: int
    threads: int  # of one CTA
    max_workers: int  # that the device holds at once
    smem_bytes: int  # of one CTA
    workspace_bytes: int
    note: str  # why a faster way was not open, or what is copied first
    # For a GEMM, `work[w]` lists worker w's `(tile, k_begin, k_end)`.
    work: Sequence[list[WorkItem]] = field(repr=False)

    def __str__(self) -> str:
        shown = ("tile", "grid", "threads", "max_workers", "smem_bytes", "workspace_bytes", "note")
        values = [(name, getattr(self, name)) for name in shown]
        return "\n".join([self.name, *(f"  {name:16} {x}" for name, x in values if x != "")])
