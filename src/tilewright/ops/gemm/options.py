"""What a GEMM does, apart from its tensors."""

from collections.abc import Sequence
from functools import lru_cache
from operator import index
from typing import Any, NamedTuple

import torch

from tilewright.core.custom import epilogue_from, flat_epilogue, parsed
from tilewright.ops.gemm.plan.choice import PIPELINES
from tilewright.ops.gemm.plan.launches import Pins
from tilewright.planning.matrix import Tile
from tilewright.planning.schedules import DataParallel, Schedule, SplitK, StreamK
from tilewright.pointwise.expression import Epilogue

NO_PINS = Pins()
SCHEDULES = {kind.__name__: kind for kind in (DataParallel, SplitK, StreamK)}


class Codes(NamedTuple):
    """How the result is quantized. One that waits for a second launch does so in `out_dtype`."""

    format: str
    block: tuple[int, int]
    static: bool


class Options(NamedTuple):
    linear: bool  # whether `b` is a weight `[N, K]`, rather than `[..., K, N]`
    epilogue: Epilogue = Epilogue()
    out_dtype: torch.dtype | None = None
    pins: Pins = NO_PINS
    input_dtype: str | None = None
    codes: Codes | None = None

    def text(self) -> str:
        """All but `out_dtype`. `index` makes constants of what `torch.compile` holds as symbols."""
        schedule, tile, *rest = self.pins
        pins = (_flat_schedule(schedule), tile and tuple([index(side) for side in tile]), *rest)
        codes = self.codes and (self.codes[0], tuple(map(index, self.codes[1])), self.codes[2])
        return repr((self.linear, flat_epilogue(self.epilogue), pins, self.input_dtype, codes))


def _flat_schedule(schedule: Schedule | None) -> tuple[Any, ...] | None:
    if isinstance(schedule, StreamK):
        return "StreamK", schedule.workers and index(schedule.workers), bool(schedule.persistent)
    if isinstance(schedule, SplitK):
        return "SplitK", index(schedule.splits)
    return None if schedule is None else ("DataParallel", bool(schedule.persistent))


@lru_cache(maxsize=4096)
def options_from(text: str, out_dtype: torch.dtype | None) -> Options:
    linear, epilogue, (schedule, tile, *rest), input_dtype, codes = parsed(text)
    pins = Pins(schedule and SCHEDULES[schedule[0]](*schedule[1:]), tile and Tile(*tile), *rest)
    return Options(
        linear, epilogue_from(epilogue), out_dtype, pins, input_dtype, codes and Codes(*codes)
    )


def pins_of(schedule: Any, tile: Any, pipeline: Any) -> Pins:
    if schedule is None and tile is None and pipeline is None:
        return NO_PINS
    if schedule is not None and not isinstance(schedule, (DataParallel, SplitK, StreamK)):
        wanted = "tw.StreamK(), tw.SplitK(splits), tw.DataParallel() or None"
        raise TypeError(f"schedule must be {wanted}, got {schedule!r}")
    if pipeline is not None and pipeline not in PIPELINES:
        raise ValueError(f"pipeline must be 'portable', 'hopper' or None, got {pipeline!r}")
    if tile is not None:
        if not isinstance(tile, Sequence) or [type(side) for side in tile] != [int] * 3:
            raise TypeError(f"tile must be three ints (M, N, K), got {tile!r}")
        tile = Tile(*tile)
    return Pins(schedule, tile, pipeline)
