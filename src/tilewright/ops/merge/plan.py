"""How the results that are merged are dealt to programs."""

from typing import NamedTuple

import torch

from tilewright.planning.matrix import Tile, cdiv, power_of_two
from tilewright.planning.plan import Plan
from tilewright.planning.schedules import DataParallel
from tilewright.planning.targets import Target

MAX_PARTS = 64  # Each has its address and strides among the kernel's parameters.
WARPS = 4
TILE_ELEMENTS = 1024


class Merging(NamedTuple):
    """A row is one head of one query."""

    dtype: torch.dtype
    batch: int
    queries: int
    heads: int
    size: int

    @property
    def rows(self) -> int:
        return self.batch * self.queries * self.heads

    @property
    def tile(self) -> tuple[int, int]:
        """Rows and channels."""
        width = min(power_of_two(self.size), TILE_ELEMENTS)
        return min(TILE_ELEMENTS // width, 128), width

    @property
    def grid(self) -> int:
        return cdiv(self.rows, self.tile[0])


def plan_of(merging: Merging, parts: int, target: Target) -> Plan:
    tile = Tile(merging.tile[0], parts, merging.tile[1])
    return Plan(
        name=f"portable_merge_{str(merging.dtype).removeprefix('torch.')}_{tile}",
        pipeline="portable",
        schedule=DataParallel(),
        tile=tile,
        grid=merging.grid,
        threads=WARPS * target.warp_size,
        max_workers=4 * target.sms,
        smem_bytes=4 * TILE_ELEMENTS,
        workspace_bytes=0,
        note="",
        work=(),
    )
