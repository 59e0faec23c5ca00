"""How a schedule loads the device, for many tilings at once. Both cost models start here."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tilewright.planning.schedules import DataParallel, Schedule, SplitK

Array = NDArray[Any]


class Waves(NamedTuple):
    rounds: Array  # tiles' worth of K steps that the busiest SMs do
    busy: Array  # workers at work in the first round
    sharers: Array  # workers that meet in a shared tile, or 0 if none is shared


def waves(schedule: Schedule, tiles: Array, steps: Array, max_workers: Array) -> Waves:
    """`max_workers` can run at once, each at full speed."""
    whole = Waves(
        np.ceil(tiles / max_workers), np.minimum(tiles, max_workers), np.zeros_like(tiles)
    )
    if isinstance(schedule, DataParallel):
        return whole
    if isinstance(schedule, SplitK):
        sharers = np.minimum(schedule.splits, steps)
        workers, shares = tiles * sharers, sharers > 1
    else:
        workers = (
            max_workers if schedule.workers is None else np.full_like(max_workers, schedule.workers)
        )
        sharers = np.ceil(workers / tiles) + (workers % tiles > 0) * (workers > tiles)
        sharers, shares = np.maximum(sharers, 2), (tiles % workers > 0) & (tiles * steps >= workers)
    rounds = np.ceil(workers / max_workers) * np.ceil(tiles * steps / workers) / steps
    shared = Waves(rounds, np.minimum(workers, max_workers), sharers)
    return Waves(*(np.where(shares, *either) for either in zip(shared, whole, strict=True)))
