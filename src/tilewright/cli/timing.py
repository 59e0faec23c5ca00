"""Times contenders fairly: on cold operands, without the host, and at the same clocks."""

import statistics
import time
from collections.abc import Callable, Mapping
from functools import partial
from typing import TypeVar

import torch

from tilewright.planning.matrix import cdiv

Name = TypeVar("Name")
Run = Callable[[int], object]  # makes call number i, on the i-th copy of the operands
COLD_SHARE = 0.02  # of the card's memory, since L2 holds on to some 20 MB of prefetched weights
MOST_COPIES = 200
CPU_MS = 3000  # On the CPU one call may take seconds, so no round begins after so long.


def copies_for(operand_bytes: int, device: torch.device) -> int:
    """How many copies of an operand to walk over, so that each has left the cache by its turn."""
    if device.type != "cuda":
        return 1
    cold_bytes = int(COLD_SHARE * torch.cuda.get_device_properties(device).total_memory)
    return min(max(cdiv(cold_bytes, operand_bytes), 2), MOST_COPIES)


def _captured(run: Run, calls: int) -> Callable[[], None]:
    graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        run(0)  # Compiling cannot be captured.
        graph.capture_begin()
        for i in range(calls):
            run(i)
        graph.capture_end()
    torch.cuda.current_stream().wait_stream(side)
    return graph.replay


def _gpu_ms(replay: Callable[[], object], times: int) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    replay()
    start.record()
    for _ in range(times):
        replay()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / times


def _cpu_ms(replay: Callable[[], object], times: int) -> float:
    start = time.perf_counter()
    for _ in range(times):
        replay()
    return 1e3 * (time.perf_counter() - start) / times


def _rounds(
    one: Callable[[], dict[Name, float]], most: int, device: torch.device
) -> list[dict[Name, float]]:
    end, results = time.perf_counter() + CPU_MS / 1e3, [one()]
    while len(results) < most and (device.type == "cuda" or time.perf_counter() < end):
        results.append(one())
    return results


def host_us(runs: Mapping[Name, Run], device: torch.device, calls: int = 30) -> dict[Name, float]:
    """What an eager call takes to return. There are too few in a row to fill the GPU's queue."""

    def once(run: Run) -> float:
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        elif (ms := _cpu_ms(partial(run, 0), 1)) > CPU_MS / 9 / calls:
            return 1e3 * ms
        return 1e3 * _cpu_ms(partial(run, 0), calls)

    results = _rounds(lambda: {name: once(run) for name, run in runs.items()}, 9, device)
    return {name: statistics.median(r[name] for r in results) for name in runs}


def race(
    runs: Mapping[Name, Run],
    calls: int,
    device: torch.device,
    rounds: int = 9,
    round_ms: float = 12,
) -> dict[Name, float]:
    """Microseconds for each call: the median of rounds in which the contenders take turns."""
    on_gpu = device.type == "cuda"
    measure = _gpu_ms if on_gpu else _cpu_ms
    replays: dict[Name, Callable[[], object]] = {
        name: _captured(run, calls) if on_gpu else partial(run, 0) for name, run in runs.items()
    }
    times = {name: max(round(round_ms / measure(replay, 1)), 1) for name, replay in replays.items()}
    results = _rounds(lambda: {x: measure(replays[x], times[x]) for x in runs}, rounds, device)
    return {name: 1e3 * statistics.median(r[name] for r in results) / calls for name in runs}
