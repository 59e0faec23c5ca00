"""The device and the stream that a launch goes to."""

import threading
from collections.abc import Callable
from typing import Any, TypeVar

import torch

Made = TypeVar("Made")


class _Thread(threading.local):
    has_context = False


_thread = _Thread()


def on_stream(device: int | None, launch: Callable[..., Made], *arguments: Any) -> Made:
    """Calls `launch(*arguments, stream)` while `device` is current, with its current stream.

    The interpreter has no device, and its stream is 0.
    """
    if device is None:
        return launch(*arguments, 0)
    if device != torch._C._cuda_getDevice():
        with torch.cuda.device(device):
            return on_stream(device, launch, *arguments)
    if not _thread.has_context:  # A new thread has none, and the driver's calls need one.
        torch.cuda.set_device(device)
        _thread.has_context = True
    return launch(*arguments, torch._C._cuda_getCurrentRawStream(device))
