"""The counters at which partial tiles meet. Every kernel leaves them at zero, as it found them.

Launches that may run at the same time need counters of their own. So each stream, and each stream
of each graph capture, gets a slice of an arena that is zeroed once and never freed.
"""

import threading
from concurrent.futures import ThreadPoolExecutor

import torch
from torch import Tensor

SLICE = 2048  # counters; a Stream-K launch takes at most a few for each SM
SLICES = 1024

_arenas: dict[int, Tensor] = {}
_slices: dict[int, dict[tuple[int, int], Tensor]] = {}
_lock = threading.Lock()


def _new_arena(gpu: int) -> Tensor:
    with torch.cuda.stream(side := torch.cuda.Stream(gpu)):
        arena = torch.zeros(SLICES, SLICE, dtype=torch.int32, device=gpu)
    side.synchronize()
    return arena


def _capture_id(stream: int) -> int:
    from cuda.bindings import driver

    return int(driver.cuStreamGetCaptureInfo(stream)[2])


def _slice_for(gpu: int, stream: int) -> Tensor | None:
    capturing = torch._C._cuda_isCurrentStreamCapturing()
    if capturing and (torch.version.hip or gpu not in _arenas):
        return None
    owner = (stream, _capture_id(stream) if capturing else -1)
    if gpu in _slices and owner in _slices[gpu]:
        return _slices[gpu][owner]
    with _lock:
        if gpu not in _arenas:
            # On a thread of its own, so that it does not come from the memory pool of a graph.
            with ThreadPoolExecutor(1) as helper:
                _arenas[gpu] = helper.submit(_new_arena, gpu).result()
        taken = _slices.setdefault(gpu, {})
        if owner not in taken and len(taken) < SLICES:
            taken[owner] = _arenas[gpu][len(taken)]
        return taken.get(owner)


def counters_for(count: int, gpu: int | None, stream: int) -> Tensor:
    """At least `count` zeros. Where no slice is to be had, they are cleared on each call.

    A `gpu` must be current, since PyTorch says only of the current stream whether it captures.
    """
    kept = _slice_for(gpu, stream) if gpu is not None and count <= SLICE else None
    if kept is not None:
        return kept
    return torch.zeros(count, dtype=torch.int32, device="cpu" if gpu is None else gpu)
